// The boundary between the Cython loops and the vector tiles.
//
// Tiles are single-threaded and never allocate. Element types are erased here, so one loop serves
// float32 and float64: pointers are char*, strides are in bytes, and scalars are double.
#pragma once

#include <stdint.h>

namespace fastattn {

// Scratch rows are padded to this many bytes, the widest vector of any target.
constexpr int64_t kAlignment = 64;

// Row i starts at data + i * stride, and its elements are adjacent.
struct Rows {
  char* data;
  int64_t stride;
  int64_t ahead;  // from a row to its counterpart in the next call, for prefetching
};

// For row i, tap j starts at at[j] + i * stride.
struct Taps {
  char** at;
  int64_t count;
  int64_t stride;
  int64_t ahead;  // as in Rows, from the last tap
};

struct BandTiles {
  // out[i][j] = alpha * dot(a[i], b[i][j]) + bias[i][j]. `bias` may be null; `out` is scratch.
  void (*dot_products)(int64_t rows, int64_t dim, double alpha, const Rows& a, const Taps& b,
                       const Rows& bias, const Rows& out);
  // out[i] = alpha * sum_j scales[i][j] * b[i][j], or out[i] += that.
  void (*weighted_sum)(int64_t rows, int64_t dim, double alpha, const Taps& scales, const Taps& b,
                       const Rows& out, bool accumulate);
  // x[i] = softmax(x[i]). `x` is scratch.
  void (*softmax)(int64_t rows, int64_t taps, const Rows& x);
  // grad[i] = y[i] * (grad[i] - dot(grad[i], y[i])). `grad` is scratch.
  void (*softmax_backward)(int64_t rows, int64_t taps, const Rows& y, const Rows& grad);
};

// The operands of an operator that works down the rows of each sequence, column by column.
struct SequenceOperands {
  Rows x;
  Rows y;  // the softmax, for its gradient
  Rows out;
  int64_t columns;
};

// A sequence is done whole, or, when long, in pieces: each piece is reduced to `stats`, the caller
// merges those, and each piece is finished. `stats` is a row of totals, then a row of maxima.
struct SequenceTiles {
  void (*whole)(const SequenceOperands&, const int64_t* offsets, int64_t first, int64_t last);
  void (*reduce)(const SequenceOperands&, int64_t begin, int64_t end, double* stats);
  void (*finish)(const SequenceOperands&, int64_t begin, int64_t end, const double* stats);
};

struct RowTiles {
  // out[i] = x[i], or out[i] += x[i].
  void (*copy)(int64_t rows, int64_t dim, const Rows& x, const Rows& out, bool accumulate);
  // out[i][k] = k < kept ? x[i][k] : value. `out` may be `x`.
  void (*mask)(int64_t rows, int64_t dim, int64_t kept, double value, const Rows& x,
               const Rows& out);
};

// Every tile for one element type.
struct Tiles {
  RowTiles row;
  BandTiles band;
  SequenceTiles sequence_softmax;
  SequenceTiles sequence_softmax_backward;
  SequenceTiles sequence_sum;
};

// Everything compiled for one instruction set.
struct Target {
  Tiles f32;
  Tiles f64;
  double (*fma_burst)(int64_t rounds);  // register-only multiply-adds; returns the flops done
};

extern const Target kBaseline;
#if defined(__x86_64__)
extern const Target kAvx2;
extern const Target kAvx512;
#endif

}  // namespace fastattn
