// AVX-512 F, BW, DQ and VL. baseline.h describes the names.
#pragma once

#include <immintrin.h>

#define FASTATTN_AVX512

namespace fastattn {
constexpr int kVectorBytes = 64;
constexpr int kRegisters = 32;
}  // namespace fastattn

#include "simd/types.h"

namespace fastattn {
namespace {

FASTATTN_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
FASTATTN_INLINE F64 fma(F64 a, F64 b, F64 c) { return _mm512_fmadd_pd(a, b, c); }
FASTATTN_INLINE F32 max(F32 a, F32 b) { return _mm512_maskz_max_ps(0xffff, a, b); }
FASTATTN_INLINE F64 max(F64 a, F64 b) { return _mm512_maskz_max_pd(0xff, a, b); }

template <class T>
struct Part {
  __mmask16 words;  // of four bytes

  FASTATTN_INLINE explicit Part(int64_t n) : words(__mmask16((1u << (n * sizeof(T) / 4)) - 1)) {}

  FASTATTN_INLINE Vec<T> load(const T* from) const {
    return Vec<T>(_mm512_maskz_loadu_ps(words, from));
  }

  FASTATTN_INLINE void store(T* to, Vec<T> v) const { _mm512_mask_storeu_ps(to, words, __m512(v)); }
};

}  // namespace
}  // namespace fastattn
