// The interface of the fused attention tiles. core/rows.h has the conventions.
//
// A panel of query rows meets the keys a block at a time, keeping a running maximum, total and
// output for each row (the online softmax), so no score outlives its block.
#pragma once

#include "core/lookahead.h"
#include "core/rows.h"

namespace fastattn {

constexpr int64_t kKeyBlock = 128;
constexpr int64_t kFar = int64_t(1) << 61;  // beyond any key, and safe to add a position to
constexpr int kMostParameters = 8;

// Each head's 2 * radius + 1 vectors, one for each distance, in the compute type.
struct RelativeTable {
  int64_t radius, stride;
};

// logit.h applies all of these but `dropout`, which dropout.h applies.
struct Scoring {
  double query_scale;                  // multiplies each query as it is read
  double parameters[kMostParameters];  // of the score function, which alone knows what they mean
  Storage bias_storage;
  bool bias_per_key;  // or one for the whole row
  Storage table_storage;
  int64_t radius;  // a table of relative biases has 2 * radius + 1
  RelativeTable relative_keys, relative_queries;
  double dropout;
};

struct AttentionOptions {
  int64_t dim;
  int64_t value_dim;
  int64_t group;  // query heads for each key head, whose rows are interleaved
  Scoring scoring;
  double headroom;  // 1, or a power of two that keeps sums of huge values finite
  Storage query_storage;
  Storage key_storage;
  Storage value_storage;
  Storage output_storage;
  Storage grad_storage;
};

// One query of one head.
struct Query {
  char* q;
  char* output;
  char* lse;               // may be null
  char* bias;              // may be null; at key 0
  char* table;             // of relative biases; may be null
  char* relative_keys;     // its head's table; may be null
  char* relative_queries;  // likewise
  char* slope;             // ALiBi's; may be null
  char* sink;              // may be null
  int64_t position;        // among the keys
  char* mask;              // null unless it hides keys inside begin..end; at key 0
  int64_t begin, end;      // no key outside begin..end is visible
  char* grad;              // of the output; for the backward pass only
  char* q_grad;            // likewise
  uint64_t identity;       // the seed and this row's position, for dropout
};

struct Panel {
  Query* rows;
  int64_t count;
  int64_t begin, end;                // every key that some row may see
  int64_t shared_begin, shared_end;  // keys inside the range of every row
  bool has_holes;
  bool is_fresh;  // has met no key yet
  char* state;    // scratch, laid out as ForwardState or BackwardState
};

// Keys begin..end in the compute type, or as `round` leaves them; row 0 is key `begin`.
struct KeyBlock {
  Rows keys;
  Rows values;
  int64_t begin, end;
  const float* scales;  // if rounded: kKeyBlock scales for keys, then those for values
  // `decode` reads this instead of the rows: kKeyBlock key addresses, then the values' addresses.
  char* const* stored;
};

// 0 * NaN is NaN, so a hidden value that is NaN would reach the output. finish() therefore reports
// whether the result was finite, and if not the caller starts again with `skip_hidden`. That is
// slower, and gives the same bits wherever the result was finite.
struct ForwardTiles {
  void (*start)(const AttentionOptions&, const Panel&);
  // `scratch` holds 3 * kKeyBlock * panel_width elements and, if there are relative keys or
  // queries, 2 * kKeyBlock padded keys.
  void (*attend)(const AttentionOptions&, Panel&, const KeyBlock&, bool skip_hidden, Lookahead&,
                 char* scratch);
  // A `partial` output is in the compute type, with the row's maximum and total in place of lse.
  bool (*finish)(const AttentionOptions&, const Panel&, bool partial);
  // Rounds a block to integers, into `to`, which is as large as a staged block. Null for floats.
  KeyBlock (*round)(const AttentionOptions&, const KeyBlock&, char* to);
  // Whether rounding pays with this many rows and keys for each key head. Null for floats.
  bool (*repays_rounding)(const AttentionOptions&, int64_t rows, int64_t keys);
};

// Gradients are in the compute type. `scratch` holds 3 * kKeyBlock * panel_width elements.
struct BackwardTiles {
  // False if a row's lse is so large that its total was lost to rounding. The caller then runs the
  // panel through the forward tiles, without values, which finds the maximum and the total again.
  bool (*trusts_lse)(const Panel&);
  void (*start)(const AttentionOptions&, const Panel&);
  // Adds to the block's gradients, which are scratch.
  void (*attend)(const AttentionOptions&, Panel&, const KeyBlock&, bool keys_are_finite,
                 Rows key_grads, Rows value_grads, Lookahead&, char* scratch);
  void (*finish)(const AttentionOptions&, const Panel&, bool accumulate);
  bool (*are_finite)(Rows, int64_t count, int64_t dim);
  // Adds scratch rows to `to`, and zeroes them.
  void (*drain)(int64_t count, int64_t dim, Rows from, Rows to);
};

// One query's result over some of its keys, for which sum(exp(logit)) = exp(peak) * total.
struct Partial {
  const char* output;  // in the compute type
  double peak, total;
};

// Where a row of a boolean mask is true.
struct MaskSpan {
  int64_t begin, end;
  bool has_holes;
};

struct AttentionTiles {
  int64_t panel_width;   // the most rows in a panel
  int64_t decode_width;  // the most rows that `decode` takes
  ForwardTiles panel;    // queries in the lanes
  ForwardTiles decode;   // the head dimension in the lanes; no dropout
  BackwardTiles backward;
  // All three steps of `panel`, with the same bits, when the block holds every key that it sees.
  // The output must be in the compute type, and a whole number of vectors wide.
  bool (*attend_single_block)(const AttentionOptions&, const Panel&, const KeyBlock&, Lookahead&,
                              char* scratch);
  // Converts rows to the compute type, and pads each with zeros to a whole vector.
  void (*stage)(int64_t count, int64_t dim, Storage, Rows from, Rows to);
  // Converts rows from the compute type to a Storage. `slot` is each row's index within its page.
  void (*store)(int64_t count, int64_t dim, Storage, int64_t slot, Rows from, Rows to);
  // Writes a query's output and lse from partial results over disjoint keys, overwriting them.
  void (*merge)(const AttentionOptions&, const Query&, Partial*, int64_t count);
  // After a panel has attended every block, writes the weights of one to its output rows.
  void (*write_weights)(const AttentionOptions&, const Panel&, const KeyBlock&, char* scratch);
  MaskSpan (*mask_span)(const char* mask, int64_t keys);
};

}  // namespace fastattn
