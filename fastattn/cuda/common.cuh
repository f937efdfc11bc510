// Shared by all kernels. A file is compiled once for each type, with -DREAL=float or double.
#ifndef REAL
#define REAL float
#endif
#define KERNEL extern "C" __global__ void __launch_bounds__(kBlock)

using Real = REAL;
using Index = long long;

constexpr int kWarp = 32;
constexpr int kBlock = 256;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr Real kTiny = Real(sizeof(Real) == 4 ? 0x1p-126 : 0x1p-1022);

// Two strided axes, counted in elements. A third, if there is one, is contiguous.
struct View {
  Real* data;
  Index row_stride, column_stride;

  __device__ Real* at(Index row, Index column) const {
    return data + row * row_stride + column * column_stride;
  }
};

// Each task has a team of kTeam neighbouring threads.
template <int kTeam>
__device__ Index task_index() {
  return Index(blockIdx.x) * (kBlock / kTeam) + threadIdx.x / kTeam;
}

__device__ inline Real minus_infinity() { return Real(-__int_as_float(0x7f800000)); }

struct Sum {
  __device__ Real operator()(Real a, Real b) const { return a + b; }
};

// Ignores NaN, which reaches the result through the sum of terms.
struct Max {
  __device__ Real operator()(Real a, Real b) const { return fmax(a, b); }
};

// Every thread gets its team's result. Whole warps must call it, or whole blocks for a larger team.
template <int kTeam, class Op>
__device__ Real reduce(Real x, Op op) {
  for (int step = (kTeam < kWarp ? kTeam : kWarp) / 2; step > 0; step /= 2) {
    x = op(x, __shfl_xor_sync(kAllLanes, x, step));
  }
  if constexpr (kTeam > kWarp) {
    static_assert(kTeam == kBlock);
    __shared__ Real of_warp[kBlock / kWarp];
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = x;
    __syncthreads();
    x = of_warp[0];
    for (int warp = 1; warp < kBlock / kWarp; ++warp) x = op(x, of_warp[warp]);
    __syncthreads();
  }
  return x;
}

// exp(x - peak), but 0 rather than NaN when both are -inf.
__device__ inline Real softmax_term(Real x, Real peak) {
  return exp(x - (peak == minus_infinity() ? Real(0) : peak));
}

// What the terms are multiplied by: 0 when there is nothing to attend to.
__device__ inline Real normaliser(Real total) { return total == 0 ? Real(0) : 1 / total; }

__device__ inline Real flush_tiny(Real weight) { return weight < kTiny ? Real(0) : weight; }
