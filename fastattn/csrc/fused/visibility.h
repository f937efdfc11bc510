// Which keys of a block a query sees.
#pragma once

#include "fused/logit.h"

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
  int64_t begin = 0, end = keys;
  while (begin + kChunk <= end && all_false(begin)) begin += kChunk;
  while (begin < end && !mask[begin]) ++begin;
  while (begin + kChunk <= end && all_false(end - kChunk)) end -= kChunk;
  while (begin < end && !mask[end - 1]) --end;
  return {begin, end, begin < end && __builtin_memchr(mask + begin, 0, end - begin)};
}

// Trims from both ends of begin..end the keys whose bias is -inf for every row of the panel. It
// trims whole vectors only, so the remaining keys keep their lanes and the result keeps its bits.
template <class T>
void trim_by_bias(const Scoring& scoring, const Panel& panel, int64_t& begin, int64_t& end) {
  const Storage storage = scoring.bias_storage;
  const auto admits = [&](int64_t key) FASTATTN_LAMBDA {
    return element<T>(panel.rows[0].bias, key, storage) != -kInfinity<T> ||
           element<T>(panel.rows[panel.count - 1].bias, key, storage) != -kInfinity<T>;
  };
  if (admits(begin) && admits(end - 1)) return;
  Ints<T> seen[kKeyBlock / kLanes<T>] = {};
  for (int64_t i = 0; i < panel.count; ++i) {
    if (i > 0 && panel.rows[i].bias == panel.rows[i - 1].bias) continue;
    const char* const bias = panel.rows[i].bias + begin * stored_bytes<T>(storage);
    for_each_vector<T>(end - begin, [&](int64_t j, auto lanes) FASTATTN_LAMBDA {
      prefetch(bias, (kKeyBlock + j) * stored_bytes<T>(storage), 1);  // likely hidden too
      const Vec<T> x = lanes.keep(load_stored<T>(bias, j, lanes, storage), -kInfinity<T>);
      seen[j / kLanes<T>] |= Ints<T>(x) ^ Ints<T>(splat(-kInfinity<T>));
    });
  }
  int64_t first = 0, vectors = ceil_div(end - begin, kLanes<T>);
  while (vectors > 0 && is_zero(seen[vectors - 1])) --vectors;
  while (first < vectors && is_zero(seen[first])) ++first;
  end = least(begin + vectors * kLanes<T>, end);
  begin += first * kLanes<T>;
}

// The part of a block from the first key that a row of the panel sees to the last. May be empty.
// Rounded values pack kKeysPerRow keys into a row, so the start moves by a multiple of that.
template <class T, int kKeysPerRow = 1>
FASTATTN_INLINE KeyBlock visible_part(const Scoring& scoring, const Panel& panel, KeyBlock block) {
  int64_t begin = least(most(block.begin, panel.begin), block.end);
  int64_t end = least(block.end, panel.end);
  if (panel.has_holes && begin < end) {
    char seen[kKeyBlock] = {};
    for (int64_t i = 0; i < panel.count; ++i) {
      const char* const mask = panel.rows[i].mask;
      const int64_t row_end = least(end, panel.rows[i].end);
      for (int64_t j = most(begin, panel.rows[i].begin); j < row_end; ++j) {
        seen[j - begin] |= mask ? mask[j] : 1;
      }
    }
    const MaskSpan span = mask_span(seen, end - begin);
    end = begin + span.end;
    begin += span.begin;
  }
  if (scoring.bias_per_key && begin < end) trim_by_bias<T>(scoring, panel, begin, end);
  const int64_t skipped = (begin - block.begin) / kKeysPerRow * kKeysPerRow;
  block.keys.data += skipped * block.keys.stride;
  block.values.data += skipped / kKeysPerRow * block.values.stride;
  if (block.scales) block.scales += skipped;
  if (block.stored) block.stored += skipped;
  block.begin += skipped;
  block.end = begin < end ? end : block.begin;
  return block;
}

// A key's position in a block, for comparing in lanes as narrow as T's.
template <class T>
FASTATTN_INLINE typename Traits<T>::Int position_in(const KeyBlock& block, int64_t key) {
  return most(0, least(key - block.begin, kKeyBlock));
}

// exp(score - peak). With `skip_hidden`, a hidden pair's is the -0 that the product skips.
template <class T, Accuracy kAccuracy = kFull>
FASTATTN_INLINE Vec<T> weight_of(Vec<T> score, Vec<T> peak, bool skip_hidden) {
  const Vec<T> weight = exp<T, kAccuracy>(score - peak);
  if (!skip_hidden) return weight;
  return score == -kInfinity<T> ? splat(T(-0.0)) : weight;
}

}  // namespace
}  // namespace fastattn
