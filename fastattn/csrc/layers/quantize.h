// Rounding activations to int8. tiles.h gives the format.
#pragma once

#include "layers/activation.h"
#include "simd/walk.h"

namespace fastattn {
namespace {

void quantize_row(int64_t dim, const float* x, char* words, float* range) {
  F32 high = splat(x[0]), negated_low = -high;
  Poison<float> poison;
  for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    const F32 v = lanes.keep(lanes.load(x + k), x[0]);
    high = max(v, high);
    negated_low = max(-v, negated_low);
    poison.watch(v);
  });
  const float top = reduce<Max>(high)[0] / 2, bottom = -reduce<Max>(negated_low)[0] / 2;
  const float middle = top + bottom, step = (top - bottom) / 127;
  const float inverse = step > 0 ? 1 / step : 0;
  range[0] = step + poison.value();
  range[1] = middle;
  for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    const F32 level = at_most(127, max((lanes.load(x + k) - middle) * inverse, splat(-127.0f)));
    prefetch(x + k, dim * sizeof(float), 1);  // the next row
    // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
    store_bytes(words + k, I32(level + (0x1.8p23f + kByteOffset)));
  });
}

}  // namespace
}  // namespace fastattn
