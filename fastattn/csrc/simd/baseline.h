// The portable target: 128-bit vectors, which the compiler maps to SSE2 or NEON.
//
// Each target's header defines the same names. The sizes of its register tiles:
//   kProductRows        attention's products, which are two vectors wide
//   k*DecodeRows        the most rows for which decoding beats a panel
//   kDecodeVectors      of values, against four rows of weights
//   kBandVectors        a band's weighted sums, which are kBandSteps tall
//   kStripVectors       a linear map's width, by k*LinearRows
// and its operations:
//   fma(a, b, c)        a * b + c, rounded once where the hardware can
//   max(a, b)           a > b ? a : b, so a NaN passes only in b
//   Part<T>(n)          loads and stores of the first n lanes, which touch no memory past them;
//                       the other lanes load as 0
//   from_float16(h)     and to_float16(x), which rounds to nearest even
//   dot_bytes(a, w, s)  adds to each 32-bit lane the dot product of its four bytes of a and w. Both
//                       lie in -127..127, so no intermediate sum can saturate
//   kByteOffset         what dot_bytes needs added to each byte of a
//   store_bytes(to, v)  stores the low byte of each lane
// It may also specialise exp<T>.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace fastattn {
constexpr int kVectorBytes = 16;

constexpr int kFloatDecodeRows = 4, kDoubleDecodeRows = 2, kFloatLinearRows = 6;
#if defined(__aarch64__)  // 32 registers
constexpr int kProductRows = 8, kDecodeVectors = 4, kBandVectors = 6;
constexpr int kStripVectors = 4, kInt8LinearRows = 6;
#else
constexpr int kProductRows = 6, kDecodeVectors = 2, kBandVectors = 2;
constexpr int kStripVectors = 2, kInt8LinearRows = 4;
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

constexpr uint32_t kExponentGap = (127 - 15) << 23;

FASTATTN_INLINE F32 from_float16(Halves h) {
  const Bits wide = __builtin_convertvector(h, Bits), size = wide & 0x7fff;
  const Bits normal = (size << 13) + kExponentGap;
  const Bits subnormal = Bits(__builtin_convertvector(Ints<float>(size), F32) * 0x1p-24f);
  const Bits magnitude = size < 0x0400 ? subnormal : size < 0x7c00 ? normal : normal + kExponentGap;
  return F32(magnitude | (wide & 0x8000) << 16);
}

FASTATTN_INLINE Halves to_float16(F32 x) {
  const Bits size = Bits(x) & 0x7fffffff;
  const Bits normal = (size - kExponentGap + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits subnormal = Bits(F32(size) + 0.5f) & 0x7ff;  // 0.5 has an ulp of 2^-24
  const Bits beyond = 0x7c00 | (Bits(x != x) & 0x0200);
  const Bits magnitude = F32(size) < 0x1p-14f ? subnormal : F32(size) < 0x1p16f ? normal : beyond;
  return __builtin_convertvector(magnitude | (Bits(x) >> 16 & 0x8000), Halves);
}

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

}  // namespace
}  // namespace fastattn
