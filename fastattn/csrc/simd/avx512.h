// AVX-512 F, BW, DQ and VL. One build has the float tiles, and integer tiles that need nothing
// more. The other has only integer tiles, which need VNNI. baseline.h describes the names.
#pragma once

#include <immintrin.h>

#define FASTATTN_HAS_INT16
#define FASTATTN_HAS_INT8
#if defined(FASTATTN_VNNI)
#define FASTATTN_HAS_UINT8
#define FASTATTN_ONLY_INTEGERS
#endif

namespace fastattn {
constexpr int kVectorBytes = 64;

// For 32 registers.
constexpr int kProductRows = 8;
constexpr int kFloatDecodeRows = 8, kDoubleDecodeRows = 4, kDecodeVectors = 4;
constexpr int kBandVectors = 6;
constexpr int kStripVectors = 4, kFloatLinearRows = 6, kInt8LinearRows = 6;
#if defined(FASTATTN_VNNI)
constexpr int kLeastRoundedRows = 64, kLeastRoundedKeys = 96, kLeastRoundedDim = 32;
#else
constexpr int kLeastRoundedRows = 128, kLeastRoundedKeys = 160, kLeastRoundedDim = 64;
#endif
}  // namespace fastattn

#include "simd/types.h"
#if !defined(FASTATTN_VNNI)
#include "simd/without_vnni.h"
#endif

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

// exp(x) = 2^floor(t) * 2^f, where t = x log2(e) and f is its fraction. `terms` fit 2^f on [0, 1].
// reduce gives f and scalef applies the floor; both handle infinities. The tiles' floating-point
// mode flushes subnormal results to zero.
template <int kCount>
FASTATTN_INLINE F32 exp_by(const float (&terms)[kCount], F32 x) {
  const F32 t = x * 1.44269504f;
  const F32 f = _mm512_maskz_reduce_ps(0xffff, t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  F32 series = splat(terms[kCount - 1]);
  FASTATTN_UNROLL
  for (int k = kCount - 2; k >= 0; --k) series = fma(series, f, splat(terms[k]));
  return _mm512_maskz_scalef_ps(0xffff, series, t);
}

template <>
FASTATTN_INLINE F32 exp<float, kFull>(F32 x) {
  return exp_by({1.0f, 0.693151295f, 0.240164444f, 0.0557999127f, 0.00901702978f, 0.00186713052f},
                x);
}

template <>
FASTATTN_INLINE F32 exp<float, kRough>(F32 x) {
  return exp_by({1.0f, 0.695116783f, 0.227644985f, 0.0770670526f}, x);
}

FASTATTN_INLINE F32 from_bytes(const char* from) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return __builtin_convertvector(I32(_mm512_maskz_cvtepu8_epi32(0xffff, bytes)), F32);
}

FASTATTN_INLINE F32 from_bfloat16(Halves h) {
  return F32(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(h))) << 16);
}
FASTATTN_INLINE F32 from_float16(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(h)); }
FASTATTN_INLINE Halves to_float16(F32 x) { return Halves(_mm512_maskz_cvtps_ph(0xffff, x, 0)); }

constexpr int kByteOffset = 128;

#if defined(FASTATTN_VNNI) && defined(FASTATTN_EMULATE_VNNI)  // for the sanitizers, on any AVX-512
inline I32 dot_pairs(I32 a, I32 b, I32 sum) {
  return I32(Bits(sum) + Bits(_mm512_madd_epi16(__m512i(a), __m512i(b))));
}

inline I32 dot_bytes(I32 a, I32 w, I32 sum) {
  const __m512i x = __m512i(a), y = __m512i(w);
  sum = dot_pairs(a & 0xff00ff, I32(_mm512_srai_epi16(_mm512_slli_epi16(y, 8), 8)), sum);
  return dot_pairs(I32(_mm512_srli_epi16(x, 8)), I32(_mm512_srai_epi16(y, 8)), sum);
}
#elif defined(FASTATTN_VNNI)
FASTATTN_INLINE I32 dot_pairs(I32 a, I32 b, I32 sum) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

FASTATTN_INLINE I32 dot_bytes(I32 a, I32 w, I32 sum) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(w));
  return sum;
}
#endif

FASTATTN_INLINE void store_bytes(char* to, I32 v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(v)));
}

FASTATTN_INLINE void store_group(char* to, const I32* v) {
  store_bytes(to, v[0]);
  store_bytes(to + kLanes<float>, v[1]);
}

// Replaces kCount bytes of each lane, from byte kAt, with the lowest of x's.
template <int kAt, int kCount>
FASTATTN_INLINE I32 insert_bytes(I32 word, I32 x) {
  constexpr __mmask64 kBytes = 0x1111111111111111 * uint64_t(((1 << kCount) - 1) << kAt);
  const __m512i moved =
      _mm512_set4_epi32(0x0d0c << 8 * kAt, 0x0908 << 8 * kAt, 0x0504 << 8 * kAt, 0x0100 << 8 * kAt);
  return I32(_mm512_mask_shuffle_epi8(__m512i(word), kBytes, __m512i(x), moved));
}

FASTATTN_INLINE I32 make_pairs(I32 low, I32 high) { return insert_bytes<2, 2>(low, high); }

FASTATTN_INLINE I32 make_quads(I32 a, I32 b, I32 c, I32 d) {
  return make_pairs(insert_bytes<1, 1>(a, b), insert_bytes<1, 1>(c, d));
}

}  // namespace
}  // namespace fastattn
