// The exponential and its kin.
#pragma once

#include "simd/types.h"

namespace fastattn {
namespace {

// kTerms: 2^f = 1 + f * (kTerms[0] + f * (kTerms[1] + ...)) on [-1/2, 1/2].
// kRounder: adding it rounds to an integer n, and leaves n's biased exponent in the low bits.
// kFloor: below it, exp is subnormal or nearly so.
template <class T, Accuracy kAccuracy = kFull>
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

template <>
struct Exp<float, kRough> : Exp<float> {
  static constexpr float kTerms[] = {0.693282888f, 0.24221098f, 0.0550091019f};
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

// exp(x) = power * (1 + f * series), where power = 2^n and x = (n + f) ln 2.
template <class T, Accuracy kAccuracy = kFull>
struct ExpParts {
  Vec<T> power, f, series;

  FASTATTN_INLINE explicit ExpParts(Vec<T> x) {
    using E = Exp<T, kAccuracy>;
    constexpr int kDegree = sizeof(E::kTerms) / sizeof(T);
    const Vec<T> log2e = splat(T(1.4426950408889634));
    const Vec<T> rounded = fma(x, log2e, splat(E::kRounder));
    f = fma(x, log2e, E::kRounder - rounded);
    series = splat(E::kTerms[kDegree - 1]);
    FASTATTN_UNROLL
    for (int k = kDegree - 2; k >= 0; --k) series = fma(series, f, splat(E::kTerms[k]));
    power = Vec<T>(Ints<T>(rounded) << E::kMantissaBits);
  }
};

// For x <= 0. Exactly 1 at 0, exactly 0 below the floor, and NaN for NaN.
template <class T, Accuracy kAccuracy>
FASTATTN_INLINE Vec<T> exp(Vec<T> x) {
  const ExpParts<T, kAccuracy> e(x);
  return x < Exp<T>::kFloor ? Vec<T>{} : fma(e.series, e.f, splat(T(1))) * e.power;
}

// tanh |x| = -m / (2 + m), where m = exp(-2 |x|) - 1 is formed without cancellation.
template <class T>
FASTATTN_INLINE Vec<T> tanh(Vec<T> x) {
  const Ints<T> sign = Ints<T>(splat(T(-0.0)));
  const ExpParts<T> e(max(splat(Exp<T>::kFloor), Vec<T>(Ints<T>(x + x) | sign)));
  const Vec<T> m = fma(e.series * e.f, e.power, e.power - T(1));
  return Vec<T>((Ints<T>(m / (m + T(2))) & ~sign) | (Ints<T>(x) & sign));
}

FASTATTN_INLINE float log(float x) { return __builtin_logf(x); }
FASTATTN_INLINE double log(double x) { return __builtin_log(x); }

// 1 / total, for a total of exp(x - max). That is at least 1 unless every x is -inf, and then the
// weights stay 0. Maxima start at kLowest rather than -inf, so that x - max is never inf - inf.
template <class T>
FASTATTN_INLINE Vec<T> normalizer(Vec<T> total) {
  return T(1) / max(splat(T(1)), total);
}

}  // namespace
}  // namespace fastattn
