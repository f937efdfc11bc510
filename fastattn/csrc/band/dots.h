// The dot products of row-shifted attention. tiles.h gives the formula.
#pragma once

#include "band/logits.h"

namespace fastattn {
namespace {

// For each head, register tiles of kSteps x kTaps dot products, which end in one transposing sum.
// The last kHeld vectors of each row of `a` stay in registers for all its taps. Taps past the last
// land in the scratch row's padding.
template <class T, int kSteps, int kTaps, int kHeld>
__attribute__((noinline)) void dot_tiles(const Patch patch, int64_t step, int64_t dim, T alpha,
                                         const Window a, const Window b, const Grid out) {
  const int64_t last = most(dim - 1, 0) / kLanes<T>;
  const int64_t held_from = (last + 1 - kHeld) * kVectorBytes;
  const Part<T> tail(dim - last * kLanes<T>);
  const auto read = [&](const char* from, int v, auto lanes) FASTATTN_LAMBDA {
    return in_register(lanes.load(reinterpret_cast<const T*>(from) + v * kLanes<T>));
  };
  const auto read_held = [&](const char* from, int v) FASTATTN_LAMBDA {
    return v + 1 < kHeld ? read(from, v, Whole<T>{}) : read(from, v, tail);
  };
  Fetcher fetch{*patch.ahead};
  for (int64_t head = 0; head < patch.heads; ++head) {
    const int64_t in_a = head * a.head, in_b = head * b.head;
    Vec<T> held[kHeld][kSteps];
    FASTATTN_UNROLL
    for (int s = 0; s < kSteps; ++s) {
      FASTATTN_UNROLL
      for (int v = 0; v < kHeld; ++v) held[v][s] = read_held(a.at[step + s] + in_a + held_from, v);
    }
    char* to = reinterpret_cast<char*>(row<T>(out, step, head));
    for (char** at = b.at + step; at < b.at + step + patch.taps; at += kTaps) {
      Vec<T> sums[kSteps * kTaps];
      const auto add = [&](const Vec<T>* x, int u, Vec<T> y, bool is_first) FASTATTN_LAMBDA {
        FASTATTN_UNROLL
        for (int s = 0; s < kSteps; ++s) {
          if (u < s || u - s >= kTaps) continue;
          Vec<T>& sum = sums[s * kTaps + u - s];
          sum = is_first ? x[s] * y : fma(x[s], y, sum);
        }
      };
      FASTATTN_UNROLL
      for (int u = 0; u < kSteps + kTaps - 1; ++u) {
        if (u % 4 == 0) fetch(lines_in(kHeld));
        const char* const from = at[u] + in_register(in_b + held_from);
        FASTATTN_UNROLL
        for (int v = 0; v < kHeld; ++v) add(held[v], u, read_held(from, v), v == 0);
      }
      for (int64_t k = 0; k < held_from; k += kVectorBytes) {
        fetch(lines_in(kSteps));
        Vec<T> x[kSteps];
        FASTATTN_UNROLL
        for (int s = 0; s < kSteps; ++s)
          x[s] = read(a.at[step + s] + in_register(in_a + k), 0, Whole<T>{});
        FASTATTN_UNROLL
        for (int u = 0; u < kSteps + kTaps - 1; ++u)
          add(x, u, read(at[u] + in_register(in_b + k), 0, Whole<T>{}), false);
      }
      T products[kLanes<T>];
      store(products, reduce_each<Sum, kSteps * kTaps>(sums) * alpha);
      FASTATTN_UNROLL
      for (int s = 0; s < kSteps; ++s)
        __builtin_memcpy(to + s * out.step, products + s * kTaps, kTaps * sizeof(T));
      to += kTaps * sizeof(T);
    }
  }
}

// The same for narrow rows, where summing across lanes would cost more than the products. A square
// of the window is transposed instead, which puts a position in each lane. Tap j of step s is
// position s + j, so step s is stored s elements to the left. The other lanes land in the padding.
template <class T>
void transposed_dot_products(const Patch patch, int64_t dim, T alpha, const Window a,
                             const Window b, const Grid out) {
  const int64_t positions = patch.taps + patch.steps - 1;
  const char* steps[kBandSteps];
  for (int s = 0; s < kBandSteps; ++s) steps[s] = a.at[least(s, patch.steps - 1)];
  Fetcher fetch{*patch.ahead};
  for (int64_t first = 0; first < positions; first += kLanes<T>) {
    const char* window[kLanes<T>];
    for (int u = 0; u < kLanes<T>; ++u) window[u] = b.at[least(first + u, positions - 1)];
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
        const int64_t in_a = in_register(head * a.head + k * int64_t(sizeof(T)));
        const T* x[kBandSteps];
        FASTATTN_UNROLL
        for (int s = 0; s < kBandSteps; ++s) x[s] = reinterpret_cast<const T*>(steps[s] + in_a);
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
void dot_products(Patch patch, int64_t dim, double alpha, Window a, Window b, Grid out) {
  // By measurement, transposing pays for narrow rows if the window fills most of the lanes.
  const int64_t positions = patch.taps + kBandSteps - 1;
  if (dim <= 16 && 4 * positions > 3 * kLanes<T> * ceil_div(positions, kLanes<T>))
    return transposed_dot_products<T>(patch, dim, alpha, a, b, out);
  constexpr int kTaps = kLanes<T> < kBandTaps ? kLanes<T> : kBandTaps, kSteps = kLanes<T> / kTaps;
  constexpr int kMostHeld = 3;
  with_constant<kMostHeld>(ceil_div(dim, kLanes<T>), [&](auto held) FASTATTN_LAMBDA {
    int64_t step = 0;
    for (; step + kSteps <= patch.steps; step += kSteps)
      dot_tiles<T, kSteps, kTaps, held.value>(patch, step, dim, alpha, a, b, out);
    for (; step < patch.steps; ++step)
      dot_tiles<T, 1, kTaps, held.value>(patch, step, dim, alpha, a, b, out);
  });
}

}  // namespace
}  // namespace fastattn
