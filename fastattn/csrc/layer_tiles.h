// The interface of the tiles under the transformer layers, which are float32. The conventions are
// those of tiles.h.
#pragma once

#include "rows.h"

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
// The depth is counted in words: a float, or four int8. W is packed in strips of `strip_width`
// channels, as [strip][word][channel]; a gated strip holds its first channels, then their seconds.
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
  const float* channel_scales;
  const int32_t* channel_sums;  // of the int8 weights
  const float* ranges;
};

struct LinearTiles {
  int64_t strip_width;
  // Rows first..last of one strip. `scratch` has strip_width words for each.
  void (*strip)(const LinearOperands&, int64_t strip, int64_t first, int64_t last, char* scratch);
};

struct LayerTiles {
  LinearTiles linear;
  LinearTiles linear_int8;
  // Rounds a row to 255 levels between its extremes, as linear_int8 reads them. `words` has room
  // for a whole vector more.
  void (*quantize)(int64_t dim, const float* x, char* words, float* range);
  // out = (x - mean) / sqrt(variance + eps) * gamma + beta. `out` may be `x`, and `beta` null.
  void (*layer_norm)(int64_t rows, int64_t dim, double eps, Rows x, const float* gamma,
                     const float* beta, Rows out);
  // Turns elements k and k + half of each row by the angle of turns[k] = cos, turns[half + k] =
  // sin.
  void (*rotate)(int64_t rows, int64_t half, const float* turns, Rows x);
};

}  // namespace fastattn
