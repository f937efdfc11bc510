// The two products of the forward pass in integers. rounding.h gives each width's levels.
//
// Each value's scale is multiplied into its weights. Those are then rounded with a scale for each
// query and block. A scale from the running maximum could round all later weights to 0 after one
// very large weight. A hidden key has a weight of 0, so it changes no scale but its own.
#pragma once

#include "fused/forward.h"
#include "fused/rounding.h"

namespace fastattn {
namespace {

// A sum of `terms` products of A and a panel's columns. The Walk chooses which stride of A is used.
template <class Levels>
FASTATTN_INLINE Product<int32_t> by_columns(int64_t terms, Rows a, const float* columns,
                                            Lookahead* ahead) {
  const int64_t stride = pitch<int32_t>(a), depth = ceil_div(terms, Levels::kTerms);
  const int32_t* const b = reinterpret_cast<const int32_t*>(columns);
  return {depth, row<int32_t>(a, 0), stride, stride, b, kWidth<float>, nullptr, 0, nullptr, ahead};
}

// Converts a register tile of integer sums to floats, and stores them in `out` from row `first`.
// finish(lane) is called once for each vector of queries, and returns a function f. What is stored
// at `address` is f(sum, row, address).
template <int kRows, int kVectors, class Finish>
FASTATTN_INLINE void put_floats(int64_t first, I32 (&sums)[kRows][kVectors], float* out,
                                Finish finish) {
  FASTATTN_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const auto column = finish(v * kLanes<float>);
    FASTATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float* const at = out + (first + i) * kWidth<float> + v * kLanes<float>;
      store(at, column(__builtin_convertvector(sums[i][v], F32), first + i, at));
    }
  }
}

// dots = keys . queries * key scale * query scale
template <class Levels>
struct KeyProduct : Product<int32_t> {
  float* dots;
  const float *key_scales, *query_scales, *starts;

  FASTATTN_INLINE I32 start(int v) const {
    return Levels::kKeyOffset ? I32(load(starts + v * kLanes<float>)) : I32{};
  }

  static FASTATTN_INLINE I32 add(I32 a, I32 b, I32 sum) { return Levels::keys_dot(a, b, sum); }

  template <int kRows, int kVectors>
  FASTATTN_INLINE void put(int64_t first, I32 (&sums)[kRows][kVectors]) const {
    put_floats(first, sums, dots, [&](int lane) FASTATTN_LAMBDA {
      return [&, scale = load(query_scales + lane)](F32 sum, int64_t j, float*)
                 FASTATTN_LAMBDA { return sum * (scale * key_scales[j]); };
    });
  }
};

// outputs = outputs * decay + values^T weights * query scale
template <class Levels>
struct ValueProduct : Product<int32_t> {
  static constexpr float kUnit = 1 / (Levels::kLargestValue * Levels::kLargestWeight);

  float* outputs;
  const float *query_scales, *output_decay;

  static FASTATTN_INLINE I32 add(I32 a, I32 b, I32 sum) { return Levels::values_dot(a, b, sum); }

  template <int kRows, int kVectors>
  FASTATTN_INLINE void put(int64_t first, I32 (&sums)[kRows][kVectors]) const {
    if (!output_decay) {
      return put_floats(first, sums, outputs, [&](int lane) FASTATTN_LAMBDA {
        return [scale = load(query_scales + lane)](F32 sum, int64_t, float*)
                   FASTATTN_LAMBDA { return sum * kUnit * scale; };
      });
    }
    put_floats(first, sums, outputs, [&](int lane) FASTATTN_LAMBDA {
      return [scale = load(query_scales + lane), decay = load(output_decay + lane)](
                 F32 sum, int64_t, float* at)
                 FASTATTN_LAMBDA { return fma(sum * kUnit, scale, load(at) * decay); };
    });
  }
};

template <class Levels>
struct IntegerProducts {
  static constexpr int kKeysPerRow = Levels::kTerms, kColumns = kWidth<float>;
  static constexpr Accuracy kAccuracy = kRough;
  static constexpr float kMeanMargin = Levels::kLargestWeight / Levels::kLargestMeanWeight;
  static_assert(kKeyBlock * (Levels::kLargestMeanWeight + 1.0) * Levels::kLargestValue < 0x1p31);

  const float* value_scales;
  // The largest and the mean of each query's scaled weights. The mean starts just above 0, so that
  // it is still an upper bound if subnormal terms are flushed to zero.
  F32 peak[2] = {}, mean[2] = {splat(0x1p-119f), splat(0x1p-119f)};

  FASTATTN_INLINE explicit IntegerProducts(const KeyBlock& block)
      : value_scales(block.scales + kKeyBlock) {}

  // The rounded queries overwrite the first rows of the float queries. The last padded row holds
  // each query's scale. The row before it holds -kKeyOffset * (the sum of the query's levels): dot
  // products start from that, to cancel the offset that was added to the keys.
  static FASTATTN_INLINE int64_t scales_at(const AttentionOptions& options) {
    return (padded<float>(options.dim) - 1) * kColumns;
  }

  static FASTATTN_INLINE void prepare_queries(const AttentionOptions& options, const Panel& panel,
                                              float* queries) {
    for (int64_t first = 0; first < panel.count; first += kLanes<float>) {
      float* const q = queries + first;
      const auto scaling = Levels::scale_queries(q, options.dim);
      round_columns<Levels, 1>(options.dim, &scaling.factor, q);
      store(q + scales_at(options), scaling.scale);
      if constexpr (Levels::kKeyOffset != 0) {
        const I32 offsets =
            Levels::word([](int) FASTATTN_LAMBDA { return splat(Levels::kKeyOffset); });
        I32 excess{};
        for (int64_t k = 0; k < ceil_div(options.dim, Levels::kTerms); ++k)
          excess = Levels::keys_dot(offsets, I32(load(q + k * kColumns)), excess);
        store(q + scales_at(options) - kColumns, F32(-excess));
      }
    }
  }

  static KeyBlock as_keys(const AttentionOptions& options, Rows rows, int64_t count, float* room) {
    const Rows keys = rounded_keys<Levels>(options, room);
    for (int64_t j = 0; j < count; j += kLanes<float>)
      round_keys<Levels>({rows, j, count}, options.dim, {row<char>(keys, j), keys.stride},
                         room + j);
    return {keys, {}, 0, count, room};
  }

  template <int kVectors>
  static FASTATTN_INLINE void keys_by_queries(const AttentionOptions& options,
                                              const KeyBlock& block, const float* queries,
                                              float* dots, Lookahead* ahead) {
    const float* const scales = queries + scales_at(options);
    product_rows<int32_t, kVectors, kAlongRows, kUnmarked>(
        KeyProduct<Levels>{by_columns<Levels>(options.dim, block.keys, queries, ahead), dots,
                           block.scales, scales, scales - kColumns},
        block.end - block.begin);
  }

  template <bool kSkipHidden>
  FASTATTN_INLINE F32 keep(int64_t j, int v, F32 weight) {
    F32 scaled = weight * value_scales[j];
    if (kSkipHidden) scaled = I32(weight) == I32(splat(-0.0f)) ? F32{} : scaled;
    peak[v] = largest_or_nan(peak[v], scaled);
    if (kMeanMargin > 1) mean[v] = fma(scaled, splat(1.0f / kKeyBlock), mean[v]);
    return scaled;
  }

  // Rounds the weights where they lie, and gives each query's scale.
  template <int kVectors>
  FASTATTN_INLINE void round_weights(int64_t count, float headroom, float* weights,
                                     float* scales) const {
    F32 factors[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const F32 bound = largest_or_nan(peak[v] * headroom, mean[v] * (headroom * kMeanMargin));
      const F32 scale = largest_or_nan(bound, splat(kLeastScale));
      factors[v] = Levels::kLargestWeight / scale;
      store(scales + v * kLanes<float>, scale);
      for (int64_t j = count; j % Levels::kTerms; ++j)
        store(weights + j * kColumns + v * kLanes<float>, F32{});
    }
    round_columns<Levels, kVectors>(count, factors, weights);
  }

  template <int kVectors>
  FASTATTN_INLINE void values_by_weights(const AttentionOptions& options, const KeyBlock& block,
                                         float* weights, bool, const float* decay, float* outputs,
                                         Lookahead* ahead) const {
    const int64_t count = block.end - block.begin;
    float scales[kColumns];
    round_weights<kVectors>(count, options.headroom, weights, scales);
    product_rows<int32_t, kVectors, kDownColumns, kUnmarked>(
        ValueProduct<Levels>{by_columns<Levels>(count, block.values, weights, ahead), outputs,
                             scales, decay},
        options.value_dim);
  }
};

// Rounding has a cost for each query, key and score, and a gain for each term of a dot product. So
// it pays only when all three sizes are large enough.
bool repays_rounding(const AttentionOptions& options, int64_t rows, int64_t keys) {
  return rows >= kLeastRoundedRows && keys >= kLeastRoundedKeys &&
         least(options.dim, options.value_dim) >= kLeastRoundedDim && options.dim <= kInt16Span;
}

template <class Levels>
constexpr ForwardTiles integer_panel() {
  return {start_panel<float, IntegerProducts<Levels>>, attend_panel<float, IntegerProducts<Levels>>,
          finish_panel<float>, round_block<Levels>, repays_rounding};
}

}  // namespace
}  // namespace fastattn
