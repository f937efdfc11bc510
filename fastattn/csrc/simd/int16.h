// Rounding to int16, so that no sum of products can overflow.
//
// A row is scaled to a Euclidean norm just under 2^15. By Cauchy-Schwarz the dot product of two
// such rows, and every partial sum of it, is under 2^30, and an outlier costs nothing more. A
// longer row is summed in spans, and scaled by the largest of their norms.
#pragma once

#include "simd/walk.h"

namespace fastattn {
namespace {

constexpr float kLargestNorm = 32750;  // rounding adds at most sqrt(kInt16Span) / 2

// x = level * kUnit * scale. The unit keeps the scale near x's own size, where it cannot underflow.
constexpr float kUnit = 32 / kLargestNorm;

// The nearest integers to x * factor + offset, in the low 16 bits of each lane.
FASTATTN_INLINE I32 levels_of(F32 x, F32 factor, int offset = 0) {
  return I32(fma(x, factor, splat(0x1.8p23f + offset)));
}

FASTATTN_INLINE void store_halves(int16_t* to, I32 levels) {
  const Halves narrow = __builtin_convertvector(levels, Halves);
  __builtin_memcpy(to, &narrow, sizeof(narrow));
}

// Scales rows, one in each lane, by their norms. A row that is not finite gets a scale of NaN.
struct NormScaling {
  F32 factor, scale;

  // squared_norms(m, rescales) returns the squared norm of each row times m. At first m is 1. If a
  // square is near overflow or underflow, it is called again with an m that brings it into range.
  template <class SquaredNorms>
  FASTATTN_INLINE explicit NormScaling(SquaredNorms squared_norms) {
    const F32 one = splat(1.0f);
    F32 squares = squared_norms(one, Constant<false>{});
    const F32 m = squares < 0x1p-80f ? splat(0x1p70f) : squares > 0x1p120f ? splat(0x1p-70f) : one;
    if (reduce<Sum>(m == one ? F32{} : one)[0]) squares = squared_norms(m, Constant<true>{});
    const F32 norm = sqrt(max(splat(0x1p-84f), squares));
    factor = kLargestNorm / norm * m;
    scale = (norm / 32 + (norm - norm)) / m;
  }
};

// Rounds each row, padding it with zeros to a whole vector, and calls keep(i, its scale).
template <class Keep>
void round_rows(int64_t count, int64_t dim, Rows from, Rows to, Keep keep) {
  for (int64_t first = 0; first < count; first += kLanes<float>) {
    const int64_t rows = least(count - first, kLanes<float>);
    const NormScaling scaling([&](F32 m, auto) FASTATTN_LAMBDA {
      F32 largest{};
      for (int64_t span = 0; span < dim; span += kInt16Span) {
        F32 sums[kLanes<float>];
        for (int i = 0; i < kLanes<float>; ++i) {
          F32 sum = splat(i < rows ? 0.0f : 1.0f);
          const float* const x = row<float>(from, first + least(i, rows - 1)) + span;
          for_each_vector<float>(i < rows ? least(dim - span, kInt16Span) : 0,
                                 [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
                                   const F32 v = lanes.load(x + k) * m[i];
                                   sum = fma(v, v, sum);
                                 });
          sums[i] = sum;
        }
        largest = largest_or_nan(largest, reduce_each<Sum, kLanes<float>>(sums));
      }
      return largest;
    });
    for (int64_t i = 0; i < rows; ++i) {
      const float* const x = row<float>(from, first + i);
      int16_t* const levels = row<int16_t>(to, first + i);
      const F32 factor = splat(scaling.factor[i]);
      keep(first + i, scaling.scale[i]);
      for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
        store_halves(levels + k, levels_of(lanes.load(x + k), factor));
      });
    }
  }
}

}  // namespace
}  // namespace fastattn
