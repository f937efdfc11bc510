// Which of the registry's targets this CPU runs. Compiled for the baseline.
#pragma once

#include "target.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fastattn {

#if defined(__x86_64__)
// __builtin_cpu_supports also checks that the operating system saves the wide registers.
inline bool has_avx2() {
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

inline bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

inline bool has_avx_vnni() {
  unsigned last, eax, ebx, ecx, edx;
  return has_avx2() && __get_cpuid_count(7, 0, &last, &ebx, &ecx, &edx) && last >= 1 &&
         __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
}

inline bool has_evex_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

inline bool has_vnni() {
#if defined(FASTATTN_EMULATE_VNNI)
  return true;
#endif
  return has_evex_vnni();
}
#elif defined(__aarch64__)
inline bool has_dot_products() {
#if defined(__ARM_FEATURE_DOTPROD)  // as on Apple's CPUs
  return true;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}
#endif

struct Candidate {
  const char* name;
  const Target* target;
  bool runs_floats, runs_integers;
};

// The registry, ending in a null name.
inline const Candidate* candidates() {
  static const Candidate all[] = {
#define FASTATTN_TARGET(name, flags, floats, integers) \
  {#name, &name##_target, floats, (floats) && (integers)},
#include "targets.def"
#undef FASTATTN_TARGET
      {}};
  return all;
}

// Null for an integer arithmetic that would be no faster than float32 on this CPU. A target with no
// float tiles has those of the one before it.
inline const Tiles* find_tiles(const Candidate* chosen, Arithmetic arithmetic) {
  const bool is_float = arithmetic == kFloat32 || arithmetic == kFloat64;
  while (is_float && !chosen->target->tiles[arithmetic].itemsize) --chosen;
  const Tiles* tiles = &chosen->target->tiles[arithmetic];
  return tiles->itemsize && (is_float || chosen->runs_integers) ? tiles : nullptr;
}

}  // namespace fastattn
