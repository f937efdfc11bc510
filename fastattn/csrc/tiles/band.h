// The tiles of row-shifted attention. tiles.h gives their formulas.
#pragma once

#include "tiles/softmax.h"

namespace fastattn {
namespace {

template <class T>
FASTATTN_INLINE const T* tap(const char* first_row, int64_t offset) {
  return reinterpret_cast<const T*>(first_row + offset);
}

// Eight dot products at a time, which end in one transposing sum. Each group stores a whole vector,
// whose excess the next group or the scratch row's padding takes.
template <class T>
void dot_products(int64_t rows, int64_t dim, double alpha, const Rows& a_rows, const Taps& b_taps,
                  const Rows& bias_rows, const Rows& out_rows) {
  constexpr int kGroup = kLanes<T> < 8 ? kLanes<T> : 8;
  const Rows a = a_rows, bias = bias_rows, out = out_rows;
  const Taps b = b_taps;
  const Vec<T> scale = splat(T(alpha));
  for (int64_t first = 0; first < b.count; first += kGroup) {
    const char* group[kGroup];
    FASTATTN_UNROLL
    for (int j = 0; j < kGroup; ++j) group[j] = b.at[least(first + j, b.count - 1)];
    const Part<T> real(least(kGroup, b.count - first));
    for (int64_t i = 0; i < rows; ++i) {
      const T* x = row<T>(a, i);
      if (first == 0) prefetch(x, a.ahead, (dim + (bias.data ? b.count : 0)) * sizeof(T));
      if (first + kGroup >= b.count) {
        prefetch(group[kGroup - 1], i * b.stride + b.ahead, dim * sizeof(T));
      }
      Vec<T> sums[kGroup] = {};
      for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
        const Vec<T> xk = lanes.load(x + k);
        FASTATTN_UNROLL
        for (int j = 0; j < kGroup; ++j) {
          sums[j] = fma(xk, lanes.load(tap<T>(group[j], i * b.stride) + k), sums[j]);
        }
      });
      const Vec<T> addend = bias.data ? real.load(row<T>(bias, i) + first) : Vec<T>{};
      store(row<T>(out, i) + first, fma(reduce_each<Sum, kGroup>(sums), scale, addend));
    }
  }
}

// A register tile of kRows rows by kVectors vectors, the last of them `tail`, from row `first` and
// element `column`. Taps are summed in order, so the tile's shape does not change the bits.
template <class T, int kRows, int kVectors>
FASTATTN_INLINE void weighted_sum_tile(int64_t first, int64_t column, const Part<T>& tail, T alpha,
                                       const Taps& scales, const Taps& b, const Rows& out,
                                       bool accumulate) {
  const auto read = [&](const T* from, int v) FASTATTN_LAMBDA {
    return v + 1 < kVectors ? load(from + v * kLanes<T>) : tail.load(from + v * kLanes<T>);
  };
  Vec<T> sums[kRows][kVectors] = {};
  for (int64_t j = 0; j < b.count; ++j) {
    FASTATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec<T> scale = splat(*tap<T>(scales.at[j], (first + i) * scales.stride));
      const T* x = tap<T>(b.at[j], (first + i) * b.stride) + column;
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[i][v] = fma(scale, read(x, v), sums[i][v]);
    }
  }
  FASTATTN_UNROLL
  for (int i = 0; i < kRows; ++i) {
    T* y = row<T>(out, first + i) + column;
    if (b.count) {
      const int64_t newest = (first + i) * b.stride + column * sizeof(T);
      prefetch(b.at[b.count - 1], newest + b.ahead, kVectors * kVectorBytes);
    }
    prefetch(y, out.ahead, kVectors * kVectorBytes);
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec<T> sum = fma(sums[i][v], splat(alpha), accumulate ? read(y, v) : Vec<T>{});
      v + 1 < kVectors ? store(y + v * kLanes<T>, sum) : tail.store(y + v * kLanes<T>, sum);
    }
  }
}

template <class T>
void weighted_sum(int64_t rows, int64_t dim, double alpha, const Taps& scale_taps,
                  const Taps& b_taps, const Rows& out_rows, bool accumulate) {
  constexpr int kWidest = 6;
  const Taps scales = scale_taps, b = b_taps;
  const Rows out = out_rows;
  for (int64_t column = 0; column < dim; column += kWidest * kLanes<T>) {
    const int64_t width = least(dim - column, kWidest * kLanes<T>);
    const Part<T> tail((width - 1) % kLanes<T> + 1);
    with_constant<kWidest>(ceil_div(width, kLanes<T>), [&](auto vectors) FASTATTN_LAMBDA {
      // Narrow rows go several at a time, for enough independent sums to hide the FMA's latency.
      constexpr int kVectors = decltype(vectors)::value;
      constexpr int kRows = kVectors <= 2 ? 3 : kVectors <= 4 ? 2 : 1;
      int64_t i = 0;
      for (; kRows > 1 && i + kRows <= rows; i += kRows) {
        weighted_sum_tile<T, kRows, kVectors>(i, column, tail, alpha, scales, b, out, accumulate);
      }
      for (; i < rows; ++i) {
        weighted_sum_tile<T, 1, kVectors>(i, column, tail, alpha, scales, b, out, accumulate);
      }
    });
  }
}

template <class T>
void band_softmax(int64_t rows, int64_t taps, const Rows& x_rows) {
  const Rows x = x_rows;
  for (int64_t first = 0; first < rows; first += kLanes<T>) {
    const auto at = [&](int64_t i, int64_t v)
                        FASTATTN_LAMBDA { return row<T>(x, first + i) + v * kLanes<T>; };
    softmax_short_rows<T>(
        least(kLanes<T>, rows - first), ceil_div(taps, kLanes<T>),
        [&](int64_t i, int64_t v) FASTATTN_LAMBDA {
          return keep_first(taps - v * kLanes<T>, load(at(i, v)), -kInfinity<T>);
        },
        at, [&](int64_t i, int64_t v, Vec<T> y) FASTATTN_LAMBDA { store(at(i, v), y); });
  }
}

template <class T>
void band_softmax_backward(int64_t rows, int64_t taps, const Rows& y_rows, const Rows& grad_rows) {
  const Rows weights = y_rows, grads = grad_rows;
  for (int64_t i = 0; i < rows; ++i) {
    const T* y = row<T>(weights, i);
    T* grad = row<T>(grads, i);
    prefetch(y, weights.ahead, taps * sizeof(T));
    row_softmax_gradient(grad, y, taps, row_dot(grad, y, taps), grad);
  }
}

}  // namespace
}  // namespace fastattn
