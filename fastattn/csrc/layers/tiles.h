// The interface of the tiles under the transformer layers, which are float32. core/rows.h has
// the conventions.
#pragma once

#include "core/rows.h"

namespace fastattn {

enum Activation {
  kIdentity,
  kRelu,
  kRelu6,
  kLeakyRelu,
  kElu,
  kGeluTanh,
  kGeluErf,
  kFastGelu,
  kSilu,
  kSigmoid,
  kTanh,
  kHardSigmoid,
  kHardSwish,
};

constexpr int64_t kInt8Group = 32;  // rows of int8 are padded to a multiple of this

// A row of x as integers is levels * scale. In int8, each of its sums is too large by `excess`.
struct RowScale {
  float scale;
  uint32_t excess;
};

// out = activation(x W^T + bias) + residual. When gated, W has two channels per column, and the
// activation of the first is multiplied by the second.
//
// The depth is counted in words: a float, two int16 or four int8. W is packed in strips of
// `strip_width` channels, as [strip][word][channel]; a gated strip holds its first channels, then
// their seconds.
struct LinearOperands {
  Rows x;
  Rows residual;  // may be null, or `out`
  Rows out;
  int64_t depth;
  int64_t columns;
  const char* weights;
  const float* bias;  // per channel; may be null
  Activation activation;
  bool gated;

  // For integers, a channel of W is its levels times its scale.
  const float* channel_scales;
  const RowScale* row_scales;
};

struct LinearTiles {
  int64_t strip_width;
  // Rows begin..end of one strip. `scratch` has strip_width words for each.
  void (*strip)(const LinearOperands&, int64_t strip, int64_t begin, int64_t end, char* scratch);

  // The rest is for integers. Rounds `count` rows of x into aligned rows that have `group_bytes`
  // for each kInt8Group elements, begun or whole. `scratch` has room for those elements as floats.
  void (*quantize)(int64_t count, int64_t dim, Rows x, Rows to, RowScale*, char* scratch);
  int64_t group_bytes;
  // For int8, rounds one channel of W into whole groups of levels, and returns its scale.
  float (*round_weights)(int64_t dim, const float* weights, char* levels, char* scratch);
  uint32_t flipped_bits;  // of each packed word, which makes its levels unsigned
};

// A table of angles has their cosines, and then their sines.
struct Rotation {
  int64_t dim;
  int64_t angles;
  // If false, angle k rotates the pair (k, k + angles). If true, there is an angle for each
  // element: out[k] = x[k] * cos[k] + x[k ^ 1] * sin[k].
  bool interleaved;
};

struct RowTiles {
  // out = (x - mean) / sqrt(variance + eps) * gamma + beta, where unless it `centers` the mean is
  // taken as 0. `out` may be `x`, and `beta` null. For float32 only.
  void (*layer_norm)(int64_t rows, int64_t dim, double eps, bool centers, Rows x,
                     const float* gamma, const float* beta, Rows out);
  // Makes the table of position * frequencies.
  void (*find_angles)(int64_t angles, double position, const double* frequencies, char* table);
  // Elements that no angle turns are copied. `out` may be `x`.
  void (*rotate)(int64_t rows, Rotation, const char* table, Rows x, Rows out);
  // Undoes the rotation of int8 weights (hadamard.h), in place. For float32 only.
  void (*rotate_back)(int64_t dim, float* x);
};

}  // namespace fastattn
