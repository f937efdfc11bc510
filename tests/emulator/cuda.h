// Enough of CUDA to run the kernels on the host. Each thread of a block is a fiber, which runs
// until it has to wait at a barrier. Blocks run one after another.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

using std::exp, std::fmax, std::max, std::min, std::trunc;

static struct {
  unsigned x;
} threadIdx, blockIdx;

namespace emulator {

constexpr unsigned kThreads = 256;

struct Barrier {
  unsigned waiting, round;
};

static jmp_buf scheduler, fibers[kThreads];
static bool finished[kThreads], progress;
static Barrier block_barrier, warp_barriers[kThreads / 32];
static std::function<void()> kernel;

static void yield() {
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

static void wait(Barrier& barrier, unsigned threads) {
  const unsigned round = barrier.round;
  progress = true;
  if (++barrier.waiting == threads) barrier = {0, round + 1};
  while (barrier.round == round) yield();
}

static void fiber() {
  for (;;) {
    yield();
    kernel();
    finished[threadIdx.x] = progress = true;
  }
}

// setcontext makes a system call, so it only starts the fibers; jumps switch between them.
static bool start() {
  static char stacks[kThreads][1 << 16];
  static ucontext_t context;
  for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) {
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[threadIdx.x];
    context.uc_stack.ss_size = sizeof stacks[0];
    makecontext(&context, fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  return true;
}

static void resume() {
  if (!_setjmp(scheduler)) _longjmp(fibers[threadIdx.x], 1);
}

// False if some threads wait for others that never come.
static bool run_block() {
  std::fill_n(finished, kThreads, false);
  do {
    progress = false;
    for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) {
      if (!finished[threadIdx.x]) resume();
    }
  } while (progress);
  return std::count(finished, finished + kThreads, false) == 0;
}

template <class... Args, size_t... kI>
const char* launch(void (*function)(Args...), unsigned blocks, void** args, const size_t* sizes,
                   std::index_sequence<kI...>) {
  [[maybe_unused]] static bool started = start();
  if (((sizes[kI] != sizeof(Args)) || ...) || sizes[sizeof...(Args)]) return "wrong arguments";
  kernel = [&] { function(*static_cast<Args*>(args[kI])...); };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (!run_block()) return "deadlock";
  }
  return nullptr;
}

// `sizes` has the size of each argument, and then 0. Returns what went wrong, if anything did.
template <class... Args>
const char* launch(void (*function)(Args...), unsigned blocks, void** args, const size_t* sizes) {
  return launch(function, blocks, args, sizes, std::index_sequence_for<Args...>());
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block_barrier, emulator::kThreads); }
inline void __syncwarp() { emulator::wait(emulator::warp_barriers[threadIdx.x / 32], 32); }

// Rounds take turns with two buffers, so that one barrier is enough.
template <class T>
static T __shfl_xor_sync(unsigned, T value, int step) {
  static T buffers[2][emulator::kThreads];
  T* lanes = buffers[emulator::warp_barriers[threadIdx.x / 32].round % 2];
  lanes[threadIdx.x] = value;
  __syncwarp();
  return lanes[threadIdx.x ^ step];
}

inline float __int_as_float(int bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
