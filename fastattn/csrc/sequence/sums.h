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
// With kPerHead, they are whole and adjacent, in the compute type, and that many share a weight.
template <class T, int kVectors, int kPerHead>
void sum_tile(const SequenceOperands& given, const Slot* given_slots, const int64_t* offsets,
              int64_t first, int64_t end) {
  constexpr int kEdgesAhead = 20 + 32 / kVectors;
  const SequenceOperands operands = given;
  const Storage storage = kPerHead ? kNative : operands.terms.storage;
  Slot slots[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    const Slot& lead = given_slots[0];
    slots[v] = kPerHead ? Slot{lead.column + v * kLanes<T>, kLanes<T>,
                               lead.head + v / most(kPerHead, 1), lead.offset + v * kVectorBytes}
                        : given_slots[v];
  }
  for (int64_t i = first; i < end; ++i) {
    Vec<T> sums[kVectors] = {};
    prefetch(row<T>(operands.out, i) + slots[0].column, kListsAhead * operands.out.stride,
             kVectors * kVectorBytes);
    for (int64_t edge = offsets[i], stop = offsets[i + 1]; edge < stop; ++edge) {
      const char* const x = named_row(operands.x, operands.terms, edge);
      const char* const later = row_ahead(operands.x, operands.terms, edge + kEdgesAhead);
      const T* const weights = row<T>(operands.y, edge);
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Slot& slot = slots[v];
        if (v * kVectorBytes % kLineBytes == 0) prefetch(later, slot.offset, 1);
        if (!kPerHead && operands.hidden.data && row<char>(operands.hidden, edge)[slot.head])
          continue;
        const auto add = [&](auto lanes) FASTATTN_LAMBDA {
          const Vec<T> weight = !kPerHead && operands.weights_by_column
                                    ? lanes.load(weights + slot.column)
                                    : splat(weights[slot.head]);
          sums[v] = fma(weight, load_stored<T>(x + slot.offset, 0, lanes, storage), sums[v]);
        };
        slot.size == kLanes<T> ? add(Whole<T>{}) : add(Tail<T>(slot.size));
      }
      prefetch(later, slots[kVectors - 1].offset + kVectorBytes - 1, 1);
    }
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      T* const sum = row<T>(operands.out, i) + slots[v].column;
      slots[v].size == kLanes<T> ? store(sum, sums[v]) : Part<T>(slots[v].size).store(sum, sums[v]);
    }
  }
}

// Whether sum_tile may take these slots with that kPerHead.
template <class T>
bool are_regular(const Slot* slots, int count, int per_head) {
  bool regular = true;
  for (int v = 0; v < count; ++v) {
    regular &= slots[v].size == kLanes<T> && slots[v].head == slots[0].head + v / per_head &&
               slots[v].offset == slots[0].offset + v * kVectorBytes;
  }
  return regular;
}

template <class T>
void sum_columns(const SequenceOperands& operands, const int64_t* offsets, int64_t first,
                 int64_t end) {
  const bool is_plain =
      operands.terms.storage == kNative && !operands.weights_by_column && !operands.hidden.data;
  const int64_t last = operands.first_column + operands.columns;
  for (int64_t column = operands.first_column; column < last;) {
    Slot slots[kSumVectors];
    int count = 0;
    for (; count < kSumVectors && column < last; column += slots[count++].size)
      slots[count] = slot_at<T>(operands, column);
    with_constant<kSumVectors>(count, [&](auto vectors) FASTATTN_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      const auto fits = [&](int per_head) {
        return is_plain && are_regular<T>(slots, count, per_head);
      };
      const auto tile = fits(kVectors) ? sum_tile<T, kVectors, kVectors>
                        : fits(1)      ? sum_tile<T, kVectors, 1>
                        : fits(2)      ? sum_tile<T, kVectors, 2>
                        : fits(4)      ? sum_tile<T, kVectors, 4>
                                       : sum_tile<T, kVectors, 0>;
      tile(operands, slots, offsets, first, end);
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
  operands.hidden = {};
  sum_columns<T>(operands, offsets, first, end);
  operands.hidden = given.hidden;
  // A weight of 0 times a hidden NaN is NaN, so a sum that is not finite is done again without
  // them.
  for (int64_t i = first; operands.hidden.data && i < end; ++i) {
    const T* const sums = row<T>(operands.out, i) + operands.first_column;
    Poison<T> poison;
    for_each_vector<T>(operands.columns, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      poison.watch(lanes.load(sums + k));
    });
    if (!poison.is_absent()) sum_columns<T>(operands, offsets, i, i + 1);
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
