// Linear layers in int16. simd/int16.h has the scaling.
#pragma once

#include "layers/linear.h"
#include "simd/int16.h"

namespace fastattn {
namespace {

// Each pass is one span, whose sum fits int32, and the passes are added as floats.
struct Int16Words {
  using Word = int32_t;
  using Sum = float;
  static constexpr int kRows = kFloatLinearRows;

  static FASTATTN_INLINE int64_t pass(int64_t) { return kInt16Span / 2; }
  static FASTATTN_INLINE I32 add(Word x, I32 w, I32 sum) { return dot_pairs(splat(x), w, sum); }

  static FASTATTN_INLINE F32 value(F32 sum, const RowScale& row, F32 channel_scales) {
    return sum * kUnit * channel_scales * row.scale;
  }
};

void quantize_int16(int64_t count, int64_t dim, Rows x, Rows to, RowScale* scales, char*) {
  round_rows(count, dim, x, to,
             [&](int64_t i, float scale) FASTATTN_LAMBDA { scales[i].scale = scale; });
}

}  // namespace
}  // namespace fastattn
