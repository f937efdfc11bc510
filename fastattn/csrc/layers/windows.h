// A convolution is a linear layer over windows. tiles.h describes them.
#pragma once

#include "layers/linear.h"

namespace fastattn {
namespace {

// Calls visit(tap, count, their channels) for the taps of one window, with null for those in the
// padding. If `joins`, taps that are adjacent in memory come together.
template <class Visit>
FASTATTN_INLINE void for_each_tap(const Windows& windows, int64_t number, bool joins, Visit visit) {
  const Axis &down = windows.axes[0], &across = windows.axes[1];
  const int64_t line = number / across.count, image = line / down.count;
  const int64_t top = line % down.count * down.step - down.padding;
  const int64_t left = number % across.count * across.step - across.padding;
  const int64_t run = joins && left >= 0 && left + across.taps <= across.size ? across.taps : 1;
  for (int64_t i = 0, y = top; i < down.taps; ++i, y += down.dilation) {
    for (int64_t j = 0, x = left; j < across.taps; j += run, x += across.dilation) {
      const bool is_inside =
          uint64_t(y) < uint64_t(down.size) && uint64_t(x) < uint64_t(across.size);
      const int64_t at = image * windows.image_stride + y * down.stride + x * across.stride;
      visit(i * across.taps + j, run,
            is_inside ? reinterpret_cast<const float*>(windows.x + at) : nullptr);
    }
  }
}

void gather_windows(const Windows& given, int64_t first, int64_t count, Rows to) {
  const Windows windows = given;
  const Axis& across = windows.axes[1];
  const bool joins = across.dilation == 1 && across.stride == windows.channels * 4;
  for (int64_t i = 0; i < count; ++i) {
    for_each_tap(
        windows, first + i, joins, [&](int64_t tap, int64_t taps, const float* x) FASTATTN_LAMBDA {
          float* const out = row<float>(to, i) + tap * windows.channels;
          for_each_vector<float>(taps * windows.channels, [&](int64_t k,
                                                              auto lanes) FASTATTN_LAMBDA {
            store(out + k, x ? lanes.load(x + k) : F32{});  // the next tap overwrites any excess
          });
        });
  }
}

// Each channel is a group, so a strip's weights for a tap meet the same channels of x, lane by
// lane.
void depthwise_strip(const LinearOperands& op, const Windows& given, int64_t strip, int64_t first,
                     int64_t count) {
  const Windows windows = given;
  const int64_t column = strip * kStripWidth, width = least(kStripWidth, op.columns - column);
  const float* const weights = reinterpret_cast<const float*>(op.weights) + column * op.depth;
  alignas(kVectorBytes) float sums[FloatWords::kRows * kStripWidth];
  const auto add_taps = [&](int64_t i, int64_t k, auto lanes, auto vectors) FASTATTN_LAMBDA {
    F32 sum[vectors.value] = {};
    for_each_tap(windows, first + i, false,
                 [&](int64_t tap, int64_t, const float* x) FASTATTN_LAMBDA {
                   FASTATTN_UNROLL
                   for (int v = 0; v < vectors.value; ++v) {
                     const int64_t at = k + v * kLanes<float>;
                     const F32 input = x ? lanes.load(x + column + at) : F32{};
                     sum[v] = fma(input, load(weights + tap * kStripWidth + at), sum[v]);
                   }
                 });
    __builtin_memcpy(sums + i % FloatWords::kRows * kStripWidth + k, sum, sizeof(sum));
  };
  for (int64_t begin = 0; begin < count; begin += FloatWords::kRows) {
    const int64_t rows = least(FloatWords::kRows, count - begin);
    for (int64_t i = begin; i < begin + rows; ++i) {
      if (width == kStripWidth) {
        add_taps(i, 0, Whole<float>{}, Constant<kStripVectors>{});
        continue;
      }
      for_each_vector<float>(width, [&](int64_t k, auto lanes)
                                        FASTATTN_LAMBDA { add_taps(i, k, lanes, Constant<1>{}); });
    }
    finish_rows<FloatWords>(op, strip, begin, rows, sums);
  }
}

}  // namespace
}  // namespace fastattn
