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

// For each head, a register tile of kSteps x kTaps dot products, which end in one transposing sum.
// Taps past the last repeat it, and land in the scratch row's padding.
template <class T, int kSteps, int kTaps>
FASTATTN_INLINE void dot_tiles(const Patch& patch, int64_t step, int64_t tap, int64_t dim, T alpha,
                               const Grid& a, const Window& b, const Grid& out) {
  constexpr int kPositions = kSteps + kTaps - 1;
  const char *steps[kSteps], *window[kPositions];
  FASTATTN_UNROLL
  for (int s = 0; s < kSteps; ++s) steps[s] = row<char>(a, step + s, 0);
  FASTATTN_UNROLL
  for (int u = 0; u < kPositions; ++u) window[u] = b.at[least(step + tap + u, b.last - 1)];
  const int64_t whole = most(dim - 1, 0) / kLanes<T> * kLanes<T>;
  const Part<T> tail(dim - whole);
  Fetcher fetch{*patch.ahead};
  for (int64_t head = 0; head < patch.heads; ++head) {
    Vec<T> sums[kSteps * kTaps];
    const auto add = [&](int64_t k, auto lanes, bool is_first) FASTATTN_LAMBDA {
      fetch(lines_in(kSteps));
      const int64_t in_a = in_register(head * a.head + k * sizeof(T));
      const int64_t in_b = in_register(head * b.head + k * sizeof(T));
      Vec<T> x[kSteps];
      FASTATTN_UNROLL
      for (int s = 0; s < kSteps; ++s)
        x[s] = in_register(lanes.load(reinterpret_cast<const T*>(steps[s] + in_a)));
      FASTATTN_UNROLL
      for (int u = 0; u < kPositions; ++u) {
        const Vec<T> y = in_register(lanes.load(reinterpret_cast<const T*>(window[u] + in_b)));
        FASTATTN_UNROLL
        for (int s = 0; s < kSteps; ++s) {
          if (u < s || u - s >= kTaps) continue;
          Vec<T>& sum = sums[s * kTaps + u - s];
          sum = is_first ? x[s] * y : fma(x[s], y, sum);
        }
      }
    };
    add(whole, tail, true);  // first, so that the loop needs no epilogue and the sums no zeros
    for (int64_t k = 0; k < whole; k += kLanes<T>) add(k, Whole<T>{}, false);
    T products[kLanes<T>];
    store(products, reduce_each<Sum, kSteps * kTaps>(sums) * alpha);
    FASTATTN_UNROLL
    for (int s = 0; s < kSteps; ++s) {
      __builtin_memcpy(row<T>(out, step + s, head) + tap, products + s * kTaps, kTaps * sizeof(T));
    }
  }
}

template <class T>
void dot_products(Patch patch, int64_t dim, double alpha, Grid a, Window b, Grid out) {
  constexpr int kTaps = kLanes<T> < 4 ? kLanes<T> : 4, kSteps = kLanes<T> / kTaps;
  for (int64_t tap = 0; tap < patch.taps; tap += kTaps) {
    int64_t step = 0;
    for (; step + kSteps <= patch.steps; step += kSteps) {
      dot_tiles<T, kSteps, kTaps>(patch, step, tap, dim, alpha, a, b, out);
    }
    for (; step < patch.steps; ++step)
      dot_tiles<T, 1, kTaps>(patch, step, tap, dim, alpha, a, b, out);
  }
}

// For each head, a register tile of kSteps x kVectors weighted sums, whose last vector is `tail`.
// Each step adds its own taps in order and no others, so the tile's shape changes no bits and
// spreads no NaN. There are at least kSteps - 1 taps.
template <class T, int kSteps, int kVectors>
__attribute__((noinline)) void weighted_sum_tiles(const Patch patch, int64_t step, int64_t column,
                                                  int64_t width, T alpha, const Scales scales,
                                                  const Window b, const Grid out, bool accumulate) {
  const Part<T> tail((width - 1) % kLanes<T> + 1);
  const auto read = [&](const T* from, int v) FASTATTN_LAMBDA {
    return v + 1 < kVectors ? load(from + v * kLanes<T>) : tail.load(from + v * kLanes<T>);
  };
  const int64_t end = step + patch.taps;  // of the first step's taps
  const int64_t shared_first = most(b.first, step + kSteps - 1), shared_last = least(b.last, end);
  Fetcher fetch{*patch.ahead};
  for (int64_t head = 0; head < patch.heads; ++head) {
    Vec<T> sums[kSteps][kVectors] = {};
    const auto add = [&](int64_t u, int first_step, int last_step) FASTATTN_LAMBDA {
      fetch(lines_in(kVectors));
      Vec<T> x[kVectors];
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) x[v] = in_register(read(row<T>(b, u, head) + column, v));
      const char* const scale =
          scales.data + step * scales.step + head * scales.head + u * scales.position;
      FASTATTN_UNROLL
      for (int s = first_step; s < last_step; ++s) {
        const Vec<T> factor = splat(*reinterpret_cast<const T*>(scale + s * scales.step));
        FASTATTN_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[s][v] = fma(factor, x[v], sums[s][v]);
      }
    };
    const auto exists = [&](int64_t u) FASTATTN_LAMBDA { return b.first <= u && u < b.last; };
    // The steps join one by one, share the middle of the window, and leave one by one.
    FASTATTN_UNROLL
    for (int s = 1; s < kSteps; ++s) {
      if (exists(step + s - 1)) add(step + s - 1, 0, s);
    }
    for (int64_t u = shared_first; u < shared_last; ++u) add(u, 0, kSteps);
    FASTATTN_UNROLL
    for (int s = 1; s < kSteps; ++s) {
      if (exists(end + s - 1)) add(end + s - 1, s, kSteps);
    }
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
}

template <class T>
void weighted_sum(Patch patch, int64_t dim, double alpha, Scales scales, Window b, Grid out,
                  bool accumulate) {
  constexpr int kWidest = (kRegisters - 2) / (kBandSteps + 1);
  for (int64_t column = 0; column < dim; column += kWidest * kLanes<T>) {
    const int64_t width = least(dim - column, kWidest * kLanes<T>);
    with_constant<kWidest>(ceil_div(width, kLanes<T>), [&](auto vectors) FASTATTN_LAMBDA {
      const auto tiles = [&](auto steps, int64_t step) FASTATTN_LAMBDA {
        weighted_sum_tiles<T, decltype(steps)::value, decltype(vectors)::value>(
            patch, step, column, width, alpha, scales, b, out, accumulate);
      };
      if (patch.steps == kBandSteps && patch.taps >= kBandSteps - 1)
        return tiles(Constant<kBandSteps>{}, 0);
      for (int64_t step = 0; step < patch.steps; ++step) tiles(Constant<1>{}, step);
    });
  }
}

template <class T>
void band_softmax(Patch patch, Grid x) {
  const int64_t rows = patch.steps * patch.heads;
  Fetcher fetch{*patch.ahead};
  const auto run = [&](int64_t vectors) FASTATTN_LAMBDA {
    for (int64_t first = 0; first < rows; first += kLanes<T>) {
      const auto at = [&](int64_t i, int64_t v)
                          FASTATTN_LAMBDA { return row<T>(x, 0, first + i) + v * kLanes<T>; };
      softmax_short_rows<T>(
          least(kLanes<T>, rows - first), vectors,
          [&](int64_t i, int64_t v) FASTATTN_LAMBDA {
            return keep_first(patch.taps - v * kLanes<T>, load(at(i, v)), -kInfinity<T>);
          },
          at,
          [&](int64_t i, int64_t v, Vec<T> y) FASTATTN_LAMBDA {
            fetch(1);
            store(at(i, v), y);
          });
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
