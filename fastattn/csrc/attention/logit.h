// What a logit is, for the forward, decode, backward and weights tiles alike:
//
//   logit = softcap * tanh(scale * dot(q, k) / softcap) + bias, or -inf for a hidden pair
#pragma once

#include "attention/tiles.h"
#include "simd/exp.h"
#include "simd/storage.h"

namespace fastattn {
namespace {

// What a vector of logits runs along: a panel's, or a decoded row's.
enum Layout { kQueriesInLanes, kKeysInLanes };

// From a dot product, whose query was multiplied by query_scale, to the logit before its bias.
template <class T, Layout kLayout = kQueriesInLanes>
struct Logit {
  T scale, cap, inverse_cap;

  FASTATTN_INLINE explicit Logit(const Scoring& scoring)
      : scale(scoring.score_scale),
        cap(scoring.softcap),
        inverse_cap(cap ? 1 / scoring.softcap : 0) {}

  FASTATTN_INLINE bool is_dot_product() const { return scale == 1 && !cap; }

  // `slope`, if given, gets what backward() needs.
  FASTATTN_INLINE Vec<T> of(Vec<T> dot, T* slope = nullptr) const {
    const Vec<T> score = dot * scale;
    if (!cap) return score;
    // Decoding waits for memory, so it can afford the more exact division.
    const Vec<T> squashed = tanh<T>(kLayout == kKeysInLanes ? score / cap : score * inverse_cap);
    if (slope) store(slope, fma(-squashed, squashed, splat(T(1))));
    return squashed * cap;
  }

  // The gradient of the dot product, given that of the logit.
  FASTATTN_INLINE Vec<T> backward(Vec<T> grad, const T* slope) const {
    return cap ? grad * scale * load(slope) : grad * scale;
  }
};

// Whether bias_row has anything to give, and whether it gives two queries the same.
FASTATTN_INLINE bool has_bias(const Query& query) { return query.bias || query.mask; }
FASTATTN_INLINE bool share_bias(const Query& a, const Query& b) {
  return a.bias == b.bias && a.mask == b.mask;
}

// A query's bias for a block of keys, with -inf in the mask's holes. That is either the bias where
// it lies, or `spare`, which has room for a block.
template <class T>
FASTATTN_INLINE const T* bias_row(const Scoring& scoring, const Query& query, const KeyBlock& block,
                                  T* spare) {
  const int64_t count = block.end - block.begin;
  const Storage storage = scoring.bias_storage;
  if (query.bias && scoring.bias_per_key) {
    const char* const bias = query.bias + block.begin * stored_bytes<T>(storage);
    if (storage == kNative && !query.mask) return reinterpret_cast<const T*>(bias);
    widen_row(bias, count, storage, T(1), spare);
  } else {
    const T bias = query.bias ? load_stored<T>(query.bias, 0, Tail<T>(1), storage)[0] : 0;
    for (int64_t j = 0; j < count; j += kLanes<T>) store(spare + j, splat(bias));
  }
  if (query.mask) {
    const char* __restrict const mask = query.mask + block.begin;
    for (int64_t j = 0; j < count; ++j) spare[j] = mask[j] ? spare[j] : -kInfinity<T>;
  }
  return spare;
}

// By select, so that what a hidden key holds, NaN included, is forgotten.
template <class T>
FASTATTN_INLINE Vec<T> add_bias(Vec<T> score, Vec<T> bias) {
  return bias == -kInfinity<T> ? bias : score + bias;
}

}  // namespace
}  // namespace fastattn
