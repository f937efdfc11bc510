// Linear maps in int16. simd/int16.h has the scaling.
#pragma once

#include "layers/linear.h"
#include "simd/int16.h"

namespace fastattn {
namespace {

// Each pass is one span, whose sum fits int32, and the passes are added as floats.
struct Int16Words {
  using Word = int32_t;
  using Factor = int32_t;
  using Sum = float;
  static constexpr int kRows = kFloatLinearRows;

  FASTATTN_INLINE explicit Int16Words(const Strip&) {}

  static FASTATTN_INLINE int64_t pass(int64_t) { return kInt16Span / 2; }
  static FASTATTN_INLINE I32 add(Factor x, I32 w, I32 sum) { return dot_pairs(splat(x), w, sum); }

  template <class Lanes>
  FASTATTN_INLINE F32 value(const LinearOperands& op, F32 sum, int64_t row, int64_t channel,
                            int64_t, Lanes lanes) const {
    return sum * kUnit * lanes.load(op.channel_scales + channel) * op.ranges[2 * row];
  }
};

void quantize_int16(const LinearOperands& op, int64_t dim, Rows x, int64_t begin, int64_t end) {
  round_rows(end - begin, dim, {row<char>(x, begin), x.stride},
             {row<char>(op.x, begin), op.x.stride}, op.ranges + 2 * begin);
}

}  // namespace
}  // namespace fastattn
