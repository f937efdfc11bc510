// What a logit is, for the forward, decode, backward and weights tiles alike:
//
//   dot   = q . k + q . relative_keys[d] + k . relative_queries[d]      (relative.h)
//   score = softcap * tanh(scale * dot / softcap)
//   logit = score - slope * |j - p| + (table[d] + bias)
//
// for key j and a query at position p, or -inf for a hidden pair. Each table has its own radius,
// and d = clip(j - p, -radius, radius) + radius.
#pragma once

#include "fused/tiles.h"
#include "simd/exp.h"
#include "simd/storage.h"

namespace fastattn {
namespace {

// What a vector of logits runs along: a panel's, or a decoded row's.
enum Layout { kQueriesInLanes, kKeysInLanes };

// Scoring::parameters, in the order in which fused/_scoring.py gives them.
enum Parameter {
  kScoreScale,  // scale / query_scale, applied after the dot product
  kSoftcap,     // 0 for none
};

// From a dot product, whose query was multiplied by query_scale, to the score.
template <class T, Layout kLayout = kQueriesInLanes>
struct Logit {
  T scale, cap, inverse_cap;

  FASTATTN_INLINE explicit Logit(const Scoring& scoring)
      : scale(scoring.parameters[kScoreScale]),
        cap(scoring.parameters[kSoftcap]),
        inverse_cap(cap ? 1 / scoring.parameters[kSoftcap] : 0) {}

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

template <class T>
FASTATTN_INLINE Vec<T> add_alibi(Vec<T> score, Vec<T> slope, Vec<T> distance) {
  return fma(-slope, max(distance, -distance), score);
}

// A bias of -inf replaces the score, rather than being added, so that a hidden NaN is dropped.
template <class T>
FASTATTN_INLINE Vec<T> add_bias(Vec<T> score, Vec<T> bias) {
  return bias == -kInfinity<T> ? bias : score + bias;
}

// The length of a scratch row of biases. An unaligned last store may reach a vector past the block.
template <class T>
constexpr int64_t kBiasRoom = kKeyBlock + kLanes<T>;

// A block's keys begin..end are inside a query's table, and the others are clipped to its ends.
template <class T>
struct RelativeBias {
  const char* table;
  Storage storage;
  int64_t count, last, first, begin, end;  // key j is at first + j of the table's 0..last

  FASTATTN_INLINE RelativeBias(const Scoring& scoring, const Query& query, const KeyBlock& block)
      : table(query.table),
        storage(scoring.table_storage),
        count(block.end - block.begin),
        last(2 * scoring.radius),
        first(block.begin - query.position + scoring.radius),
        begin(most(0, least(-first, count))),
        end(most(0, least(last + 1 - first, count))) {}

  FASTATTN_INLINE bool is_constant() const { return first + count <= 1 || first >= last; }
  FASTATTN_INLINE T at(int64_t j) const {
    return element<T>(table, most(0, least(first + j, last)), storage);
  }

  FASTATTN_INLINE const T* row(T* spare) const {
    const char* const inside = table + (begin < end ? first + begin : 0) * stored_bytes<T>(storage);
    if (storage == kNative && end - begin == count) return reinterpret_cast<const T*>(inside);
    const Vec<T> before = splat(at(0)), after = splat(at(count));
    for (int64_t j = 0; j < begin; j += kLanes<T>) store(spare + j, before);
    widen_row(inside, end - begin, storage, T(1), spare + begin);
    for (int64_t j = end; j < count; j += kLanes<T>) store(spare + j, after);
    return spare;
  }
};

// Whether a query needs bias_row at all, and whether two queries would get the same row from it.
FASTATTN_INLINE bool has_bias(const Query& query) {
  return query.bias || query.mask || query.table;
}
FASTATTN_INLINE bool share_bias(const Query& a, const Query& b) {
  return a.bias == b.bias && a.mask == b.mask && !a.table;
}

// A query's relative bias plus its bias for a block of keys, with -inf where the mask is false. The
// result points into the caller's array if that can be used as it is. Otherwise it is written to
// `spare`, which has kBiasRoom elements.
template <class T>
FASTATTN_INLINE const T* bias_row(const Scoring& scoring, const Query& query, const KeyBlock& block,
                                  T* spare) {
  const int64_t count = block.end - block.begin;
  const Storage storage = scoring.bias_storage;
  const T* const relative =
      query.table ? RelativeBias<T>(scoring, query, block).row(spare) : nullptr;
  if (relative && !query.bias && !query.mask) return relative;
  const bool per_key = query.bias && scoring.bias_per_key;
  const char* const bias = query.bias + (per_key ? block.begin * stored_bytes<T>(storage) : 0);
  if (per_key && storage == kNative && !relative && !query.mask)
    return reinterpret_cast<const T*>(bias);
  const Vec<T> constant = splat(bias && !per_key ? element<T>(bias, 0, storage) : T(0));
  for_each_vector<T>(count, [&](int64_t j, auto lanes) FASTATTN_LAMBDA {
    Vec<T> sum = per_key ? load_stored<T>(bias, j, lanes, storage) : constant;
    if (relative) sum = sum == -kInfinity<T> ? sum : add_bias<T>(sum, lanes.load(relative + j));
    store(spare + j, sum);
  });
  if (query.mask) {
    const char* __restrict const mask = query.mask + block.begin;
    for (int64_t j = 0; j < count; ++j) spare[j] = mask[j] ? spare[j] : -kInfinity<T>;
  }
  return spare;
}

}  // namespace
}  // namespace fastattn
