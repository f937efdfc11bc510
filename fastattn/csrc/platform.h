// What the scheduler needs of the CPU. Compiled for the baseline.
#pragma once

#include <string.h>

#include "tiles.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#endif

extern "C" {
// Exported so that threadpoolctl can tell this library from others of the same file name.
__attribute__((visibility("default"))) int fastattn_thread_count = 1;
}

namespace fastattn {

// The named target, or null if this CPU cannot run it. __builtin_cpu_supports also checks that the
// operating system saves the wide registers.
inline const Target* find_target(const char* name) {
  if (strcmp(name, "baseline") == 0) return &kBaseline;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx2 && strcmp(name, "avx2") == 0) return &kAvx2;
  if (avx512 && strcmp(name, "avx512") == 0) return &kAvx512;
#endif
  return nullptr;
}

// AVX-512's int8 tiles need VNNI too. Without it, AVX2's stand in.
inline const Target* int8_target(const Target* target) {
#if defined(__x86_64__)
  if (target == &kAvx512 && !__builtin_cpu_supports("avx512vnni")) return &kAvx2;
#endif
  return target;
}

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
