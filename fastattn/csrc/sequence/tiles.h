// The interface of the tiles on ragged sequences. core/rows.h has the conventions.
#pragma once

#include "core/rows.h"

namespace fastattn {

// The operands of an operator that works down the rows of each sequence, column by column.
struct SequenceOperands {
  Rows x;
  Rows y;  // the softmax, for its gradient
  Rows out;
  int64_t columns;
};

// The most rows that are done whole, if there are several columns. It bounds a chain of additions.
constexpr int kColumnBlock = 256;

// A sequence is done whole, or, when long, in pieces: each piece is reduced to `stats`, the caller
// merges those, and each piece is finished. `stats` is a row of totals, then a row of maxima.
struct SequenceTiles {
  void (*whole)(const SequenceOperands&, const int64_t* offsets, int64_t first, int64_t end);
  void (*reduce)(const SequenceOperands&, int64_t begin, int64_t end, double* stats);
  void (*finish)(const SequenceOperands&, int64_t begin, int64_t end, const double* stats);
};

// out[i][k] = k < kept ? x[i][k] : value. `out` may be `x`.
using MaskTile = void (*)(int64_t rows, int64_t dim, int64_t kept, double value, Rows x, Rows out);

}  // namespace fastattn
