// The tiles of row-shifted attention. tiles.h gives their formulas.
#pragma once

#include "tiles/softmax.h"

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

// The next patch of a chain brings kBandSteps new rows of each operand from memory. A share of them
// is asked for with each head, in order of address, which memory serves fastest. The
// first patch asks for its whole window at once.
struct NextPatch {
  uintptr_t row;
  int64_t step, head_stride, heads, bytes, head = 0;

  FASTATTN_INLINE NextPatch(const Patch& patch, const Grid& grid, int64_t head_bytes)
      : row(uintptr_t(grid.data) + kBandSteps * grid.step),
        step(grid.step),
        head_stride(grid.head),
        heads(patch.heads),
        bytes(head_bytes) {}

  FASTATTN_INLINE NextPatch(const Patch& patch, const Window& window, int64_t head_bytes)
      : NextPatch(patch, Grid{nullptr, window.step, window.head}, head_bytes) {
    if (window.first < window.last) row = uintptr_t(window.at[window.last - 1]) + step;
    for (int64_t u = window.first; patch.is_first && u < window.last; ++u) {
      for (int64_t h = 0; h < heads; ++h) prefetch(window.at[u], h * head_stride, bytes);
    }
  }

  FASTATTN_INLINE void fetch_share() {
    for (int s = 0; s < kBandSteps; ++s) {
      prefetch(reinterpret_cast<void*>(row), head * head_stride, bytes);
      if (++head == heads) head = 0, row += step;
    }
  }
};

// A register tile of kSteps x kTaps dot products, which end in one transposing sum. Taps past the
// last repeat it, and land in the scratch row's padding.
template <class T, int kSteps, int kTaps>
FASTATTN_INLINE void dot_tile(int64_t step, int64_t head, int64_t tap, int64_t dim, T alpha,
                              const Grid& a, const Window& b, const Grid& out) {
  const T* rows[kSteps + kTaps - 1];
  FASTATTN_UNROLL
  for (int u = 0; u < kSteps + kTaps - 1; ++u) {
    rows[u] = row<T>(b, least(step + tap + u, b.last - 1), head);
  }
  Vec<T> sums[kSteps * kTaps] = {};
  for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    Vec<T> window[kSteps + kTaps - 1];
    FASTATTN_UNROLL
    for (int u = 0; u < kSteps + kTaps - 1; ++u) window[u] = in_register(lanes.load(rows[u] + k));
    FASTATTN_UNROLL
    for (int s = 0; s < kSteps; ++s) {
      const Vec<T> x = in_register(lanes.load(row<T>(a, step + s, head) + k));
      FASTATTN_UNROLL
      for (int j = 0; j < kTaps; ++j)
        sums[s * kTaps + j] = fma(x, window[s + j], sums[s * kTaps + j]);
    }
  });
  T products[kLanes<T>];
  store(products, reduce_each<Sum, kSteps * kTaps>(sums) * alpha);
  FASTATTN_UNROLL
  for (int s = 0; s < kSteps; ++s) {
    __builtin_memcpy(row<T>(out, step + s, head) + tap, products + s * kTaps, kTaps * sizeof(T));
  }
}

template <class T>
void dot_products(Patch patch, int64_t dim, double alpha, Grid a, Window b, Grid out) {
  constexpr int kTaps = kLanes<T> < 4 ? kLanes<T> : 4, kSteps = kLanes<T> / kTaps;
  NextPatch next_a(patch, a, dim * sizeof(T)), next_b(patch, b, dim * sizeof(T));
  for (int64_t head = 0; head < patch.heads; ++head) {
    next_a.fetch_share();
    next_b.fetch_share();
    int64_t step = 0;
    for (; step + kSteps <= patch.steps; step += kSteps) {
      for (int64_t tap = 0; tap < patch.taps; tap += kTaps) {
        dot_tile<T, kSteps, kTaps>(step, head, tap, dim, alpha, a, b, out);
      }
    }
    for (; step < patch.steps; ++step) {
      for (int64_t tap = 0; tap < patch.taps; tap += kTaps) {
        dot_tile<T, 1, kTaps>(step, head, tap, dim, alpha, a, b, out);
      }
    }
  }
}

// A register tile of kSteps x kVectors weighted sums, whose last vector is `tail`. Each step adds
// its own taps in order and no others, so the tile's shape changes no bits and spreads no NaN.
template <class T, int kSteps, int kVectors>
FASTATTN_INLINE void weighted_sum_tile(int64_t step, int64_t head, int64_t column, int64_t taps,
                                       const Part<T>& tail, T alpha, const Window& scales,
                                       const Window& b, const Grid& out, bool accumulate) {
  const auto read = [&](const T* from, int v) FASTATTN_LAMBDA {
    return v + 1 < kVectors ? load(from + v * kLanes<T>) : tail.load(from + v * kLanes<T>);
  };
  Vec<T> sums[kSteps][kVectors] = {};
  const auto add = [&](int64_t u, bool read_by_all) FASTATTN_LAMBDA {
    Vec<T> x[kVectors];
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) x[v] = in_register(read(row<T>(b, u, head) + column, v));
    const char* scale = scales.at[u] + head * scales.head + step * scales.step;
    FASTATTN_UNROLL
    for (int s = 0; s < kSteps; ++s) {
      if (!read_by_all && uint64_t(u - step - s) >= uint64_t(taps)) continue;
      const Vec<T> factor = splat(*reinterpret_cast<const T*>(scale + s * scales.step));
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[s][v] = fma(factor, x[v], sums[s][v]);
    }
  };
  int64_t u = most(b.first, step);
  for (; u < least(b.last, step + kSteps - 1); ++u) add(u, false);
  for (; u < least(b.last, step + taps); ++u) add(u, true);
  for (; u < least(b.last, step + taps + kSteps - 1); ++u) add(u, false);
  FASTATTN_UNROLL
  for (int s = 0; s < kSteps; ++s) {
    T* y = row<T>(out, step + s, head) + column;
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec<T> sum = fma(sums[s][v], splat(alpha), accumulate ? read(y, v) : Vec<T>{});
      v + 1 < kVectors ? store(y + v * kLanes<T>, sum) : tail.store(y + v * kLanes<T>, sum);
    }
  }
}

template <class T>
void weighted_sum(Patch patch, int64_t dim, double alpha, Window scales, Window b, Grid out,
                  bool accumulate) {
  constexpr int kWidest = (kRegisters - 2) / (kBandSteps + 1);
  NextPatch next_b(patch, b, dim * sizeof(T)), next_out(patch, out, dim * sizeof(T));
  for (int64_t head = 0; head < patch.heads; ++head) {
    next_b.fetch_share();
    next_out.fetch_share();
    for (int64_t column = 0; column < dim; column += kWidest * kLanes<T>) {
      const int64_t width = least(dim - column, kWidest * kLanes<T>);
      const Part<T> tail((width - 1) % kLanes<T> + 1);
      with_constant<kWidest>(ceil_div(width, kLanes<T>), [&](auto vectors) FASTATTN_LAMBDA {
        const auto tile = [&](auto steps, int64_t step) FASTATTN_LAMBDA {
          weighted_sum_tile<T, decltype(steps)::value, decltype(vectors)::value>(
              step, head, column, patch.taps, tail, alpha, scales, b, out, accumulate);
        };
        if (patch.steps == kBandSteps) return tile(Constant<kBandSteps>{}, 0);
        for (int64_t step = 0; step < patch.steps; ++step) tile(Constant<1>{}, step);
      });
    }
  }
}

template <class T>
void band_softmax(Patch patch, Grid x) {
  const int64_t rows = patch.steps * patch.heads;
  const auto run = [&](int64_t vectors) FASTATTN_LAMBDA {
    for (int64_t first = 0; first < rows; first += kLanes<T>) {
      const auto at = [&](int64_t i, int64_t v)
                          FASTATTN_LAMBDA { return row<T>(x, 0, first + i) + v * kLanes<T>; };
      softmax_short_rows<T>(
          least(kLanes<T>, rows - first), vectors,
          [&](int64_t i, int64_t v) FASTATTN_LAMBDA {
            return keep_first(patch.taps - v * kLanes<T>, load(at(i, v)), -kInfinity<T>);
          },
          at, [&](int64_t i, int64_t v, Vec<T> y) FASTATTN_LAMBDA { store(at(i, v), y); });
    }
  };
  const int64_t vectors = ceil_div(patch.taps, kLanes<T>);
  vectors == 1 ? run(1) : vectors == 2 ? run(2) : run(vectors);  // the first two unroll
}

template <class T>
void band_softmax_backward(Patch patch, Grid weights, Grid grads) {
  for (int64_t step = 0; step < patch.steps; ++step) {
    for (int64_t head = 0; head < patch.heads; ++head) {
      const T* y = row<T>(weights, step, head);
      T* grad = row<T>(grads, step, head);
      prefetch(y, kBandSteps * weights.step, patch.taps * sizeof(T));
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
        prefetch(x, kBandSteps * from.step, 1);
        prefetch(y, kBandSteps * to.step, 1);
        lanes.store(y, accumulate ? lanes.load(x) + lanes.load(y) : lanes.load(x));
      }
    }
  });
}

}  // namespace
}  // namespace fastattn
