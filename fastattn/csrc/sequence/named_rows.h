// Finding the rows that edges name. They lie anywhere, so tiles ask for them some edges ahead.
#pragma once

#include "sequence/tiles.h"
#include "simd/storage.h"

namespace fastattn {
namespace {

constexpr int kListsAhead = 8;  // short lists go through their own rows too fast for the hardware

FASTATTN_INLINE const char* named_row(const Rows& x, const NamedRows& named, int64_t edge) {
  return row<char>(x, named.numbers ? named.numbers[edge] : edge);
}

FASTATTN_INLINE const char* row_ahead(const Rows& x, const NamedRows& named, int64_t edge) {
  return named_row(x, named, least(edge, named.edges - 1));
}

}  // namespace
}  // namespace fastattn
