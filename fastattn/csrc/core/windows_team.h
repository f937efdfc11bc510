// Windows' clocks, and a team of threads from its pool. MinGW's OpenMP never spins, so each of its
// regions would wait for every worker to be woken. Compiled for the baseline.
#pragma once

#define NOGDI
#define WIN32_LEAN_AND_MEAN
#include <stdint.h>
#include <windows.h>

#include <atomic>

namespace fastattn {

// In nanoseconds, as all times are.
inline int64_t wall_time() {
  LARGE_INTEGER count, rate;
  QueryPerformanceCounter(&count);
  QueryPerformanceFrequency(&rate);
  return int64_t(count.QuadPart * (1e9 / rate.QuadPart));
}

constexpr int64_t kCpuTick = 15'625'000;  // the step by which cpu_time advances

inline int64_t cpu_time() {
  FILETIME created, ended, kernel, user;
  GetThreadTimes(GetCurrentThread(), &created, &ended, &kernel, &user);
  const auto count = [](FILETIME x) { return int64_t(x.dwHighDateTime) << 32 | x.dwLowDateTime; };
  return 100 * (count(kernel) + count(user));
}

// A place in the team. Whichever thread serves it stays for a while, in case more work comes.
class alignas(128) Seat {
 public:
  void offer(void (*work)(void*, int64_t), void* team, int64_t thread) {
    work_ = work, team_ = team, thread_ = thread;
    if (state_.exchange(kOffered) != kEmpty) return;
    if (!TrySubmitThreadpoolCallback(serve, this, nullptr)) state_ = kEmpty;
  }

  // Withdraws the offer or, if it was taken, waits for the work to end.
  void close() {
    if (change(kOffered, kWaiting)) return;
    for (int spins = 0; state_ == kWorking; ++spins) {
      if (spins > kSpinsBeforeYielding) SwitchToThread();
      YieldProcessor();
    }
  }

 private:
  enum State { kEmpty, kWaiting, kOffered, kWorking };
  static constexpr int64_t kStay = 1'000'000;
  static constexpr int kSpinsBeforeYielding = 4000;

  bool change(State from, State to) {
    return state_ == from && state_.compare_exchange_strong(from, to);
  }

  static void CALLBACK serve(PTP_CALLBACK_INSTANCE, void* given) {
    Seat& seat = *static_cast<Seat*>(given);
    for (int64_t since = wall_time();; YieldProcessor()) {
      if (seat.change(kOffered, kWorking)) {
        seat.work_(seat.team_, seat.thread_);
        seat.state_ = kWaiting;
        since = wall_time();
      } else if (wall_time() - since > kStay && seat.change(kWaiting, kEmpty)) {
        return;
      }
    }
  }

  std::atomic<State> state_{kEmpty};
  void (*work_)(void*, int64_t) = nullptr;
  void* team_ = nullptr;
  int64_t thread_ = 0;
};

// Calls work(team, 0) here, and work(team, thread) on each other thread that comes before that
// returns. One team runs at a time.
inline void work_in_pool(void (*work)(void*, int64_t), void* team, int64_t threads) {
  constexpr int64_t kSeats = 1024;
  static Seat seats[kSeats];
  if (threads > kSeats) threads = kSeats;
  for (int64_t i = 1; i < threads; ++i) seats[i].offer(work, team, i);
  work(team, 0);
  for (int64_t i = 1; i < threads; ++i) seats[i].close();
}

// Windows gives no mask for a process that spans several groups of 64 cores.
inline int allowed_cores() {
  DWORD_PTR ours = 0, all = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &ours, &all);
  return ours != all ? __builtin_popcountll(ours) : GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

}  // namespace fastattn
