// The boundary between the Cython loops and the vector tiles: a table of functions for each target.
#pragma once

#include "band/tiles.h"
#include "fused/tiles.h"
#include "layers/tiles.h"
#include "sequence/tiles.h"

namespace fastattn {

// Every tile of one arithmetic. A family that lacks it leaves its tiles null.
struct Tiles {
  int64_t itemsize;  // of the floats that they read and write; 0 if there are no tiles
  AttentionTiles attention;
  BandTiles band;
  SequenceTiles sequence_softmax;
  SequenceTiles sequence_softmax_backward;
  SequenceTiles sequence_sum;
  ListProductsTile list_products;
  MaskTile mask;
  LinearTiles linear;
  RowTiles rows;
};

// Everything compiled for one instruction set.
struct Target {
  Tiles tiles[kArithmetics];
  double (*fma_burst)(int64_t rounds);  // register-only multiply-adds; returns the flops done
};

#define FASTATTN_TARGET(name, flags, floats, integers) extern const Target name##_target;
#include "targets.def"
#undef FASTATTN_TARGET

}  // namespace fastattn
