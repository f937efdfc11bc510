// Attention over key lists, in one pass. tiles.h gives the formula.
//
// A vector of logits holds a few heads of a few consecutive edges of one list, so the query stays
// in registers and the softmax fills its lanes. Short lists go through each step as a batch, which
// overlaps their chains of latency. A list's bits never depend on its batch.
#pragma once

#include "sequence/products.h"
#include "sequence/sums.h"

namespace fastattn {
namespace {

constexpr int kTinyList = 4;

// The most vectors of a head that are unrolled. Only heads that small go more than four at a time.
template <int kHeads>
constexpr int kHeadVectors = kHeads > 4 ? 16 / kHeads : 8;

// Lists first..end, with at most kColumnBlock edges in all, and their part of the scratch.
template <class T>
struct ListBatch {
  const int64_t* offsets;
  int64_t first, end;
  Vec<T>* logits;  // for each list and block of heads: its vectors, and then their maxima
  T* weights;      // (edges, heads)
  T* peaks;        // (lists, heads), like totals
  T* totals;
  char* hidden;  // like weights

  FASTATTN_INLINE ListBatch(int64_t heads, char* scratch)
      : logits(reinterpret_cast<Vec<T>*>(scratch)),
        weights(reinterpret_cast<T*>(scratch) + kBatchLogits * heads),
        peaks(weights + kBatchWeights * heads),
        totals(peaks + kBatchLists * heads),
        hidden(reinterpret_cast<char*>(totals + kBatchLists * heads)) {}
};

// kHeads divides the number of heads. kVectors is the size of one in whole vectors, or 0 for any.
template <class T, int kHeads, int kVectors>
void list_logits(const ListProducts& given, const ListBatch<T>& batch, const char* const* keys) {
  constexpr int kEdges = kLanes<T> / kHeads;
  // A list's last vector runs on into the next list, while that costs less than a branch.
  constexpr int kUnchecked = kVectors ? (15 + kHeads * kVectors) / (kHeads * kVectors) : 1;
  const ListProducts p = given;
  const Storage storage = kVectors ? kNative : p.keys.storage;
  const int64_t dim = kVectors ? kVectors * kLanes<T> : p.keys.dim;
  Vec<T>* logits = batch.logits;
  for (int64_t list = batch.first; list < batch.end; ++list) {
    const int64_t length = batch.offsets[list + 1] - batch.offsets[list];
    for (int64_t head = 0, key_head = 0, sharers = 0; head < p.heads; head += kHeads) {
      const T* query[kHeads];
      Vec<T> held[kHeads][kVectors + 1];
      int64_t in_key[kHeads];
      FASTATTN_UNROLL
      for (int h = 0; h < kHeads; ++h) {
        query[h] = reinterpret_cast<const T*>(row<char>(p.q, list) + (head + h) * p.q_head_stride);
        prefetch(query[h], kListsAhead * p.q.stride, dim * sizeof(T));
        FASTATTN_UNROLL
        for (int v = 0; v < kVectors; ++v) held[h][v] = load(query[h] + v * kLanes<T>);
        in_key[h] = key_head * p.keys.head_stride;
        if (++sharers == p.keys.group) sharers = 0, ++key_head;
      }
      Vec<T> peak = splat(kLowest<T>);
      for (int64_t first = 0; first < length; first += kEdges) {
        Vec<T> sums[kLanes<T>] = {};
        FASTATTN_UNROLL
        for (int i = 0; i < kEdges; ++i) {
          if (i && i % kUnchecked == 0 && first + i >= length) break;
          const char *key = keys[first + i], *later = keys[first + i + kKeysAhead];
          prefetch(keys[first + i + 2 * kKeysAhead], in_key[0], 1);  // and so its page
          FASTATTN_UNROLL
          for (int h = 0; h < kHeads; ++h) {
            Vec<T>& sum = sums[i * kHeads + h];
            for_each_vector<T>(dim, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
              const int64_t at = k * stored_bytes<T>(storage);
              if (at % kLineBytes == 0) prefetch(later, in_key[h] + at + kLineBytes - 1, 1);
              sum = fma(kVectors ? held[h][k / kLanes<T>] : lanes.load(query[h] + k),
                        load_stored<T>(key + in_key[h], k, lanes, storage), sum);
            });
          }
        }
        Vec<T> x = reduce_each<Sum, kLanes<T>>(sums) * T(p.scale);
        if (p.bias) x = add_bias<T>(x, *logits);
        *logits++ = x = keep_first((length - first) * kHeads, x, -kInfinity<T>);
        peak = max(x, peak);
      }
      *logits++ = peak;
    }
    keys += length;
  }
}

// Puts each bias where its logit will be.
template <class T, int kHeads>
void place_biases(const ListProducts& p, const ListBatch<T>& batch) {
  const int64_t *const offsets = batch.offsets, heads = p.heads;
  const T* const bias = reinterpret_cast<const T*>(p.bias);
  Vec<T>* logits = batch.logits;
  for (int64_t list = batch.first; list < batch.end; ++list) {
    const int64_t begin = offsets[list], length = offsets[list + 1] - begin;
    for (int64_t head = 0; head < heads; head += kHeads) {
      for (int64_t i = 0; i < length; ++i) {
        __builtin_memcpy(reinterpret_cast<T*>(logits) + i * kHeads,
                         bias + (begin + i) * heads + head, sizeof(T[kHeads]));
      }
      logits += ceil_div(length * kHeads, kLanes<T>) + 1;
    }
  }
}

// Notes the biases that hide a key, and returns whether any do.
template <class T>
bool find_hidden(const ListProducts& p, const ListBatch<T>& batch) {
  const int64_t begin = batch.offsets[batch.first] * p.heads;
  const int64_t count = batch.offsets[batch.end] * p.heads - begin;
  const T* const bias = reinterpret_cast<const T*>(p.bias);
  char *const hidden = batch.hidden, any = 0;
  for (int64_t k = 0; k < count; ++k) any |= hidden[k] = bias[begin + k] == -kInfinity<T>;
  return any;
}

// Whole vectors of weights are written in order, so a list overwrites the excess of the one before.
template <class T, int kHeads>
void list_softmax(int64_t heads, const ListBatch<T>& given) {
  constexpr int kEdges = kLanes<T> / kHeads;
  const ListBatch<T> batch = given;
  Vec<T>* logits = batch.logits;
  T* weights = batch.weights;
  for (int64_t list = batch.first, at = 0; list < batch.end; ++list) {
    const int64_t length = batch.offsets[list + 1] - batch.offsets[list];
    const int64_t vectors = ceil_div(length, kEdges);
    for (int64_t head = 0; head < heads; head += kHeads, at += kHeads, logits += vectors + 1) {
      const Vec<T> peak = reduce_runs<Max, kLanes<T>, kHeads>(logits[vectors]);
      Vec<T> total{};
      for (int64_t v = 0; v < vectors; ++v) total += logits[v] = exp<T>(logits[v] - peak);
      total = reduce_runs<Sum, kLanes<T>, kHeads>(total);
      __builtin_memcpy(batch.peaks + at, &peak, sizeof(T[kHeads]));
      __builtin_memcpy(batch.totals + at, &total, sizeof(T[kHeads]));
      const Vec<T> factor = normalizer<T>(total);
      for (int64_t v = 0; v < vectors; ++v) {
        T* const to = weights + v * kEdges * heads + head;
        if (heads == kHeads) {
          store(to, logits[v] * factor);
          continue;
        }
        T edges[kEdges][kHeads];
        store(edges[0], logits[v] * factor);
        FASTATTN_UNROLL
        for (int i = 0; i < kEdges; ++i) __builtin_memcpy(to + i * heads, edges[i], sizeof(*edges));
      }
    }
    weights += length * heads;
  }
}

// Lists of up to kTinyList edges would leave most lanes empty. So their logits are packed, and in
// the softmax each head of each list has a lane. It adds in the order that list_softmax does.
template <class T>
void weigh_tiny_lists(ListProducts p, const ListBatch<T> batch) {
  const int64_t *const offsets = batch.offsets, begin = offsets[batch.first], heads = p.heads;
  const int64_t count = (batch.end - batch.first) * heads, pitch = count + 2 * kLanes<T>;
  p.offsets = offsets, p.out = reinterpret_cast<char*>(batch.weights - begin * heads);
  list_products<T>(p, batch.first, begin, offsets[batch.end]);
  T* const slots = reinterpret_cast<T*>(batch.logits);  // (edge, list, head)
  const auto for_each_slot = [&](auto visit) FASTATTN_LAMBDA {
    for (int64_t list = batch.first; list < batch.end; ++list) {
      const int64_t start = offsets[list] - begin, length = offsets[list + 1] - offsets[list];
      FASTATTN_UNROLL
      for (int i = 0; i < kTinyList; ++i) {
        T* const slot = slots + i * pitch + (list - batch.first) * heads;
        for (int64_t k = 0; k < heads; k += kLanes<T>)
          visit(slot + k, batch.weights + (start + i) * heads + k, length - i);
      }
    }
  };
  for_each_slot([](T* slot, const T* logits, int64_t left) FASTATTN_LAMBDA {
    store(slot, keep_first(left * kLanes<T>, load(logits), -kInfinity<T>));
  });
  for (int64_t k = 0; k < count; k += kLanes<T>) {
    Vec<T> e[kTinyList], peak = splat(kLowest<T>);
    for (int i = 0; i < kTinyList; ++i) peak = max(e[i] = load(slots + i * pitch + k), peak);
    for (int i = 0; i < kTinyList; ++i) e[i] = exp<T>(e[i] - peak);
    const Vec<T> total = (e[0] + e[1]) + (e[2] + e[3]), factor = normalizer<T>(total);
    for (int i = 0; i < kTinyList; ++i) store(slots + i * pitch + k, e[i] * factor);
    store(batch.peaks + k, peak);
    store(batch.totals + k, total);
  }
  for_each_slot([](const T* slot, T* to, int64_t) FASTATTN_LAMBDA { store(to, load(slot)); });
}

// Fills the batch's weights, peaks and totals.
template <class T, int kHeads = kLanes<T>>
void weigh_batch(const ListProducts& p, const ListBatch<T>& batch) {
  const int64_t vectors = ceil_div(p.keys.dim, kLanes<T>);
  if constexpr (kHeads > 1) {
    if (p.heads % kHeads || (kHeads > 4 && vectors > kHeadVectors<kHeads>))
      return weigh_batch<T, kHeads / 2>(p, batch);
  }
  bool are_tiny = kLanes<T> / kHeads >= kTinyList;
  for (int64_t list = batch.first; are_tiny && list < batch.end; ++list)
    are_tiny = batch.offsets[list + 1] - batch.offsets[list] <= kTinyList;
  if (are_tiny) return weigh_tiny_lists(p, batch);

  constexpr int kBeyond = kLanes<T> + 2 * kKeysAhead;
  const int64_t begin = batch.offsets[batch.first], edges = batch.offsets[batch.end] - begin;
  const char* keys[kColumnBlock + kBeyond];
  for (int64_t i = 0; edges && i < edges + kBeyond; ++i)
    keys[i] = row_ahead(p.k, p.keys, begin + i);
  if (p.bias) place_biases<T, kHeads>(p, batch);
  const bool is_held =
      p.keys.storage == kNative && p.keys.dim % kLanes<T> == 0 && vectors <= kHeadVectors<kHeads>;
  with_constant<kHeadVectors<kHeads> + 1>(is_held ? vectors + 1 : 1, [&](auto n) FASTATTN_LAMBDA {
    list_logits<T, kHeads, decltype(n)::value - 1>(p, batch, keys);
  });
  list_softmax<T, kHeads>(p.heads, batch);
}

template <class T>
void attend_batch(const ListAttention& attention, const ListBatch<T>& batch, Rows out) {
  const ListProducts& p = attention.logits;
  const int64_t begin = batch.offsets[batch.first], stride = p.heads * sizeof(T);
  weigh_batch<T>(p, batch);
  SequenceOperands sums = attention.sums;
  sums.out = out;
  sums.y = {reinterpret_cast<char*>(batch.weights) - begin * stride, stride};
  if (p.bias && find_hidden(p, batch)) sums.hidden = {batch.hidden - begin * p.heads, p.heads};
  sum_sequences<T>(sums, batch.offsets, batch.first, batch.end);
}

// Joins one head's result over other keys to its state.
template <class T>
void join_head(double* state, double peak, double total, const T* output, int64_t dim) {
  const double top = peak > state[0] ? peak : state[0];
  double before = state[1] * __builtin_exp(state[0] - top);
  double added = total * __builtin_exp(peak - top);
  state[0] = top, state[1] = before + added;
  if (state[1] != 0) before /= state[1], added /= state[1];
  for (int64_t k = 0; k < dim; ++k) state[2 + k] = before * state[2 + k] + added * output[k];
}

template <class T>
void reduce_span(const ListAttention& attention, int64_t list, int64_t begin, int64_t end,
                 double* state, char* scratch) {
  const int64_t heads = attention.logits.heads, dim = attention.sums.terms.dim;
  ListAttention alone = attention;
  alone.logits.q.data = row<char>(attention.logits.q, list);
  T* const output = reinterpret_cast<T*>(scratch + list_batch_bytes(heads, sizeof(T)));
  __builtin_memset(state, 0, heads * (dim + 2) * sizeof(double));
  for (int64_t h = 0; h < heads; ++h) state[h * (dim + 2)] = kLowest<double>;
  for (; begin < end; begin += kColumnBlock) {
    const int64_t offsets[] = {begin, least(begin + kColumnBlock, end)};
    ListBatch<T> batch(heads, scratch);
    batch.offsets = offsets, batch.first = 0, batch.end = 1;
    attend_batch<T>(alone, batch, {reinterpret_cast<char*>(output), 0});
    for (int64_t h = 0; h < heads; ++h)
      join_head(state + h * (dim + 2), batch.peaks[h], batch.totals[h], output + h * dim, dim);
  }
}

template <class T>
void finish_spans(const ListAttention& attention, int64_t list, double* states, int64_t count) {
  const SequenceOperands& sums = attention.sums;
  const int64_t heads = attention.logits.heads, dim = sums.terms.dim;
  for (int64_t h = 0; h < heads; ++h) {
    double* const state = states + h * (dim + 2);
    for (int64_t i = 1; i < count; ++i) {
      const double* const other = state + i * heads * (dim + 2);
      join_head(state, other[0], other[1], other + 2, dim);
    }
    for (int64_t k = 0; k < dim; ++k) row<T>(sums.out, list)[h * dim + k] = T(state[2 + k]);
    if (attention.lse.data) row<T>(attention.lse, list)[h] = T(state[0] + log(state[1]));
  }
}

template <class T>
void attend_lists(const ListAttention& attention, int64_t first, int64_t end, char* scratch) {
  const SequenceOperands& sums = attention.sums;
  const int64_t *const offsets = attention.logits.offsets, heads = attention.logits.heads;
  ListBatch<T> batch(heads, scratch);
  batch.offsets = offsets;
  while (first < end) {
    int64_t last = first;
    while (last < least(end, first + kBatchLists) &&
           offsets[last + 1] - offsets[first] <= kColumnBlock)
      ++last;
    if (last > first) {
      batch.first = first, batch.end = last;
      attend_batch<T>(attention, batch, sums.out);
      for (int64_t k = 0; attention.lse.data && k < (last - first) * heads; ++k)
        row<T>(attention.lse, first)[k] = batch.peaks[k] + log(batch.totals[k]);
    } else if (offsets[++last] - offsets[first] <= kListSpan) {
      const int64_t used = list_batch_bytes(heads, sizeof(T)) + sums.columns * sizeof(double);
      double* const state = reinterpret_cast<double*>(scratch + used);
      reduce_span<T>(attention, first, offsets[first], offsets[last], state, scratch);
      finish_spans<T>(attention, first, state, 1);
    }
    first = last;
  }
}

}  // namespace
}  // namespace fastattn
