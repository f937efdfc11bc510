// The forward pass of fused attention, with queries in the lanes. tiles.h has the protocol.
#pragma once

#include "fused/dropout.h"
#include "fused/scores.h"

namespace fastattn {
namespace {

// What a panel carries from block to block.
template <class T>
struct ForwardState {
  T* peak;
  T* total;
  T* queries;  // times query_scale
  T* outputs;  // not yet divided by the total

  FASTATTN_INLINE ForwardState(const AttentionOptions& options, const Panel& panel)
      : peak(reinterpret_cast<T*>(panel.state)),
        total(peak + kWidth<T>),
        queries(total + kWidth<T>),
        outputs(queries + padded<T>(options.dim) * kWidth<T>) {}

  // Starts each row's maximum and total. A sink counts as one logit that comes before any key.
  FASTATTN_INLINE void reset(const Panel& panel) const {
    for (int i = 0; i < kWidth<T>; ++i) peak[i] = kLowest<T>, total[i] = 0;
    for (int64_t first = 0; panel.rows[0].sink && first < panel.count; first += kLanes<T>) {
      T sinks[kLanes<T>];
      for (int i = 0; i < kLanes<T>; ++i) sinks[i] = element<T>(lane(panel, first + i).sink);
      store(peak + first, max(load(sinks), splat(kLowest<T>)));
      store(total + first, exp<T>(load(sinks) - load(peak + first)));
    }
  }

  // What turns each row's sums into its output.
  FASTATTN_INLINE void find_factors(const AttentionOptions& options, T* factors) const {
    const T regain = 1 / ((1 - options.scoring.dropout) * options.headroom);
    for (int at = 0; at < kWidth<T>; at += kLanes<T>) {
      store(factors + at, normalizer<T>(load(total + at)) * regain);
    }
  }

  FASTATTN_INLINE void report(const Panel& panel, bool partial) const {
    for (int64_t i = 0; i < panel.count && panel.rows[0].lse; ++i) {
      T* const lse = reinterpret_cast<T*>(panel.rows[i].lse);
      if (partial) {
        lse[0] = peak[i], lse[1] = total[i];
      } else {
        *lse = peak[i] + log(total[i]);
      }
    }
  }
};

// Turns a block of scores into weights under the new running maximum, and updates the total.
// `decay` gets the factor by which the new maximum shrinks what came before.
template <class T, int kVectors, bool kSkipHidden, class Products>
FASTATTN_INLINE void weigh_scores(Products& products, int64_t count, T* scores, T* peaks, T* totals,
                                  T* decay) {
  constexpr int kChains = 2;  // per vector, to hide the latency of max
  Vec<T> peak[kChains][kVectors], total[kVectors] = {};
  for (int v = 0; v < kVectors; ++v) peak[0][v] = peak[1][v] = load(peaks + v * kLanes<T>);
  for (int64_t j = 0; j < count; j += kChains) {
    FASTATTN_UNROLL
    for (int c = 0; c < kChains; ++c) {
      const T* const score = scores + least(j + c, count - 1) * kWidth<T>;
      FASTATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) peak[c][v] = max(load(score + v * kLanes<T>), peak[c][v]);
    }
  }
  for (int v = 0; v < kVectors; ++v) peak[0][v] = max(peak[0][v], peak[1][v]);
  for (int64_t j = 0; j < count; ++j) {
    FASTATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      T* const score = scores + j * kWidth<T> + v * kLanes<T>;
      const Vec<T> weight = weight_of<T, Products::kAccuracy>(load(score), peak[0][v], kSkipHidden);
      store(score, products.template keep<kSkipHidden>(j, v, weight));
      total[v] += weight;
    }
  }
  for (int v = 0; v < kVectors; ++v) {
    const int at = v * kLanes<T>;
    const Vec<T> shrink = exp<T>(load(peaks + at) - peak[0][v]);
    store(decay + at, shrink);
    store(peaks + at, peak[0][v]);
    store(totals + at, fma(load(totals + at), shrink, total[v]));
  }
}

template <class T, class Products = FloatProducts<T>>
void start_panel(const AttentionOptions& options, const Panel& panel) {
  const ForwardState<T> running(options, panel);
  running.reset(panel);
  rows_to_columns<T>(panel, &Query::q, options.dim, options.query_storage,
                     options.scoring.query_scale, running.queries);
  Products::prepare_queries(options, panel, running.queries);
}

template <class T, int kVectors>
FASTATTN_INLINE void scale_columns(T* columns, int64_t count, T factor) {
  for (int64_t j = 0; factor != 1 && j < count; ++j) {
    for (int v = 0; v < kVectors; ++v) {
      T* const at = columns + j * kWidth<T> + v * kLanes<T>;
      store(at, load(at) * factor);
    }
  }
}

// Leaves the weights of a block in `scratch`, as columns, ready to multiply its values.
template <class T, int kVectors, class Products>
FASTATTN_INLINE void weigh_block(Products& products, const AttentionOptions& options,
                                 const Panel& panel, const KeyBlock& block, bool skip_hidden,
                                 Lookahead& ahead, T* scratch, T* decay) {
  const int64_t count = block.end - block.begin;
  const ForwardState<T> running(options, panel);
  score_panel<T, kVectors, Products>(options, panel, block, running.queries, scratch,
                                     scratch + kKeyBlock * kWidth<T>, &ahead);
  skip_hidden ? weigh_scores<T, kVectors, true>(products, count, scratch, running.peak,
                                                running.total, decay)
              : weigh_scores<T, kVectors, false>(products, count, scratch, running.peak,
                                                 running.total, decay);
  for (int v = 0; v < kVectors && options.scoring.dropout; ++v) {
    const Dropout<T> dropout(options, panel, v * kLanes<T>);
    for (int64_t j = 0; j < count; ++j) {
      T* const weight = scratch + j * kWidth<T> + v * kLanes<T>;
      store(weight, dropout.apply(block.begin + j, load(weight)));
    }
  }
  scale_columns<T, kVectors>(scratch, count, options.headroom);
}

template <class T, class Products = FloatProducts<T>>
void attend_panel(const AttentionOptions& options, Panel& panel, const KeyBlock& whole_block,
                  bool skip_hidden, Lookahead& ahead, char* scratch) {
  const KeyBlock block =
      visible_part<T, Products::kKeysPerRow>(options.scoring, panel, whole_block);
  if (block.end <= block.begin) return;
  const ForwardState<T> running(options, panel);
  T* const weights = reinterpret_cast<T*>(scratch);
  with_vectors<T>(panel, [&](auto vectors) FASTATTN_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    T decay[kWidth<T>];
    Products products(block);
    weigh_block<T, kVectors>(products, options, panel, block, skip_hidden, ahead, weights, decay);
    products.template values_by_weights<kVectors>(options, block, weights, skip_hidden,
                                                  panel.is_fresh ? nullptr : decay, running.outputs,
                                                  &ahead);
  });
  panel.is_fresh = false;
}

template <class T>
bool finish_panel(const AttentionOptions& options, const Panel& panel, bool partial) {
  const ForwardState<T> running(options, panel);
  const Storage storage = partial ? kNative : options.output_storage;
  if (panel.is_fresh)
    __builtin_memset(running.outputs, 0, options.value_dim * sizeof(T[kWidth<T>]));
  T factors[kWidth<T>];
  running.find_factors(options, factors);
  running.report(panel, partial);
  return columns_to_rows(panel, options.value_dim, factors, running.outputs,
                         [&](const Query& query, int64_t k, auto lanes, Vec<T> v) FASTATTN_LAMBDA {
                           store_stored<T>(query.output, k, lanes, storage, v);
                         });
}

// output = sum of weight * partial output, where weight is in proportion to total * exp(peak). A
// part with no total has met no key, and its output may hold anything.
template <class T>
void merge_partials(const AttentionOptions& options, const Query& query, Partial* parts,
                    int64_t count) {
  Vec<T> peak = splat(kLowest<T>), total{};
  for (int64_t i = 0; i < count; ++i) peak = max(splat(T(parts[i].peak)), peak);
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (parts[i].total == 0) continue;
    const T weight = T(parts[i].total) * exp<T>(T(parts[i].peak) - peak)[0];
    parts[kept++] = {parts[i].output, peak[0], weight};
    total += weight;
  }
  const Vec<T> factor = normalizer<T>(total);
  for_each_vector<T>(options.value_dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    Vec<T> sum{};
    for (int64_t i = 0; i < kept; ++i) {
      const T* const output = reinterpret_cast<const T*>(parts[i].output);
      sum = fma(T(parts[i].total) * factor, lanes.load(output + k), sum);
    }
    store_stored<T>(query.output, k, lanes, options.output_storage, sum);
  });
  if (query.lse) *reinterpret_cast<T*>(query.lse) = peak[0] + log(total[0]);
}

}  // namespace
}  // namespace fastattn
