// Addressing and walking rows.
#pragma once

#include "core/lookahead.h"
#include "simd/lanes.h"

namespace fastattn {
namespace {

FASTATTN_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
FASTATTN_INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
FASTATTN_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
FASTATTN_INLINE T* row(const Rows& rows, int64_t i) {
  return reinterpret_cast<T*>(rows.data + i * rows.stride);
}

// The stride in elements.
template <class T>
FASTATTN_INLINE int64_t pitch(const Rows& rows) {
  return rows.stride / int64_t(sizeof(T));
}

// The cache lines that hold this many vectors.
constexpr int lines_in(int vectors) {
  return (vectors * kVectorBytes + kLineBytes - 1) / kLineBytes;
}

enum Cache { kL2 = 2, kL1 = 3 };

// Asks for `bytes` bytes from `offset` past `base`, which need not be valid memory.
template <Cache kCache = kL2>
FASTATTN_INLINE void prefetch(const void* base, int64_t offset, int64_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(base) + offset;
  for (int64_t at = 0; at < bytes; at += kLineBytes)
    __builtin_prefetch(reinterpret_cast<void*>(first + at), 0, kCache);
}

// Part's interface, for a whole vector.
template <class T>
struct Whole {
  static constexpr int64_t size = kLanes<T>;

  FASTATTN_INLINE Vec<T> load(const T* from) const { return fastattn::load(from); }
  FASTATTN_INLINE void store(T* to, Vec<T> v) const { fastattn::store(to, v); }
  FASTATTN_INLINE Vec<T> keep(Vec<T> v, T) const { return v; }
};

template <class T>
struct Tail : Part<T> {
  int64_t size;

  FASTATTN_INLINE explicit Tail(int64_t n) : Part<T>(n), size(n) {}
  FASTATTN_INLINE Vec<T> keep(Vec<T> v, T fill) const { return keep_first(size, v, fill); }
};

// Calls visit(k, lanes) for each vector of n elements, so that one body serves whole vectors and
// the tail: `lanes` is a Whole or a Tail.
template <class T, class Visit>
FASTATTN_INLINE void for_each_vector(int64_t n, Visit visit) {
  int64_t k = 0;
  for (; k + kLanes<T> <= n; k += kLanes<T>) visit(k, Whole<T>{});
  if (k < n) visit(k, Tail<T>(n - k));
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls visit(Constant<n>) for a run-time n in 1..kMost, to choose a tile's shape.
template <int kMost, class Visit>
FASTATTN_INLINE void with_constant(int64_t n, Visit visit) {
  if constexpr (kMost > 1) {
    if (n < kMost) return with_constant<kMost - 1>(n, visit);
  }
  visit(Constant<kMost>{});
}

}  // namespace
}  // namespace fastattn
