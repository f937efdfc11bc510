// AVX2 with VNNI's dot products. baseline.h describes the names.
#pragma once

#define FASTATTN_HAS_UINT8
#define FASTATTN_ONLY_INTEGERS

#include "simd/avx2.h"

// vpdpbusd and vpdpwssd by their VEX encoding, which assemblers older than 2021 cannot write:
// C4, the inverted top bits of two registers, the inverted third, the opcode, and the low bits.
// CPUs with AVX-512 VNNI may know only the EVEX encoding, which is what the plain name gives.
__asm__(R"(
.macro fastattn_vnni opcode, sum, a, b
  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
    .ifc \sum,%ymm\n
      .set .Lsum, \n
    .endif
    .ifc \a,%ymm\n
      .set .La, \n
    .endif
    .ifc \b,%ymm\n
      .set .Lb, \n
    .endif
  .endr
  .byte 0xc4, 0xe2 ^ ((.Lsum & 8) << 4) ^ ((.Lb & 8) << 2), 0x7d ^ (.La << 3), \opcode
  .byte 0xc0 | ((.Lsum & 7) << 3) | (.Lb & 7)
.endm
)");
#if defined(FASTATTN_EVEX)
#define FASTATTN_DOT(name, opcode) #name " %2, %1, %0"
#else
#define FASTATTN_DOT(name, opcode) "fastattn_vnni " #opcode ", %0, %1, %2"
#endif

namespace fastattn {
namespace {

constexpr int kLeastRoundedRows = 64, kLeastRoundedKeys = 96, kLeastRoundedDim = 32;

FASTATTN_INLINE I32 dot_pairs(I32 a, I32 b, I32 sum) {
  __asm__(FASTATTN_DOT(vpdpwssd, 0x52) : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

FASTATTN_INLINE I32 dot_bytes(I32 a, I32 w, I32 sum) {
  __asm__(FASTATTN_DOT(vpdpbusd, 0x50) : "+x"(sum) : "x"(a), "x"(w));
  return sum;
}

FASTATTN_INLINE void store_bytes(char* to, I32 v) {
  const I32 halves = I32(_mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0c080400)));
  const int32_t words[] = {halves[0], halves[4]};
  __builtin_memcpy(to, words, sizeof(words));
}

FASTATTN_INLINE I32 make_quads(I32 a, I32 b, I32 c, I32 d) {
  return (make_pairs(a, c) & 0xff00ff) | I32(_mm256_slli_epi16(__m256i(make_pairs(b, d)), 8));
}

}  // namespace
}  // namespace fastattn
