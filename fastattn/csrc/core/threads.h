// What the scheduler needs of OpenMP, atomics and clocks. Compiled for the baseline.
#pragma once

#include <stdint.h>

#if defined(_WIN32)
#include "core/windows_team.h"
#define FASTATTN_EXPORT __declspec(dllexport)
#else
#include <pthread.h>
#include <time.h>
#include <unistd.h>
#define FASTATTN_EXPORT __attribute__((visibility("default")))
#endif
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif
#if defined(_OPENMP)
#include <omp.h>
#endif
#if defined(__linux__)
#include <link.h>
#include <string.h>
#include <sys/syscall.h>
#endif

extern "C" {
// Exported so that threadpoolctl can tell this library from others of the same file name.
FASTATTN_EXPORT int fastattn_thread_count = 1;
}

namespace fastattn {

inline void count_up(int64_t* counter, int64_t amount) {
  __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}

// Takes the counter's next number, if that is below `end`. A spent counter is only read, so idle
// threads do not fight over its cache line.
inline bool claim(int64_t* counter, int64_t end, int64_t* claimed) {
  return __atomic_load_n(counter, __ATOMIC_RELAXED) < end &&
         (*claimed = __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)) < end;
}

// Waits, but for no more than some tens of microseconds, until the counter reaches `goal`.
inline void spin_wait(const int64_t* counter, int64_t goal) {
  for (int i = 0; i < 4000 && __atomic_load_n(counter, __ATOMIC_RELAXED) < goal; ++i) {
#if defined(__x86_64__)
    _mm_pause();
#endif
  }
}

// Whether this is the thread that runs Python's signal handlers. The operating system is asked,
// since gevent patches `threading`. Windows cannot say, so there every thread takes the GIL between
// slices, and Python decides.
#if defined(__linux__)
inline bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }
#elif defined(__APPLE__)
inline bool is_main_thread() { return pthread_main_np(); }
#else
inline bool is_main_thread() { return true; }
#endif

// Times are in nanoseconds. A delay above kStall counts as a stall: it is longer than waking a
// thread takes, and shorter than waiting for another process to give up a core.
constexpr int64_t kStall = 500'000;

#if defined(_WIN32)
constexpr bool kUsesPool = true;
#else
constexpr bool kUsesPool = false;
inline void work_in_pool(void (*)(void*, int64_t), void*, int64_t) {}

inline int64_t read_clock(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * int64_t(1'000'000'000) + time.tv_nsec;
}

inline int64_t wall_time() { return read_clock(CLOCK_MONOTONIC); }
inline int64_t cpu_time() { return read_clock(CLOCK_THREAD_CPUTIME_ID); }
constexpr int64_t kCpuTick = 0;
#endif

// A stopwatch for the time that this thread has a core. Reading its CPU clock is a system call, too
// slow for every small region, so a reading is reused for up to kStall nanoseconds. A coarse clock
// is allowed a whole tick more: it may miss a short stall, but never invents one.
inline thread_local int64_t cpu_reading, wall_reading;

inline int64_t start_stopwatch() {
  const int64_t now = wall_time();
  if (now - wall_reading > kStall + kCpuTick) {
    wall_reading = now;
    cpu_reading = cpu_time();
  }
  return now;
}

inline int64_t time_on_core(int64_t start) {
  const int64_t elapsed = wall_time() - start;
  if (elapsed < kStall + kCpuTick) return elapsed;
  const int64_t used = cpu_time() - cpu_reading + kCpuTick;
  return used < elapsed ? used : elapsed;
}

#if defined(_WIN32)
constexpr bool kHasOpenmp = true;  // the pool stands in for it
inline void dismiss_workers() {}
inline int openmp_threads() { return allowed_cores(); }
#elif defined(_OPENMP)
constexpr bool kHasOpenmp = true;
inline void dismiss_workers() { omp_pause_resource_all(omp_pause_soft); }

// OpenMP is asked because pinning (OMP_PROC_BIND) shrinks the main thread's own affinity mask.
inline int openmp_threads() {
  const int cores = omp_get_num_procs(), limit = omp_get_max_threads();
  return cores < limit ? cores : limit;
}
#else
constexpr bool kHasOpenmp = false;
inline void dismiss_workers() {}
inline int openmp_threads() { return 0; }
#endif

// Whether another library loaded libgomp before this one did: objects are listed in that order.
// LLVM's run time mends its own pool after a fork.
#if defined(_OPENMP) && defined(__linux__)
inline bool openmp_came_first() {
  enum { kNeither, kOpenmp, kOurs };
  const auto identify = [](dl_phdr_info* object, size_t, void*) -> int {
    if (strstr(object->dlpi_name, "/libgomp")) return kOpenmp;
    return strstr(object->dlpi_name, "/fastattn/_kernels.") ? kOurs : kNeither;
  };
  return dl_iterate_phdr(identify, nullptr) == kOpenmp;
}
#else
inline bool openmp_came_first() { return false; }
#endif

}  // namespace fastattn
