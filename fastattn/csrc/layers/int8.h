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

// Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23f + kByteOffset;

// A Quad is four levels of x, in the form that dot_bytes takes. QuadWriter makes a row of them from
// levels + kRounder, and `restore` turns that row's sums of products into those of the levels.
#if defined(FASTATTN_SPLITS_SIGNS)
// Where x < 0, x w = |x| ~w + |x|. Flipping w's bits is cheaper than negating it, which would take
// a multiplier's turn. The total of those |x| follows the row's last Quad.
struct Quad {
  int32_t magnitudes, signs;

  FASTATTN_INLINE I32 dot(I32 w, I32 sum) const {
    return dot_bytes(splat(magnitudes), w ^ signs, sum);
  }
  static FASTATTN_INLINE I32 restore(I32 sum, I32, const Quad* end) {
    return sum + end->magnitudes;
  }
};

struct QuadWriter {
  Quad* row;
  I32 negatives{};

  FASTATTN_INLINE void put(int64_t k, F32 rounded) {
    const I32 levels = I32(Bits(rounded) - Bits(splat(kRounder)));
    store_split(reinterpret_cast<char*>(row + k / 4), levels);
    negatives -= levels < 0 ? levels : I32{};
  }
  FASTATTN_INLINE void end(int64_t depth) const {
    int32_t total = 0;
    for (int i = 0; i < kLanes<float>; ++i) total += negatives[i];
    row[depth].magnitudes = total;
  }
};
#else
struct Quad {
  int32_t bytes;

  FASTATTN_INLINE I32 dot(I32 w, I32 sum) const { return dot_bytes(splat(bytes), w, sum); }
  static FASTATTN_INLINE I32 restore(I32 sum, I32 channel_sums, const Quad*) {
    return sum - channel_sums * kByteOffset;
  }
};

struct QuadWriter {
  Quad* row;

  FASTATTN_INLINE void put(int64_t k, F32 rounded) const {
    store_bytes(reinterpret_cast<char*>(row) + k, I32(rounded));
  }
  FASTATTN_INLINE void end(int64_t) const {}
};
#endif

struct Int8Words {
  using Word = int32_t;
  using Factor = Quad;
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
            row<Quad>(op.fine, i), pitch<Quad>(op.fine), w, op.depth, false,
            fine_sums + (i - first_fine) * kStripWidth, uintptr_t(w), 0);
      });
    }
  }

  static FASTATTN_INLINE int64_t pass(int64_t depth) { return FloatWords::pass(depth); }
  static FASTATTN_INLINE I32 add(const Quad& x, I32 w, I32 sum) { return x.dot(w, sum); }

  template <class Lanes>
  FASTATTN_INLINE F32 value(const LinearOperands& op, I32 sum, int64_t row, int64_t channel,
                            int64_t place, Lanes lanes) const {
    const I32 weights = I32(lanes.load(reinterpret_cast<const float*>(op.channel_sums) + channel));
    const auto as_dot = [&](I32 sums, Rows x, int64_t i) FASTATTN_LAMBDA {
      const Quad* const end = fastattn::row<Quad>(x, i) + op.depth;
      return __builtin_convertvector(Quad::restore(sums, weights, end), F32);
    };
    F32 dot = as_dot(sum, op.x, row);
    if (const int64_t fine = op.fine_before[row]; fine < op.fine_before[row + 1]) {
      const I32 sums = load(fine_sums + (fine - first_fine) * kStripWidth + place);
      dot = fma(as_dot(sums, op.fine, fine), splat(1 / kFineLevels), dot);
    }
    const F32 shift = __builtin_convertvector(weights, F32) * op.ranges[2 * row + 1];
    return fma(dot, splat(op.ranges[2 * row]), shift) * lanes.load(op.channel_scales + channel);
  }
};

// Returns whether the row has an outlier, and so `fine` words.
inline bool quantize_row(int64_t dim, const float* x, QuadWriter words, QuadWriter fine,
                         float* range) {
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
  for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    const F32 scaled = lanes.keep((lanes.load(x + k) - middle) * inverse, 0);
    const F32 level = at_most(127, max(scaled, splat(-127.0f)));
    const F32 rounded = level + kRounder;
    prefetch(x + k, dim * sizeof(float), 1);  // the next row
    words.put(k, rounded);
    if (has_outlier)
      fine.put(k, fma(level - (rounded - kRounder), splat(kFineLevels), splat(kRounder)));
  });
  words.end(ceil_div(dim, 4));
  if (has_outlier) fine.end(ceil_div(dim, 4));
  return has_outlier;
}

void quantize_int8(const LinearOperands& op, int64_t dim, Rows x, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    op.fine_before[i + 1] = quantize_row(dim, row<float>(x, i), {row<Quad>(op.x, i)},
                                         {row<Quad>(op.fine, i)}, op.ranges + 2 * i);
  }
}

}  // namespace
}  // namespace fastattn
