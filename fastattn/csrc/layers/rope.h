// Rotary position encoding.
#pragma once

#include "simd/walk.h"

namespace fastattn {
namespace {

// The sum over n < kTerms of (-square)^n / (2n + kOdd)!: a cosine, or a sine over its angle.
template <int kTerms, int kOdd>
FASTATTN_INLINE F64 taylor_series(F64 square) {
  F64 sum = splat(1.0);
  FASTATTN_UNROLL
  for (int n = 2 * (kTerms - 1) + kOdd; n > 1; n -= 2)
    sum = fma(square * (-1.0 / (n * (n - 1))), sum, splat(1.0));
  return sum;
}

// Angles are in double, since near a million a float's steps are 1/16. The nearest multiple of pi
// is subtracted in three parts, of which the first two are short enough to multiply exactly.
template <class T>
void find_angles(int64_t angles, double position, const double* frequencies, char* table) {
  constexpr double kPi[] = {0x1.921fb5p1, 0x1.110b46p-25, 0x1.1a62633145c07p-53},
                   kRounder = 0x1.8p52;
  constexpr int kTerms = kIsFloat32<T> ? 8 : 12;
  using Narrow = typename VectorOf<T, kLanes<double> * sizeof(T)>::Type;
  for_each_vector<double>(angles, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
    F64 angle = position * lanes.load(frequencies + k);
    const F64 rounded = angle * (1 / (kPi[0] + kPi[1] + kPi[2])) + kRounder;
    const Vec<uint64_t> sign = Vec<uint64_t>(rounded) << 63;
    for (const double part : kPi) angle -= (rounded - kRounder) * part;
    angle = -max(-max(angle, splat(-2.0)), splat(-2.0));  // for angles too large to reduce
    const auto put = [&](int64_t at, F64 x) FASTATTN_LAMBDA {
      const Narrow narrow = __builtin_convertvector(F64(Vec<uint64_t>(x) ^ sign), Narrow);
      __builtin_memcpy(table + at * sizeof(T), &narrow, lanes.size * sizeof(T));
    };
    put(k, taylor_series<kTerms, 0>(angle * angle));
    put(angles + k, taylor_series<kTerms, 1>(angle * angle) * angle);
  });
}

template <class T>
void rotate(int64_t rows, Rotation rotation, const char* table, Rows source, Rows target) {
  const int64_t angles = rotation.angles, turned = rotation.interleaved ? angles : 2 * angles;
  const T *const cosines = reinterpret_cast<const T*>(table), *const sines = cosines + angles;
  for (int64_t i = 0; i < rows; ++i) {
    const T* const x = row<T>(source, i);
    T* const out = row<T>(target, i);
    for_each_vector<T>(angles, [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
      const Vec<T> cos = lanes.load(cosines + k), sin = lanes.load(sines + k),
                   a = lanes.load(x + k);
      if (rotation.interleaved)
        return lanes.store(out + k, fma(a, cos, shuffle<Swap<1>>(a, a) * sin));
      const Vec<T> b = lanes.load(x + angles + k);
      lanes.store(out + k, fma(a, cos, -b * sin));
      lanes.store(out + angles + k, fma(b, cos, a * sin));
    });
    for_each_vector<T>(out == x ? 0 : rotation.dim - turned,
                       [&](int64_t k, auto lanes) FASTATTN_LAMBDA {
                         lanes.store(out + turned + k, lanes.load(x + turned + k));
                       });
  }
}

}  // namespace
}  // namespace fastattn
