// AVX2 with FMA and F16C. baseline.h describes the names.
#pragma once

#include <immintrin.h>

#define FASTATTN_HAS_INT16
#define FASTATTN_HAS_INT8

namespace fastattn {
constexpr int kVectorBytes = 32;

// For 16 registers.
constexpr int kProductRows = 6;
constexpr int kFloatDecodeRows = 4, kDoubleDecodeRows = 4, kDecodeVectors = 2;
constexpr int kBandVectors = 3;
constexpr int kStripVectors = 2, kFloatLinearRows = 6;
}  // namespace fastattn

#include "simd/types.h"

namespace fastattn {
namespace {

FASTATTN_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
FASTATTN_INLINE F64 fma(F64 a, F64 b, F64 c) { return _mm256_fmadd_pd(a, b, c); }
FASTATTN_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
FASTATTN_INLINE F64 max(F64 a, F64 b) { return _mm256_max_pd(a, b); }
FASTATTN_INLINE F32 sqrt(F32 x) { return _mm256_sqrt_ps(x); }

template <class T>
struct Part {
  int words;  // of four bytes
  __m256i mask;

  FASTATTN_INLINE explicit Part(int64_t n)
      : words(int(n * sizeof(T) / 4)), mask(__m256i(Ints<float>{0, 1, 2, 3, 4, 5, 6, 7} < words)) {}

  FASTATTN_INLINE Vec<T> load(const T* from) const {
    return Vec<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
  }

  // In halving steps, because AMD microcodes the masked store.
  FASTATTN_INLINE void store(T* to, Vec<T> v) const {
    if (words == 8) return fastattn::store(to, v);
    float* at = reinterpret_cast<float*>(to);
    __m128 rest = _mm256_castps256_ps128(__m256(v));
    if (words & 4) {
      _mm_storeu_ps(at, rest);
      rest = _mm256_extractf128_ps(__m256(v), 1);
      at += 4;
    }
    if (words & 2) {
      _mm_storel_epi64(reinterpret_cast<__m128i*>(at), __m128i(rest));
      rest = _mm_movehl_ps(rest, rest);
      at += 2;
    }
    if (words & 1) _mm_store_ss(at, rest);
  }
};

FASTATTN_INLINE F32 from_bytes(const char* from) {
  return _mm256_cvtepi32_ps(
      _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

FASTATTN_INLINE F32 from_bfloat16(Halves h) {
  return F32(Bits(_mm256_cvtepu16_epi32(__m128i(h))) << 16);
}
FASTATTN_INLINE F32 from_float16(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
FASTATTN_INLINE Halves to_float16(F32 x) { return Halves(_mm256_cvtps_ph(x, 0)); }

FASTATTN_INLINE I32 make_pairs(I32 low, I32 high) {
  return I32(_mm256_blend_epi16(__m256i(low), _mm256_slli_epi32(__m256i(high), 16), 0xaa));
}

constexpr int kInt8LinearRows = 6;
constexpr int kByteOffset = 128;

FASTATTN_INLINE void store_group(char* to, const I32* v) {
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(v[0]), __m256i(v[1])),
                                           _mm256_packs_epi32(__m256i(v[2]), __m256i(v[3])));
  const I32 order = {0, 4, 1, 5, 2, 6, 3, 7};
  store(reinterpret_cast<int32_t*>(to), I32(_mm256_permutevar8x32_epi32(bytes, __m256i(order))));
}

#if !defined(FASTATTN_HAS_UINT8)  // avxvnni.h has products of its own
constexpr int kLeastRoundedRows = 128, kLeastRoundedKeys = 160, kLeastRoundedDim = 64;
#endif

}  // namespace
}  // namespace fastattn

#if !defined(FASTATTN_HAS_UINT8)
#include "simd/without_vnni.h"
#endif
