// The weighted sums of row-shifted attention. tiles.h gives the formula.
#pragma once

#include "band/logits.h"

namespace fastattn {
namespace {

// For each head, a register tile of kSteps x kVectors weighted sums, `width` columns in all.
// Each step adds its own taps in order and no others, so the tile's shape changes no bits and
// spreads no NaN. There are at least kSteps - 1 taps.
template <class T, int kSteps, int kVectors>
__attribute__((noinline)) void weighted_sum_tiles(const Patch patch, int64_t step, int64_t column,
                                                  int64_t width, T alpha, const Scales scales,
                                                  const Window b, const Grid out, bool accumulate) {
  // Of several vectors, the last moves back to end with the row, and so needs no mask.
  const auto lanes = [&] {
    if constexpr (kVectors == 1) {
      return Part<T>(width);
    } else {
      return Whole<T>{};
    }
  }();
  const int64_t last = kVectors == 1 ? 0 : width - kLanes<T>;
  const auto place = [&](int v) FASTATTN_LAMBDA { return v + 1 < kVectors ? v * kLanes<T> : last; };
  Fetcher fetch{*patch.ahead};
  for (int64_t head = 0; head < patch.heads; ++head) {
    Vec<T> sums[kSteps][kVectors] = {};
    const int64_t in_b = in_register(head * b.head + column * int64_t(sizeof(T)));
    const char* scale = scales.data + step * (scales.step + scales.position) + head * scales.head;
    char** at = b.at + step;
    const auto add = [&](int begin_step, int end_step) FASTATTN_LAMBDA {
      fetch(lines_in(kVectors));
      if (__builtin_expect(*at != nullptr, 1)) {
        const T* const from = reinterpret_cast<const T*>(*at + in_b);
        Vec<T> x[kVectors];
        FASTATTN_UNROLL
        for (int v = 0; v < kVectors; ++v) x[v] = in_register(lanes.load(from + place(v)));
        FASTATTN_UNROLL
        for (int s = begin_step; s < end_step; ++s) {
          const Vec<T> factor = splat(*reinterpret_cast<const T*>(scale + s * scales.step));
          FASTATTN_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[s][v] = fma(factor, x[v], sums[s][v]);
        }
      }
      at = in_register(at + 1), scale = in_register(scale + scales.position);
    };
    // The steps join one by one, share the middle of the window, and leave one by one.
    FASTATTN_UNROLL
    for (int s = 1; s < kSteps; ++s) add(0, s);
    while (at < b.at + step + patch.taps) add(0, kSteps);
    FASTATTN_UNROLL
    for (int s = 1; s < kSteps; ++s) add(s, kSteps);

    char* to = reinterpret_cast<char*>(row<T>(out, step, head) + column);
    FASTATTN_UNROLL
    for (int s = 0; s < kSteps; ++s, to = in_register(to + out.step)) {
      T* const y = reinterpret_cast<T*>(to);
      if (__builtin_expect(accumulate || alpha != 1, 0)) {
        FASTATTN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Vec<T> before = accumulate ? lanes.load(y + place(v)) : Vec<T>{};
          sums[s][v] = fma(sums[s][v], splat(alpha), before);
        }
      }
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) lanes.store(y + place(v), sums[s][v]);
    }
  }
}

template <class T>
void weighted_sum(Patch patch, int64_t dim, double alpha, Scales scales, Window b, Grid out,
                  bool accumulate) {
  // The vectors are shared out evenly. The last tile is the widest, so it has room to move back.
  int64_t left = ceil_div(dim, kLanes<T>), column = 0;
  for (int64_t tiles = ceil_div(left, kBandVectors); tiles; --tiles) {
    const int64_t vectors = left / tiles, width = least(dim - column, vectors * kLanes<T>);
    with_constant<kBandVectors>(vectors, [&](auto constant) FASTATTN_LAMBDA {
      constexpr int kVectors = decltype(constant)::value;
      // The tallest tile that the registers hold, then shorter ones for the steps that remain.
      int64_t step = 0;
      const auto fill = [&](auto steps) FASTATTN_LAMBDA {
        constexpr int kSteps = decltype(steps)::value;
        if constexpr (kSteps * kVectors <= 4 * kBandVectors) {
          for (; step + kSteps <= patch.steps && patch.taps >= kSteps - 1; step += kSteps) {
            weighted_sum_tiles<T, kSteps, kVectors>(patch, step, column, width, alpha, scales, b,
                                                    out, accumulate);
          }
        }
      };
      fill(Constant<8>{});
      fill(Constant<4>{});
      fill(Constant<1>{});
    });
    column += width, left -= vectors;
  }
}

}  // namespace
}  // namespace fastattn
