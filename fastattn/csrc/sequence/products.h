// The dot products of each query with the keys in its list. tiles.h gives the formula.
//
// A register tile has a few heads of a few consecutive edges, wherever lists end, so short lists
// waste no lanes. It ends in one transposing sum, which leaves a product in each lane.
#pragma once

#include "fused/logit.h"
#include "sequence/named_rows.h"

namespace fastattn {
namespace {

constexpr int kBatchEdges = 64, kKeysAhead = 24;

// The rows of some edges, padded to whole tiles. `keys` goes on to those that are to be prefetched.
struct EdgeBatch {
  int64_t count;
  const char* queries[kBatchEdges + 1];
  const char* keys[kBatchEdges + kKeysAhead];
};

// kHeads divides the number of heads. kVectors is the size of one in whole vectors, or 0 for any.
template <class T, int kHeads, int kVectors>
void dot_batch(const ListProducts& given, const EdgeBatch& batch, T* out) {
  constexpr int kEdges = kLanes<T> / kHeads;
  const ListProducts p = given;
  const Storage storage = kVectors ? kNative : p.keys.storage;
  const int64_t dim = kVectors ? kVectors * kLanes<T> : p.keys.dim;
  for (int64_t first = 0; first < batch.count; first += kEdges) {
    for (int64_t head = 0; head < p.heads; head += kHeads) {
      // With kVectors, heads are adjacent and none is shared, so these offsets are constants.
      int64_t in_query[kHeads], in_key[kHeads];
      for (int h = 0; h < kHeads; ++h) {
        in_query[h] = (head + h) * (kVectors ? dim * sizeof(T) : p.q_head_stride);
        in_key[h] = kVectors ? in_query[h] : (head + h) / p.keys.group * p.keys.head_stride;
      }
      Vec<T> sums[kLanes<T>];
      FASTATTN_UNROLL
      for (int i = 0; i < kEdges; ++i) {
        const char *query = batch.queries[first + i], *key = batch.keys[first + i];
        const char* const later = batch.keys[first + i + kKeysAhead];
        if (batch.queries[first + i + 1] != query)  // the end of a list
          prefetch(query, kListsAhead * p.q.stride + in_query[0], kHeads * dim * sizeof(T));
        FASTATTN_UNROLL
        for (int h = 0; h < kHeads; ++h) {
          Vec<T> sum{};
          for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
            const int64_t at = k * stored_bytes<T>(storage);
            // By a line's last byte, so that an unaligned row is covered to its end.
            if (at % kLineBytes == 0) prefetch(later, in_key[h] + at + kLineBytes - 1, 1);
            sum = fma(lanes.load(reinterpret_cast<const T*>(query + in_query[h]) + k),
                      load_stored<T>(key + in_key[h], k, lanes, storage), sum);
          });
          sums[i * kHeads + h] = sum;
        }
      }
      T dots[kEdges][kHeads];
      store(dots[0], reduce_each<Sum, kLanes<T>>(sums) * T(p.scale));
      FASTATTN_UNROLL
      for (int i = 0; i < kEdges; ++i) {
        if (first + i < batch.count)
          __builtin_memcpy(out + (first + i) * p.heads + head, dots[i], sizeof(dots[i]));
      }
    }
  }
}

// Small heads are unrolled, since a loop of a few turns costs more than its body.
template <class T, int kHeads = (kLanes<T> < 4 ? kLanes<T> : 4)>
auto dot_batch_for(const ListProducts& p) -> decltype(&dot_batch<T, 1, 0>) {
  if constexpr (kHeads > 1) {
    if (p.heads % kHeads) return dot_batch_for<T, kHeads / 2>(p);
  }
  const int64_t size = p.keys.dim * sizeof(T);
  const bool are_adjacent =
      p.keys.group == 1 && p.keys.head_stride == size && p.q_head_stride == size;
  if (p.keys.storage == kNative && (are_adjacent || p.heads == 1)) {
    if (size == kVectorBytes) return dot_batch<T, kHeads, 1>;
    if (size == 2 * kVectorBytes) return dot_batch<T, kHeads, 2>;
    if (size == 4 * kVectorBytes) return dot_batch<T, kHeads, 4>;
  }
  return dot_batch<T, kHeads, 0>;
}

template <class T>
void list_products(const ListProducts& given, int64_t list, int64_t begin, int64_t end) {
  const ListProducts p = given;
  const auto dots = dot_batch_for<T>(p);
  for (int64_t first = begin; first < end; first += kBatchEdges) {
    EdgeBatch batch;
    batch.count = least(kBatchEdges, end - first);
    for (int i = 0; i <= kBatchEdges; ++i) {
      while (least(first + i, end - 1) >= p.offsets[list + 1]) ++list;
      batch.queries[i] = row<char>(p.q, list);
    }
    for (int i = 0; i < kBatchEdges + kKeysAhead; ++i) {
      batch.keys[i] = row_ahead(p.k, p.keys, first + i);
      if (i >= kKeysAhead) prefetch(batch.keys[i], 0, 1);  // the tiles ask for the rest
    }
    T* const out = reinterpret_cast<T*>(p.out) + first * p.heads;
    dots(p, batch, out);
    if (!p.bias) continue;
    const T* const bias = reinterpret_cast<const T*>(p.bias) + first * p.heads;
    for_each_vector<T>(batch.count * p.heads, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      lanes.store(out + k, add_bias<T>(lanes.load(out + k), lanes.load(bias + k)));
    });
  }
}

}  // namespace
}  // namespace fastattn
