// What every tile's interface is made of.
#pragma once

#include <stdint.h>

namespace fastattn {

// Scratch rows are padded to this many bytes, the widest vector of any target.
constexpr int64_t kAlignment = 64;

// Row i starts at data + i * stride, and its elements are adjacent.
struct Rows {
  char* data;
  int64_t stride;
};

}  // namespace fastattn
