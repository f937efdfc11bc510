// Linear maps in int8. tiles.h gives the format.
//
// One outlier makes a row's levels so coarse that its other elements vanish. Such a row gets a
// second, fine row of words: what the first rounding left over, in kFineLevels steps to the level.
#pragma once

#include "layers/linear.h"

namespace fastattn {
namespace {

// An outlier is more than this many times its row's mean magnitude. 40 would slow MiniLM by 12%.
constexpr float kOutlier = 80;
constexpr float kFineLevels = 254;

struct Int8Words {
  using Word = int32_t;
  using Sum = int32_t;
  static constexpr int kRows = kInt8LinearRows;

  int32_t* fine_sums;
  int64_t first_fine;

  FASTATTN_INLINE explicit Int8Words(const Strip& strip)
      : fine_sums(reinterpret_cast<int32_t*>(strip.spare)),
        first_fine(strip.op.fine_before[strip.begin]) {
    const LinearOperands& op = strip.op;
    const Word* const w =
        reinterpret_cast<const Word*>(op.weights) + strip.number * op.depth * kStripWidth;
    for (int64_t i = first_fine, end = op.fine_before[strip.end]; i < end; i += kRows) {
      with_constant<kRows>(end - i, [&](auto height) FASTATTN_LAMBDA {
        linear_tile<Int8Words, decltype(height)::value>(
            row<Word>(op.fine, i), pitch<Word>(op.fine), w, op.depth, false,
            fine_sums + (i - first_fine) * kStripWidth, uintptr_t(w), 0);
      });
    }
  }

  static FASTATTN_INLINE int64_t pass(int64_t depth) { return FloatWords::pass(depth); }
  static FASTATTN_INLINE I32 add(I32 x, I32 w, I32 sum) { return dot_bytes(x, w, sum); }

  template <class Lanes>
  FASTATTN_INLINE F32 value(const LinearOperands& op, I32 sum, int64_t row, int64_t channel,
                            int64_t place, Lanes lanes) const {
    const I32 weights = I32(lanes.load(reinterpret_cast<const float*>(op.channel_sums) + channel));
    const auto as_dot = [&](I32 x) FASTATTN_LAMBDA {
      return __builtin_convertvector(x - weights * kByteOffset, F32);
    };
    F32 dot = as_dot(sum);
    if (const int64_t fine = op.fine_before[row]; fine < op.fine_before[row + 1]) {
      dot = fma(as_dot(load(fine_sums + (fine - first_fine) * kStripWidth + place)),
                splat(1 / kFineLevels), dot);
    }
    const F32 shift = __builtin_convertvector(weights, F32) * op.ranges[2 * row + 1];
    return fma(dot, splat(op.ranges[2 * row]), shift) * lanes.load(op.channel_scales + channel);
  }
};

// Returns whether the row has an outlier, and so `fine` words.
inline bool quantize_row(int64_t dim, const float* x, char* words, char* fine, float* range) {
  F32 high = splat(x[0]), negated_low = -high, magnitudes{};
  Poison<float> poison;
  for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    const F32 v = lanes.keep(lanes.load(x + k), x[0]);
    high = max(v, high);
    negated_low = max(-v, negated_low);
    magnitudes += abs(lanes.load(x + k));
    poison.watch(v);
  });
  const float top = reduce<Max>(high)[0] / 2, bottom = -reduce<Max>(negated_low)[0] / 2;
  const float middle = top + bottom, step = (top - bottom) / 127;
  const float inverse = step > 0 ? 1 / step : 0;
  const bool has_outlier =
      reduce<Max>(max(high, negated_low))[0] / kOutlier > reduce<Sum>(magnitudes)[0] / dim;
  range[0] = step + poison.value();
  range[1] = middle;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
  constexpr float kRounder = 0x1.8p23f + kByteOffset;
  for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    const F32 level = at_most(127, max((lanes.load(x + k) - middle) * inverse, splat(-127.0f)));
    const F32 rounded = level + kRounder;
    prefetch(x + k, dim * sizeof(float), 1);  // the next row
    store_bytes(words + k, I32(rounded));
    if (has_outlier)
      store_bytes(fine + k,
                  I32(fma(level - (rounded - kRounder), splat(kFineLevels), splat(kRounder))));
  });
  return has_outlier;
}

void quantize_int8(const LinearOperands& op, int64_t dim, Rows x, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    op.fine_before[i + 1] = quantize_row(dim, row<float>(x, i), row<char>(op.x, i),
                                         row<char>(op.fine, i), op.ranges + 2 * i);
  }
}

}  // namespace
}  // namespace fastattn
