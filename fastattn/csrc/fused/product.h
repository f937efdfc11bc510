// The matrix product under attention: elements of A are broadcast from where they lie, and rows of
// B fill the lanes, so that nothing is reduced across a vector.
#pragma once

#include "simd/walk.h"

namespace fastattn {
namespace {

// C (+)= A B. Strides are in elements, and the rows of B and C are whole vectors. The functions
// below also take a type derived from this one, which adds or puts the sums otherwise.
template <class T>
struct Product {
  int64_t depth;
  const T* a;  // element (i, k) is a[i * a_row + k * a_depth]
  int64_t a_row, a_depth;
  const T* b;
  int64_t b_row;
  T* c;
  int64_t c_row;
  const T* decay;  // C = C * decay + A B, with a factor per column; null for C = A B
  Lookahead* ahead = nullptr;

  // What the sums for vector v of the columns start from.
  FASTATTN_INLINE Vec<T> start(int) const { return Vec<T>{}; }

  static FASTATTN_INLINE Vec<T> add(Vec<T> a, Vec<T> b, Vec<T> sum) { return fma(a, b, sum); }

  // Takes a finished register tile, whose first row is `first`.
  template <int kRows, int kVectors>
  FASTATTN_INLINE void put(int64_t first, Vec<T> (&sums)[kRows][kVectors]) const {
    T* const tile = c + first * c_row;
    if (decay) {
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec<T> factor = load(decay + v * kLanes<T>);
        FASTATTN_UNROLL
        for (int i = 0; i < kRows; ++i) {
          sums[i][v] = fma(load(tile + i * c_row + v * kLanes<T>), factor, sums[i][v]);
        }
      }
    }
    FASTATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) store(tile + i * c_row + v * kLanes<T>, sums[i][v]);
    }
  }

  FASTATTN_INLINE void skip_columns(int64_t count) { b += count, c += count; }
};

// Which factor's elements are -0 for a hidden pair. A product that skips hidden pairs ignores the
// other factor there.
enum Marks { kUnmarked, kInA, kInB };

template <class T, Marks kMarks, class P = Product<T>>
FASTATTN_INLINE Vec<T> add_term(Vec<T> a, Vec<T> b, Vec<T> sum) {
  if constexpr (kMarks == kUnmarked) {
    return P::add(a, b, sum);
  } else {
    return Ints<T>(kMarks == kInA ? a : b) == Ints<T>(splat(T(-0.0))) ? sum : P::add(a, b, sum);
  }
}

template <class T, int kRows, int kVectors, Marks kMarks, class P>
FASTATTN_INLINE void product_tile(const P& p, int64_t first, int64_t a_row, int64_t a_depth) {
  Vec<T> sums[kRows][kVectors];
  FASTATTN_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    sums[i / kVectors][i % kVectors] = p.start(i % kVectors);
  const T* a = p.a + first * a_row;
  const T* b = p.b;
  const auto advance = [&]() FASTATTN_LAMBDA {
    Vec<T> lanes[kVectors];
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) lanes[v] = load(b + v * kLanes<T>);
    FASTATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec<T> x = splat(a[i * a_row]);
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[i][v] = add_term<T, kMarks, P>(x, lanes[v], sums[i][v]);
      }
    }
    a += a_depth;
    b += p.b_row;
  };
  int64_t k = 0;
  if (kRows >= 4 && p.ahead && is_pending(*p.ahead)) {
    for (Fetcher fetch{*p.ahead}; k < p.depth && fetch(1); ++k) advance();
  }
  _Pragma("GCC unroll 2") for (; k < p.depth; ++k) advance();
  p.put(first, sums);
}

enum Walk { kAlongRows, kDownColumns, kEitherWay };  // of A, as k advances

template <class T, int kVectors, Walk kWalk, Marks kMarks, class P>
__attribute__((noinline)) void product_rows(const P& given, int64_t rows) {
  const P p = given;
  const int64_t a_row = kWalk == kDownColumns ? 1 : p.a_row;
  const int64_t a_depth = kWalk == kAlongRows ? 1 : p.a_depth;
  int64_t i = 0;
  const auto tile = [&](auto height) FASTATTN_LAMBDA {
    product_tile<T, decltype(height)::value, kVectors, kMarks>(p, i, a_row, a_depth);
    i += height.value;
  };
  if constexpr (kMarks == kUnmarked) {
    // Two tiles of 4 rows beat one of 6 and one of 2, which cannot hide the FMA's latency.
    while (rows - i >= kProductRows && (kProductRows == 8 || rows - i != 8))
      tile(Constant<kProductRows>{});
    while (rows - i >= 4) tile(Constant<4>{});
  }
  while (rows - i >= 2) tile(Constant<2>{});
  if (i < rows) tile(Constant<1>{});
}

// The product for `rows` rows and one or two vectors of columns. One of A's strides must be 1.
template <class T, int kVectors, Marks kMarks = kInB, class P = Product<T>>
FASTATTN_INLINE void multiply(const P& p, int64_t rows, bool skip_hidden = false) {
  if (skip_hidden) return product_rows<T, kVectors, kEitherWay, kMarks>(p, rows);
  if (p.a_depth == 1) return product_rows<T, kVectors, kAlongRows, kUnmarked>(p, rows);
  product_rows<T, kVectors, kDownColumns, kUnmarked>(p, rows);
}

// The product for any number of columns, rounded up to whole vectors. Each pair of vectors has the
// same `decay`, and any marks are in A.
template <class T, class P = Product<T>>
FASTATTN_INLINE void multiply_wide(P p, int64_t rows, int64_t columns, bool skip_hidden) {
  for (; columns > kLanes<T>; columns -= 2 * kLanes<T>) {
    multiply<T, 2, kInA>(p, rows, skip_hidden);
    p.skip_columns(2 * kLanes<T>);
  }
  if (columns > 0) multiply<T, 1, kInA>(p, rows, skip_hidden);
}

}  // namespace
}  // namespace fastattn
