// The attention padding mask.
#pragma once

#include "simd/walk.h"

namespace fastattn {
namespace {

template <class T>
void mask_rows(int64_t rows, int64_t dim, int64_t kept, double value, Rows source, Rows target) {
  constexpr int kRowsAhead = 4;  // the hardware does not foresee reads that skip the padding
  const Vec<T> fill = splat(T(value));
  for (int64_t i = 0; i < rows; ++i) {
    const T* x = row<T>(source, i);
    T* out = row<T>(target, i);
    if (x != out) {
      prefetch(x, kRowsAhead * source.stride, least(kept * sizeof(T), 1024));
      for_each_vector<T>(kept, [&](int64_t k, auto lanes)
                                   FASTATTN_LAMBDA { lanes.store(out + k, lanes.load(x + k)); });
    }
    for_each_vector<T>(dim - kept, [&](int64_t k, auto lanes)
                                       FASTATTN_LAMBDA { lanes.store(out + kept + k, fill); });
  }
}

}  // namespace
}  // namespace fastattn
