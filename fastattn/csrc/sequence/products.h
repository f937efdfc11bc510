// The dot products of each query with the keys in its list. tiles.h gives the formula.
//
// The result is a flat run of (edge, head) pairs. A vector of them shares one transposing sum,
// whatever the number of heads and wherever lists end, so short lists waste no lanes.
#pragma once

#include "attention/logit.h"
#include "sequence/named_rows.h"

namespace fastattn {
namespace {

template <class T>
struct Pair {
  const T* query;
  const char* key;
};

// The dot products of a vector of pairs. kVectors is their rows' size in whole vectors, or 0 for
// any.
template <class T, int kStorage, int kVectors>
Vec<T> dot_each_pair(const Pair<T>* pairs, int64_t dim) {
  if constexpr (kVectors > 0) dim = kVectors * kLanes<T>;
  Vec<T> sums[kLanes<T>] = {};
  FASTATTN_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      const Vec<T> key = load_stored<T>(pairs[i].key, k, lanes, Storage(kStorage));
      sums[i] = fma(lanes.load(pairs[i].query + k), key, sums[i]);
    });
  }
  return reduce_each<Sum, kLanes<T>>(sums);
}

// Small heads are unrolled, since a loop of a few turns costs more than its body.
template <class T>
auto pair_dots_for(int64_t dim, Storage storage) {
  Vec<T> (*dots)(const Pair<T>*, int64_t);
  with_float_storage<T>(storage, [&](auto known) FASTATTN_LAMBDA {
    constexpr int kStorage = decltype(known)::value;
    dots = dim == kLanes<T>       ? dot_each_pair<T, kStorage, 1>
           : dim == 2 * kLanes<T> ? dot_each_pair<T, kStorage, 2>
           : dim == 4 * kLanes<T> ? dot_each_pair<T, kStorage, 4>
                                  : dot_each_pair<T, kStorage, 0>;
  });
  return dots;
}

template <class T>
void list_products(const ListProducts& given, int64_t list, int64_t begin, int64_t end) {
  constexpr int kBytesAhead = 4096;
  const ListProducts p = given;
  const auto dots = pair_dots_for<T>(p.keys.dim, p.keys.storage);
  const int64_t head_bytes = p.keys.dim * stored_bytes<T>(p.keys.storage);
  const int64_t edges_ahead =
      1 + least(kBytesAhead / most(p.heads / p.keys.group * head_bytes, 1), 32);
  Pair<T> pairs[kLanes<T>];
  int filled = 0;
  int64_t done = begin * p.heads;
  const auto flush = [&](auto lanes) FASTATTN_LAMBDA {
    Vec<T> logits = dots(pairs, p.keys.dim) * T(p.scale);
    if (p.bias) logits = add_bias<T>(logits, lanes.load(reinterpret_cast<const T*>(p.bias) + done));
    lanes.store(reinterpret_cast<T*>(p.out) + done, logits);
    done += kLanes<T>, filled = 0;
  };
  for (int64_t edge = begin; edge < end; ++edge) {
    while (edge >= p.offsets[list + 1]) ++list;
    const char* query = row<char>(p.q, list);
    const char* const key = named_row(p.k, p.keys, edge);
    const char* const later = row_ahead(p.k, p.keys, edge + edges_ahead);
    for (int64_t head = 0, at = 0; head < p.heads; at += p.keys.head_stride) {
      prefetch<kL1>(later, at + head_bytes - 1, 1);
      prefetch<kL1>(later, at, head_bytes);
      for (int64_t member = 0; member < p.keys.group; ++member, ++head, query += p.q_head_stride) {
        pairs[filled++] = {reinterpret_cast<const T*>(query), key + at};
        if (filled == kLanes<T>) flush(Whole<T>{});
      }
    }
  }
  for (int i = filled; filled && i < kLanes<T>; ++i) pairs[i] = pairs[0];
  if (filled) flush(Tail<T>(filled));
}

}  // namespace
}  // namespace fastattn
