// The interface of the tiles of row-shifted attention. core/rows.h has the conventions.
#pragma once

#include "core/lookahead.h"
#include "core/rows.h"

namespace fastattn {

// A band tile takes several heads over a few consecutive steps of a chain. Neighbouring steps share
// all taps but one, so each row that is loaded serves them all.
constexpr int64_t kBandSteps = 8, kBandHeads = 32;  // at most

// Dot products take this many taps at a time.
constexpr int64_t kBandTaps = 4;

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

// For step s and head h, tap j starts at at[s + j] + h * head.
struct Window {
  char** at;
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

// Each formula applies to every step and head. A scratch Grid's rows are evenly spaced, step after
// step, and each has taps + kBandSteps - 1 elements, rounded up to whole vectors. There is room for
// kBandSteps steps of an even number of heads.
struct BandTiles {
  // out[j] = alpha * dot(a[0], b[j]), where `out` is scratch. After its last row, `b` names any
  // kBandTaps - 1 more.
  void (*dot_products)(Patch, int64_t dim, double alpha, Window a, Window b, Grid out);
  // out = alpha * sum_j scales[j] * b[j], or out += that. Null rows of `b` are left out.
  void (*weighted_sum)(Patch, int64_t dim, double alpha, Scales, Window b, Grid out,
                       bool accumulate);
  // x = softmax(x + bias), where `x` is scratch and the bias is in a[0] from `column` on. `kept`
  // takes a copy, unless its data is null.
  void (*softmax)(Patch, Grid x, Window a, int64_t column, Grid kept);
  // grad = y * (grad - dot(grad, y)), where `grad` is scratch.
  void (*softmax_backward)(Patch, Grid y, Grid grad);
  // to[j] = from[j], or to[j] += from[j].
  void (*copy)(Patch, Grid from, Grid to, bool accumulate);
};

}  // namespace fastattn
