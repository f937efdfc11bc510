// Layer normalisation, and its form without the mean.
#pragma once

#include "simd/walk.h"

namespace fastattn {
namespace {

// One float cannot hold a large mean as precisely as the deviations need. So it is subtracted in
// two parts: a rough mean, and then the small mean of what is left.
void layer_norm(int64_t rows, int64_t dim, double eps, bool centers, Rows source,
                const float* gamma, const float* beta, Rows target) {
  for (int64_t i = 0; i < rows; ++i) {
    const float* const x = row<float>(source, i);
    float* const out = row<float>(target, i);
    const auto mean_of = [&](auto term) FASTATTN_LAMBDA {
      F32 sums[2] = {};
      int64_t done = 0;
      for (; done + 2 * kLanes<float> <= dim; done += 2 * kLanes<float>) {
        for (int v = 0; v < 2; ++v) sums[v] += term(load(x + done + v * kLanes<float>));
      }
      for_each_vector<float>(dim - done, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
        sums[0] += lanes.keep(term(lanes.load(x + done + k)), 0);
      });
      return reduce<Sum>(sums[0] + sums[1])[0] / float(dim);
    };
    const float rough = centers ? mean_of([](F32 v) FASTATTN_LAMBDA { return v; }) : 0;
    const float rest = centers ? mean_of([&](F32 v) FASTATTN_LAMBDA { return v - rough; }) : 0;
    const auto deviation = [&](F32 v) FASTATTN_LAMBDA { return v - rough - rest; };
    const float variance =
        mean_of([&](F32 v) FASTATTN_LAMBDA { return deviation(v) * deviation(v); });
    const float scale = float(1 / __builtin_sqrt(variance + eps));
    for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      prefetch(x + k, 2 * source.stride, 1);
      const F32 shift = beta ? lanes.load(beta + k) : F32{};
      lanes.store(out + k, fma(deviation(lanes.load(x + k)) * scale, lanes.load(gamma + k), shift));
    });
  }
}

}  // namespace
}  // namespace fastattn
