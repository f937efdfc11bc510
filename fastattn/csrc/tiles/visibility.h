// Which keys a query sees, and with what bias.
#pragma once

#include "simd/exp.h"
#include "tiles/storage.h"

namespace fastattn {
namespace {

// Any byte but 0 is true. Whole chunks are tested at once, in loops that the compiler vectorises.
MaskSpan mask_span(const char* mask, int64_t keys) {
  constexpr int kChunk = 64;
  const auto all_false = [&](int64_t from) FASTATTN_LAMBDA {
    char any = 0;
    for (int j = 0; j < kChunk; ++j) any |= mask[from + j];
    return any == 0;
  };
  int64_t first = 0, last = keys;
  while (first + kChunk <= last && all_false(first)) first += kChunk;
  while (first < last && !mask[first]) ++first;
  while (first + kChunk <= last && all_false(last - kChunk)) last -= kChunk;
  while (first < last && !mask[last - 1]) --last;
  return {first, last, first < last && __builtin_memchr(mask + first, 0, last - first)};
}

// The part of a block from the first key that a row of the panel sees to the last. May be empty.
FASTATTN_INLINE KeyBlock visible_part(const Panel& panel, KeyBlock block) {
  int64_t begin = least(most(block.begin, panel.first), block.end);
  int64_t end = least(block.end, panel.last);
  if (panel.has_holes && begin < end) {
    char seen[kKeyBlock] = {};
    for (int64_t i = 0; i < panel.count; ++i) {
      const char* const mask = panel.rows[i].mask;
      const int64_t last = least(end, panel.rows[i].last);
      for (int64_t j = most(begin, panel.rows[i].first); j < last; ++j) {
        seen[j - begin] |= mask ? mask[j] : 1;
      }
    }
    const MaskSpan span = mask_span(seen, end - begin);
    end = begin + span.last;
    begin += span.first;
  }
  block.keys.data += (begin - block.begin) * block.keys.stride;
  block.values.data += (begin - block.begin) * block.values.stride;
  return {block.keys, block.values, begin, end};
}

// A query's bias for a block of keys, with -inf in the mask's holes. That is either the bias where
// it lies, or `spare`, which has room for a block.
template <class T>
FASTATTN_INLINE const T* bias_row(const AttentionOptions& options, const Query& query,
                                  const KeyBlock& block, T* spare) {
  const int64_t count = block.end - block.begin;
  const Storage storage = options.bias_storage;
  if (query.bias && options.bias_per_key) {
    const char* const bias = query.bias + block.begin * (storage ? 2 : sizeof(T));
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

// A key's position in a block, for comparing in lanes as narrow as T's.
template <class T>
FASTATTN_INLINE typename Traits<T>::Int position_in(const KeyBlock& block, int64_t key) {
  return most(0, least(key - block.begin, kKeyBlock));
}

// exp(score - peak). When `careful`, a hidden pair's is the -0 that a careful product skips.
template <class T>
FASTATTN_INLINE Vec<T> weight_of(Vec<T> score, Vec<T> peak, bool careful) {
  const Vec<T> weight = exp<T>(score - peak);
  if (!careful) return weight;
  return score == -kInfinity<T> ? splat(T(-0.0)) : weight;
}

}  // namespace
}  // namespace fastattn
