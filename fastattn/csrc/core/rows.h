// What every tile's interface is made of.
//
// Tiles are single-threaded and never allocate. Element types are erased in their interfaces, so
// one loop serves every arithmetic: pointers are char*, strides are in bytes, and scalars are
// double. A range runs from `begin` up to, but not including, `end`.
#pragma once

#include <stdint.h>

namespace fastattn {

// Scratch rows are padded to this many bytes, the widest vector of any target.
constexpr int64_t kAlignment = 64;

// What the products multiply. Around integer products, everything is float32.
enum Arithmetic { kFloat32, kFloat64, kInt16, kInt8, kArithmetics };

// The most int16 products that are summed as integers.
constexpr int64_t kInt16Span = 512;

// How an operand lies in memory: in the arithmetic's float type or, for float32, in 16 bits.
// Cached values may also be in kBytes, and keys in kCentredBytes: see fused/stored.h.
enum Storage { kNative, kFloat16, kBFloat16, kBytes, kCentredBytes };
constexpr int64_t kByteGroup = 32, kByteGroupSize = 4 + kByteGroup;  // elements, and their bytes

// Row i starts at data + i * stride, and its elements are adjacent.
struct Rows {
  char* data;
  int64_t stride;
};

}  // namespace fastattn
