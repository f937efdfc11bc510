// Sequence softmax and its gradient. A team holds one column of one span in registers, so a
// sequence that fits a span is read once. A longer one takes three steps: summarise each of its
// spans, merge the summaries, and finish each span.
#include "common.cuh"

constexpr int kItems = 16;  // per thread, in teams of a warp or more

// Span i is bounds[2 * i] up to bounds[2 * i + 1].
struct Spans {
  const Index* bounds;
  Index count, columns;
};

// This thread's part of a span: every kTeam-th row. Teams past the last span get no rows, but must
// not return early, since every lane of a warp takes part in its shuffles.
template <int kTeam, int kCount>
struct Part {
  Index row = 0, end = 0, column;

  __device__ explicit Part(Spans spans) : column(task_index<kTeam>() % spans.columns) {
    const Index span = task_index<kTeam>() / spans.columns;
    if (span >= spans.count) return;
    row = spans.bounds[2 * span] + threadIdx.x % kTeam;
    end = spans.bounds[2 * span + 1];
  }
  __device__ void load(View x, Real fill, Real (&items)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      items[i] = row + i * kTeam < end ? *x.at(row + i * kTeam, column) : fill;
    }
  }
  __device__ void store(View x, const Real (&items)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (row + i * kTeam < end) *x.at(row + i * kTeam, column) = items[i];
    }
  }
};

// The gradient has no peak, and its total is sum(grad * y).
struct Summary {
  Real peak, total;
};

enum Step { kWhole, kSummarise, kFinish };

template <int kTeam, int kCount, Step kStep>
__device__ void softmax(Spans spans, Summary* summaries, View x, View y) {
  const Part<kTeam, kCount> part(spans);
  Real items[kCount];
  part.load(x, minus_infinity(), items);
  Summary s{minus_infinity(), 0};
  if constexpr (kStep == kFinish) {
    s = summaries[blockIdx.x];
    for (Real& item : items) item = softmax_term(item, s.peak);
  } else {
    for (Real item : items) s.peak = fmax(s.peak, item);
    s.peak = reduce<kTeam>(s.peak, Max());
    for (Real& item : items) s.total += item = softmax_term(item, s.peak);
    s.total = reduce<kTeam>(s.total, Sum());
  }
  if constexpr (kStep == kSummarise) {
    if (threadIdx.x == 0) summaries[blockIdx.x] = s;
  } else {
    const Real factor = normaliser(s.total);
    for (Real& item : items) item = flush_tiny(item * factor);
    part.store(y, items);
  }
}

template <int kTeam, int kCount, Step kStep>
__device__ void gradient(Spans spans, Summary* summaries, View grad, View y, View dx) {
  const Part<kTeam, kCount> part(spans);
  Real g[kCount], p[kCount], total = 0;
  part.load(grad, 0, g);
  part.load(y, 0, p);
  if constexpr (kStep == kFinish) {
    total = summaries[blockIdx.x].total;
  } else {
    for (int i = 0; i < kCount; ++i) total += g[i] * p[i];
    total = reduce<kTeam>(total, Sum());
  }
  if constexpr (kStep == kSummarise) {
    if (threadIdx.x == 0) summaries[blockIdx.x] = {0, total};
  } else {
    for (int i = 0; i < kCount; ++i) g[i] = p[i] * (g[i] - total);
    part.store(dx, g);
  }
}

// Replaces each span's summary with its sequence's. Here `runs` counts spans rather than rows.
KERNEL merge(Spans runs, Summary* summaries) {
  const Part<kBlock, 1> part(runs);
  const auto of = [&](Index i) -> Summary& { return summaries[i * runs.columns + part.column]; };
  Real peak = minus_infinity(), total = 0;
  for (Index i = part.row; i < part.end; i += kBlock) peak = fmax(peak, of(i).peak);
  peak = reduce<kBlock>(peak, Max());
  for (Index i = part.row; i < part.end; i += kBlock) {
    total += of(i).total * softmax_term(of(i).peak, peak);
  }
  total = reduce<kBlock>(total, Sum());
  for (Index i = part.row; i < part.end; i += kBlock) of(i) = {peak, total};
}

#define KERNELS(name, ...)                                                              \
  KERNEL softmax_##name(Spans spans, Summary* summaries, View x, View y) {              \
    softmax<__VA_ARGS__>(spans, summaries, x, y);                                       \
  }                                                                                     \
  KERNEL gradient_##name(Spans spans, Summary* summaries, View grad, View y, View dx) { \
    gradient<__VA_ARGS__>(spans, summaries, grad, y, dx);                               \
  }

KERNELS(subwarp, 8, 4, kWhole)
KERNELS(warp, kWarp, kItems, kWhole)
KERNELS(block, kBlock, kItems, kWhole)
KERNELS(summarise, kBlock, kItems, kSummarise)
KERNELS(finish, kBlock, kItems, kFinish)
