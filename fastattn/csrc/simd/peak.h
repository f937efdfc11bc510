// The arithmetic limit that benchmarks compare with.
#pragma once

#include "simd/lanes.h"

namespace fastattn {
namespace {

double fma_burst(int64_t rounds) {
  constexpr int kChains = 12;  // more than the FMA's latency times its ports
  volatile float opaque = 0.5f;
  const F32 half = splat<float>(opaque);
  F32 chains[kChains];
  for (F32& chain : chains) chain = splat<float>(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
    FASTATTN_UNROLL
    for (int i = 0; i < kChains; ++i) chains[i] = fma(chains[i], half, half);
  }
  F32 total{};
  FASTATTN_UNROLL
  for (int i = 0; i < kChains; ++i) total += chains[i];
  opaque = reduce<Sum>(total)[0];
  return 2.0 * kChains * kLanes<float> * rounds;
}

}  // namespace
}  // namespace fastattn
