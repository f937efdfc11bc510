// The portable target: 128-bit vectors, which the compiler maps to whatever the CPU has.
//
// Each target's header defines the same names. The sizes of its register tiles:
//   kProductRows        attention's products, which are two vectors wide
//   k*DecodeRows        the most rows for which decoding beats a panel
//   kDecodeVectors      of values, against four rows of weights
//   kBandVectors        a band's weighted sums, at four steps tall
//   kStripVectors       a linear layer's width, by kFloatLinearRows
// and its operations:
//   fma(a, b, c)        a * b + c, rounded once where the hardware can
//   max(a, b)           a > b ? a : b, so a NaN passes only in b
//   Part<T>(n)          loads and stores of the first n lanes, which touch no memory past them;
//                       the other lanes load as 0
//   from_bytes(p)       a vector of floats from as many unsigned bytes
//   from_bfloat16(h)
//   from_float16(h)     and to_float16(x), which rounds to nearest even
// It may specialise exp<T>. Where int16 beats float32, it defines FASTATTN_HAS_INT16 and:
//   dot_pairs(a, b, s)  adds to each 32-bit lane the dot product of its two int16 of a and b
//   make_pairs(a, b)    joins the low 16 bits of each lane of a, and above them those of b
//   sqrt(x)
//   kLeastRounded*      the smallest attention that gains by integers
// Where int8 beats float32, it defines FASTATTN_HAS_INT8, kInt8LinearRows and:
//   dot_bytes(a, b, s)  adds to each 32-bit lane the dot product of its four bytes of a and b
//   kByteOffset         128 if the bytes of a are unsigned, and 0 if they are signed like b's
//   store_group(to, v)  stores the lanes of some vectors as 32 bytes
// If it has no such product, it defines FASTATTN_NARROW_SUMS and, in place of dot_bytes:
//   dot_byte_pairs(a, b, s)  does the same for 16-bit lanes. A pair saturates, and a sum wraps
//   add_halves(v)       adds the two int16 of each 32-bit lane
// If it has both widths, and dot_bytes with an unsigned a, it defines FASTATTN_HAS_UINT8 and:
//   store_bytes(to, v)  stores the low byte of each lane
//   make_quads(a, b, c, d)  joins the low bytes of each lane, with a's lowest
// A target that defines FASTATTN_ONLY_INTEGERS has the float tiles of the one before it in the
// registry.
#pragma once

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace fastattn {
constexpr int kVectorBytes = 16;

constexpr int kFloatDecodeRows = 4, kDoubleDecodeRows = 2, kFloatLinearRows = 6;
constexpr int kProductRows = 6, kDecodeVectors = 2, kBandVectors = 2;
constexpr int kStripVectors = 2;
constexpr int kLeastRoundedRows = 128, kLeastRoundedKeys = 160, kLeastRoundedDim = 64;
}  // namespace fastattn

#include "simd/part_by_lanes.h"

namespace fastattn {
namespace {

FASTATTN_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }
FASTATTN_INLINE F64 fma(F64 a, F64 b, F64 c) { return a * b + c; }

#if defined(__x86_64__)
FASTATTN_INLINE F32 max(F32 a, F32 b) { return _mm_max_ps(a, b); }
FASTATTN_INLINE F64 max(F64 a, F64 b) { return _mm_max_pd(a, b); }
#else
FASTATTN_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
FASTATTN_INLINE F64 max(F64 a, F64 b) { return a > b ? a : b; }
#endif

FASTATTN_INLINE F32 from_bytes(const char* from) {
  uint32_t word;
  __builtin_memcpy(&word, from, sizeof(word));
  const I32 bytes = I32(Bits{word, word >> 8, word >> 16, word >> 24} & 0xff);
  return __builtin_convertvector(bytes, F32);
}

FASTATTN_INLINE F32 from_bfloat16(Halves h) { return F32(__builtin_convertvector(h, Bits) << 16); }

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

#if defined(__x86_64__)
#define FASTATTN_HAS_INT16

FASTATTN_INLINE F32 sqrt(F32 x) { return _mm_sqrt_ps(x); }

FASTATTN_INLINE I32 dot_pairs(I32 a, I32 b, I32 sum) {
  return in_register(I32(Bits(sum) + Bits(_mm_madd_epi16(__m128i(a), __m128i(b)))));
}

FASTATTN_INLINE I32 make_pairs(I32 low, I32 high) {
  return I32((Bits(low) & 0xffff) | Bits(high) << 16);
}
#endif

}  // namespace
}  // namespace fastattn
