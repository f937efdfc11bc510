// The backward pass of fused attention: five products per block, from weights that are recomputed.
//
//   P = exp(K Q^T - lse)      dP = V dO^T      dS = P * (dP - dot(dO, O))
//   dV += P dO                dK += dS Q       dQ^T += K^T dS
#pragma once

#include "fused/forward.h"

namespace fastattn {
namespace {

// Below this size, rounding in lse costs the weights only a few ulps.
constexpr int kLargestTrustedLse = 64;

// Its first fields are ForwardState's, so that a forward pass can recompute `peak` and `total`.
template <class T>
struct BackwardState : ForwardState<T> {
  T* grads;        // dO, as columns
  T* query_grads;  // dQ / query_scale, as columns
  T* query_rows;   // Q * query_scale
  T* grad_rows;    // dO
  T* means;        // dot(dO, O)
  T* poison;       // one element: NaN unless Q and dO are finite

  FASTATTN_INLINE BackwardState(const AttentionOptions& options, const Panel& panel)
      : ForwardState<T>(options, panel),
        grads(this->outputs),
        query_grads(grads + padded<T>(options.value_dim) * kWidth<T>),
        query_rows(query_grads + padded<T>(options.dim) * kWidth<T>),
        grad_rows(query_rows + padded<T>(options.dim) * kWidth<T>),
        means(grad_rows + padded<T>(options.value_dim) * kWidth<T>),
        poison(means + kWidth<T>) {}
};

template <class T>
bool are_finite(Rows rows, int64_t count, int64_t dim) {
  Poison<T> poison;
  for (int64_t i = 0; i < count; ++i) {
    for_each_vector<T>(dim, [&](int64_t k, auto lanes)
                                FASTATTN_LAMBDA { poison.watch(lanes.load(row<T>(rows, i) + k)); });
  }
  return poison.is_absent();
}

template <class T>
bool trusts_lse(const Panel& panel) {
  for (int64_t i = 0; i < panel.count; ++i) {
    const T lse = *reinterpret_cast<const T*>(panel.rows[i].lse);
    if (lse > kLargestTrustedLse || (lse < -kLargestTrustedLse && lse >= kLowest<T>)) return false;
  }
  return true;
}

template <class T>
void start_backward(const AttentionOptions& options, const Panel& panel) {
  const BackwardState<T> state(options, panel);
  const int64_t dim = padded<T>(options.dim), value_dim = padded<T>(options.value_dim);
  rows_to_columns<T>(panel, &Query::q, options.dim, options.query_storage,
                     options.scoring.query_scale, state.queries);
  rows_to_columns<T>(panel, &Query::grad, options.value_dim, options.grad_storage, 1, state.grads);
  Poison<T> poison;
  for (int64_t i = 0; i < panel.count; ++i) {
    const Query& query = panel.rows[i];
    T *const q = state.query_rows + i * dim, *const grad = state.grad_rows + i * value_dim;
    widen_row<T>(query.q, options.dim, options.query_storage, options.scoring.query_scale, q);
    widen_row<T>(query.grad, options.value_dim, options.grad_storage, 1, grad);
    Vec<T> mean{};
    for_each_vector<T>(options.value_dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      const Vec<T> output = load_stored<T>(query.output, k, lanes, options.output_storage);
      mean = fma(load(grad + k), output, mean);
      poison.watch(load(grad + k));
    });
    for (int64_t k = 0; k < options.dim; k += kLanes<T>) poison.watch(load(q + k));
    state.means[i] = reduce<Sum>(mean)[0];
    state.peak[i] = *reinterpret_cast<const T*>(query.lse);
    state.total[i] = 1;
  }
  for (int64_t i = panel.count; i < kWidth<T>; ++i)
    state.means[i] = state.peak[i] = state.total[i] = 0;
  *state.poison = poison.value();
}

// Turns scores into the weights that were applied, and `grads` from dP into dS. Hidden pairs are
// set to -0 in both, which marks them for the products to skip.
template <class T, bool kPlain>
FASTATTN_INLINE void softmax_backward(const AttentionOptions& options, const Panel& panel,
                                      const KeyBlock& block, const BackwardState<T>& state,
                                      T* scores, T* grads, const T* slopes) {
  const T survivor_scale = 1 / (1 - options.scoring.dropout);
  const Logit<T> logit(options.scoring);
  const bool drops = !kPlain && options.scoring.dropout;
  for (int64_t first = 0; first < panel.count; first += kLanes<T>) {
    const Dropout<T> dropout(options, panel, first);
    const Vec<T> peak = load(state.peak + first), mean = load(state.means + first);
    const Vec<T> factor = normalizer<T>(load(state.total + first)), hidden = splat(T(-0.0));
    for (int64_t j = 0, count = block.end - block.begin; j < count; ++j) {
      const int64_t at = j * kWidth<T> + first;
      const Vec<T> score = load(scores + at), weight = exp<T>(score - peak) * factor;
      Vec<T> applied = weight, grad = load(grads + at);
      if (drops) {
        const Vec<T> kept = dropout.apply(block.begin + j, splat(survivor_scale));
        applied *= kept;
        grad *= kept;
      }
      grad = weight * (grad - mean);
      if (!kPlain) grad = logit.backward(grad, slopes + at);
      store(scores + at, score == -kInfinity<T> ? hidden : applied);
      store(grads + at, score == -kInfinity<T> ? hidden : grad);
    }
  }
}

template <class T>
void attend_backward(const AttentionOptions& options, Panel& panel, const KeyBlock& whole_block,
                     bool keys_are_finite, Rows key_grads, Rows value_grads, Lookahead& ahead,
                     char* scratch) {
  const KeyBlock block = visible_part<T>(options.scoring, panel, whole_block);
  const int64_t count = block.end - block.begin, skipped = block.begin - whole_block.begin;
  if (count <= 0) return;
  const BackwardState<T> state(options, panel);
  T* const scores = reinterpret_cast<T*>(scratch);
  T* const grads = scores + kKeyBlock * kWidth<T>;
  T* const slopes = grads + kKeyBlock * kWidth<T>;
  T ones[kWidth<T>];
  for (T& one : ones) one = 1;
  with_vectors<T>(panel, [&](auto vectors) FASTATTN_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    score_panel<T, kVectors>(options, panel, block, state.queries, scores, grads, &ahead, slopes);
    multiply<T, kVectors>({options.value_dim, row<T>(block.values, 0), pitch<T>(block.values), 1,
                           state.grads, kWidth<T>, grads, kWidth<T>, nullptr, &ahead},
                          count);
    options.scoring.dropout || !Logit<T>(options.scoring).is_dot_product()
        ? softmax_backward<T, false>(options, panel, block, state, scores, grads, slopes)
        : softmax_backward<T, true>(options, panel, block, state, scores, grads, slopes);
    multiply<T, kVectors>({count, row<T>(block.keys, 0), 1, pitch<T>(block.keys), grads, kWidth<T>,
                           state.query_grads, kWidth<T>, panel.is_fresh ? nullptr : ones, &ahead},
                          options.dim, !keys_are_finite);
  });
  const bool skip_hidden = *state.poison != 0;
  multiply_wide<T>(
      {panel.count, scores, kWidth<T>, 1, state.grad_rows, padded<T>(options.value_dim),
       row<T>(value_grads, skipped), pitch<T>(value_grads), ones},
      count, options.value_dim, skip_hidden);
  multiply_wide<T>({panel.count, grads, kWidth<T>, 1, state.query_rows, padded<T>(options.dim),
                    row<T>(key_grads, skipped), pitch<T>(key_grads), ones},
                   count, options.dim, skip_hidden);
  panel.is_fresh = false;
}

template <class T>
void finish_backward(const AttentionOptions& options, const Panel& panel, bool accumulate) {
  const BackwardState<T> state(options, panel);
  if (panel.is_fresh) __builtin_memset(state.query_grads, 0, options.dim * sizeof(T[kWidth<T>]));
  T scales[kWidth<T>];
  for (T& scale : scales) scale = options.scoring.query_scale;
  columns_to_rows(panel, options.dim, scales, state.query_grads,
                  [&](const Query& query, int64_t k, auto lanes, Vec<T> v) FASTATTN_LAMBDA {
                    T* const to = reinterpret_cast<T*>(query.q_grad) + k;
                    lanes.store(to, accumulate ? lanes.load(to) + v : v);
                  });
}

template <class T>
void drain_rows(int64_t count, int64_t dim, Rows from, Rows to) {
  for (int64_t i = 0; i < count; ++i) {
    T *const x = row<T>(from, i), *const sum = row<T>(to, i);
    for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      lanes.store(sum + k, lanes.load(sum + k) + load(x + k));
      store(x + k, Vec<T>{});
    });
  }
}

}  // namespace
}  // namespace fastattn
