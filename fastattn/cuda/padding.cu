// Paddle-Lite's attention padding mask. A warp owns a row of scores, or one source's ids.
#include "common.cuh"

// Masked scores are never read, and in place the others are not touched.
KERNEL mask(View scores, Index rows, Index width, Index group_rows, const int* pad_begin,
            Index sources, double value, View out) {
  const Index row = task_index<kWarp>();
  if (row >= rows) return;
  const Index kept = pad_begin[row / group_rows % sources];
  const Real* x = scores.at(row, 0);
  Real* y = out.at(row, 0);
#pragma unroll 4
  for (Index k = (x == y ? kept : 0) + threadIdx.x % kWarp; k < width; k += kWarp) {
    y[k] = k < kept ? x[k] : Real(value);
  }
}

__device__ inline bool is_pad(Index id, Index pad_id) { return id == pad_id; }
__device__ inline bool is_pad(double id, Index pad_id) { return trunc(id) == double(pad_id); }

// One past the last id that is not padding.
template <class Id>
__device__ void find_pads(const Id* ids, Index sources, Index width, Index pad_id, int* pad_begin) {
  const Index source = task_index<kWarp>();
  if (source >= sources) return;
  Index begin = 0;
  for (Index k = threadIdx.x % kWarp; k < width; k += kWarp) {
    if (!is_pad(ids[source * width + k], pad_id)) begin = k + 1;
  }
  for (int step = kWarp / 2; step > 0; step /= 2) {
    begin = max(begin, __shfl_xor_sync(kAllLanes, begin, step));
  }
  if (threadIdx.x % kWarp == 0) pad_begin[source] = int(begin);
}

KERNEL find_pads_int64(const Index* ids, Index sources, Index width, Index pad_id, int* begin) {
  find_pads(ids, sources, width, pad_id, begin);
}

KERNEL find_pads_float64(const double* ids, Index sources, Index width, Index pad_id, int* begin) {
  find_pads(ids, sources, width, pad_id, begin);
}
