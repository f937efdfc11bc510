// Dropout from a counter-based generator: whether a weight survives is a hash of the seed and its
// position, so the backward pass finds it again, on any target and in either precision.
#pragma once

#include "fused/panel.h"

namespace fastattn {
namespace {

// SplitMix64's finaliser.
FASTATTN_INLINE uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Decides which weights survive, for one vector of queries.
template <class T>
struct Dropout {
  using Words = typename VectorOf<uint32_t, kLanes<T> * 4>::Type;
  Words low{}, high{};
  uint32_t threshold;

  FASTATTN_INLINE Dropout(const AttentionOptions& options, const Panel& panel, int64_t first)
      : threshold(uint32_t(options.scoring.dropout * 0x1p32)) {
    for (int i = 0; i < kLanes<T>; ++i) {
      const uint64_t key = scramble(lane(panel, first + i).identity);
      low[i] = uint32_t(key);
      high[i] = uint32_t(key >> 32);
    }
  }

  // x where the weight on this key survives, and a zero of x's sign elsewhere. The hash is
  // MurmurHash3's finaliser, with each half of the row's key entering before one of its products.
  FASTATTN_INLINE Vec<T> apply(int64_t key, Vec<T> x) const {
    Words h = low + uint32_t(key) * 0x9e3779b9;
    h = (h ^ h >> 16) * 0x85ebca6b;
    h = ((h ^ h >> 13) + high) * 0xc2b2ae35;
    const Ints<T> survives = __builtin_convertvector((h ^ h >> 16) >= threshold, Ints<T>);
    return Vec<T>(Ints<T>(x) & (survives | Ints<T>(splat(T(-0.0)))));
  }
};

}  // namespace
}  // namespace fastattn
