// The floating-point mode of the tiles. Compiled for the baseline.
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fastattn {

// Tiles run in one floating-point mode, whatever their thread was left in: round to nearest, no
// traps, and subnormal results flushed to zero, since they can cost a hundred cycles each.
#if defined(__x86_64__)
constexpr uint64_t kTileFloatMode = _MM_MASK_MASK | _MM_FLUSH_ZERO_ON;
inline uint64_t swap_float_mode(uint64_t mode) {
  const uint64_t previous = _mm_getcsr();
  _mm_setcsr(static_cast<unsigned>(mode));
  return previous;
}
#elif defined(__aarch64__)
constexpr uint64_t kTileFloatMode = 1 << 24;  // FPCR.FZ
inline uint64_t swap_float_mode(uint64_t mode) {
  uint64_t previous;
  __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(previous) : "r"(mode));
  return previous;
}
#else
constexpr uint64_t kTileFloatMode = 0;
inline uint64_t swap_float_mode(uint64_t mode) { return mode; }
#endif

}  // namespace fastattn
