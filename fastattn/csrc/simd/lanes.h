// Operations across the lanes of a vector: masks, reductions and transposes.
#pragma once

#include <utility>  // for std::integer_sequence, a type with no code

#include "simd/types.h"

namespace fastattn {
namespace {

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(V{}[0]);

template <class T, int... kLane>
constexpr Ints<T> lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints<T>{kLane...};
}

// 0, 1, 2, ...
template <class T>
constexpr Ints<T> kLaneNumbers = lane_numbers<T>(std::make_integer_sequence<int, kLanes<T>>{});

// The first n lanes of v, and `fill` in the rest. n may be negative, or more than there are lanes.
template <class T>
FASTATTN_INLINE Vec<T> keep_first(int64_t n, Vec<T> v, T fill) {
  return kLaneNumbers<T> < typename Traits<T>::Int(n) ? v : splat(fill);
}

// Lane i of the result is lane Pattern::source(i) of a followed by b.
template <class Pattern, class V, int... kLane>
FASTATTN_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::source(kLane)...});
#endif
}

template <class Pattern, class V>
FASTATTN_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanesOf<V>>{});
}

// The even (or odd) units of a, then those of b. The first steps of a butterfly move single lanes
// within 128 bits and the later ones move whole 128-bit blocks, so that each is one instruction.
template <class V, int kStep, int kOdd>
struct Unzip {
  static constexpr int kBlock = 16 / sizeof(V{}[0]);
  static constexpr int kUnit = kStep < kBlock ? 1 : kBlock;
  static constexpr int kSpan = kStep < kBlock ? kBlock : kLanesOf<V>;

  static constexpr int source(int lane) {
    const int within = lane % kSpan;
    const int picked = (within / kUnit * 2 + kOdd) * kUnit + within % kUnit;
    return lane - within + picked % kSpan + picked / kSpan * kLanesOf<V>;
  }
};

template <int kStep>
struct Swap {
  static constexpr int source(int lane) { return lane ^ kStep; }
};

struct Sum {
  template <class V>
  static FASTATTN_INLINE V of(V a, V b) {
    return a + b;
  }
};

struct Max {
  template <class V>
  static FASTATTN_INLINE V of(V a, V b) {
    return max(a, b);
  }
};

// The larger of two values that are not negative, or NaN. As integers, NaN's bits are the largest.
FASTATTN_INLINE F32 largest_or_nan(F32 a, F32 b) {
  return F32(Bits(a) > Bits(b) ? Bits(a) : Bits(b));
}

struct LargestOrNan {
  static FASTATTN_INLINE F32 of(F32 a, F32 b) { return largest_or_nan(a, b); }
};

struct Or {
  template <class V>
  static FASTATTN_INLINE V of(V a, V b) {
    return a | b;
  }
};

// Every lane gets the reduction of its run of kRun lanes.
template <class Op, int kRun, int kStep = 1, class V>
FASTATTN_INLINE V reduce_runs(V v) {
  if constexpr (kStep == kRun) {
    return v;
  } else {
    return reduce_runs<Op, kRun, 2 * kStep>(Op::of(v, shuffle<Swap<kStep>>(v, v)));
  }
}

// Every lane gets the reduction of all of v's.
template <class Op, class V>
FASTATTN_INLINE V reduce(V v) {
  return reduce_runs<Op, kLanesOf<V>>(v);
}

template <class V>
FASTATTN_INLINE bool is_zero(V bits) {
  return reduce<Or>(bits)[0] == 0;
}

// Watches vectors for infinities and NaN: x - x is 0 for a finite x, and NaN otherwise.
template <class T>
struct Poison {
  Ints<T> seen{};

  FASTATTN_INLINE void watch(Vec<T> x) { seen |= Ints<T>(x - x); }
  FASTATTN_INLINE T value() const { return reduce<Sum>(Vec<T>(seen))[0]; }
  FASTATTN_INLINE bool is_absent() const { return value() == 0; }
};

// Lane i gets the reduction of v[i], for i < kCount, at a fraction of the cost of kCount calls of
// reduce() and with the same bits. Overwrites v.
template <class Op, int kCount, int kStep = 1, class V>
FASTATTN_INLINE V reduce_each(V* v) {
  if constexpr (kStep == kLanesOf<V>) {
    return v[0];
  } else {
    constexpr int kHalf = (kCount + 1) / 2;
    FASTATTN_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      const V a = v[2 * i], b = v[2 * i + 1 < kCount ? 2 * i + 1 : 2 * i];
      v[i] = Op::of(shuffle<Unzip<V, kStep, 0>>(a, b), shuffle<Unzip<V, kStep, 1>>(a, b));
    }
    return reduce_each<Op, kHalf, 2 * kStep>(v);
  }
}

// Transposes a square of as many vectors as there are lanes.
template <int kStep = 1, class V>
FASTATTN_INLINE void transpose(V* v) {
  constexpr int kCount = kLanesOf<V>;
  if constexpr (kStep < kCount) {
    V next[kCount];
    FASTATTN_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      next[i] = shuffle<Unzip<V, kStep, 0>>(v[2 * i], v[2 * i + 1]);
      next[i + kCount / 2] = shuffle<Unzip<V, kStep, 1>>(v[2 * i], v[2 * i + 1]);
    }
    FASTATTN_UNROLL
    for (int i = 0; i < kCount; ++i) v[i] = next[i];
    transpose<2 * kStep>(v);
  }
}

}  // namespace
}  // namespace fastattn
