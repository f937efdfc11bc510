// The rotation that int8 applies to both factors of a product before it rounds them.
//
// Each block of a row is multiplied by fixed signs, and then by an orthonormal Hadamard matrix. The
// blocks of each span are then mixed by another. Dot products stay as they were, but an outlier is
// spread over its span, and the elements come out nearly Gaussian.
//
// A block has 128, 64 or 32 elements, and a span 8, 4 or 2 blocks of 128: in each case the most
// that the row has room for, if any. Where they do not fill the row, the last one ends with the
// row, and overlaps the one before. Stored weights depend on all this, so it must never change.
#pragma once

#include "simd/walk.h"

namespace fastattn {
namespace {

constexpr int kLargestBlock = 128;

// +1 or -1, by the top bit of a linear congruential generator.
struct Signs {
  float at[2 * kLargestBlock];

  constexpr Signs() : at() {
    uint32_t state = 0;
    for (float& sign : at) sign = (state = state * 1664525 + 1013904223) >> 31 ? -1 : 1;
  }
};
constexpr Signs kSigns;

template <int kSize>
struct Hadamard {
  static constexpr int kVectors = kSize / kLanes<float>;
  static constexpr float kNormaliser = kSize == 128  ? 0.0883883476f
                                       : kSize == 64 ? 0.125f
                                                     : 0.176776695f;  // 1 / sqrt(kSize)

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

  // Each block has other signs, or a constant row would err in the same way in all of them.
  template <bool kInverse>
  static FASTATTN_INLINE void apply(int64_t block, const float* from, float* to) {
    const float* const signs = kSigns.at + block * 16 % kLargestBlock;
    F32 v[kVectors];
    FASTATTN_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      v[i] = load(from + i * kLanes<float>);
      if (!kInverse) v[i] *= load(signs + i * kLanes<float>) * kNormaliser;
    }
    butterflies(v);
    FASTATTN_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (kInverse) v[i] *= load(signs + i * kLanes<float>) * kNormaliser;
      store(to + i * kLanes<float>, v[i]);
    }
  }
};

// Butterflies across kBlocks blocks, for each place in them. This is its own inverse.
template <int kBlocks>
FASTATTN_INLINE void mix_blocks(float* x) {
  constexpr float kInverseRoot = kBlocks == 8 ? 0.353553391f : kBlocks == 4 ? 0.5f : 0.707106781f;
  for (int k = 0; k < kLargestBlock; k += kLanes<float>) {
    F32 v[kBlocks];
    FASTATTN_UNROLL
    for (int i = 0; i < kBlocks; ++i) v[i] = load(x + i * kLargestBlock + k) * kInverseRoot;
    Hadamard<kBlocks * kLanes<float>>::template butterflies<kLanes<float>>(v);
    FASTATTN_UNROLL
    for (int i = 0; i < kBlocks; ++i) store(x + i * kLargestBlock + k, v[i]);
  }
}

template <bool kInverse, int kBlocks = 8>
void mix_spans(int64_t dim, float* x) {
  constexpr int64_t kSpan = kBlocks * kLargestBlock;
  if constexpr (kBlocks > 2) {
    if (dim < kSpan) return mix_spans<kInverse, kBlocks / 2>(dim, x);
  }
  const int64_t spans = dim < kSpan ? 0 : ceil_div(dim, kSpan);
  for (int64_t i = 0; i < spans; ++i)
    mix_blocks<kBlocks>(x + least((kInverse ? spans - 1 - i : i) * kSpan, dim - kSpan));
}

template <int kSize = kLargestBlock>
void rotate_row(int64_t dim, const float* x, float* out) {
  if (dim < kSize) {
    if constexpr (kSize > 32) return rotate_row<kSize / 2>(dim, x, out);
    return void(__builtin_memcpy(out, x, dim * sizeof(float)));
  }
  const int64_t whole = dim / kSize * kSize;
  __builtin_memcpy(out + whole, x + whole, (dim - whole) * sizeof(float));
  for (int64_t k = 0; k < dim; k += kSize) {
    float* const block = out + least(k, dim - kSize);
    Hadamard<kSize>::template apply<false>(k / kSize, k < whole ? x + k : block, block);
  }
  mix_spans<false>(dim, out);
}

template <int kSize = kLargestBlock>
void rotate_row_back(int64_t dim, float* x) {
  if (dim < kSize) {
    if constexpr (kSize > 32) rotate_row_back<kSize / 2>(dim, x);
    return;
  }
  mix_spans<true>(dim, x);
  for (int64_t k = (dim - 1) / kSize * kSize; k >= 0; k -= kSize) {
    float* const block = x + least(k, dim - kSize);
    Hadamard<kSize>::template apply<true>(k / kSize, block, block);
  }
}

}  // namespace
}  // namespace fastattn
