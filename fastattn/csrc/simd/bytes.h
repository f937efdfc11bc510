// int8 dot products. Both factors lie in -127..127, so no intermediate sum can saturate.
//
//   dot_bytes(a, w, sum)   adds to each 32-bit lane the dot product of its four bytes of a and w
//   store_bytes(to, v)     stores the low byte of each lane
//   kByteOffset            what dot_bytes needs added to each byte of a
#pragma once

#include "simd/types.h"

namespace fastattn {
namespace {

using I32 = Vec<int32_t>;

#if defined(FASTATTN_AVX512)
constexpr int kByteOffset = 128;  // VNNI's first factor is unsigned

// In assembly, so that the rest of this target still runs on CPUs without VNNI.
FASTATTN_INLINE I32 dot_bytes(I32 a, I32 w, I32 sum) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(w));
  return sum;
}

FASTATTN_INLINE void store_bytes(char* to, I32 v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(v)));
}
#elif defined(FASTATTN_AVX2)
constexpr int kByteOffset = 0;

// maddubs adds two products in 16 bits, with saturation. Moving a's sign to w keeps the unsigned
// factor under 128, and 2 * 127 * 127 fits.
FASTATTN_INLINE I32 dot_bytes(I32 a, I32 w, I32 sum) {
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(a)), _mm256_sign_epi8(__m256i(w), __m256i(a)));
  return in_register(sum + I32(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
}

FASTATTN_INLINE void store_bytes(char* to, I32 v) {
  const I32 halves = I32(_mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0c080400)));
  const int32_t words[] = {halves[0], halves[4]};
  __builtin_memcpy(to, words, sizeof(words));
}
#else
constexpr int kByteOffset = 0;

FASTATTN_INLINE I32 dot_bytes(I32 a, I32 w, I32 sum) {
  using I16 = Vec<int16_t>;
  const auto low = [](I32 x) FASTATTN_LAMBDA { return I16(Vec<uint16_t>(x) << 8) >> 8; };
  const I32 pairs = I32(low(a) * low(w) + (I16(a) >> 8) * (I16(w) >> 8));
  return sum + (I32(Vec<uint32_t>(pairs) << 16) >> 16) + (pairs >> 16);
}

FASTATTN_INLINE void store_bytes(char* to, I32 v) {
  for (int i = 0; i < kLanes<float>; ++i) to[i] = char(v[i]);
}
#endif

}  // namespace
}  // namespace fastattn
