// NEON, which every aarch64 CPU has, with int8 dot products where it has those too. baseline.h
// describes the names. There is no int16: its widening products are no wider than float32's.
#pragma once

#include <arm_neon.h>

#define FASTATTN_HAS_INT8

namespace fastattn {
constexpr int kVectorBytes = 16;

// For 32 registers. A float that multiplies a vector takes a lane of one, and needs no broadcast.
constexpr int kProductRows = 8;
constexpr int kFloatDecodeRows = 4, kDoubleDecodeRows = 2, kDecodeVectors = 4;
constexpr int kBandVectors = 4;
constexpr int kStripVectors = 4, kFloatLinearRows = 5, kInt8LinearRows = 5;
}  // namespace fastattn

#include "simd/part_by_lanes.h"

namespace fastattn {
namespace {

FASTATTN_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
FASTATTN_INLINE F64 fma(F64 a, F64 b, F64 c) { return vfmaq_f64(c, a, b); }

// fmax would pass a NaN in a, and fmaxnm would drop one in b.
FASTATTN_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
FASTATTN_INLINE F64 max(F64 a, F64 b) { return a > b ? a : b; }

FASTATTN_INLINE F32 from_bytes(const char* from) {
  uint32_t word;
  __builtin_memcpy(&word, from, sizeof(word));
  return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word)))));
}

FASTATTN_INLINE F32 from_bfloat16(Halves h) { return F32(vshll_n_u16(h, 16)); }
FASTATTN_INLINE F32 from_float16(Halves h) { return vcvt_f32_f16(vreinterpret_f16_u16(h)); }
FASTATTN_INLINE Halves to_float16(F32 x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

constexpr int kByteOffset = 0;

// sdot by its encoding, so that the rest of this target still runs on CPUs without dot products.
// Assemblers agree on no directive that would permit the one instruction.
FASTATTN_INLINE I32 dot_bytes(I32 a, I32 w, I32 sum) {
#ifdef __ARM_FEATURE_DOTPROD
  sum = vdotq_s32(sum, int8x16_t(a), int8x16_t(w));
#else
  __asm__(
      ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,"
      "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
      ".set .Lnumber_v\\n, \\n\n"
      ".endr\n"
      ".inst 0x4e809400 | .Lnumber_%0 | (.Lnumber_%1 << 5) | (.Lnumber_%2 << 16)"
      : "+w"(sum)
      : "w"(a), "w"(w));
#endif
  return sum;
}

FASTATTN_INLINE void store_group(char* to, const I32* v) {
  for (int half = 0; half < 2; ++half, v += 4) {
    const int16x8_t low = vuzp1q_s16(int16x8_t(v[0]), int16x8_t(v[1]));
    const int16x8_t high = vuzp1q_s16(int16x8_t(v[2]), int16x8_t(v[3]));
    store(reinterpret_cast<int32_t*>(to) + 4 * half,
          I32(vuzp1q_s8(int8x16_t(low), int8x16_t(high))));
  }
}

}  // namespace
}  // namespace fastattn
