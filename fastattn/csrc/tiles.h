// The boundary between the Cython loops and the vector tiles.
//
// Tiles are single-threaded and never allocate. Element types are erased here, so one loop serves
// float32 and float64: pointers are char*, strides are in bytes, and scalars are double.
#pragma once

#include "attention_tiles.h"
#include "layer_tiles.h"
#include "lookahead.h"
#include "rows.h"

namespace fastattn {

// A band tile takes several heads over a few consecutive steps of a chain. Neighbouring steps share
// all taps but one, so each row that is loaded serves them all.
constexpr int64_t kBandSteps = 4;

struct Patch {
  int64_t steps;
  int64_t heads;
  int64_t taps;
  Lookahead* ahead;  // the next patch's rows
};

// The row for step s and head h starts at data + s * step + h * head.
struct Grid {
  char* data;
  int64_t step;
  int64_t head;
};

// For step s and head h, tap j starts at at[s + j] + h * head. Only at[first..last) exist.
struct Window {
  char** at;
  int64_t first;
  int64_t last;
  int64_t head;
};

// Step s and head h multiply at[u] of a window by the element at
// data + s * step + h * head + u * position.
struct Scales {
  char* data;
  int64_t step;
  int64_t head;
  int64_t position;
};

// Formulas are for each step and head. Scratch rows are one head apart throughout, and padded from
// taps + kBandSteps - 1 elements to whole vectors.
struct BandTiles {
  // out[j] = alpha * dot(a, b[j]), where `out` is scratch.
  void (*dot_products)(Patch, int64_t dim, double alpha, Grid a, Window b, Grid out);
  // out = alpha * sum_j scales[j] * b[j], or out += that.
  void (*weighted_sum)(Patch, int64_t dim, double alpha, Scales, Window b, Grid out,
                       bool accumulate);
  // x = softmax(x), where `x` is scratch.
  void (*softmax)(Patch, Grid x);
  // grad = y * (grad - dot(grad, y)), where `grad` is scratch.
  void (*softmax_backward)(Patch, Grid y, Grid grad);
  // to[j] = from[j], or to[j] += from[j].
  void (*copy)(Patch, Grid from, Grid to, bool accumulate);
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

// out[i][k] = k < kept ? x[i][k] : value. `out` may be `x`.
using MaskTile = void (*)(int64_t rows, int64_t dim, int64_t kept, double value, Rows x, Rows out);

// Every tile for one element type.
struct Tiles {
  MaskTile mask;
  BandTiles band;
  SequenceTiles sequence_softmax;
  SequenceTiles sequence_softmax_backward;
  SequenceTiles sequence_sum;
  AttentionTiles attention;
};

// Everything compiled for one instruction set.
struct Target {
  Tiles f32;
  Tiles f64;
  LayerTiles layers;
  double (*fma_burst)(int64_t rounds);  // register-only multiply-adds; returns the flops done
};

extern const Target kBaseline;
#if defined(__x86_64__)
extern const Target kAvx2;
extern const Target kAvx512;
#endif

}  // namespace fastattn
