// The steps around a convolution that run down the columns of a matrix, which are its channels.
#pragma once

#include "layers/activation.h"
#include "simd/walk.h"

namespace fastattn {
namespace {

void transpose_rows(int64_t rows, int64_t dim, Rows x, Rows out) {
  for (int64_t first = 0; first < rows; first += kLanes<float>) {
    const Tail<float> height(least(kLanes<float>, rows - first));
    for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      F32 square[kLanes<float>];
      FASTATTN_UNROLL
      for (int i = 0; i < kLanes<float>; ++i)
        square[i] = lanes.load(row<float>(x, least(first + i, rows - 1)) + k);
      transpose(square);
      FASTATTN_UNROLL
      for (int i = 0; i < kLanes<float>; ++i) {
        if (i < lanes.size) height.store(row<float>(out, k + i) + first, square[i]);
      }
    });
  }
}

void column_moments(int64_t rows, int64_t dim, Rows x, float* means, float* variances) {
  for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    const auto mean_of = [&](auto term) FASTATTN_LAMBDA {
      F32 sum{};
      for (int64_t i = 0; i < rows; ++i) sum += term(lanes.load(row<float>(x, i) + k));
      return sum / float(rows);
    };
    const F32 mean = mean_of([](F32 v) FASTATTN_LAMBDA { return v; });
    lanes.store(means + k, mean);
    lanes.store(variances + k,
                mean_of([&](F32 v) FASTATTN_LAMBDA { return (v - mean) * (v - mean); }));
  });
}

void scale_columns(int64_t rows, int64_t dim, Rows x, const float* gains, const float* shifts,
                   Activation activation, float* scratch) {
  for (int64_t i = 0; i < rows; ++i) {
    float* const y = row<float>(x, i);
    for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      store(scratch + k, fma(lanes.load(y + k), lanes.load(gains + k), lanes.load(shifts + k)));
    });
    activate(activation, scratch, dim);
    __builtin_memcpy(y, scratch, dim * sizeof(float));
  }
}

}  // namespace
}  // namespace fastattn
