// A panel with its queries in the lanes: moving rows in and out of that layout, and adding biases.
//
// Every matrix here has a column per query, and rows of kWidth elements.
#pragma once

#include "fused/logit.h"
#include "fused/visibility.h"

namespace fastattn {
namespace {

template <class T>
constexpr int kWidth = 2 * kLanes<T>;

// n rounded up to a multiple of kAlignment bytes: the length that scratch rows are allocated with.
template <class T>
FASTATTN_INLINE int64_t padded(int64_t n) {
  return ceil_div(n * sizeof(T), kAlignment) * (kAlignment / sizeof(T));
}

// Lanes past the panel's last row repeat it, and are never stored.
FASTATTN_INLINE const Query& lane(const Panel& panel, int64_t i) {
  return panel.rows[least(i, panel.count - 1)];
}

// Calls visit(Constant<the panel's number of vectors>).
template <class T, class Visit>
FASTATTN_INLINE void with_vectors(const Panel& panel, Visit visit) {
  with_constant<2>(ceil_div(panel.count, kLanes<T>), visit);
}

// columns[k][i] = factor * (the `field` row of query i)[k].
template <class T>
void rows_to_columns(const Panel& panel, char* Query::* field, int64_t dim, Storage storage,
                     T factor, T* columns) {
  for (int64_t first = 0; first < panel.count; first += kLanes<T>) {
    const char* rows[kLanes<T>];
    for (int i = 0; i < kLanes<T>; ++i) rows[i] = lane(panel, first + i).*field;
    for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      Vec<T> square[kLanes<T>];
      const auto fill = [&](Storage known) FASTATTN_LAMBDA {
        FASTATTN_UNROLL
        for (int i = 0; i < kLanes<T>; ++i) square[i] = load_stored<T>(rows[i], k, lanes, known);
      };
      storage == kNative ? fill(kNative) : fill(storage);
      transpose(square);
      FASTATTN_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        store(columns + (k + i) * kWidth<T> + first, square[i] * factor);
      }
    });
  }
}

// Calls write(query, k, lanes, vector) with factors[i] * column i, for each query i. Returns
// whether all of that was finite.
template <class T, class Write>
FASTATTN_INLINE bool columns_to_rows(const Panel& panel, int64_t dim, const T* factors,
                                     const T* columns, Write write) {
  Poison<T> poison;
  for (int64_t first = 0; first < panel.count; first += kLanes<T>) {
    const Vec<T> factor = load(factors + first);
    const int64_t count = panel.count - first;
    for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      Vec<T> square[kLanes<T>];
      FASTATTN_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = load(columns + (k + least(i, lanes.size - 1)) * kWidth<T> + first) * factor;
        poison.watch(square[i]);
      }
      transpose(square);
      FASTATTN_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        if (i < count) write(panel.rows[first + i], k, lanes, square[i]);
      }
    });
  }
  return poison.is_absent();
}

// Adds ALiBi to the scores of kLanes queries, from `first`.
template <class T>
void alibi_scores(const Panel& panel, int64_t first, const KeyBlock& block, T* scores) {
  T slopes[kLanes<T>], distances[kLanes<T>];
  for (int i = 0; i < kLanes<T>; ++i) {
    slopes[i] = element<T>(lane(panel, first + i).slope);
    distances[i] = block.begin - lane(panel, first + i).position;
  }
  const Vec<T> slope = load(slopes), distance = load(distances);
  Vec<T> steps{};
  for (int64_t j = 0, count = block.end - block.begin; j < count; ++j, steps += 1) {
    T* const score = scores + j * kWidth<T> + first;
    store(score, add_alibi<T>(load(score), slope, distance + steps));
  }
}

// If a block is beyond the table's radius for all kLanes queries from `first`, each has one
// relative bias for the whole block. Adds that and returns true, unless there is also a bias or a
// mask.
template <class T>
FASTATTN_INLINE bool add_constant_bias(const Scoring& scoring, const Panel& panel, int64_t first,
                                       const KeyBlock& block, T* scores) {
  if (!panel.rows[0].table || panel.rows[0].bias || panel.has_holes) return false;
  T biases[kLanes<T>];
  for (int i = 0; i < kLanes<T>; ++i) {
    const RelativeBias<T> relative(scoring, lane(panel, first + i), block);
    if (!relative.is_constant()) return false;
    biases[i] = relative.at(0);
  }
  const Vec<T> bias = load(biases);
  for (int64_t j = 0, count = block.end - block.begin; j < count; ++j) {
    T* const score = scores + j * kWidth<T> + first;
    store(score, add_bias<T>(load(score), bias));
  }
  return true;
}

// Adds the biases and hides the mask's holes. `spare` has kBiasRoom for each lane.
template <class T>
void bias_scores(const Scoring& scoring, const Panel& panel, const KeyBlock& block, T* scores,
                 T* spare) {
  for (int64_t first = 0; first < panel.count; first += kLanes<T>) {
    if (add_constant_bias(scoring, panel, first, block, scores)) continue;
    const T* rows[kLanes<T>];
    for (int i = 0; i < kLanes<T>; ++i) {
      const Query &query = lane(panel, first + i), &before = lane(panel, first + most(i - 1, 0));
      const bool repeats = i > 0 && share_bias(query, before);
      rows[i] = repeats ? rows[i - 1] : bias_row(scoring, query, block, spare + i * kBiasRoom<T>);
    }
    for_each_vector<T>(block.end - block.begin, [&](int64_t j, auto lanes) FASTATTN_LAMBDA {
      Vec<T> square[kLanes<T>];
      Ints<T> bits{};
      FASTATTN_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = lanes.load(rows[i] + j);
        bits |= Ints<T>(square[i]);
      }
      if (is_zero(bits)) return;  // common when a bias of 0 and -inf is used as a mask
      transpose(square);
      FASTATTN_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        T* const score = scores + (j + i) * kWidth<T> + first;
        if (i < lanes.size) store(score, add_bias<T>(load(score), square[i]));
      }
    });
  }
}

// Hides the keys outside each query's range, visiting only those that are outside some range.
template <class T>
void clip_scores(const Panel& panel, const KeyBlock& block, T* scores) {
  using Int = typename Traits<T>::Int;
  const Int count = block.end - block.begin;
  const Int shared_begin = least(position_in<T>(block, panel.shared_begin), count);
  const Int shared_end = most(position_in<T>(block, panel.shared_end), shared_begin);
  if (shared_begin == 0 && shared_end >= count) return;
  for (int64_t first = 0; first < panel.count; first += kLanes<T>) {
    Int begins[kLanes<T>], ends[kLanes<T>];
    for (int i = 0; i < kLanes<T>; ++i) {
      begins[i] = position_in<T>(block, lane(panel, first + i).begin);
      ends[i] = position_in<T>(block, lane(panel, first + i).end);
    }
    const Ints<T> from = load(begins), to = load(ends);
    const auto clip = [&](Int j) FASTATTN_LAMBDA {
      T* const score = scores + j * kWidth<T> + first;
      const Vec<T> hidden = splat(-kInfinity<T>);
      store(score, from <= j ? (j < to ? load(score) : hidden) : hidden);
    };
    for (Int j = 0; j < shared_begin; ++j) clip(j);
    for (Int j = shared_end; j < count; ++j) clip(j);
  }
}

}  // namespace
}  // namespace fastattn
