// Linear layers in int8. Both factors are rotated (hadamard.h), and then rounded with a scale for
// each row. The weights are the unsigned factor where the product needs one: w + kByteOffset.
//
// Without VNNI, x86 can only add two products of bytes into 16 bits, with saturation, and widening
// each such pair would cost as much as the product. So sums stay in 16 bits for a whole *group* of
// 32 inputs. The first two inputs of each word meet in one sum and the last two in another, so each
// sum holds 16 products: call its inputs a *half* of the group. Two limits make that exact.
//
// - A pair of x's levels adds up to at most 128 in size, and each is at most 127. Then
//   |(w0 + 128) x0 + (w1 + 128) x1| <= 255 * 128 < 2^15, and the pair does not saturate.
// - A half has a norm of at most 157 in x's levels, and at most 208 in the weights'. By
//   Cauchy-Schwarz its dot product is at most 157 * 208 < 2^15. The sum starts at -128 times the
//   total of x's levels, which cancels the offset. It may wrap on the way, but it ends at that dot
//   product modulo 2^16, and so exactly.
//
// A row's scale is chosen to meet its limits. Those on x apply only where sums are narrow. That on
// the weights applies everywhere, so that they suit any CPU, and costs them almost nothing.
#pragma once

#include "layers/hadamard.h"
#include "layers/linear.h"

namespace fastattn {
namespace {

#if defined(FASTATTN_NARROW_SUMS)
constexpr bool kNarrowSums = true;
#else
constexpr bool kNarrowSums = false;
#endif

constexpr int kGroupWords = kInt8Group / 4, kGroupVectors = kInt8Group / kLanes<float>;
// Rounding moves a pair's total by at most 1, and a half's norm by at most sqrt(16) / 2.
constexpr float kLargestLevel = 127, kLargestInputNorm = 154.9f, kLargestWeightNorm = 205.9f;
constexpr float kLeastPeak = 0x1p-118f;  // so that a row's scale and its inverse are both normal
constexpr float kRounder = 0x1.8p23f;    // adding it leaves the nearest integer in the low bits

// x's levels for one group. `starts` has an int16 for each half.
struct NarrowGroup {
  int32_t words[kGroupWords], starts;
};

struct Int8Words {
  using Word = int32_t;
  using Sum = uint32_t;  // which may wrap until the offset is taken out
  static constexpr int kRows = kInt8LinearRows;
  static constexpr int64_t kGroupBytes = kNarrowSums ? sizeof(NarrowGroup) : kInt8Group;

  static FASTATTN_INLINE int64_t pass(int64_t depth) {
    return ceil_div(FloatWords::pass(depth), kGroupWords) * kGroupWords;
  }
#if !defined(FASTATTN_NARROW_SUMS)
  static FASTATTN_INLINE I32 add(Word x, I32 w, I32 sum) { return dot_bytes(w, splat(x), sum); }
#endif

  static FASTATTN_INLINE F32 value(Bits sum, const RowScale& row, F32 channel_scales) {
    return __builtin_convertvector(I32(sum - row.excess), F32) * row.scale * channel_scales;
  }
};

#if defined(FASTATTN_NARROW_SUMS)
template <int kRows>
__attribute__((noinline)) void linear_tile(Int8Words, Rows x, int64_t first, const int32_t* w,
                                           int64_t depth, uint32_t* sums, Ahead ahead) {
  if (first == 0) __builtin_memset(sums, 0, sizeof(uint32_t[kRows][kStripWidth]));
  for (int64_t g = first / kGroupWords; g < (first + depth) / kGroupWords; ++g) {
    I32 narrow[kRows][kStripVectors];
    FASTATTN_UNROLL
    for (int i = 0; i < kRows; ++i)
      for (I32& sum : narrow[i]) sum = splat(row<NarrowGroup>(x, i)[g].starts);
    FASTATTN_UNROLL
    for (int k = 0; k < kGroupWords; ++k, w += kStripWidth) {
      I32 weights[kStripVectors];
      FASTATTN_UNROLL
      for (int v = 0; v < kStripVectors; ++v) weights[v] = in_register(load(w + v * kLanes<float>));
      ahead.step<kRows>();
      FASTATTN_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const I32 levels = splat(row<NarrowGroup>(x, i)[g].words[k]);
        FASTATTN_UNROLL
        for (int v = 0; v < kStripVectors; ++v)
          narrow[i][v] = dot_byte_pairs(weights[v], levels, narrow[i][v]);
      }
    }
    FASTATTN_UNROLL
    for (int i = 0; i < kRows * kStripVectors; ++i) {
      uint32_t* const sum = sums + i * kLanes<float>;
      store(sum, load(sum) + Bits(add_halves(narrow[i / kStripVectors][i % kStripVectors])));
    }
  }
}
#endif

// Every lane gets the total of the lanes that are in the same half.
template <int kStep = 1, class V>
FASTATTN_INLINE V totals_by_half(V v) {
  if constexpr (kStep >= kLanesOf<V>) {
    return v;
  } else {
    return totals_by_half<kStep == 1 ? 4 : 2 * kStep>(v + shuffle<Swap<kStep>>(v, v));
  }
}

// A rotated row, padded with zeros to whole groups.
struct RotatedRow {
  float* x;
  int64_t size;
  float peak;  // the largest magnitude, or NaN if some element is not finite

  FASTATTN_INLINE RotatedRow(int64_t dim, const float* from, char* scratch)
      : x(reinterpret_cast<float*>(scratch)), size(ceil_div(dim, kInt8Group) * kInt8Group) {
    __builtin_memset(x + size - kInt8Group, 0, sizeof(float[kInt8Group]));
    rotate_row(dim, from, x);
    F32 peaks = splat(kLeastPeak);
    for (int64_t k = 0; k < size; k += kLanes<float>)
      peaks = largest_or_nan(peaks, abs(load(x + k)));
    peak = reduce<LargestOrNan>(peaks)[0];
    peak += peak - peak;
  }

  // The largest level that the peak may have if no half is to pass `norm`, and, if kLimitsPairs, no
  // pair kLargestLevel.
  template <bool kLimitsPairs>
  FASTATTN_INLINE float highest_level(float norm) const {
    const float inverse = 1 / peak;
    F32 halves{}, pairs = splat(1.0f);
    for (int64_t k = 0; k < size; k += kInt8Group) {
      F32 squares{};
      FASTATTN_UNROLL
      for (int i = 0; i < kGroupVectors; ++i) {
        const F32 v = load(x + k + i * kLanes<float>) * inverse;
        squares = fma(v, v, squares);
        if (kLimitsPairs) pairs = max(abs(v + shuffle<Swap<1>>(v, v)), pairs);
      }
      halves = max(totals_by_half(squares), halves);
    }
    const float by_pair = kLargestLevel / reduce<Max>(pairs)[0];
    const float by_norm = norm / __builtin_sqrtf(reduce<Max>(halves)[0]);
    return by_norm < by_pair ? by_norm : by_pair;
  }

  // Stores the levels of the group at k, and returns their sum in each lane.
  FASTATTN_INLINE Bits round_group(int64_t k, float factor, char* to) const {
    Bits total{};
    I32 levels[kGroupVectors];
    FASTATTN_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
      const F32 rounded = fma(load(x + k + i * kLanes<float>), splat(factor), splat(kRounder));
      levels[i] = I32(Bits(rounded) - Bits(splat(kRounder)));
      total += Bits(levels[i]);
    }
    store_group(to, levels);
    return total;
  }

  // Whether rounding with this factor would change next to nothing.
  FASTATTN_INLINE bool is_whole(float factor) const {
    for (int64_t k = 0; k < size; k += kLanes<float>) {
      const F32 v = load(x + k) * factor;
      if (!is_zero(abs(v + kRounder - kRounder - v) > 0.002f)) return false;
    }
    return true;
  }
};

void quantize_int8(int64_t count, int64_t dim, Rows x, Rows to, RowScale* scales, char* scratch) {
  for (int64_t i = 0; i < count; ++i) {
    const RotatedRow rotated(dim, row<float>(x, i), scratch);
    const float top = kNarrowSums ? rotated.highest_level<true>(kLargestInputNorm) : kLargestLevel;
    const float factor = top / rotated.peak;
    Bits total{};
    char* group = row<char>(to, i);
    for (int64_t k = 0; k < rotated.size; k += kInt8Group, group += Int8Words::kGroupBytes) {
      prefetch(row<char>(x, i + 1), k * sizeof(float), sizeof(float[kInt8Group]));
      const Bits sums = rotated.round_group(k, factor, group);
      if constexpr (kNarrowSums) {
        const Bits starts = totals_by_half(sums) * uint32_t(-kByteOffset);
        reinterpret_cast<NarrowGroup*>(group)->starts = (starts[0] & 0xffff) | starts[2] << 16;
      } else {
        total += sums;
      }
    }
    scales[i] = {rotated.peak / top, reduce<Sum>(total)[0] * kByteOffset};
  }
}

// Weights that were rounded before, as those of a state dict were, get the same levels and scale
// again. For that the peak is given a whole level, and the scale keeps only 16 bits, which the
// error of rotating back and forth cannot move.
float round_weights(int64_t dim, const float* weights, char* levels, char* scratch) {
  const RotatedRow rotated(dim, weights, scratch);
  const float highest = rotated.highest_level<false>(kLargestWeightNorm);
  // Look for whole levels first. They need no room for rounding, and that room is 1% of the norm.
  int top = least(kLargestLevel, highest * 1.01f);
  while (top > 0 && !rotated.is_whole(top / rotated.peak)) top = top > highest - 4 ? top - 1 : 0;
  if (top == 0) top = highest;
  const float scale = F32((Bits(splat(rotated.peak / top)) + 0x80) & 0xffffff00)[0];
  for (int64_t k = 0; k < rotated.size; k += kInt8Group)
    rotated.round_group(k, 1 / scale, levels + k);
  return scale;
}

}  // namespace
}  // namespace fastattn
