// The forward pass for too few query rows to fill a vector. The lanes run along the head dimension
// in the products, and along the keys in the softmax. Each key is read once for its group of heads.
//
// Every matrix here has a padded row per query. The work is bound by memory, so keys and values are
// read where they lie and widened in registers, and the products work through the lookahead at the
// pace at which they read.
#pragma once

#include "fused/forward.h"
#include "fused/stored.h"

namespace fastattn {
namespace {

template <class T>
constexpr int kDecodeWidth = kIsFloat32<T> ? kFloatDecodeRows : kDoubleDecodeRows;

// Scores of kRows queries against the whole block, a register tile of kRows x kKeys at a time.
template <class T, int kRows, class Keys>
void score_rows(const AttentionOptions& options, const KeyBlock& block, const T* queries, T* scores,
                Lookahead& ahead) {
  constexpr int kKeys = kLanes<T> / kRows < 8 ? kLanes<T> / kRows : 8;
  const int64_t count = block.end - block.begin, dim = options.dim, query_pitch = padded<T>(dim);
  Fetcher fetch{ahead};
  for (int64_t first = 0; first < count; first += kKeys) {
    const char* keys[kKeys];
    FASTATTN_UNROLL
    for (int j = 0; j < kKeys; ++j) keys[j] = block.stored[least(first + j, count - 1)];
    Vec<T> sums[kRows * kKeys] = {};
    for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      Keys::template keep_pace<kKeys>(fetch);
      FASTATTN_UNROLL
      for (int j = 0; j < kKeys; ++j) {
        const Vec<T> key = in_register(Keys::load(keys[j], k, lanes));
        FASTATTN_UNROLL
        for (int i = 0; i < kRows; ++i) {
          sums[i * kKeys + j] = fma(key, load(queries + i * query_pitch + k), sums[i * kKeys + j]);
        }
      }
    });
    T products[kLanes<T>];
    store(products, reduce_each<Sum, kRows * kKeys>(sums));
    FASTATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      __builtin_memcpy(scores + i * kKeyBlock + first, products + i * kKeys, sizeof(T[kKeys]));
    }
  }
}

// q . key = q . (key - centre) + q . centre, and the keys of a page share the last product.
template <int kRows>
void add_centres(int64_t dim, const KeyBlock& block, const float* queries, float* scores) {
  const char* known = nullptr;
  F32 products{};
  for (int64_t j = 0; j < block.end - block.begin; ++j) {
    const char* const centre = centre_of(block.stored[j], dim);
    if (!centre) continue;
    if (centre != known) {
      F32 sums[kRows] = {};
      for_each_vector<float>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
        const F32 x = Bytes::load(centre, k, lanes);
        FASTATTN_UNROLL
        for (int i = 0; i < kRows; ++i)
          sums[i] = fma(x, load(queries + i * padded<float>(dim) + k), sums[i]);
      });
      known = centre, products = reduce_each<Sum, kRows>(sums);
    }
    FASTATTN_UNROLL
    for (int i = 0; i < kRows; ++i) scores[i * kKeyBlock + j] += products[i];
  }
}

// Adds the relative terms to one query's dot products. A lone query has no diagonals to share, so
// each key takes one dot product for each table. `room` holds a key that must be widened.
template <class T>
void add_relative_row(const AttentionOptions& options, const Query& query, const KeyBlock& block,
                      const T* scaled_query, T* dots, char* room) {
  const Scoring& scoring = options.scoring;
  const int64_t count = block.end - block.begin, first = block.begin - query.position;
  const auto dot = [&](const void* x, T factor, const void* y) FASTATTN_LAMBDA {
    Vec<T> sum{};
    for_each_vector<T>(options.dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      sum = fma(lanes.load(static_cast<const T*>(x) + k) * factor,
                lanes.load(static_cast<const T*>(y) + k), sum);
    });
    return reduce<Sum>(sum)[0];
  };
  const char* known = nullptr;
  T product = 0;
  for (int64_t j = 0; query.relative_keys && j < count; ++j) {
    const char* const vector = vector_at(scoring.relative_keys, query.relative_keys, first + j);
    if (vector != known) known = vector, product = dot(vector, 1, scaled_query);
    dots[j] += product;
  }
  const bool is_native = options.key_storage == kNative;
  for (int64_t j = 0; query.relative_queries && j < count; ++j) {
    if (!is_native) stage_rows<T>(1, options.dim, options.key_storage, {block.stored[j]}, {room});
    dots[j] += dot(vector_at(scoring.relative_queries, query.relative_queries, first + j),
                   scoring.query_scale, is_native ? block.stored[j] : room);
  }
}

// Turns one query's dot products into weights, and returns the decay of what came before.
template <class T>
T weigh_row(const AttentionOptions& options, const Query& query, const KeyBlock& block,
            bool skip_hidden, T* scores, T* spare, T& running_peak, T& running_total) {
  const int64_t count = block.end - block.begin;
  const T* const bias = has_bias(query) ? bias_row(options.scoring, query, block, spare) : nullptr;
  const auto begin = position_in<T>(block, query.begin);
  const auto end = position_in<T>(block, least(query.end, block.end));
  const Logit<T, kKeysInLanes> logit(options.scoring);
  const T headroom = options.headroom;
  Vec<T> peak = splat(running_peak), total{};
  for_each_vector<T>(count, [&](int64_t j, auto lanes) FASTATTN_LAMBDA {
    const Ints<T> keys = kLaneNumbers<T> + int(j);
    Vec<T> score = logit.of(load(scores + j));
    if (query.slope) {
      const Vec<T> steps = __builtin_convertvector(keys, Vec<T>);
      score = add_alibi<T>(score, splat(element<T>(query.slope)),
                           T(block.begin - query.position) + steps);
    }
    if (bias) score = add_bias<T>(score, lanes.load(bias + j));
    score = ((keys >= begin) & (keys < end)) ? score : splat(-kInfinity<T>);
    store(scores + j, score);
    peak = max(score, peak);
  });
  peak = reduce<Max>(peak);
  for (int64_t j = 0; j < count; j += kLanes<T>) {
    const Vec<T> weight = weight_of<T>(load(scores + j), peak, skip_hidden);
    store(scores + j, weight * headroom);
    total += weight;
  }
  const Vec<T> decay = exp<T>(running_peak - peak);
  running_peak = peak[0];
  running_total = running_total * decay[0] + reduce<Sum>(total)[0];
  return decay[0];
}

// outputs[i] = decays[i] * outputs[i] + weights[i] . values, in register tiles of kRows rows.
template <class T, int kRows, class Values, bool kSkipHidden>
void sum_values(const AttentionOptions& options, const KeyBlock& block, const T* weights,
                const T* decays, T* outputs, Lookahead& ahead) {
  char* const* const values = block.stored + kKeyBlock;
  const int64_t count = block.end - block.begin, dim = options.value_dim;
  Fetcher fetch{ahead};
  const auto tile = [&](auto vectors, int64_t column, auto lanes) FASTATTN_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    Vec<T> sums[kRows][kVectors] = {};
    for (int64_t j = 0; j < count; ++j) {
      Values::template keep_pace<kVectors>(fetch);
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t k = column + v * kLanes<T>;
        const Vec<T> value = in_register(Values::load(values[j], k, lanes));
        FASTATTN_UNROLL
        for (int i = 0; i < kRows; ++i) {
          sums[i][v] = add_term<T, kSkipHidden ? kInA : kUnmarked>(
              splat(weights[i * kKeyBlock + j]), value, sums[i][v]);
        }
      }
    }
    FASTATTN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        T* const output = outputs + i * padded<T>(dim) + column + v * kLanes<T>;
        store(output, fma(load(output), splat(decays[i]), sums[i][v]));
      }
    }
  };
  constexpr int kWide = kRows < 4 ? 4 : kDecodeVectors;
  int64_t done = 0;
  for (; done + kWide * kLanes<T> <= dim; done += kWide * kLanes<T>) {
    // The mask changes nothing, but tells the compiler how the column is aligned.
    tile(Constant<kWide>{}, done & -(kWide * kLanes<T>), Whole<T>{});
  }
  for_each_vector<T>(dim - done, [&](int64_t k, auto lanes)
                                     FASTATTN_LAMBDA { tile(Constant<1>{}, done + k, lanes); });
}

template <class T>
void start_decode(const AttentionOptions& options, const Panel& panel) {
  const ForwardState<T> running(options, panel);
  running.reset(panel);
  for (int64_t i = 0; i < panel.count; ++i) {
    widen_row<T>(panel.rows[i].q, options.dim, options.query_storage, options.scoring.query_scale,
                 running.queries + i * padded<T>(options.dim));
  }
  __builtin_memset(running.outputs, 0, panel.count * padded<T>(options.value_dim) * sizeof(T));
}

template <class T>
void attend_decode(const AttentionOptions& options, Panel& panel, const KeyBlock& whole_block,
                   bool skip_hidden, Lookahead& ahead, char* scratch) {
  const KeyBlock block = visible_part<T>(options.scoring, panel, whole_block);
  if (block.end <= block.begin) return;
  const ForwardState<T> running(options, panel);
  const int64_t width = padded<T>(options.value_dim);
  T* const scores = reinterpret_cast<T*>(scratch);
  T* const spare = scores + kKeyBlock * kWidth<T>;
  int64_t done = 0;
  const auto attend = [&](auto rows) FASTATTN_LAMBDA {
    constexpr int kRows = decltype(rows)::value;
    for (; done + kRows <= panel.count; done += kRows) {
      const T* const queries = running.queries + done * padded<T>(options.dim);
      with_storage<T>(options.key_storage, [&](auto storage) FASTATTN_LAMBDA {
        score_rows<T, kRows, Stored<T, decltype(storage)::value>>(options, block, queries, scores,
                                                                  ahead);
      });
      if constexpr (kIsFloat32<T>) {
        if (options.key_storage == kCentredBytes)
          add_centres<kRows>(options.dim, block, queries, scores);
      }
      T decays[kRows];
      for (int i = 0; i < kRows; ++i) {
        const Query& query = panel.rows[done + i];
        if (query.relative_keys || query.relative_queries) {
          add_relative_row(options, query, block, queries + i * padded<T>(options.dim),
                           scores + i * kKeyBlock, reinterpret_cast<char*>(table_room(spare)));
        }
        decays[i] = weigh_row(options, query, block, skip_hidden, scores + i * kKeyBlock, spare,
                              running.peak[done + i], running.total[done + i]);
      }
      T* const outputs = running.outputs + done * width;
      with_storage<T>(options.value_storage, [&](auto storage) FASTATTN_LAMBDA {
        using Values = Stored<T, decltype(storage)::value>;
        if (!skip_hidden)
          return sum_values<T, kRows, Values, false>(options, block, scores, decays, outputs,
                                                     ahead);
        for (int i = 0; i < kRows; ++i) {
          sum_values<T, 1, Values, true>(options, block, scores + i * kKeyBlock, decays + i,
                                         outputs + i * width, ahead);
        }
      });
    }
  };
  if constexpr (kDecodeWidth<T> >= 4) attend(Constant<4>{});
  attend(Constant<2>{});
  attend(Constant<1>{});
}

template <class T>
bool finish_decode(const AttentionOptions& options, const Panel& panel, bool partial) {
  const ForwardState<T> running(options, panel);
  const Storage storage = partial ? kNative : options.output_storage;
  Poison<T> poison;
  for (int64_t i = 0; i < panel.count; ++i) {
    const Vec<T> factor = normalizer<T>(splat(running.total[i])) * T(1 / options.headroom);
    const T* const sums = running.outputs + i * padded<T>(options.value_dim);
    for_each_vector<T>(options.value_dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      const Vec<T> output = load(sums + k) * factor;
      store_stored<T>(panel.rows[i].output, k, lanes, storage, output);
      poison.watch(output);
    });
  }
  running.report(panel, partial);
  return poison.is_absent();
}

}  // namespace
}  // namespace fastattn
