// Kaldi's band operators. A warp owns one head of one result row, so nothing is written twice.
#include "common.cuh"

// Tap j of output row i is input row i + j * shift.
struct Band {
  Index rows, heads, taps, shift;
};

// The vectors at a run of taps.
struct Taps {
  const Real* first;
  Index stride, count;

  __device__ const Real* operator[](Index j) const { return first + j * stride; }
};

// This warp's row and head. Neighbouring warps have the next heads, which are adjacent in memory.
struct Place {
  Index row, head;

  __device__ explicit Place(Band band)
      : row(task_index<kWarp>() / band.heads), head(task_index<kWarp>() % band.heads) {}
  __device__ Real* in(View x) const { return x.at(row, head); }
  __device__ Taps taps(View x, Band band) const {
    return {in(x), band.shift * x.row_stride, band.taps};
  }
};

__device__ inline int lane() { return threadIdx.x % kWarp; }

__device__ inline void put(Real& target, Real x, bool accumulate) {
  target = accumulate ? target + x : x;
}

// c[j] = alpha * dot(a, b[j]) + bias[j]. Eight lanes share a tap, and read a sector at a time.
__device__ inline void dots(Real alpha, const Real* a, Taps b, Index dim, const Real* bias,
                            Real* c) {
  constexpr int kTeam = 8;
  for (Index first = 0; first < b.count; first += kWarp / kTeam) {
    const Index j = first + lane() / kTeam;
    Real sum = 0;
    if (j < b.count) {
      for (Index d = lane() % kTeam; d < dim; d += kTeam) sum += a[d] * b[j][d];
    }
    sum = alpha * reduce<kTeam>(sum, Sum());
    if (j < b.count && lane() % kTeam == 0) c[j] = bias ? sum + bias[j] : sum;
  }
  __syncwarp();
}

// a = alpha * sum over j of *c[j] * b[j].
__device__ inline void weighted_sum(Real alpha, Taps c, Taps b, Index dim, Real* a,
                                    bool accumulate) {
  for (Index d = lane(); d < dim; d += kWarp) {
    Real sum = 0;
    for (Index j = 0; j < b.count; ++j) sum += *c[j] * b[j][d];
    put(a[d], b.count > 0 ? alpha * sum : 0, accumulate);
  }
}

__device__ inline void softmax(Real* x, Index count) {
  Real peak = minus_infinity(), total = 0;
  for (Index j = lane(); j < count; j += kWarp) peak = fmax(peak, x[j]);
  peak = reduce<kWarp>(peak, Max());
  for (Index j = lane(); j < count; j += kWarp) total += x[j] = softmax_term(x[j], peak);
  const Real factor = normaliser(reduce<kWarp>(total, Sum()));
  for (Index j = lane(); j < count; j += kWarp) x[j] = flush_tiny(x[j] * factor);
  __syncwarp();
}

KERNEL dot_products(Band band, double alpha, View a, View b, Index dim, View c) {
  const Place here(band);
  if (here.row >= band.rows) return;
  dots(alpha, here.in(a), here.taps(b, band), dim, nullptr, here.in(c));
}

KERNEL scales_to_output(Band band, double alpha, View b, View c, Index dim, View a,
                        bool accumulate) {
  const Place here(band);
  if (here.row >= band.rows) return;
  weighted_sum(alpha, {here.in(c), 1, band.taps}, here.taps(b, band), dim, here.in(a), accumulate);
}

// A gather: input row r is tap j of output row r - j * shift, wherever that row exists.
KERNEL scales_to_input(Band band, double alpha, View a, View c, Index dim, View b,
                       bool accumulate) {
  const Place here(band);
  if (here.row >= band.rows + (band.taps - 1) * band.shift) return;
  const Index first = here.row < band.rows ? 0 : (here.row - band.rows) / band.shift + 1;
  const Index count = min(here.row / band.shift + 1, band.taps) - first;
  const Index row = here.row - first * band.shift;
  const Taps scales{c.at(row, here.head) + first, 1 - band.shift * c.row_stride, count};
  const Taps sources{a.at(row, here.head), -band.shift * a.row_stride, count};
  weighted_sum(alpha, scales, sources, dim, here.in(b), accumulate);
}

KERNEL forward(Band band, double scale, View queries, View keys, View values, Index key_dim,
               Index value_dim, View output, View weights, bool context, bool accumulate) {
  const Place here(band);
  if (here.row >= band.rows) return;
  const Real* q = here.in(queries);
  Real *w = here.in(weights), *y = here.in(output);
  dots(scale, q, here.taps(keys, band), key_dim, q + key_dim, w);
  softmax(w, band.taps);
  weighted_sum(1, {w, 1, band.taps}, here.taps(values, band), value_dim, y, accumulate);
  if (!context) return;
  for (Index j = lane(); j < band.taps; j += kWarp) y[value_dim + j] = w[j];
}

// The gradients of the logits and queries. Those of keys and values are two scales_to_input.
KERNEL backward(Band band, double scale, View grad, View keys, View values, View weights,
                Index key_dim, Index value_dim, View logit_grad, View query_grad, bool context,
                bool accumulate) {
  const Place here(band);
  if (here.row >= band.rows) return;
  const Real *g = here.in(grad), *w = here.in(weights);
  Real *db = here.in(logit_grad), *dq = here.in(query_grad);
  dots(1, g, here.taps(values, band), value_dim, context ? g + value_dim : nullptr, db);
  Real mean = 0;
  for (Index j = lane(); j < band.taps; j += kWarp) mean += w[j] * db[j];
  mean = reduce<kWarp>(mean, Sum());
  for (Index j = lane(); j < band.taps; j += kWarp) {
    db[j] = w[j] * (db[j] - mean);
    put(dq[key_dim + j], db[j], accumulate);
  }
  __syncwarp();
  weighted_sum(scale, {db, 1, band.taps}, here.taps(keys, band), key_dim, dq, accumulate);
}
