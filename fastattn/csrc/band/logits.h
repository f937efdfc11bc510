// Row-shifted attention's rows, and its passes over the logits. tiles.h gives their formulas.
#pragma once

#include "band/tiles.h"
#include "simd/softmax.h"

namespace fastattn {
namespace {

template <class T>
FASTATTN_INLINE T* row(const Grid& grid, int64_t step, int64_t head) {
  return reinterpret_cast<T*>(grid.data + step * grid.step + head * grid.head);
}

template <class T>
FASTATTN_INLINE const T* row(const Window& window, int64_t position, int64_t head) {
  return reinterpret_cast<const T*>(window.at[position] + head * window.head);
}

template <class T>
void band_softmax(Patch patch, Grid x) {
  const int64_t rows = patch.steps * patch.heads;
  Fetcher fetch{*patch.ahead};
  const auto run = [&](int64_t vectors) FASTATTN_LAMBDA {
    for (int64_t first = 0; first < rows; first += kLanes<T>) {
      const auto at = [&](int64_t i, int64_t v)
                          FASTATTN_LAMBDA { return row<T>(x, 0, first + i) + v * kLanes<T>; };
      const int64_t count = least(kLanes<T>, rows - first);
      const auto read = [&](int64_t i, int64_t v) FASTATTN_LAMBDA {
        return keep_first(patch.taps - v * kLanes<T>, load(at(i, v)), -kInfinity<T>);
      };
      const auto write = [&](int64_t i, int64_t v, Vec<T> y)
                             FASTATTN_LAMBDA { store(at(i, v), y); };
      T factors[kLanes<T>];
      store(factors, exp_short_rows<T>(count, vectors, read, write));
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t v = 0; v < vectors; ++v) fetch(1), write(i, v, load(at(i, v)) * factors[i]);
      }
    }
  };
  const int64_t vectors = ceil_div(patch.taps, kLanes<T>);
  vectors == 1 ? run(1) : vectors == 2 ? run(2) : run(vectors);  // the first two unroll
}

template <class T>
void band_softmax_backward(Patch patch, Grid weights, Grid grads) {
  Fetcher fetch{*patch.ahead};
  for (int64_t step = 0; step < patch.steps; ++step) {
    for (int64_t head = 0; head < patch.heads; ++head) {
      const T* y = row<T>(weights, step, head);
      T* grad = row<T>(grads, step, head);
      fetch(1);
      row_softmax_gradient(grad, y, patch.taps, row_dot(grad, y, patch.taps), grad);
    }
  }
}

template <class T>
void copy_taps(Patch patch, Grid from, Grid to, bool accumulate) {
  for_each_vector<T>(patch.taps, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    for (int64_t step = 0; step < patch.steps; ++step) {
      for (int64_t head = 0; head < patch.heads; ++head) {
        const T* x = row<T>(from, step, head) + k;
        T* y = row<T>(to, step, head) + k;
        lanes.store(y, accumulate ? lanes.load(x) + lanes.load(y) : lanes.load(x));
      }
    }
  });
}

}  // namespace
}  // namespace fastattn
