// A panel's products with a block of keys, and the logits that follow from them.
#pragma once

#include "fused/product.h"
#include "fused/relative.h"

namespace fastattn {
namespace {

// The two products of the forward pass, for one block, in floats. integers.h has them in integers.
template <class T>
struct FloatProducts {
  static constexpr int kKeysPerRow = 1;
  static constexpr Accuracy kAccuracy = kFull;  // of the weights

  FASTATTN_INLINE explicit FloatProducts(const KeyBlock&) {}

  static FASTATTN_INLINE void prepare_queries(const AttentionOptions&, const Panel&, T*) {}

  // Any rows, as keys for keys_by_queries. They may be put in `room`.
  static FASTATTN_INLINE KeyBlock as_keys(const AttentionOptions&, Rows rows, int64_t count, T*) {
    return {rows, {}, 0, count};
  }

  // dots[j][i] = key j . query i
  template <int kVectors>
  static FASTATTN_INLINE void keys_by_queries(const AttentionOptions& options,
                                              const KeyBlock& block, const T* queries, T* dots,
                                              Lookahead* ahead) {
    multiply<T, kVectors>({options.dim, row<T>(block.keys, 0), pitch<T>(block.keys), 1, queries,
                           kWidth<T>, dots, kWidth<T>, nullptr, ahead},
                          block.end - block.begin);
  }

  // Given key j's weights for vector v of the queries, returns what the second product should read.
  template <bool kSkipHidden>
  FASTATTN_INLINE Vec<T> keep(int64_t, int, Vec<T> weight) {
    return weight;
  }

  // outputs = outputs * decay + values^T weights. Each block is summed from zero: one long chain of
  // additions would lose digits.
  template <int kVectors>
  static FASTATTN_INLINE void values_by_weights(const AttentionOptions& options,
                                                const KeyBlock& block, T* weights, bool skip_hidden,
                                                const T* decay, T* outputs, Lookahead* ahead) {
    multiply<T, kVectors>(
        {block.end - block.begin, row<T>(block.values, 0), 1, pitch<T>(block.values), weights,
         kWidth<T>, outputs, kWidth<T>, decay, ahead},
        options.value_dim, skip_hidden);
  }
};

// scores[j][i] = the logit of key j for query i, or -inf if it is hidden. `queries` are columns,
// already scaled. `slopes`, if given, gets what Logit::backward needs.
template <class T, int kVectors, class Products = FloatProducts<T>>
FASTATTN_INLINE void score_panel(const AttentionOptions& options, const Panel& panel,
                                 const KeyBlock& block, const T* queries, T* scores, T* spare,
                                 Lookahead* ahead = nullptr, T* slopes = nullptr) {
  const int64_t count = block.end - block.begin;
  Products::template keys_by_queries<kVectors>(options, block, queries, scores, ahead);
  add_relative_terms<T, kVectors, Products>(options, panel, block, queries, scores, spare);
  const Logit<T> logit(options.scoring);
  for (int64_t j = 0; !logit.is_dot_product() && j < count; ++j) {
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = j * kWidth<T> + v * kLanes<T>;
      store(scores + at, logit.of(load(scores + at), slopes ? slopes + at : nullptr));
    }
  }
  for (int v = 0; panel.rows[0].slope && v < kVectors; ++v)
    alibi_scores(panel, v * kLanes<T>, block, scores);
  if (panel.has_holes || has_bias(panel.rows[0]))
    bias_scores(options.scoring, panel, block, scores, spare);
  clip_scores(panel, block, scores);
}

}  // namespace
}  // namespace fastattn
