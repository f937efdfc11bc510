// Rounding attention's operands to integers: x is about level * scale, with a scale for each row.
//
// A word is a 32-bit lane that holds the levels of kTerms consecutive terms of a sum.
#pragma once

#include "fused/panel.h"
#include "simd/int16.h"

namespace fastattn {
namespace {

// Below this, the factor that brings a number to the largest level would overflow.
constexpr float kLeastScale = 0x1p-112f;

// kLanes consecutive rows of a block. If the block ends sooner, its last row is repeated.
struct RowGroup {
  const float* rows[kLanes<float>];
  int64_t count;

  FASTATTN_INLINE RowGroup(Rows from, int64_t first, int64_t end)
      : count(least(end - first, kLanes<float>)) {
    for (int i = 0; i < kLanes<float>; ++i) rows[i] = row<float>(from, first + least(i, count - 1));
  }

  // Lane i gets the reduction by Op of add(sum, x, i), which has run over the vectors x of row i.
  template <class Op, class Add>
  FASTATTN_INLINE F32 fold(int64_t dim, Add add) const {
    F32 sums[kLanes<float>] = {};
    for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      FASTATTN_UNROLL
      for (int i = 0; i < kLanes<float>; ++i) sums[i] = add(sums[i], lanes.load(rows[i] + k), i);
    });
    return reduce_each<Op, kLanes<float>>(sums);
  }

  FASTATTN_INLINE F32 peaks(int64_t dim) const {
    return fold<LargestOrNan>(
        dim, [](F32 peak, F32 x, int) FASTATTN_LAMBDA { return largest_or_nan(peak, abs(x)); });
  }
};

// Scales rows, one in each lane, by their largest magnitude. A non-finite row gets a scale of NaN.
struct PeakScaling {
  F32 factor, scale;

  FASTATTN_INLINE PeakScaling(F32 peaks, float largest_level, float unit) {
    const F32 peak = largest_or_nan(peaks, splat(kLeastScale));
    factor = largest_level / peak;
    scale = fma(peak, splat(unit), peak - peak);
  }
};

// Queries and keys are scaled by their norms (simd/int16.h), and values get 12 bits. A query's
// weights get up to 15, as many as keep their total under 2^19, so that a block's sum fits int32.
struct Int16Levels {
  static constexpr int kTerms = 2, kKeyOffset = 0;
  static constexpr float kLargestValue = 4095, kLargestWeight = 32767;
  static constexpr float kLargestMeanWeight = kLargestWeight / 8;  // rounding adds under 1

  template <class Level>
  static FASTATTN_INLINE I32 word(Level level) {
    return make_pairs(level(0), level(1));
  }

  static FASTATTN_INLINE I32 keys_dot(I32 keys, I32 q, I32 sum) { return dot_pairs(keys, q, sum); }
  static FASTATTN_INLINE I32 values_dot(I32 v, I32 w, I32 sum) { return dot_pairs(v, w, sum); }

  static FASTATTN_INLINE void store_key(char* to, int64_t k, I32 levels) {
    store_halves(reinterpret_cast<int16_t*>(to) + k, levels);
  }

  template <class SquaredNorms>
  static FASTATTN_INLINE NormScaling by_norms(SquaredNorms squared_norms) {
    NormScaling scaling(squared_norms);
    scaling.scale *= kUnit;
    return scaling;
  }

  static FASTATTN_INLINE NormScaling scale_keys(const RowGroup& keys, int64_t dim) {
    return by_norms([&](F32 m, auto rescales) FASTATTN_LAMBDA {
      return keys.fold<Sum>(dim, [&](F32 sum, F32 x, int i) FASTATTN_LAMBDA {
        if (rescales.value) x *= m[i];
        return fma(x, x, sum);
      });
    });
  }

  static FASTATTN_INLINE NormScaling scale_queries(const float* columns, int64_t dim) {
    return by_norms([&](F32 m, auto rescales) FASTATTN_LAMBDA {
      F32 sums[4] = {};
      for (int64_t k = 0; k < dim; k += 4) {
        FASTATTN_UNROLL
        for (int i = 0; i < 4; ++i) {
          const F32 x =
              load(columns + (k + i) * kWidth<float>) * (rescales.value ? m : splat(1.0f));
          sums[i] = fma(x, x, sums[i]);
        }
      }
      return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    });
  }
};

#if defined(FASTATTN_HAS_UINT8)
// Every row is scaled by its peak. The product's unsigned factors are the weights, and the keys
// with an offset.
struct Int8Levels {
  static constexpr int kTerms = 4, kKeyOffset = kByteOffset;
  static constexpr float kLargestValue = 127, kLargestWeight = 255;
  static constexpr float kLargestMeanWeight = kLargestWeight;

  template <class Level>
  static FASTATTN_INLINE I32 word(Level level) {
    return make_quads(level(0), level(1), level(2), level(3));
  }

  static FASTATTN_INLINE I32 keys_dot(I32 keys, I32 q, I32 sum) { return dot_bytes(keys, q, sum); }
  static FASTATTN_INLINE I32 values_dot(I32 v, I32 w, I32 sum) { return dot_bytes(w, v, sum); }

  static FASTATTN_INLINE void store_key(char* to, int64_t k, I32 levels) {
    store_bytes(to + k, levels);
  }

  static FASTATTN_INLINE PeakScaling scale_keys(const RowGroup& keys, int64_t dim) {
    return {keys.peaks(dim), 127, 1.0f / 127};
  }

  static FASTATTN_INLINE PeakScaling scale_queries(const float* columns, int64_t dim) {
    F32 peak{};
    for (int64_t k = 0; k < dim; ++k)
      peak = largest_or_nan(peak, abs(load(columns + k * kWidth<float>)));
    return {peak, 127, 1.0f / 127};
  }
};
#endif

// Rounds `count` rows of a panel's columns into words, in place. It reads a multiple of kTerms
// rows, so those just past `count` must be initialised.
template <class Levels, int kVectors>
FASTATTN_INLINE void round_columns(int64_t count, const F32* factors, float* columns) {
  for (int64_t j = 0; j < ceil_div(count, Levels::kTerms); ++j) {
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* const at = columns + v * kLanes<float>;
      store(at + j * kWidth<float>, F32(Levels::word([&](int term) FASTATTN_LAMBDA {
              return levels_of(load(at + (j * Levels::kTerms + term) * kWidth<float>), factors[v]);
            })));
    }
  }
}

template <class Levels>
FASTATTN_INLINE void round_keys(const RowGroup& keys, int64_t dim, Rows to, float* scales) {
  const auto scaling = Levels::scale_keys(keys, dim);
  float factors[kLanes<float>];
  store(factors, scaling.factor);
  store(scales, scaling.scale);
  for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    FASTATTN_UNROLL
    for (int j = 0; j < kLanes<float>; ++j) {
      const I32 levels =
          levels_of(lanes.load(keys.rows[j] + k), splat(factors[j]), Levels::kKeyOffset);
      Levels::store_key(row<char>(to, j), k, levels);
    }
  });
}

// A row of words holds kTerms values. A value's scale is its peak, which cannot underflow.
template <class Levels>
FASTATTN_INLINE void round_values(const RowGroup& values, int64_t dim, Rows to, float* scales) {
  const PeakScaling scaling(values.peaks(dim), Levels::kLargestValue, 1);
  float factors[kLanes<float>];
  store(factors, scaling.factor);
  store(scales, scaling.scale);
  for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    FASTATTN_UNROLL
    for (int j = 0; j < kLanes<float>; j += Levels::kTerms) {
      store(row<int32_t>(to, j / Levels::kTerms) + k, Levels::word([&](int term) FASTATTN_LAMBDA {
              return levels_of(lanes.load(values.rows[j + term] + k), splat(factors[j + term]));
            }));
    }
  });
}

// A rounded block starts with 2 * kKeyBlock scales, and its keys follow them.
template <class Levels>
FASTATTN_INLINE Rows rounded_keys(const AttentionOptions& options, float* scales) {
  return {reinterpret_cast<char*>(scales + 2 * kKeyBlock),
          padded<float>(options.dim) * 4 / Levels::kTerms};
}

template <class Levels>
KeyBlock round_block(const AttentionOptions& options, const KeyBlock& block, char* to) {
  const int64_t count = block.end - block.begin;
  float* const scales = reinterpret_cast<float*>(to);
  const Rows keys = rounded_keys<Levels>(options, scales);
  const Rows values{row<char>(keys, kKeyBlock), padded<float>(options.value_dim) * 4};
  for (int64_t j = 0; j < count; j += kLanes<float>) {
    round_keys<Levels>({block.keys, j, count}, options.dim, {row<char>(keys, j), keys.stride},
                       scales + j);
    round_values<Levels>({block.values, j, count}, options.value_dim,
                         {row<char>(values, j / Levels::kTerms), values.stride},
                         scales + kKeyBlock + j);
  }
  return {keys, values, block.begin, block.end, scales};
}

}  // namespace
}  // namespace fastattn
