// Softmax along contiguous rows.
#pragma once

#include "simd/exp.h"
#include "simd/walk.h"

namespace fastattn {
namespace {

// Softmax of each run of kRun lanes, with the bits that it would have as a row of its own.
template <class T, int kRun>
FASTATTN_INLINE Vec<T> softmax_runs(Vec<T> x) {
  const Vec<T> e = exp<T>(x - reduce_runs<Max, kRun>(max(x, splat(kLowest<T>))));
  return e * normalizer<T>(reduce_runs<Sum, kRun>(e));
}

// The maximum of x in every lane, ignoring NaN, and at least kLowest.
template <class T>
FASTATTN_INLINE Vec<T> row_max(const T* x, int64_t n) {
  Vec<T> even = splat(kLowest<T>), odd = even;
  int64_t done = 0;
  for (; done + 2 * kLanes<T> <= n; done += 2 * kLanes<T>) {
    even = max(load(x + done), even);
    odd = max(load(x + done + kLanes<T>), odd);
  }
  for_each_vector<T>(n - done, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    even = max(lanes.keep(lanes.load(x + done + k), kLowest<T>), even);
  });
  return reduce<Max>(max(even, odd));
}

// out = exp(x - peak). Returns the total in every lane.
template <class T>
FASTATTN_INLINE Vec<T> row_exp(const T* x, int64_t n, Vec<T> peak, T* out) {
  Vec<T> total{};
  for_each_vector<T>(n, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    prefetch(x + k, n * sizeof(T), 1);  // the next row is likely to follow this one
    prefetch(out + k, n * sizeof(T), 1);
    const Vec<T> e = lanes.keep(exp<T>(lanes.load(x + k) - peak), 0);
    lanes.store(out + k, e);
    total += e;
  });
  return reduce<Sum>(total);
}

template <class T>
FASTATTN_INLINE void row_scale(T* x, int64_t n, Vec<T> factor) {
  for_each_vector<T>(n, [&](int64_t k, auto lanes)
                            FASTATTN_LAMBDA { lanes.store(x + k, lanes.load(x + k) * factor); });
}

// dot(a, b) in every lane.
template <class T>
FASTATTN_INLINE Vec<T> row_dot(const T* a, const T* b, int64_t n) {
  Vec<T> total{};
  for_each_vector<T>(n, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    total = fma(lanes.load(a + k), lanes.load(b + k), total);
  });
  return reduce<Sum>(total);
}

// out = y * (grad - mean), the gradient of a softmax y when mean = dot(grad, y).
template <class T>
FASTATTN_INLINE void row_softmax_gradient(const T* grad, const T* y, int64_t n, Vec<T> mean,
                                          T* out) {
  for_each_vector<T>(n, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    lanes.store(out + k, lanes.load(y + k) * (lanes.load(grad + k) - mean));
  });
}

}  // namespace
}  // namespace fastattn
