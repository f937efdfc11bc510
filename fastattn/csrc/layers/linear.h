// The product with packed weights. A strip of them waits in L2 while rows of x, read where they
// lie, pass over it. Each output is summed in order of depth, so its bits depend on no other row.
#pragma once

#include "layers/activation.h"
#include "simd/walk.h"

namespace fastattn {
namespace {

constexpr int kStripWidth = kStripVectors * kLanes<float>;
static_assert(64 % kStripWidth == 0, "WIDEST_STRIP in layers/linear.py must be whole strips");
constexpr int64_t kDeepestPass = 256;  // short sums are accurate, and start prefetching soon

// How an arithmetic multiplies words, and turns their sums into floats. See also int16.h, int8.h.
struct FloatWords {
  using Word = float;
  using Sum = float;
  static constexpr int kRows = kFloatLinearRows;

  static FASTATTN_INLINE int64_t pass(int64_t depth) {
    return ceil_div(depth, ceil_div(depth, kDeepestPass));
  }
  static FASTATTN_INLINE F32 add(Word x, F32 w, F32 sum) { return fma(splat(x), w, sum); }
};

template <class Words>
constexpr bool kIsInteger = true;
template <>
constexpr bool kIsInteger<FloatWords> = false;

// Where a tile prefetches the next weights, and how far it moves on for each vector that it reads.
struct Ahead {
  uintptr_t at;
  int64_t pace;

  // A row or two have no arithmetic to hide prefetching behind, and leave it to the hardware.
  template <int kRows>
  FASTATTN_INLINE void step() {
    if (kRows > 2) prefetch(reinterpret_cast<void*>(at), 0, kStripVectors * kVectorBytes);
    at = in_register(int64_t(at + kStripVectors * pace));
  }
};

// Multiplies `depth` words of kRows rows of x, from word `first`, by w. Unless `first` is 0, it
// adds to the sums that are there.
template <int kRows, class Words, class Word = typename Words::Word,
          class Sum = typename Words::Sum>
__attribute__((noinline)) void linear_tile(Words, Rows rows, int64_t first, const Word* w,
                                           int64_t depth, Sum* sums, Ahead ahead) {
  const Word* const x = row<Word>(rows, 0) + first;
  const int64_t x_pitch = pitch<Word>(rows);
  Vec<Word> tile[kRows][kStripVectors] = {};
  for (int64_t k = 0; k < depth; ++k, w += kStripWidth) {
    Vec<Word> weights[kStripVectors];
    FASTATTN_UNROLL
    for (int v = 0; v < kStripVectors; ++v) weights[v] = load(w + v * kLanes<float>);
    ahead.step<kRows>();
    FASTATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FASTATTN_UNROLL
      for (int v = 0; v < kStripVectors; ++v)
        tile[i][v] = Words::add(x[i * x_pitch + k], weights[v], tile[i][v]);
    }
  }
  FASTATTN_UNROLL
  for (int i = 0; i < kRows; ++i) {
    FASTATTN_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      Sum* const sum = sums + i * kStripWidth + v * kLanes<float>;
      const Vec<Sum> part = __builtin_convertvector(tile[i][v], Vec<Sum>);
      store(sum, first ? part + load(sum) : part);
    }
  }
}

// The epilogue, while a tile's sums are in L1: bias, activation, gate and residual.
template <class Words>
void finish_rows(const LinearOperands& given, int64_t strip, int64_t first, int64_t rows,
                 const typename Words::Sum* sums) {
  const LinearOperands op = given;
  const int64_t width = op.gated ? kStripWidth / 2 : kStripWidth;
  const int64_t column = strip * width, count = least(width, op.columns - column);
  // Gives the function from a row to its outputs at k, in one half of a gated strip or in the
  // whole.
  const auto affine = [&](int64_t k, int half, auto lanes) FASTATTN_LAMBDA {
    const int64_t channel = half * op.columns + column + k;
    const F32 bias = op.bias ? lanes.load(op.bias + channel) : splat(-0.0f);
    F32 scales = kIsInteger<Words> ? lanes.load(op.channel_scales + channel) : splat(1.0f);
    if (op.gains) scales *= lanes.load(op.gains + channel);
    return [&op, first, bias, scales, at = sums + half * width + k](int64_t i) FASTATTN_LAMBDA {
      if constexpr (kIsInteger<Words>) {
        return Words::value(load(at + i * kStripWidth), op.row_scales[first + i], scales) + bias;
      } else {
        return fma(load(at + i * kStripWidth), scales, bias);
      }
    };
  };
  const auto joined = [&](bool is_first, int64_t i, int64_t k, auto lanes, F32 y) FASTATTN_LAMBDA {
    if (!op.residual.data || is_first != (op.join == kAddFirst)) return y;
    const F32 residual = lanes.load(row<float>(op.residual, first + i) + column + k);
    return op.join == kMultiply ? y * residual : y + residual;
  };
  const auto put = [&](int64_t i, int64_t k, auto lanes, F32 y) FASTATTN_LAMBDA {
    lanes.store(row<float>(op.out, first + i) + column + k, joined(false, i, k, lanes, y));
  };
  const bool is_affine = op.activation == kIdentity && !op.gated;
  const int64_t pitch = ceil_div(count, kLanes<float>) * kLanes<float>;
  alignas(kVectorBytes) float results[Words::kRows * kStripWidth];
  for_each_vector<float>(count, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    const auto output = affine(k, 0, lanes);
    for (int64_t i = 0; i < rows; ++i) {
      const F32 y = joined(true, i, k, lanes, output(i));
      is_affine ? put(i, k, lanes, y) : store(results + i * pitch + k, y);
    }
  });
  if (is_affine) return;
  activate(op.activation, results, rows * pitch);
  for_each_vector<float>(count, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    const auto gate = affine(k, op.gated, lanes);
    for (int64_t i = 0; i < rows; ++i) {
      const F32 y = load(results + i * pitch + k);
      put(i, k, lanes, op.gated ? y * gate(i) : y);
    }
  });
}

template <class Words>
void linear_strip(const LinearOperands& op, int64_t strip, int64_t begin, int64_t end,
                  char* scratch) {
  using Word = typename Words::Word;
  using Sum = typename Words::Sum;
  const int64_t tiles = ceil_div(end - begin, Words::kRows);
  const int64_t pass = Words::pass(op.depth);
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
      Sum* const sums =
          reinterpret_cast<Sum*>(scratch) + (op.depth > pass ? i - begin : 0) * kStripWidth;
      for (int64_t r = i; is_last && r < i + rows; ++r) {
        prefetch(row<char>(op.out, r), strip * out_bytes, out_bytes);
        if (op.residual.data) prefetch(row<char>(op.residual, r), strip * out_bytes, out_bytes);
      }
      with_constant<Words::kRows>(rows, [&](auto height) FASTATTN_LAMBDA {
        linear_tile<decltype(height)::value>(Words{}, {row<char>(op.x, i), op.x.stride}, k, w,
                                             depth, sums, {ahead, pace});
      });
      if (is_last) finish_rows<Words>(op, strip, i, rows, sums);
      if (tile * pace < kVectorBytes - pace) ahead += depth * kStripVectors * pace;
      i += rows;
    }
  }
}

}  // namespace
}  // namespace fastattn
