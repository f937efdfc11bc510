// The forward pass for a few query rows, too few to fill the lanes. Those hold the head dimension
// and then the keys instead, and each key is read once for the whole group of heads.
//
// Every matrix here has a padded row per query. Rows of values must be whole vectors.
#pragma once

#include "tiles/attention.h"
#include "tiles/softmax.h"

namespace fastattn {
namespace {

template <class T>
constexpr int kDecodeWidth = kLanes<T> > 8   ? 8
                             : kLanes<T> > 2 ? 4
                                             : 2;

// Scores of kRows queries against the whole block, a register tile of kRows x kKeys at a time.
template <class T, int kRows>
FASTATTN_INLINE void score_rows(const AttentionOptions& options, const KeyBlock& block,
                                const T* queries, bool is_first_pass, T* scores) {
  constexpr int kKeys = kLanes<T> / kRows < 8 ? kLanes<T> / kRows : 8;
  constexpr int kKeysAhead = 16;
  const int64_t count = block.end - block.begin, dim = options.dim, query_pitch = padded<T>(dim);
  const int64_t value_bytes = options.value_dim * sizeof(T);
  for (int64_t first = 0; first < count; first += kKeys) {
    const T* keys[kKeys];
    FASTATTN_UNROLL
    for (int j = 0; j < kKeys; ++j) keys[j] = row<T>(block.keys, least(first + j, count - 1));
    for (int j = 0; j < kKeys && is_first_pass; ++j) {
      prefetch(block.values.data, (first + j) * block.values.stride, value_bytes);
    }
    Vec<T> sums[kRows * kKeys] = {};
    for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      FASTATTN_UNROLL
      for (int j = 0; j < kKeys; ++j) {
        prefetch(keys[j] + k, kKeysAhead * block.keys.stride, 1);
        const Vec<T> key = in_register(lanes.load(keys[j] + k));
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

// Turns one query's dot products into weights, and returns the decay of what came before.
template <class T>
FASTATTN_INLINE Vec<T> weigh_row(const AttentionOptions& options, const Query& query,
                                 const KeyBlock& block, bool careful, T* scores, T* spare,
                                 T& running_peak, T& running_total) {
  const int64_t count = block.end - block.begin;
  const T* const bias = query.bias || query.mask ? bias_row(options, query, block, spare) : nullptr;
  const auto first = position_in<T>(block, query.first);
  const auto last = position_in<T>(block, least(query.last, block.end));
  const T cap = options.softcap;
  Vec<T> peak = splat(running_peak), total{};
  for_each_vector<T>(count, [&](int64_t j, auto lanes) FASTATTN_LAMBDA {
    Vec<T> score = load(scores + j);
    if (cap) score = tanh<T>(score / cap) * cap;
    if (bias) score = add_bias<T>(score, lanes.load(bias + j));
    const Ints<T> keys = kLaneNumbers<T> + int(j);
    score = (keys >= first) & (keys < last) ? score : splat(-kInfinity<T>);
    store(scores + j, score);
    peak = max(score, peak);
  });
  peak = reduce<Max>(peak);
  for (int64_t j = 0; j < count; j += kLanes<T>) {
    const Vec<T> weight = weight_of<T>(load(scores + j), peak, careful);
    store(scores + j, weight);
    total += weight;
  }
  const Vec<T> decay = exp<T>(running_peak - peak);
  running_peak = peak[0];
  running_total = running_total * decay[0] + reduce<Sum>(total)[0];
  return decay;
}

template <class T>
void start_decode(const AttentionOptions& options, const Panel& panel) {
  const Running<T> running(options, panel);
  running.reset();
  for (int64_t i = 0; i < panel.count; ++i) {
    widen_row<T>(panel.rows[i].q, options.dim, options.query_storage, options.scale,
                 running.queries + i * padded<T>(options.dim));
  }
  __builtin_memset(running.outputs, 0, panel.count * padded<T>(options.value_dim) * sizeof(T));
}

template <class T>
void attend_decode(const AttentionOptions& options, Panel& panel, const KeyBlock& whole_block,
                   bool careful, char* scratch) {
  const KeyBlock block = visible_part(panel, whole_block);
  if (block.end <= block.begin) return;
  const Running<T> running(options, panel);
  const int64_t width = padded<T>(options.value_dim);
  T* const scores = reinterpret_cast<T*>(scratch);
  int64_t done = 0;
  const auto score = [&](auto rows) FASTATTN_LAMBDA {
    for (; done + rows.value <= panel.count; done += rows.value) {
      score_rows<T, decltype(rows)::value>(options, block,
                                           running.queries + done * padded<T>(options.dim),
                                           done == 0, scores + done * kKeyBlock);
    }
  };
  if constexpr (kDecodeWidth<T> >= 4) score(Constant<4>{});
  score(Constant<2>{});
  score(Constant<1>{});
  for (int64_t i = 0; i < panel.count; ++i) {
    const Vec<T> decay =
        weigh_row(options, panel.rows[i], block, careful, scores + i * kKeyBlock,
                  scores + kKeyBlock * kWidth<T>, running.peak[i], running.total[i]);
    row_scale(running.outputs + i * width, width, decay);
  }
  multiply_add<T>({block.end - block.begin, scores, kKeyBlock, 1, row<T>(block.values, 0),
                   pitch<T>(block.values), running.outputs, width, nullptr},
                  panel.count, options.value_dim, careful);
}

template <class T>
bool finish_decode(const AttentionOptions& options, const Panel& panel, bool partial) {
  const Running<T> running(options, panel);
  const Storage storage = partial ? kNative : options.output_storage;
  Vec<T> poison{};  // x - x is 0 for a finite x, and NaN otherwise
  for (int64_t i = 0; i < panel.count; ++i) {
    const Vec<T> factor = normalizer<T>(splat(running.total[i]));
    const T* const sums = running.outputs + i * padded<T>(options.value_dim);
    for_each_vector<T>(options.value_dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      const Vec<T> output = load(sums + k) * factor;
      store_stored<T>(panel.rows[i].output, k, lanes, storage, output);
      poison += output - output;
    });
  }
  running.report(panel, partial);
  return reduce<Sum>(poison)[0] == 0;
}

}  // namespace
}  // namespace fastattn
