// The weights of fused attention, written out for inspection.
#pragma once

#include "fused/forward.h"

namespace fastattn {
namespace {

template <class T>
void write_weights(const AttentionOptions& options, const Panel& panel, const KeyBlock& whole_block,
                   char* scratch) {
  const KeyBlock block = visible_part<T>(options.scoring, panel, whole_block);
  const int64_t count = block.end - block.begin;
  if (count <= 0) return;
  const ForwardState<T> running(options, panel);
  T* const scores = reinterpret_cast<T*>(scratch);
  with_vectors<T>(panel, [&](auto vectors) FASTATTN_LAMBDA {
    score_panel<T, decltype(vectors)::value>(options, panel, block, running.queries, scores,
                                             scores + kKeyBlock * kWidth<T>);
  });
  T survivor_scale[kWidth<T>];
  for (T& scale : survivor_scale) scale = 1 / (1 - options.scoring.dropout);
  for (int64_t first = 0; first < panel.count; first += kLanes<T>) {
    const Dropout<T> dropout(options, panel, first);
    const Vec<T> peak = load(running.peak + first);
    const Vec<T> factor = normalizer<T>(load(running.total + first));
    for (int64_t j = 0; j < count; ++j) {
      T* const at = scores + j * kWidth<T> + first;
      const Vec<T> weight = dropout.apply(block.begin + j, exp<T>(load(at) - peak) * factor);
      store(at, load(at) == -kInfinity<T> ? Vec<T>{} : weight);  // 0 even in a row of NaN
    }
  }
  columns_to_rows(panel, count, survivor_scale, scores,
                  [&](const Query& query, int64_t j, auto lanes, Vec<T> v) FASTATTN_LAMBDA {
                    lanes.store(reinterpret_cast<T*>(query.output) + block.begin + j, v);
                  });
}

}  // namespace
}  // namespace fastattn
