// Part, for the 128-bit targets, which have no masked loads or stores.
#pragma once

#include "simd/types.h"

namespace fastattn {
namespace {

template <class T>
struct Part {
  int count;

  FASTATTN_INLINE explicit Part(int64_t n) : count(int(n)) {}

  FASTATTN_INLINE Vec<T> load(const T* from) const {
    if (count == kLanes<T>) return fastattn::load(from);
    Vec<T> v{};
    FASTATTN_UNROLL
    for (int i = 0; i < kLanes<T> - 1; ++i) {
      if (i < count) v[i] = from[i];
    }
    return v;
  }

  FASTATTN_INLINE void store(T* to, Vec<T> v) const {
    if (count == kLanes<T>) return fastattn::store(to, v);
    FASTATTN_UNROLL
    for (int i = 0; i < kLanes<T> - 1; ++i) {
      if (i < count) to[i] = v[i];
    }
  }
};

}  // namespace
}  // namespace fastattn
