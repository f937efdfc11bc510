// Conversions between float32 and the two 16-bit formats, rounding to nearest even.
#pragma once

#include "simd/types.h"

namespace fastattn {
namespace {

using Halves = VectorOf<uint16_t, kVectorBytes / 2>::Type;  // as many as F32 has lanes
using Bits = Vec<uint32_t>;

#if defined(FASTATTN_AVX512)
FASTATTN_INLINE F32 from_float16(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(h)); }
FASTATTN_INLINE Halves to_float16(F32 x) { return Halves(_mm512_maskz_cvtps_ph(0xffff, x, 0)); }
#elif defined(FASTATTN_AVX2)
FASTATTN_INLINE F32 from_float16(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
FASTATTN_INLINE Halves to_float16(F32 x) { return Halves(_mm256_cvtps_ph(x, 0)); }
#else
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
#endif

FASTATTN_INLINE F32 from_bfloat16(Halves h) { return F32(__builtin_convertvector(h, Bits) << 16); }

FASTATTN_INLINE Halves to_bfloat16(F32 x) {
  const Bits rounded = Bits(x) + 0x7fff + (Bits(x) >> 16 & 1);
  return __builtin_convertvector((x == x ? rounded : Bits(x) | 0x00400000) >> 16, Halves);
}

}  // namespace
}  // namespace fastattn
