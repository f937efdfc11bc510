// The two relative terms of logit.h's dot product, where d is the distance:
//   q . relative_keys[d] + k . relative_queries[d]
//
// A tile of m queries and n keys meets only m + n - 1 distances. So a stretch of one table stands
// in for the keys, or of the other for the queries, in the panel's own product, and the result is
// read along its diagonals. Nothing outlives the tile, and a pair's bits do not depend on the tile.
#pragma once

#include "fused/panel.h"

namespace fastattn {
namespace {

// A tile's scratch is kKeyBlock rows of scores, twice as many spare rows, and then room for a
// stretch of a table in the form that the product takes.
template <class T>
FASTATTN_INLINE T* table_room(T* spare) {
  return spare + 2 * kKeyBlock * kWidth<T>;
}

FASTATTN_INLINE int64_t clipped(const RelativeTable& table, int64_t distance) {
  return most(-table.radius, least(distance, table.radius));
}

FASTATTN_INLINE char* vector_at(const RelativeTable& table, char* head, int64_t distance) {
  return head + (clipped(table, distance) + table.radius) * table.stride;
}

// The distances j - p that a tile meets, with both ends included.
struct Distances {
  int64_t lowest, highest;

  FASTATTN_INLINE Distances(const Panel& panel, const KeyBlock& block)
      : lowest(block.begin - panel.rows[panel.count - 1].position),
        highest(block.end - 1 - panel.rows[0].position) {}

  FASTATTN_INLINE bool share_a_vector(const RelativeTable& table) const {
    return clipped(table, lowest) == clipped(table, highest);
  }
};

// Lane i of row r becomes that of row r + shifts[i], for `count` rows of one vector. It is a barrel
// shifter, with a pass for each bit of the largest shift.
template <class T>
FASTATTN_INLINE void shift_lanes(T* rows, int64_t count, Ints<T> shifts, int64_t largest) {
  for (int step = 1; step <= largest; step *= 2) {
    const Ints<T> moves = (shifts & step) != 0;
    for (int64_t r = 0; r + step < count + largest; ++r) {
      T* const at = rows + r * kWidth<T>;
      const Vec<T> here = load(at), below = load(at + step * kWidth<T>);
      store(at, moves ? below : here);
    }
  }
}

// dots[j][i] += query i . table[j - p(i)], for the rows whose table of relative keys is `head`.
// Row r of `band` has every query's product at the distance lowest + r.
template <class T, int kVectors, class Products>
void add_relative_keys(const AttentionOptions& options, const Panel& panel, const KeyBlock& block,
                       char* head, const T* queries, T* dots, T* band) {
  const RelativeTable& table = options.scoring.relative_keys;
  const Distances met(panel, block);
  const bool is_constant = met.share_a_vector(table);
  const int64_t count = block.end - block.begin;
  const int64_t height = is_constant ? 1 : met.highest - met.lowest + 1;
  const int64_t begin = is_constant ? 0 : clipped(table, met.lowest) - met.lowest;
  const int64_t end = is_constant ? 1 : clipped(table, met.highest) - met.lowest + 1;
  const Rows stretch{vector_at(table, head, met.lowest), table.stride};
  Products::template keys_by_queries<kVectors>(
      options, Products::as_keys(options, stretch, end - begin, table_room(band)), queries,
      band + begin * kWidth<T>, nullptr);

  for (int first = 0; first < kVectors * kLanes<T>; first += kLanes<T>) {
    T* rows = band + first;
    const Vec<T> before = load(rows + begin * kWidth<T>),
                 after = load(rows + (end - 1) * kWidth<T>);
    for (int64_t r = 0; r < begin; ++r) store(rows + r * kWidth<T>, before);
    for (int64_t r = end; r < height; ++r) store(rows + r * kWidth<T>, after);
    const int64_t latest = lane(panel, first + kLanes<T> - 1).position;
    typename Traits<T>::Int shifts[kLanes<T>], owners[kLanes<T>];
    for (int i = 0; i < kLanes<T>; ++i) {
      shifts[i] = latest - lane(panel, first + i).position;
      owners[i] = lane(panel, first + i).relative_keys == head;
    }
    if (!is_constant) {
      rows += (block.begin - latest - met.lowest) * kWidth<T>;
      shift_lanes<T>(rows, count, load(shifts), shifts[0]);
    }
    const Ints<T> is_own = load(owners) != 0;
    for (int64_t j = 0; j < count; ++j, rows += is_constant ? 0 : kWidth<T>) {
      T* const at = dots + j * kWidth<T> + first;
      const Vec<T> dot = load(at), sum = dot + load(rows);
      store(at, is_own ? sum : dot);
    }
  }
}

// dots[j][i] += key j . table[j - p(i)], with the tables of relative queries.
//
// Continue the panel's rows past its end, `period` heads to a position, and let column c be the
// vector that row c takes for the block's last key. A key that is u earlier is as far from row i as
// the last is from row i + u * period, so it needs the kWidth columns from u * period.
template <class T, int kVectors, class Products>
void add_relative_queries(const AttentionOptions& options, const Panel& panel,
                          const KeyBlock& block, T* dots, T* spare) {
  const RelativeTable& table = options.scoring.relative_queries;
  const int64_t last = block.end - block.begin - 1, period = least(options.group, panel.count);
  T* const columns = table_room(spare);
  T* const products = spare + kWidth<T>;  // a load may start a row early
  const auto multiply_columns = [&](auto vectors, int64_t first, int64_t begin,
                                    int64_t end) FASTATTN_LAMBDA {
    Query rows[kWidth<T>];
    const Panel stretch{rows, vectors.value * kLanes<T>};
    for (int64_t i = 0, head = first % period, later = first / period; i < stretch.count; ++i) {
      const Query& query = panel.rows[head];
      rows[i].q = vector_at(table, query.relative_queries, block.end - 1 - query.position - later);
      if (++head == period) head = 0, ++later;
    }
    rows_to_columns<T>(stretch, &Query::q, options.dim, kNative, options.scoring.query_scale,
                       columns);
    Products::prepare_queries(options, stretch, columns);
    const KeyBlock keys{{row<char>(block.keys, begin), block.keys.stride},
                        {},
                        begin,
                        end,
                        block.scales ? block.scales + begin : nullptr};
    Products::template keys_by_queries<decltype(vectors)::value>(
        options, keys, columns, products + begin * kWidth<T>, nullptr);
  };

  // If the tile is clipped to one end of the table, every vector of columns is like the first.
  if (Distances(panel, block).share_a_vector(table) && kLanes<T> % period == 0) {
    multiply_columns(Constant<1>{}, 0, 0, last + 1);
    for (int64_t at = 0; at <= last * kWidth<T>; at += kWidth<T>) {
      for (int i = 0; i < kVectors * kLanes<T>; i += kLanes<T>)
        store(dots + at + i, load(dots + at + i) + load(products + at));
    }
    return;
  }
  for (int64_t first = 0; first < last * period + panel.count; first += kWidth<T>) {
    const int64_t begin = most(last - (first + kWidth<T> - 1) / period, 0);
    const int64_t end = last + 1 - ceil_div(most(first + 1 - panel.count, 0), period);
    multiply_columns(Constant<2>{}, first, begin, end);
    for (int64_t j = begin; j < end; ++j) {
      for (int i = 0; i < kVectors * kLanes<T>; i += kLanes<T>) {
        const int from = (last - j) * period - first + i;
        const Ints<T> is_here = ((kLaneNumbers<T> + from) & -kWidth<T>) == 0;
        T* const at = dots + j * kWidth<T> + i;
        const Vec<T> dot = load(at), sum = dot + load(products + j * kWidth<T> + from);
        store(at, is_here ? sum : dot);
      }
    }
  }
}

template <class T, int kVectors, class Products>
FASTATTN_INLINE void add_relative_terms(const AttentionOptions& options, const Panel& panel,
                                        const KeyBlock& block, const T* queries, T* dots,
                                        T* spare) {
  const Query* const rows = panel.rows;
  for (int64_t i = 0; rows[0].relative_keys && i < panel.count; ++i) {
    if (i > 0 && rows[i].relative_keys == rows[0].relative_keys)
      break;  // each table has had a turn
    add_relative_keys<T, kVectors, Products>(options, panel, block, rows[i].relative_keys, queries,
                                             dots, spare);
  }
  if (rows[0].relative_queries)
    add_relative_queries<T, kVectors, Products>(options, panel, block, dots, spare);
}

}  // namespace
}  // namespace fastattn
