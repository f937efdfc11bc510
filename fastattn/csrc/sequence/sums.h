// out[i] = the sum of weights[e] * x[the row that e names], over the edges e of sequence i.
//
// With several columns, each adds its terms in order, so the shape of a tile changes no bit. A lone
// column has its terms along the lanes instead.
#pragma once

#include "sequence/named_rows.h"

namespace fastattn {
namespace {

constexpr int kSumVectors = 8;

// A vector of the result's columns. It never spans two heads, and so needs only one weight.
struct Slot {
  int64_t column, size;
  int64_t head;
  int64_t offset;  // in bytes, within a row of x
};

template <class T>
FASTATTN_INLINE Slot slot_at(const SequenceOperands& operands, int64_t column) {
  const NamedRows& terms = operands.terms;
  const int64_t head = column / terms.dim, k = column % terms.dim;
  const int64_t rest = least(terms.dim - k, operands.first_column + operands.columns - column);
  const int64_t offset =
      head / terms.group * terms.head_stride + k * stored_bytes<T>(terms.storage);
  return {column, least(rest, kLanes<T>), head, offset};
}

// Keeps kVectors slots in registers while it goes down each of the sequences first..end.
// add(sum, slot, the slot's part of a row, edge) gives the next sum.
template <class T, int kVectors, class Add>
__attribute__((noinline)) void sum_tile(const SequenceOperands operands, const Slot* given,
                                        const int64_t* offsets, int64_t first, int64_t end,
                                        Add add) {
  constexpr int kEdgesAhead = 8 + 32 / kVectors;
  Slot slots[kVectors];
  for (int v = 0; v < kVectors; ++v) slots[v] = given[v];
  for (int64_t i = first; i < end; ++i) {
    Vec<T> sums[kVectors] = {};
    for (int64_t edge = offsets[i], stop = offsets[i + 1]; edge < stop; ++edge) {
      const char* const x = named_row(operands.x, operands.terms, edge);
      const char* const later = row_ahead(operands.x, operands.terms, edge + kEdgesAhead);
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * kVectorBytes % kLineBytes == 0) prefetch<kL1>(later, slots[v].offset, 1);
        sums[v] = add(sums[v], slots[v], x + slots[v].offset, edge);
      }
      prefetch<kL1>(later, slots[kVectors - 1].offset + kVectorBytes - 1, 1);
    }
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      T* const sum = row<T>(operands.out, i) + slots[v].column;
      slots[v].size == kLanes<T> ? store(sum, sums[v]) : Part<T>(slots[v].size).store(sum, sums[v]);
    }
  }
}

// Every column of the sequences first..end. Unless `skip_hidden`, hidden terms only have weight 0.
template <class T>
void sum_columns(const SequenceOperands& operands, const int64_t* offsets, int64_t first,
                 int64_t end, bool skip_hidden) {
  const Rows weights = operands.y, hidden = skip_hidden ? operands.hidden : Rows{};
  const Storage storage = operands.terms.storage;
  const bool by_column = operands.weights_by_column;
  const auto add_any = [=](Vec<T> sum, const Slot& slot, const char* x,
                           int64_t edge) FASTATTN_LAMBDA {
    if (hidden.data && row<char>(hidden, edge)[slot.head]) return sum;
    const Tail<T> lanes(slot.size);
    const T* const weight = row<T>(weights, edge);
    return fma(by_column ? lanes.load(weight + slot.column) : splat(weight[slot.head]),
               load_stored<T>(x, 0, lanes, storage), sum);
  };
  const int64_t last = operands.first_column + operands.columns;
  for (int64_t column = operands.first_column; column < last;) {
    Slot slots[kSumVectors];
    int count = 0;
    bool is_plain = !by_column && !skip_hidden;
    for (; count < kSumVectors && column < last; column += slots[count++].size) {
      slots[count] = slot_at<T>(operands, column);
      is_plain &= slots[count].size == kLanes<T>;
    }
    with_constant<kSumVectors>(count, [&](auto vectors) FASTATTN_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      if (!is_plain) return sum_tile<T, kVectors>(operands, slots, offsets, first, end, add_any);
      with_float_storage<T>(storage, [&](auto known) FASTATTN_LAMBDA {
        const auto add = [weights](Vec<T> sum, const Slot& slot, const char* x,
                                   int64_t edge) FASTATTN_LAMBDA {
          const Vec<T> term = load_stored<T>(x, 0, Whole<T>{}, Storage(decltype(known)::value));
          return fma(splat(row<T>(weights, edge)[slot.head]), term, sum);
        };
        sum_tile<T, kVectors>(operands, slots, offsets, first, end, add);
      });
    });
  }
}

template <class T>
FASTATTN_INLINE T sum_lone_column(const SequenceOperands& operands, int64_t begin, int64_t end) {
  const Storage storage = operands.terms.storage;
  const bool is_contiguous = !operands.terms.numbers && !operands.y.data;
  Vec<T> total{};
  for_each_vector<T>(end - begin, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    if (is_contiguous)
      return void(total += load_stored<T>(operands.x.data, begin + k, lanes, storage));
    T terms[kLanes<T>] = {};
    for (int64_t i = 0, edge = begin + k; i < lanes.size; ++i, ++edge) {
      if (operands.hidden.data && *row<char>(operands.hidden, edge)) continue;
      prefetch<kL1>(row_ahead(operands.x, operands.terms, edge + 32), 0, 1);
      terms[i] = element<T>(named_row(operands.x, operands.terms, edge), 0, storage);
      if (operands.y.data) terms[i] *= *row<T>(operands.y, edge);
    }
    total += load(terms);
  });
  return reduce<Sum>(total)[0];
}

template <class T>
void sum_sequences(const SequenceOperands& given, const int64_t* offsets, int64_t first,
                   int64_t end) {
  SequenceOperands operands = given;
  if (operands.columns == 1) {
    for (int64_t i = first; i < end; ++i)
      *row<T>(operands.out, i) = sum_lone_column<T>(given, offsets[i], offsets[i + 1]);
    return;
  }
  if (first == end) return;
  T one = 1;
  if (!operands.y.data) operands.y = {reinterpret_cast<char*>(&one), 0};
  sum_columns<T>(operands, offsets, first, end, false);
  // A weight of 0 times a hidden NaN is NaN, so a sum that is not finite is done again without
  // them.
  for (int64_t i = first; operands.hidden.data && i < end; ++i) {
    const T* const sums = row<T>(operands.out, i) + operands.first_column;
    Poison<T> poison;
    for_each_vector<T>(operands.columns, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      poison.watch(lanes.load(sums + k));
    });
    if (!poison.is_absent()) sum_columns<T>(operands, offsets, i, i + 1, true);
  }
}

// A sum has no maxima, so their half of `stats` holds it until it is widened to double.
template <class T>
void sum_piece(const SequenceOperands& given, int64_t begin, int64_t end, double* stats) {
  SequenceOperands operands = given;
  char* const sums = reinterpret_cast<char*>(stats + operands.columns);
  const int64_t offsets[] = {begin, end};
  operands.out = {sums - operands.first_column * sizeof(T), 0};
  sum_sequences<T>(operands, offsets, 0, 1);
  for (int64_t k = 0; k < operands.columns; ++k) stats[k] = element<T>(sums, k);
}

template <class T>
void store_merged_sum(const SequenceOperands& operands, int64_t sequence, int64_t,
                      const double* stats) {
  T* const sums = row<T>(operands.out, sequence) + operands.first_column;
  for (int64_t k = 0; k < operands.columns; ++k) sums[k] = T(stats[k]);
}

}  // namespace
}  // namespace fastattn
