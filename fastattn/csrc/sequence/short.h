// Softmax of short sequences, which pay more for branches and reductions than for arithmetic.
//
// Sequences are read in batches, into slots of one width, and whole slots are written back in
// order, so a sequence overwrites the excess of the one before. Those too long for a slot (misfits)
// are done again, one by one. Every path adds in the same order, so a sequence's bits do not depend
// on its neighbours.
#pragma once

#include <type_traits>

#include "sequence/sequences.h"

namespace fastattn {
namespace {

constexpr int kBatch = 64, kWidestSlot = 32;

// Slots of half a vector or less, so that several share a vector.
template <class T, int kSlot>
struct NarrowSlots {
  alignas(kVectorBytes) T weights[kBatch][kSlot];

  FASTATTN_INLINE NarrowSlots(const T* x, const T* out, const int64_t* offsets,
                              const int32_t* lengths) {
    constexpr int kShared = kLanes<T> / kSlot;
    for (int i = 0; i < kBatch; ++i)
      __builtin_memcpy(weights[i], x + offsets[i], sizeof(weights[i]));
    for (int i = 0; i < kBatch; i += kShared) {
      prefetch<kL1>(x + offsets[i], sizeof(weights), kVectorBytes);
      prefetch<kL1>(out + offsets[i], sizeof(weights), kVectorBytes);
      Ints<T> ends{};
      FASTATTN_UNROLL
      for (int j = 0; j < kShared; ++j)
        ends = kLaneNumbers<T> / kSlot == j ? Ints<T>{} + lengths[i + j] : ends;
      const Vec<T> logits =
          kLaneNumbers<T> % kSlot < ends ? load(weights[i]) : splat(-kInfinity<T>);
      store(weights[i], softmax_runs<T, kSlot>(logits));
    }
  }

  FASTATTN_INLINE void write(int i, T* out) const {
    __builtin_memcpy(out, weights[i], sizeof(weights[i]));
  }
};

// Slots of whole vectors. Most are far from full, so the sequences are laid end to end again, less
// their maxima, for the exponentials, which are most of the work.
template <class T, int kSlot>
struct WideSlots {
  static constexpr int kVectors = kSlot / kLanes<T>;
  alignas(kVectorBytes) T terms[(kBatch + 1) * kSlot];
  int32_t starts[kBatch + 1];
  T factors[kBatch];

  FASTATTN_INLINE WideSlots(const T* x, const T* out, const int64_t* offsets,
                            const int32_t* lengths) {
    starts[0] = 0;
    for (int i = 0; i < kBatch; ++i) starts[i + 1] = starts[i] + least(lengths[i], kSlot);
    const auto is_own = [&](int i, int v) FASTATTN_LAMBDA {
      return kLaneNumbers<T> + v * kLanes<T> < Ints<T>{} + lengths[i];
    };
    T peaks[kBatch];
    reduce_slots<Max>(peaks, splat(kLowest<T>), [&](int i, int v, Vec<T> peak) FASTATTN_LAMBDA {
      return max(is_own(i, v) ? load(x + offsets[i] + v * kLanes<T>) : splat(kLowest<T>), peak);
    });
    for (int i = 0; i < kBatch; ++i) {
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        store(terms + starts[i] + v * kLanes<T>, load(x + offsets[i] + v * kLanes<T>) - peaks[i]);
    }
    for (int k = 0; k < starts[kBatch]; k += kLanes<T>) {
      prefetch<kL1>(x + offsets[kBatch], k * sizeof(T), 1);
      prefetch<kL1>(out + offsets[0], k * sizeof(T), 1);
      store(terms + k, exp<T>(load(terms + k)));
    }
    reduce_slots<Sum>(factors, Vec<T>{}, [&](int i, int v, Vec<T> total) FASTATTN_LAMBDA {
      return total + (is_own(i, v) ? load(terms + starts[i] + v * kLanes<T>) : Vec<T>{});
    });
    for (int i = 0; i < kBatch; i += kLanes<T>)
      store(factors + i, normalizer<T>(load(factors + i)));
  }

  // results[i] is the reduction across the lanes of fold(i, v, so far) over slot i's vectors.
  template <class Op, class Fold>
  static FASTATTN_INLINE void reduce_slots(T* results, Vec<T> start, Fold fold) {
    for (int first = 0; first < kBatch; first += kLanes<T>) {
      Vec<T> partial[kLanes<T>];
      FASTATTN_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        partial[i] = start;
        FASTATTN_UNROLL
        for (int v = 0; v < kVectors; ++v) partial[i] = fold(first + i, v, partial[i]);
      }
      store(results + first, reduce_each<Op, kLanes<T>>(partial));
    }
  }

  FASTATTN_INLINE void write(int i, T* out) const {
    for (int v = 0; v < kVectors; ++v)
      store(out + v * kLanes<T>, load(terms + starts[i] + v * kLanes<T>) * factors[i]);
  }
};

template <class T, int kSlot>
void softmax_batch(const SequenceOperands& operands, const int64_t* offsets, const int32_t* lengths,
                   int misfits) {
  T* const out = row<T>(operands.out, 0);
  using Slots = std::conditional_t<(kSlot < kLanes<T>), NarrowSlots<T, kSlot>, WideSlots<T, kSlot>>;
  const Slots slots(row<T>(operands.x, 0), out, offsets, lengths);
  // Writing whole slots also overwrites the misfits and the rows after the batch. If `out` is `x`,
  // those are inputs that are still needed, so they are saved and restored.
  T spared[kBatch + 1][kSlot];
  int longer[kBatch + 1];
  for (int i = 0, n = 0; n < misfits; ++i) longer[n] = i, n += lengths[i] > kSlot;
  longer[misfits] = kBatch;
  for (int n = 0; n <= misfits; ++n)
    __builtin_memcpy(spared[n], out + offsets[longer[n]], sizeof(spared[n]));
  for (int i = 0; i < kBatch; ++i) slots.write(i, out + offsets[i]);
  for (int n = 0; n <= misfits; ++n)
    __builtin_memcpy(out + offsets[longer[n]], spared[n], sizeof(spared[n]));
  for (int n = 0; n < misfits; ++n)
    SequenceSoftmax<T>::whole(Flat<T>{operands, offsets[longer[n]], offsets[longer[n] + 1]}, 0);
}

// Takes the narrowest slot, from kSlot on, at which misfits cost less than widening it would.
template <class T, int kSlot = 4>
FASTATTN_INLINE bool try_softmax_batch(const SequenceOperands& operands, const int64_t* offsets,
                                       const int32_t* lengths) {
  int misfits = 0, too_long = 0;
  for (int i = 0; i < kBatch; ++i)
    misfits += lengths[i] > kSlot, too_long += lengths[i] > kWidestSlot;
  if (3 * too_long > kBatch) return false;
  if constexpr (kSlot < kWidestSlot) {
    if (misfits - too_long > kBatch / 8)
      return try_softmax_batch<T, 2 * kSlot>(operands, offsets, lengths);
  }
  softmax_batch<T, kSlot>(operands, offsets, lengths, misfits);
  return true;
}

template <class T>
void softmax_sequences(const SequenceOperands& operands, const int64_t* offsets, int64_t first,
                       int64_t end) {
  constexpr auto one_by_one = whole_sequences<T, SequenceSoftmax<T>>;
  const bool has_batches = operands.columns == 1 && !operands.lse.data;
  int64_t batched = has_batches ? end : first;  // those that have room to spill
  while (batched > first && offsets[batched] + kWidestSlot > offsets[end]) --batched;
  for (; first + kBatch / 8 <= batched; first = least(first + kBatch, batched)) {
    const int64_t last = least(first + kBatch, batched);
    int64_t starts[kBatch + 1];  // a last batch is filled with empty sequences
    int32_t lengths[kBatch];
    const int64_t* bounds = offsets + first;
    if (last - first < kBatch) {
      for (int i = 0; i <= kBatch; ++i) starts[i] = offsets[least(first + i, last)];
      bounds = starts;
    }
    for (int i = 0; i < kBatch; ++i) lengths[i] = bounds[i + 1] - bounds[i];
    if (!try_softmax_batch<T>(operands, bounds, lengths))
      one_by_one(operands, offsets, first, last);
  }
  one_by_one(operands, offsets, first, end);
}

}  // namespace
}  // namespace fastattn
