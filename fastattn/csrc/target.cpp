// Every tile, for one target. Compiled once for each line of targets.def, with BUILD set to the
// line's name, and TARGET to that name without its suffix.

#define QUOTED(text) #text
// clang-format off
#define HEADER_OF(name) QUOTED(simd/name.h)
// clang-format on
#include HEADER_OF(TARGET)
// The target's vector operations are included first, since the tiles are written in them.
#include "target.h"

#include "simd/peak.h"

#if !defined(FASTATTN_ONLY_INTEGERS)
#include "band/dots.h"
#include "band/sums.h"
#include "fused/backward.h"
#include "fused/decode.h"
#include "fused/single_block.h"
#include "fused/weights.h"
#include "layers/columns.h"
#include "layers/hadamard.h"
#include "layers/layer_norm.h"
#include "layers/linear.h"
#include "layers/rope.h"
#include "layers/windows.h"
#include "sequence/mask.h"
#include "sequence/products.h"
#include "sequence/short.h"
#include "sequence/sums.h"
#endif
#if defined(FASTATTN_HAS_INT16)
#include "fused/integers.h"
#include "layers/int16.h"
#endif
#if defined(FASTATTN_HAS_INT8)
#include "layers/int8.h"
#endif

namespace fastattn {
namespace {

#if !defined(FASTATTN_ONLY_INTEGERS)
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
      {trusts_lse<T>, start_backward<T>, attend_backward<T>, finish_backward<T>, are_finite<T>,
       drain_rows<T>},
      attend_single_block<T>,
      stage_rows<T>,
      store_rows<T>,
      merge_partials<T>,
      write_weights<T>,
      mask_span,
  };
}

template <class T>
constexpr Tiles float_tiles(LinearTiles linear = {}, decltype(layer_norm)* norm = nullptr) {
  return {
      sizeof(T),
      attention_tiles<T>(),
      {dot_products<T>, weighted_sum<T>, band_softmax<T>, band_softmax_backward<T>, copy_taps<T>},
      sequence_tiles<T, SequenceSoftmax<T>>(softmax_sequences<T>),
      sequence_tiles<T, SequenceSoftmaxBackward<T>>(),
      {sum_sequences<T>, sum_piece<T>, store_merged_sum<T>},
      list_products<T>,
      mask_rows<T>,
      linear,
      {norm, find_angles<T>, rotate<T>, rotate_row_back<>, gather_windows, depthwise_strip,
       transpose_rows, column_moments, scale_columns},
  };
}
#endif

constexpr Target make_target() {
  Target target{};
#if !defined(FASTATTN_ONLY_INTEGERS)
  target.tiles[kFloat32] = float_tiles<float>({kStripWidth, linear_strip<FloatWords>}, layer_norm);
  target.tiles[kFloat64] = float_tiles<double>();
#endif
#if defined(FASTATTN_HAS_INT16)
  target.tiles[kInt16].itemsize = sizeof(float);
  target.tiles[kInt16].linear = {kStripWidth, linear_strip<Int16Words>, quantize_int16,
                                 sizeof(int16_t[kInt8Group])};
  target.tiles[kInt16].attention.panel = integer_panel<Int16Levels>();
#endif
#if defined(FASTATTN_HAS_INT8)
  target.tiles[kInt8].itemsize = sizeof(float);
  target.tiles[kInt8].linear = {kStripWidth,   linear_strip<Int8Words>,
                                quantize_int8, Int8Words::kGroupBytes,
                                round_weights, kByteOffset * 0x01010101u};
  target.tiles[kInt8].attention = target.tiles[kInt16].attention;
#endif
#if defined(FASTATTN_HAS_UINT8)
  target.tiles[kInt8].attention.panel = integer_panel<Int8Levels>();
#endif
  target.fma_burst = fma_burst;
  return target;
}

}  // namespace

#define JOINED(name, suffix) name##suffix
#define TABLE_OF(name) JOINED(name, _target)
const Target TABLE_OF(BUILD) = make_target();

}  // namespace fastattn
