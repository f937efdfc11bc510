// The product with packed weights. A strip of them waits in L2 while rows of x, read where they
// lie, pass over it. Each output is summed in order of depth, so its bits depend on no other row.
#pragma once

#include "layers/activation.h"
#include "simd/walk.h"

namespace fastattn {
namespace {

constexpr int kStripWidth = kStripVectors * kLanes<float>;
static_assert(64 % kStripWidth == 0, "WIDEST_STRIP in _blocks/linear.py must be whole strips");
constexpr int64_t kDeepestPass = 256;  // short sums are accurate, and start prefetching soon

struct FloatWords {
  using Word = float;
  static constexpr int kRows = kFloatLinearRows;

  static FASTATTN_INLINE F32 add(F32 x, F32 w, F32 sum) { return fma(x, w, sum); }

  template <class Lanes>
  static FASTATTN_INLINE F32 value(const LinearOperands&, F32 sum, int64_t, int64_t, Lanes) {
    return sum;
  }
};

struct Int8Words {
  using Word = int32_t;
  static constexpr int kRows = kInt8LinearRows;

  static FASTATTN_INLINE I32 add(I32 x, I32 w, I32 sum) { return dot_bytes(x, w, sum); }

  template <class Lanes>
  static FASTATTN_INLINE F32 value(const LinearOperands& op, I32 sum, int64_t row, int64_t channel,
                                   Lanes lanes) {
    const I32 weights = I32(lanes.load(reinterpret_cast<const float*>(op.channel_sums) + channel));
    const F32 dot = __builtin_convertvector(sum - weights * kByteOffset, F32);
    const F32 shift = __builtin_convertvector(weights, F32) * op.ranges[2 * row + 1];
    return fma(dot, splat(op.ranges[2 * row]), shift) * lanes.load(op.channel_scales + channel);
  }
};

// sums (+)= x w, for a register tile of kRows rows. Meanwhile it prefetches from `ahead`, moving
// on by `pace` bytes for each vector that it reads.
template <class Words, int kRows, class Word = typename Words::Word>
__attribute__((noinline)) void linear_tile(const Word* x, int64_t x_pitch, const Word* w,
                                           int64_t depth, bool accumulate, Word* sums,
                                           uintptr_t ahead, int64_t pace) {
  Vec<Word> tile[kRows][kStripVectors] = {};
  for (int64_t k = 0; k < depth; ++k, w += kStripWidth, ahead += kStripVectors * pace) {
    Vec<Word> weights[kStripVectors];
    FASTATTN_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      weights[v] = load(w + v * kLanes<float>);
    }
    // A row or two have no arithmetic to hide prefetching behind, and leave it to the hardware.
    if (kRows > 2) prefetch(reinterpret_cast<void*>(ahead), 0, sizeof(weights));
    FASTATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec<Word> factor = splat(x[i * x_pitch + k]);
      FASTATTN_UNROLL
      for (int v = 0; v < kStripVectors; ++v)
        tile[i][v] = Words::add(factor, weights[v], tile[i][v]);
    }
  }
  FASTATTN_UNROLL
  for (int i = 0; i < kRows; ++i) {
    FASTATTN_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      Word* const sum = sums + i * kStripWidth + v * kLanes<float>;
      store(sum, accumulate ? tile[i][v] + load(sum) : tile[i][v]);
    }
  }
}

// The epilogue, while a tile's sums are in L1: bias, activation, gate and residual.
template <class Words>
void finish_rows(const LinearOperands& given, int64_t strip, int64_t first, int64_t rows,
                 const typename Words::Word* sums) {
  const LinearOperands op = given;
  const int64_t width = op.gated ? kStripWidth / 2 : kStripWidth;
  const int64_t column = strip * width, count = least(width, op.columns - column);
  const auto affine = [&](int64_t i, int64_t k, int half, auto lanes) FASTATTN_LAMBDA {
    const int64_t channel = half * op.columns + column + k;
    const auto sum = load(sums + i * kStripWidth + half * width + k);
    const F32 y = Words::value(op, sum, first + i, channel, lanes);
    return op.bias ? y + lanes.load(op.bias + channel) : y;
  };
  const int64_t pitch = ceil_div(count, kLanes<float>) * kLanes<float>;
  alignas(kVectorBytes) float results[Words::kRows * kStripWidth];
  for_each_vector<float>(count, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    for (int64_t i = 0; i < rows; ++i) store(results + i * pitch + k, affine(i, k, 0, lanes));
  });
  activate(op.activation, results, rows * pitch);
  for (int64_t i = 0; i < rows; ++i) {
    for_each_vector<float>(count, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      F32 y = load(results + i * pitch + k);
      if (op.gated) y *= affine(i, k, 1, lanes);
      if (op.residual.data) y += lanes.load(row<float>(op.residual, first + i) + column + k);
      lanes.store(row<float>(op.out, first + i) + column + k, y);
    });
  }
}

template <class Words>
void linear_strip(const LinearOperands& op, int64_t strip, int64_t begin, int64_t end,
                  char* scratch) {
  using Word = typename Words::Word;
  const int64_t tiles = ceil_div(end - begin, Words::kRows);
  const int64_t pass = ceil_div(op.depth, ceil_div(op.depth, kDeepestPass));
  const int64_t out_bytes = (op.gated ? kStripWidth / 2 : kStripWidth) * sizeof(float);
  // The tiles share out the prefetching of the next pass's weights, which follow these in memory.
  const int64_t pace = ceil_div(kVectorBytes, tiles);
  for (int64_t k = 0; k < op.depth; k += pass) {
    const int64_t depth = least(pass, op.depth - k);
    const bool is_last = k + depth == op.depth;
    const Word* const w =
        reinterpret_cast<const Word*>(op.weights) + (strip * op.depth + k) * kStripWidth;
    uintptr_t ahead = uintptr_t(w + depth * kStripWidth);
    for (int64_t tile = 0, i = begin; tile < tiles; ++tile) {
      const int64_t rows = ceil_div(end - i, tiles - tile);  // even, so that none is very short
      Word* const sums =
          reinterpret_cast<Word*>(scratch) + (op.depth > pass ? i - begin : 0) * kStripWidth;
      for (int64_t r = i; is_last && r < i + rows; ++r) {
        prefetch(row<char>(op.out, r), strip * out_bytes, out_bytes);
        if (op.residual.data) prefetch(row<char>(op.residual, r), strip * out_bytes, out_bytes);
      }
      with_constant<Words::kRows>(rows, [&](auto height) FASTATTN_LAMBDA {
        linear_tile<Words, decltype(height)::value>(row<Word>(op.x, i) + k, pitch<Word>(op.x), w,
                                                    depth, k > 0, sums, ahead, pace);
      });
      if (is_last) finish_rows<Words>(op, strip, i, rows, sums);
      if (tile * pace < kVectorBytes - pace) ahead += depth * kStripVectors * pace;
      i += rows;
    }
  }
}

}  // namespace
}  // namespace fastattn
