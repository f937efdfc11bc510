// The integer products of x86 without VNNI, at any width of vector. baseline.h describes the names.
//
// They are in assembly because GCC otherwise adds into the product and copies that back, or makes
// many products ahead of their sums and spills them.
#pragma once

#define FASTATTN_NARROW_SUMS

namespace fastattn {
namespace {

FASTATTN_INLINE I32 dot_pairs(I32 a, I32 b, I32 sum) {
  I32 products;
  __asm__("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  return sum;
}

FASTATTN_INLINE I32 dot_byte_pairs(I32 a, I32 b, I32 sum) {
  I32 pairs;
  __asm__("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(a), "v"(b));
  return sum;
}

FASTATTN_INLINE I32 add_halves(I32 v) {
  static constexpr I32 kOnes = I32{} + 0x10001;
  __asm__("vpmaddwd %1, %0, %0" : "+v"(v) : "m"(kOnes));
  return v;
}

}  // namespace
}  // namespace fastattn
