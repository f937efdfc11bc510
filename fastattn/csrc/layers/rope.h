// Rotary position encoding.
#pragma once

#include "simd/walk.h"

namespace fastattn {
namespace {

void rotate(int64_t rows, int64_t half, const float* table, Rows heads) {
  for (int64_t i = 0; i < rows; ++i) {
    float* const x = row<float>(heads, i);
    for_each_vector<float>(half, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      const F32 cos = lanes.load(table + k), sin = lanes.load(table + half + k);
      const F32 a = lanes.load(x + k), b = lanes.load(x + half + k);
      lanes.store(x + k, fma(a, cos, -b * sin));
      lanes.store(x + half + k, fma(b, cos, a * sin));
    });
  }
}

}  // namespace
}  // namespace fastattn
