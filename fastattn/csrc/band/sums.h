// The weighted sums of row-shifted attention. tiles.h gives the formula.
#pragma once

#include "band/logits.h"

namespace fastattn {
namespace {

// For each head, a register tile of kSteps x kVectors weighted sums, whose last vector is `tail`.
// Each step adds its own taps in order and no others, so the tile's shape changes no bits and
// spreads no NaN. There are at least kSteps - 1 taps.
template <class T, int kSteps, int kVectors>
__attribute__((noinline)) void weighted_sum_tiles(const Patch patch, int64_t step, int64_t column,
                                                  int64_t width, T alpha, const Scales scales,
                                                  const Window b, const Grid out, bool accumulate) {
  const Part<T> tail((width - 1) % kLanes<T> + 1);
  const auto read = [&](const T* from, int v) FASTATTN_LAMBDA {
    return v + 1 < kVectors ? load(from + v * kLanes<T>) : tail.load(from + v * kLanes<T>);
  };
  const int64_t end = step + patch.taps;  // of the first step's taps
  const int64_t shared_begin = most(b.begin, step + kSteps - 1), shared_end = least(b.end, end);
  Fetcher fetch{*patch.ahead};
  for (int64_t head = 0; head < patch.heads; ++head) {
    Vec<T> sums[kSteps][kVectors] = {};
    const auto add = [&](int64_t u, int begin_step, int end_step) FASTATTN_LAMBDA {
      fetch(lines_in(kVectors));
      Vec<T> x[kVectors];
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) x[v] = in_register(read(row<T>(b, u, head) + column, v));
      const char* const scale =
          scales.data + step * scales.step + head * scales.head + u * scales.position;
      FASTATTN_UNROLL
      for (int s = begin_step; s < end_step; ++s) {
        const Vec<T> factor = splat(*reinterpret_cast<const T*>(scale + s * scales.step));
        FASTATTN_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[s][v] = fma(factor, x[v], sums[s][v]);
      }
    };
    const auto exists = [&](int64_t u) FASTATTN_LAMBDA { return b.begin <= u && u < b.end; };
    // The steps join one by one, share the middle of the window, and leave one by one.
    FASTATTN_UNROLL
    for (int s = 1; s < kSteps; ++s) {
      if (exists(step + s - 1)) add(step + s - 1, 0, s);
    }
    for (int64_t u = shared_begin; u < shared_end; ++u) add(u, 0, kSteps);
    FASTATTN_UNROLL
    for (int s = 1; s < kSteps; ++s) {
      if (exists(end + s - 1)) add(end + s - 1, s, kSteps);
    }
    FASTATTN_UNROLL
    for (int s = 0; s < kSteps; ++s) {
      T* y = row<T>(out, step + s, head) + column;
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec<T> sum = fma(sums[s][v], splat(alpha), accumulate ? read(y, v) : Vec<T>{});
        v + 1 < kVectors ? store(y + v * kLanes<T>, sum) : tail.store(y + v * kLanes<T>, sum);
      }
    }
  }
}

template <class T>
void weighted_sum(Patch patch, int64_t dim, double alpha, Scales scales, Window b, Grid out,
                  bool accumulate) {
  for (int64_t column = 0; column < dim; column += kBandVectors * kLanes<T>) {
    const int64_t width = least(dim - column, kBandVectors * kLanes<T>);
    with_constant<kBandVectors>(ceil_div(width, kLanes<T>), [&](auto vectors) FASTATTN_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      const auto tiles = [&](auto steps, int64_t step) FASTATTN_LAMBDA {
        weighted_sum_tiles<T, decltype(steps)::value, kVectors>(patch, step, column, width, alpha,
                                                                scales, b, out, accumulate);
      };
      // The tallest tile that the registers hold, then shorter ones for the steps that remain.
      int64_t step = 0;
      const auto fill = [&](auto steps) FASTATTN_LAMBDA {
        if constexpr (steps.value * kVectors <= 4 * kBandVectors) {
          for (; step + steps.value <= patch.steps && patch.taps >= steps.value - 1;
               step += steps.value)
            tiles(steps, step);
        }
      };
      fill(Constant<8>{});
      fill(Constant<4>{});
      fill(Constant<1>{});
    });
  }
}

}  // namespace
}  // namespace fastattn
