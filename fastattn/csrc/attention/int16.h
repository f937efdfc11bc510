// The two products of the forward pass in int16, with a pair of terms in each 32-bit lane.
//
// Queries and keys are scaled by their norms (simd/int16.h). A value gets 12 bits, by its largest
// element, and that scale is folded into its weights. A query's weights get up to 15 bits, as many
// as keep their total under 2^19, so that a block's sum fits int32. They are scaled block by block:
// the running maximum would lose the tail behind an attention sink. A hidden key has a weight of 0,
// so it changes no scale but its own.
#pragma once

#include "attention/forward.h"
#include "simd/int16.h"

namespace fastattn {
namespace {

constexpr float kLargestValue = 4095, kLargestWeight = 32767;

// A block's weights have a mean of at most kLargestWeight / kMeanMargin, and rounding adds under 1.
constexpr float kMeanMargin = 8;
static_assert(kKeyBlock * (double(kLargestWeight) / kMeanMargin + 1) * kLargestValue < 0x1p31);

// Below this, the factor that brings a number to the largest level would overflow.
constexpr float kLeastScale = 0x1p-112f;

// C = C * decay + A B * unit * row scale * column scale, where the rows' scales are a block's keys'
// or, if null, 1.
struct ScaledProduct : Product<int32_t> {
  float* out;
  float unit;
  const float *row_scales, *column_scales, *out_decay;

  template <int kRows, int kVectors>
  FASTATTN_INLINE void put(int64_t first, I32 (&sums)[kRows][kVectors]) const {
    const auto each = [&](auto write) FASTATTN_LAMBDA {
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int lane = v * kLanes<float>;
        const F32 scale = load(column_scales + lane);
        FASTATTN_UNROLL
        for (int i = 0; i < kRows; ++i) {
          float* const at = out + (first + i) * kWidth<float> + lane;
          store(at,
                write(__builtin_convertvector(sums[i][v], F32) * unit, scale, first + i, lane, at));
        }
      }
    };
    if (row_scales) {
      each([&](F32 x, F32 scale, int64_t i, int, float*)
               FASTATTN_LAMBDA { return x * (scale * row_scales[2 * i]); });
    } else if (out_decay) {
      each([&](F32 x, F32 scale, int64_t, int lane, float* at)
               FASTATTN_LAMBDA { return fma(x, scale, load(at) * load(out_decay + lane)); });
    } else {
      each([](F32 x, F32 scale, int64_t, int, float*) FASTATTN_LAMBDA { return x * scale; });
    }
  }
};

// Rows 2j and 2j + 1 become row j of `pairs`. scales[2j] gets the largest magnitude in row j.
inline void round_values(int64_t count, int64_t dim, Rows values, Rows pairs, float* scales) {
  for (int64_t first = 0; first < count; first += kLanes<float>) {
    const int64_t rows = least(count - first, kLanes<float>);
    const auto value = [&](int64_t j) FASTATTN_LAMBDA {
      return row<float>(values, first + least(j, rows - 1));
    };
    F32 peaks[kLanes<float>];
    for (int j = 0; j < kLanes<float>; ++j) {
      F32 peak = splat(kLeastScale);
      for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
        peak = largest_or_nan(peak, F32(Bits(lanes.load(value(j) + k)) & 0x7fffffff));
      });
      peaks[j] = peak;
    }
    const F32 peak = reduce_each<LargestOrNan, kLanes<float>>(peaks);
    const F32 factors = kLargestValue / peak, scale = peak + (peak - peak);
    for (int64_t j = 0; j < rows; ++j) scales[2 * (first + j)] = scale[j];
    for (int64_t j = 0; j < rows; j += 2) {
      const F32 even = splat(factors[j]), odd = splat(factors[j + 1]);
      for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
        store(row<int32_t>(pairs, (first + j) / 2) + k,
              make_pairs(levels_of(lanes.load(value(j) + k), even),
                         levels_of(lanes.load(value(j + 1) + k), odd)));
      });
    }
  }
}

inline KeyBlock round_block(const AttentionOptions& options, const KeyBlock& block, char* to) {
  const int64_t count = block.end - block.begin;
  float* const scales = reinterpret_cast<float*>(to);
  const Rows keys{to + sizeof(float[2 * kKeyBlock]), padded<int16_t>(options.dim) * 2};
  const Rows values{row<char>(keys, kKeyBlock), padded<int32_t>(options.value_dim) * 4};
  round_rows(count, options.dim, block.keys, keys, scales);
  round_values(count, options.value_dim, block.values, values, scales + 1);
  return {keys, values, block.begin, block.end, scales};
}

// A sum of `terms` products of A and a panel's columns. The Walk chooses which stride of A is used.
FASTATTN_INLINE Product<int32_t> by_columns(int64_t terms, Rows a, const float* columns,
                                            Lookahead* ahead) {
  const int64_t stride = pitch<int32_t>(a), depth = ceil_div(terms, 2);
  const int32_t* const b = reinterpret_cast<const int32_t*>(columns);
  return {depth, row<int32_t>(a, 0), stride, stride, b, kWidth<float>, nullptr, 0, nullptr, ahead};
}

struct Int16Products {
  static constexpr int kKeysPerRow = 2, kColumns = kWidth<float>;

  const float* value_scales;
  // Of each query's scaled weights. The mean starts above all that flushing to zero could drop.
  F32 peak[2] = {}, mean[2] = {splat(0x1p-119f), splat(0x1p-119f)};

  FASTATTN_INLINE explicit Int16Products(const KeyBlock& block) : value_scales(block.scales + 1) {}

  // The rounded queries take the first half of their columns, and their scales the last row.
  static FASTATTN_INLINE int64_t scales_at(const AttentionOptions& options) {
    return (padded<float>(options.dim) - 1) * kColumns;
  }

  static FASTATTN_INLINE void prepare_queries(const AttentionOptions& options, const Panel& panel,
                                              float* queries) {
    for (int64_t first = 0; first < panel.count; first += kLanes<float>) {
      float* const q = queries + first;
      const NormScaling scaling([&](F32 m) FASTATTN_LAMBDA {
        F32 even{}, odd{};
        for (int64_t k = 0; k < options.dim; k += 2) {
          const F32 a = load(q + k * kColumns) * m, b = load(q + (k + 1) * kColumns) * m;
          even = fma(a, a, even), odd = fma(b, b, odd);
        }
        return even + odd;
      });
      for (int64_t k = 0; k < options.dim; k += 2) {
        store(q + k / 2 * kColumns,
              F32(make_pairs(levels_of(load(q + k * kColumns), scaling.factor),
                             levels_of(load(q + (k + 1) * kColumns), scaling.factor))));
      }
      store(q + scales_at(options), scaling.scale);
    }
  }

  template <int kVectors>
  static FASTATTN_INLINE void keys_by_queries(const AttentionOptions& options,
                                              const KeyBlock& block, const float* queries,
                                              float* dots, Lookahead* ahead) {
    const auto pairs = by_columns(options.dim, block.keys, queries, ahead);
    product_rows<int32_t, kVectors, kAlongRows, kUnmarked>(
        ScaledProduct{pairs, dots, kUnit * kUnit, block.scales, queries + scales_at(options),
                      nullptr},
        block.end - block.begin);
  }

  template <bool kSkipHidden>
  FASTATTN_INLINE F32 keep(int64_t j, int v, F32 weight) {
    F32 scaled = weight * value_scales[2 * j];
    if (kSkipHidden) scaled = I32(weight) == I32(splat(-0.0f)) ? F32{} : scaled;
    peak[v] = largest_or_nan(peak[v], scaled);
    mean[v] = fma(scaled, splat(1.0f / kKeyBlock), mean[v]);
    return scaled;
  }

  // Rounds the weights where they lie, and gives each query's scale.
  template <int kVectors>
  FASTATTN_INLINE void round_weights(int64_t count, float headroom, float* weights,
                                     float* scales) const {
    F32 factor[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const F32 bound = largest_or_nan(peak[v] * headroom, mean[v] * (headroom * kMeanMargin));
      const F32 scale = largest_or_nan(bound, splat(kLeastScale));
      factor[v] = kLargestWeight / scale;
      store(scales + v * kLanes<float>, scale);
      if (count % 2) store(weights + count * kColumns + v * kLanes<float>, F32{});
    }
    for (int64_t j = 0; j < count; j += 2) {
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* const at = weights + v * kLanes<float>;
        store(at + j / 2 * kColumns,
              F32(make_pairs(levels_of(load(at + j * kColumns), factor[v]),
                             levels_of(load(at + (j + 1) * kColumns), factor[v]))));
      }
    }
  }

  template <int kVectors>
  FASTATTN_INLINE void values_by_weights(const AttentionOptions& options, const KeyBlock& block,
                                         float* weights, bool, const float* decay, float* outputs,
                                         Lookahead* ahead) const {
    const int64_t count = block.end - block.begin;
    float scales[kColumns];
    round_weights<kVectors>(count, options.headroom, weights, scales);
    const auto pairs = by_columns(count, block.values, weights, ahead);
    product_rows<int32_t, kVectors, kDownColumns, kUnmarked>(
        ScaledProduct{pairs, outputs, 1 / (kLargestValue * kLargestWeight), nullptr, scales, decay},
        options.value_dim);
  }
};

}  // namespace
}  // namespace fastattn
