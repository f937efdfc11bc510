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

// How a layer's result y meets the residual r.
enum Join {
  kAdd,       // activation(y) + r
  kAddFirst,  // activation(y + r)
  kMultiply,  // activation(y) * r
};

constexpr int64_t kInt8Group = 32;  // rows of int8 are padded to a multiple of this

// A row of x as integers is levels * scale. In int8, each of its sums is too large by `excess`.
struct RowScale {
  float scale;
  uint32_t excess;
};

// out = activation(x W^T * gains + bias), joined with the residual. When gated, W has two channels
// per column, and the activation of the first is multiplied by the second.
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
  const float* gains;  // per channel, as is `bias`; either may be null
  const float* bias;
  Join join;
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

// Along one axis of an image there are `count` windows. Tap k of window n is at the position
// n * step + k * dilation - padding, and holds zeros unless that is in 0..size.
struct Axis {
  int64_t count, taps, step, dilation, padding, size;
  int64_t stride;  // in bytes
};

// Windows are numbered by image and then along each axis. One holds its taps in the same order,
// each with `channels` floats. A convolution over time has a first axis of size 1.
struct Windows {
  const char* x;
  int64_t image_stride, channels;
  Axis axes[2];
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

  // The rest is for float32 only.

  // Undoes the rotation of int8 weights (hadamard.h), in place.
  void (*rotate_back)(int64_t dim, float* x);
  // Copies `count` windows into rows that have a vector of room after their last float.
  void (*gather_windows)(const Windows&, int64_t first, int64_t count, Rows to);
  // A strip of a convolution in which each channel is a group. Window `first` is the operands' row
  // 0.
  void (*depthwise_strip)(const LinearOperands&, const Windows&, int64_t strip, int64_t first,
                          int64_t count);
  void (*transpose)(int64_t rows, int64_t dim, Rows x, Rows out);
  void (*column_moments)(int64_t rows, int64_t dim, Rows x, float* means, float* variances);
  // x = activation(x * gains + shifts). `scratch` has room for a row in whole vectors.
  void (*scale_columns)(int64_t rows, int64_t dim, Rows x, const float* gains, const float* shifts,
                        Activation, float* scratch);
};

}  // namespace fastattn
