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

// result[i] = finish(the reduction of scratch row i), a vector's worth of rows at a time.
template <class T, class Op, class Finish>
FASTATTN_INLINE void reduce_rows(const Grid& x, int64_t rows, int64_t last, T start, T* result,
                                 Finish finish) {
  for (int64_t first = 0; first < rows; first += kLanes<T>) {
    Vec<T> partial[kLanes<T>];
    const char* from = x.data + first * x.head;
    FASTATTN_UNROLL
    for (int i = 0; i < kLanes<T>; ++i, from = in_register(from + x.head)) {
      const T* const logits = reinterpret_cast<const T*>(from);
      partial[i] = Op::of(load(logits), splat(start));
      for (int64_t k = kLanes<T>; k <= last; k += kLanes<T>)
        partial[i] = Op::of(load(logits + k), partial[i]);
    }
    store(result + first, finish(reduce_each<Op, kLanes<T>>(partial)));
  }
}

// Each stage is a pass over the whole patch. Taken row by row, the stages form one long chain of
// dependent instructions, of which the CPU can overlap too few.
template <class T>
void band_softmax(const Patch patch, const Grid x, const Window a, int64_t column,
                  const Grid kept) {
  const int64_t rows = patch.steps * patch.heads;
  const Tail<T> tail((patch.taps - 1) % kLanes<T> + 1);
  T per_row[kBandSteps * kBandHeads];
  Fetcher fetch{*patch.ahead};
  const auto run = [&](int64_t last) FASTATTN_LAMBDA {  // where a row's last vector starts
    for (int64_t step = 0; step < patch.steps; ++step) {
      const char* const biases = a.at[step] + column * sizeof(T);
      for (int64_t head = 0; head < patch.heads; ++head) {
        T* const logits = row<T>(x, step, head);
        const T* const bias = reinterpret_cast<const T*>(biases + head * a.head);
        for (int64_t k = 0; k < last; k += kLanes<T>)
          store(logits + k, load(logits + k) + load(bias + k));
        const Vec<T> end = load(logits + last) + tail.load(bias + last);
        store(logits + last, tail.keep(end, -kInfinity<T>));
      }
    }
    reduce_rows<T, Max>(x, rows, last, kLowest<T>, per_row, [](Vec<T> peak) { return peak; });
    for (int64_t i = 0; i < rows; ++i) {
      T* const logits = row<T>(x, 0, i);
      const T peak = per_row[i];
      for (int64_t k = 0; k <= last; k += kLanes<T>)
        fetch(1), store(logits + k, exp<T>(load(logits + k) - peak));
    }
    reduce_rows<T, Sum>(x, rows, last, T(-0.0), per_row, normalizer<T>);
    for (int64_t step = 0, i = 0; step < patch.steps; ++step) {
      for (int64_t head = 0; head < patch.heads; ++head) {
        T* const weights = row<T>(x, step, head);
        const T factor = per_row[i++];
        for (int64_t k = 0; k <= last; k += kLanes<T>) {
          const Vec<T> y = load(weights + k) * factor;
          store(weights + k, y);
          if (!kept.data) continue;
          T* const copy = row<T>(kept, step, head) + k;
          k < last ? store(copy, y) : tail.store(copy, y);
        }
      }
    }
  };
  constexpr int kUnrolled = 3;
  if (patch.taps > kUnrolled * kLanes<T>) return run(patch.taps - tail.size);
  with_constant<kUnrolled>(ceil_div(patch.taps, kLanes<T>),
                           [&](auto n) FASTATTN_LAMBDA { run((n.value - 1) * kLanes<T>); });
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
