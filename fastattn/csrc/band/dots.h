// The dot products of row-shifted attention. tiles.h gives the formula.
#pragma once

#include "band/logits.h"

namespace fastattn {
namespace {

// For each head, a register tile of kSteps x kTaps dot products, which end in one transposing sum.
// Taps past the last repeat it, and land in the scratch row's padding.
template <class T, int kSteps, int kTaps>
FASTATTN_INLINE void dot_tiles(const Patch& patch, int64_t step, int64_t tap, int64_t dim, T alpha,
                               const Window& a, const Window& b, const Grid& out) {
  constexpr int kPositions = kSteps + kTaps - 1;
  const char *steps[kSteps], *window[kPositions];
  FASTATTN_UNROLL
  for (int s = 0; s < kSteps; ++s) steps[s] = a.at[step + s];
  FASTATTN_UNROLL
  for (int u = 0; u < kPositions; ++u) window[u] = b.at[least(step + tap + u, b.end - 1)];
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

// The same for narrow rows, where summing across lanes would cost more than the products. A square
// of the window is transposed instead, which puts a position in each lane. Tap j of step s is
// position s + j, so step s is stored s elements to the left. The other lanes land in the padding.
template <class T>
void transposed_dot_products(const Patch patch, int64_t dim, T alpha, const Window a,
                             const Window b, const Grid out) {
  Fetcher fetch{*patch.ahead};
  for (int64_t first = 0; first < b.end; first += kLanes<T>) {
    const char* window[kLanes<T>];
    for (int u = 0; u < kLanes<T>; ++u) window[u] = b.at[least(first + u, b.end - 1)];
    for (int64_t head = 0; head < patch.heads; ++head) {
      Vec<T> sums[kBandSteps] = {};
      for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
        const int64_t in_b = in_register(head * b.head + k * int64_t(sizeof(T)));
        Vec<T> square[kLanes<T>];
        FASTATTN_UNROLL
        for (int u = 0; u < kLanes<T>; ++u)
          square[u] = lanes.load(reinterpret_cast<const T*>(window[u] + in_b));
        fetch(lines_in(4));
        transpose(square);
        fetch(lines_in(4));
        const T* x[kBandSteps];
        FASTATTN_UNROLL
        for (int s = 0; s < kBandSteps; ++s) x[s] = row<T>(a, least(s, patch.steps - 1), head) + k;
        FASTATTN_UNROLL
        for (int i = 0; i < kLanes<T>; ++i) {
          if (i >= lanes.size) break;
          FASTATTN_UNROLL
          for (int s = 0; s < kBandSteps; ++s) sums[s] = fma(splat(x[s][i]), square[i], sums[s]);
        }
      });
      FASTATTN_UNROLL
      for (int s = 0; s < kBandSteps; ++s) {
        if (s < patch.steps) store(row<T>(out, s, head) + first - s, sums[s] * alpha);
      }
    }
  }
}

template <class T>
FASTATTN_INLINE void tiled_dot_products(const Patch& patch, int64_t dim, T alpha, const Window& a,
                                        const Window& b, const Grid& out) {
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

template <class T>
void dot_products(Patch patch, int64_t dim, double alpha, Window a, bool biased, Window b,
                  Grid out) {
  // By measurement, transposing pays for narrow rows if the window fills most of the lanes.
  const int64_t positions = patch.taps + kBandSteps - 1;
  if (dim <= 16 && 4 * positions > 3 * kLanes<T> * ceil_div(positions, kLanes<T>)) {
    transposed_dot_products<T>(patch, dim, alpha, a, b, out);
  } else {
    tiled_dot_products<T>(patch, dim, alpha, a, b, out);
  }
  if (!biased) return;
  for_each_vector<T>(patch.taps, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    for (int64_t step = 0; step < patch.steps; ++step) {
      for (int64_t head = 0; head < patch.heads; ++head) {
        T* const logits = row<T>(out, step, head) + k;
        store(logits, load(logits) + lanes.load(row<T>(a, step, head) + dim + k));
      }
    }
  });
}

}  // namespace
}  // namespace fastattn
