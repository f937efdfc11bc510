// The interface of the tiles on ragged sequences. core/rows.h has the conventions.
#pragma once

#include "core/rows.h"

namespace fastattn {

// The rows of x that a run of edges names, as (row, head, dim). Several heads of a result may share
// one of x: head h reads head h / group.
struct NamedRows {
  const int64_t* numbers;  // of each edge's row; null if edge e names row e
  int64_t edges;
  Storage storage;
  int64_t dim;
  int64_t group;
  int64_t head_stride;
};

// The operands of an operator that works down the rows of each sequence, column by column.
struct SequenceOperands {
  Rows x;
  Rows y;  // the softmax, for its gradient; or the weights of a sum, if it has any
  Rows out;
  int64_t first_column;
  int64_t columns;
  Rows lse;                // of the softmax, with a row for each sequence; may be null
  NamedRows terms;         // of a sum
  bool weights_by_column;  // or else by head
  Rows hidden;             // like weights by head: bytes that leave terms out; may be null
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

// out[e][h] = scale * dot(q[i][h], k[e][h]) + bias[e][h], where list i owns edge e and k[e] is the
// row that e names. A bias of -inf gives -inf, whatever the key holds. `bias` may be null.
struct ListProducts {
  Rows q;
  int64_t q_head_stride;
  Rows k;
  NamedRows keys;
  int64_t heads;
  const int64_t* offsets;
  double scale;
  const char* bias;  // contiguous, like `out`
  char* out;
};

// Does edges begin..end, of which the first belongs to `list`.
using ListProductsTile = void (*)(const ListProducts&, int64_t list, int64_t begin, int64_t end);

// out[i][k] = k < kept ? x[i][k] : value. `out` may be `x`.
using MaskTile = void (*)(int64_t rows, int64_t dim, int64_t kept, double value, Rows x, Rows out);

}  // namespace fastattn
