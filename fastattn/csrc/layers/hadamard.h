// The rotation that int8 applies to both factors of a product before it rounds them.
//
// Each block of a row is multiplied by fixed signs, and then by an orthonormal Hadamard matrix. Dot
// products stay as they were, but an outlier is spread over its block, and the elements come out
// nearly Gaussian. A block has 128 elements, or 64 or 32 if the row is shorter, and a row shorter
// still is left alone. If the blocks do not fill the row, the last one ends where the row does, and
// overlaps the one before. Stored weights depend on all this, so it must never change.
#pragma once

#include "simd/walk.h"

namespace fastattn {
namespace {

template <int kSize>
struct Hadamard {
  static constexpr int kVectors = kSize / kLanes<float>;

  alignas(kVectorBytes) float signs[kSize];  // divided by sqrt(kSize)

  constexpr Hadamard() : signs() {
    constexpr uint64_t kNegative[] = {0x243f6a8885a308d3, 0x13198a2e03707344};  // pi's first bits
    const float size = kSize == 128 ? 0.0883883476f : kSize == 64 ? 0.125f : 0.176776695f;
    for (int k = 0; k < kSize; ++k) signs[k] = kNegative[k / 64] >> k % 64 & 1 ? -size : size;
  }

  // Butterflies (a, b) -> (a + b, a - b), from the nearest pairs to the farthest. The order is the
  // same for every width of vector, and so are the bits.
  template <int kStep = 1>
  static FASTATTN_INLINE void butterflies(F32* v) {
    FASTATTN_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (kStep < kLanes<float>) {
        const F32 sign = (kLaneNumbers<float> & kStep) != 0 ? splat(-1.0f) : splat(1.0f);
        v[i] = fma(v[i], sign, shuffle<Swap<kStep>>(v[i], v[i]));
      } else if (constexpr int kApart = kStep / kLanes<float>; !(i & kApart)) {
        const F32 a = v[i], b = v[i + kApart];
        v[i] = a + b, v[i + kApart] = a - b;
      }
    }
    if constexpr (2 * kStep < kSize) butterflies<2 * kStep>(v);
  }

  template <bool kInverse>
  FASTATTN_INLINE void apply(const float* from, float* to) const {
    F32 v[kVectors];
    FASTATTN_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      v[i] = load(from + i * kLanes<float>);
      if (!kInverse) v[i] *= load(signs + i * kLanes<float>);
    }
    butterflies(v);
    FASTATTN_UNROLL
    for (int i = 0; i < kVectors; ++i)
      store(to + i * kLanes<float>, kInverse ? v[i] * load(signs + i * kLanes<float>) : v[i]);
  }
};

template <int kSize>
constexpr Hadamard<kSize> kHadamard;

template <int kSize = 128>
void rotate_row(int64_t dim, const float* x, float* out) {
  if (dim < kSize) {
    if constexpr (kSize > 32) return rotate_row<kSize / 2>(dim, x, out);
    return void(__builtin_memcpy(out, x, dim * sizeof(float)));
  }
  const int64_t whole = dim / kSize * kSize;
  __builtin_memcpy(out + whole, x + whole, (dim - whole) * sizeof(float));
  for (int64_t k = 0; k < dim; k += kSize) {
    float* const block = out + least(k, dim - kSize);
    kHadamard<kSize>.template apply<false>(k < whole ? x + k : block, block);
  }
}

template <int kSize = 128>
void rotate_row_back(int64_t dim, float* x) {
  if (dim < kSize) {
    if constexpr (kSize > 32) rotate_row_back<kSize / 2>(dim, x);
    return;
  }
  for (int64_t k = (dim - 1) / kSize * kSize; k >= 0; k -= kSize) {
    float* const block = x + least(k, dim - kSize);
    kHadamard<kSize>.template apply<true>(block, block);
  }
}

}  // namespace
}  // namespace fastattn
