// The forward pass for a panel whose keys are one block, as a short sequence's are.
//
// Its totals are final before the values are read. So the second product has the values in the
// lanes, and writes finished rows of the output while it works: nothing is transposed back. The
// sums are those of attend_panel, in the same order.
#pragma once

#include "fused/forward.h"

namespace fastattn {
namespace {

template <class T>
struct OutputProduct : Product<T> {
  const Query* rows;
  const T* factors;
  Poison<T>* poison;
  int64_t column = 0;

  template <int kRows, int kVectors>
  FASTATTN_INLINE void put(int64_t first, Vec<T> (&sums)[kRows][kVectors]) const {
    Poison<T> seen = *poison;
    FASTATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      T* const output = reinterpret_cast<T*>(rows[first + i].output) + column;
      const T factor = factors[first + i];
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        seen.watch(sums[i][v] * factor);
        store(output + v * kLanes<T>, sums[i][v] * factor);
      }
    }
    *poison = seen;
  }

  FASTATTN_INLINE void skip_columns(int64_t count) { this->b += count, column += count; }
};

template <class T>
bool attend_single_block(const AttentionOptions& options, const Panel& panel,
                         const KeyBlock& whole_block, Lookahead& ahead, char* scratch) {
  const KeyBlock block = visible_part<T>(options.scoring, panel, whole_block);
  start_panel<T>(options, panel);
  if (block.end <= block.begin) return finish_panel<T>(options, panel, false);
  const ForwardState<T> running(options, panel);
  T* const weights = reinterpret_cast<T*>(scratch);
  T decay[kWidth<T>], factors[kWidth<T>];
  with_vectors<T>(panel, [&](auto vectors) FASTATTN_LAMBDA {
    FloatProducts<T> products(block);
    weigh_block<T, decltype(vectors)::value>(products, options, panel, block, false, ahead, weights,
                                             decay);
  });
  running.find_factors(options, factors);
  running.report(panel, false);
  Poison<T> poison;
  const Product<T> sums{block.end - block.begin, weights, 1, kWidth<T>, row<T>(block.values, 0),
                        pitch<T>(block.values),  nullptr, 0, nullptr,   &ahead};
  multiply_wide<T>(OutputProduct<T>{sums, panel.rows, factors, &poison}, panel.count,
                   options.value_dim, false);
  return poison.is_absent();
}

}  // namespace
}  // namespace fastattn
