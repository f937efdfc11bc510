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

  // For int8, W[c] = channel_scales[c] * words, and x[i] = ranges[i][0] * words + ranges[i][1].
  // For int16, W is likewise, and ranges[i][0] is the scale of simd/int16.h.
  const float* channel_scales;
  const int32_t* channel_sums;  // of the int8 weights
  float* ranges;

  // For int8, a second row of words for each row of x that has an outlier, and how many of those
  // come before each row.
  Rows fine;
  int64_t* fine_before;
};

struct LinearTiles {
  int64_t strip_width;
  // Rows begin..end of one strip. `scratch` has 2 * strip_width words for each.
  void (*strip)(const LinearOperands&, int64_t strip, int64_t begin, int64_t end, char* scratch);
  // Rounds rows begin..end into the operands' `x`, whose rows are aligned, with `factor_bytes` for
  // each word and for one more. int8 leaves row i's fine words at row i, and whether it has any in
  // fine_before[i + 1]. Null for floats.
  void (*quantize)(const LinearOperands&, int64_t dim, Rows x, int64_t begin, int64_t end);
  int64_t factor_bytes;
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
};

}  // namespace fastattn
