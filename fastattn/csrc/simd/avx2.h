// AVX2 with FMA and F16C. baseline.h describes the names.
#pragma once

#include <immintrin.h>

#define FASTATTN_AVX2

namespace fastattn {
constexpr int kVectorBytes = 32;
constexpr int kRegisters = 16;
}  // namespace fastattn

#include "simd/types.h"

namespace fastattn {
namespace {

FASTATTN_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
FASTATTN_INLINE F64 fma(F64 a, F64 b, F64 c) { return _mm256_fmadd_pd(a, b, c); }
FASTATTN_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
FASTATTN_INLINE F64 max(F64 a, F64 b) { return _mm256_max_pd(a, b); }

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

}  // namespace
}  // namespace fastattn
