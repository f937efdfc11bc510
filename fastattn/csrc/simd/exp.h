// The exponential, for softmax.
#pragma once

#include "simd/types.h"

namespace fastattn {
namespace {

// kTerms: 2^f = 1 + f * (kTerms[0] + f * (kTerms[1] + ...)) on [-1/2, 1/2].
// kRounder: adding it rounds to an integer n, and leaves n's biased exponent in the low bits.
// kFloor: below it, exp is subnormal or nearly so.
template <class T>
struct Exp;

template <>
struct Exp<float> {
  // A minimax fit, with a relative error of 1e-7.
  static constexpr float kTerms[] = {0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f,
                                     0.00132647273f};
  static constexpr int kMantissaBits = 23;
  static constexpr float kRounder = 0x1.8p23f + 127;
  static constexpr float kFloor = -87;
};

constexpr double taylor_term(int k) { return k ? taylor_term(k - 1) * 0.6931471805599453 / k : 1; }

template <>
struct Exp<double> {
  static constexpr double kTerms[] = {
      taylor_term(1),  taylor_term(2),  taylor_term(3), taylor_term(4), taylor_term(5),
      taylor_term(6),  taylor_term(7),  taylor_term(8), taylor_term(9), taylor_term(10),
      taylor_term(11), taylor_term(12), taylor_term(13)};
  static constexpr int kMantissaBits = 52;
  static constexpr double kRounder = 0x1.8p52 + 1023;
  static constexpr double kFloor = -708;
};

// exp(x) = 2^n * 2^f, for x <= 0. Exactly 1 at 0, exactly 0 below the floor, and NaN for NaN.
template <class T>
FASTATTN_INLINE Vec<T> exp(Vec<T> x) {
  using E = Exp<T>;
  constexpr int kDegree = sizeof(E::kTerms) / sizeof(T);
  const Vec<T> log2e = splat(T(1.4426950408889634));
  const Vec<T> rounded = fma(x, log2e, splat(E::kRounder));
  const Vec<T> f = fma(x, log2e, E::kRounder - rounded);
  Vec<T> series = splat(E::kTerms[kDegree - 1]);
  FASTATTN_UNROLL
  for (int k = kDegree - 2; k >= 0; --k) series = fma(series, f, splat(E::kTerms[k]));
  const Vec<T> power = Vec<T>(Ints<T>(rounded) << E::kMantissaBits);
  return x < E::kFloor ? Vec<T>{} : fma(series, f, splat(T(1))) * power;
}

// 1 / total, for a total of exp(x - max). That is at least 1 unless every x is -inf, and then the
// weights stay 0. Maxima start at kLowest rather than -inf, so that x - max is never inf - inf.
template <class T>
FASTATTN_INLINE Vec<T> normalizer(Vec<T> total) {
  return T(1) / max(splat(T(1)), total);
}

}  // namespace
}  // namespace fastattn
