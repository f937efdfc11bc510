// The portable target: 128-bit vectors, which the compiler maps to SSE2 or NEON.
//
// Each target header defines the same few names:
//   kVectorBytes, kRegisters
//   fma(a, b, c)     a * b + c, rounded once where the hardware can
//   max(a, b)        a > b ? a : b, so a NaN passes only in b
//   Part<T>(n)       loads and stores of the first n lanes, which touch no memory past them;
//                    the other lanes load as 0
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace fastattn {
constexpr int kVectorBytes = 16;
#if defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
}  // namespace fastattn

#include "simd/types.h"

namespace fastattn {
namespace {

#if defined(__aarch64__)
FASTATTN_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
FASTATTN_INLINE F64 fma(F64 a, F64 b, F64 c) { return vfmaq_f64(c, a, b); }
#else
FASTATTN_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }
FASTATTN_INLINE F64 fma(F64 a, F64 b, F64 c) { return a * b + c; }
#endif

#if defined(__x86_64__)
FASTATTN_INLINE F32 max(F32 a, F32 b) { return _mm_max_ps(a, b); }
FASTATTN_INLINE F64 max(F64 a, F64 b) { return _mm_max_pd(a, b); }
#else
FASTATTN_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
FASTATTN_INLINE F64 max(F64 a, F64 b) { return a > b ? a : b; }
#endif

template <class T>
struct Part {
  int count;

  FASTATTN_INLINE explicit Part(int64_t n) : count(int(n)) {}

  FASTATTN_INLINE Vec<T> load(const T* from) const {
    if (count == kLanes<T>) return fastattn::load(from);
    Vec<T> v{};
    FASTATTN_UNROLL
    for (int i = 0; i < kLanes<T> - 1; ++i) {
      if (i < count) v[i] = from[i];
    }
    return v;
  }

  FASTATTN_INLINE void store(T* to, Vec<T> v) const {
    if (count == kLanes<T>) return fastattn::store(to, v);
    FASTATTN_UNROLL
    for (int i = 0; i < kLanes<T> - 1; ++i) {
      if (i < count) to[i] = v[i];
    }
  }
};

}  // namespace
}  // namespace fastattn
