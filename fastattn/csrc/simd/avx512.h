// AVX-512 F, BW, DQ and VL, and VNNI for integers. baseline.h describes the names.
#pragma once

#include <immintrin.h>

#define FASTATTN_HAS_INT16
#define FASTATTN_HAS_INT8

namespace fastattn {
constexpr int kVectorBytes = 64;

// For 32 registers.
constexpr int kProductRows = 8;
constexpr int kFloatDecodeRows = 8, kDoubleDecodeRows = 4, kDecodeVectors = 4;
constexpr int kBandVectors = 6;
constexpr int kStripVectors = 4, kFloatLinearRows = 6, kInt8LinearRows = 6;
}  // namespace fastattn

#include "simd/types.h"

namespace fastattn {
namespace {

FASTATTN_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
FASTATTN_INLINE F64 fma(F64 a, F64 b, F64 c) { return _mm512_fmadd_pd(a, b, c); }
FASTATTN_INLINE F32 max(F32 a, F32 b) { return _mm512_maskz_max_ps(0xffff, a, b); }
FASTATTN_INLINE F64 max(F64 a, F64 b) { return _mm512_maskz_max_pd(0xff, a, b); }
FASTATTN_INLINE F32 sqrt(F32 x) { return _mm512_maskz_sqrt_ps(0xffff, x); }

template <class T>
struct Part {
  __mmask16 words;  // of four bytes

  FASTATTN_INLINE explicit Part(int64_t n) : words(__mmask16((1u << (n * sizeof(T) / 4)) - 1)) {}

  FASTATTN_INLINE Vec<T> load(const T* from) const {
    return Vec<T>(_mm512_maskz_loadu_ps(words, from));
  }

  FASTATTN_INLINE void store(T* to, Vec<T> v) const { _mm512_mask_storeu_ps(to, words, __m512(v)); }
};

// Two instructions split t = x log2(e) into floor and fraction and apply the floor, with infinities
// handled, and the tiles' floating-point mode flushes what is subnormal. The fit is on [0, 1].
template <>
FASTATTN_INLINE F32 exp<float>(F32 x) {
  constexpr float kTerms[] = {
      1, 0.693151295f, 0.240164444f, 0.0557999127f, 0.00901702978f, 0.00186713052f};
  const F32 t = x * 1.44269504f;
  const F32 f = _mm512_maskz_reduce_ps(0xffff, t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  F32 series = splat(kTerms[5]);
  FASTATTN_UNROLL
  for (int k = 4; k >= 0; --k) series = fma(series, f, splat(kTerms[k]));
  return _mm512_maskz_scalef_ps(0xffff, series, t);
}

FASTATTN_INLINE F32 from_float16(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(h)); }
FASTATTN_INLINE Halves to_float16(F32 x) { return Halves(_mm512_maskz_cvtps_ph(0xffff, x, 0)); }

constexpr int kByteOffset = 128;  // VNNI's first factor is unsigned

// In assembly, so that the rest of this target still runs on CPUs without VNNI.
FASTATTN_INLINE I32 dot_bytes(I32 a, I32 w, I32 sum) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(w));
  return sum;
}

FASTATTN_INLINE void store_bytes(char* to, I32 v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(v)));
}

FASTATTN_INLINE I32 dot_pairs(I32 a, I32 b, I32 sum) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

FASTATTN_INLINE I32 make_pairs(I32 low, I32 high) {
  return I32((Bits(low) & 0xffff) | Bits(high) << 16);
}

}  // namespace
}  // namespace fastattn
