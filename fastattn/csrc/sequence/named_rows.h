// Finding the rows that edges name. They lie anywhere, so tiles ask for them some edges ahead.
#pragma once

#include "sequence/tiles.h"
#include "simd/storage.h"

namespace fastattn {
namespace {

FASTATTN_INLINE const char* named_row(const Rows& x, const NamedRows& named, int64_t edge) {
  return row<char>(x, named.numbers ? named.numbers[edge] : edge);
}

FASTATTN_INLINE const char* row_ahead(const Rows& x, const NamedRows& named, int64_t edge) {
  return named_row(x, named, least(edge, named.edges - 1));
}

// Calls visit(Constant<storage>), so that an inner loop need not test it.
template <class T, class Visit>
FASTATTN_INLINE void with_float_storage(Storage storage, Visit visit) {
  if constexpr (kIsFloat32<T>) {
    if (storage == kFloat16) return visit(Constant<kFloat16>{});
    if (storage == kBFloat16) return visit(Constant<kBFloat16>{});
  }
  visit(Constant<kNative>{});
}

}  // namespace
}  // namespace fastattn
