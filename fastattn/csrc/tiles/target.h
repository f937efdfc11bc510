// Instantiates every tile for the target whose simd/ header was included first.
#pragma once

#include "tiles/attention_backward.h"
#include "tiles/band_dots.h"
#include "tiles/band_sums.h"
#include "tiles/brief.h"
#include "tiles/decode.h"
#include "tiles/layer_norm.h"
#include "tiles/linear.h"
#include "tiles/mask.h"
#include "tiles/peak.h"
#include "tiles/quantize.h"
#include "tiles/rotary.h"
#include "tiles/sequence.h"
#include "tiles/weights.h"

namespace fastattn {
namespace {

template <class T, class Op>
constexpr SequenceTiles sequence_tiles(
    decltype(SequenceTiles::whole) whole = whole_sequences<T, Op>) {
  return {whole, reduce_piece<T, Op>, finish_piece<T, Op>};
}

template <class T>
constexpr AttentionTiles attention_tiles() {
  return {
      kWidth<T>,
      kDecodeWidth<T>,
      {start_panel<T>, attend_panel<T>, finish_panel<T>},
      {start_decode<T>, attend_decode<T>, finish_decode<T>},
      {start_backward<T>, attend_backward<T>, finish_backward<T>, are_finite<T>, drain_rows<T>},
      attend_briefly<T>,
      stage_rows<T>,
      merge_partials<T>,
      write_weights<T>,
      mask_span,
  };
}

template <class T>
constexpr Tiles make_tiles() {
  return {
      mask_rows<T>,
      {dot_products<T>, weighted_sum<T>, band_softmax<T>, band_softmax_backward<T>, copy_taps<T>},
      sequence_tiles<T, SequenceSoftmax<T>>(softmax_sequences<T>),
      sequence_tiles<T, SequenceSoftmaxBackward<T>>(),
      sequence_tiles<T, SequenceSum<T>>(),
      attention_tiles<T>(),
  };
}

constexpr LayerTiles layer_tiles() {
  return {
      {kStripWidth, linear_strip<FloatWords>},
      {kStripWidth, linear_strip<Int8Words>},
      quantize_row,
      layer_norm,
      rotate,
  };
}

constexpr Target make_target() {
  return {make_tiles<float>(), make_tiles<double>(), layer_tiles(), fma_burst};
}

}  // namespace
}  // namespace fastattn
