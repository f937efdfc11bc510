// Activation functions. Each passes NaN.
#pragma once

#include "layers/tiles.h"
#include "simd/exp.h"

namespace fastattn {
namespace {

FASTATTN_INLINE F32 relu(F32 x) { return max(F32{}, x); }
FASTATTN_INLINE F32 at_most(float limit, F32 x) { return x > limit ? splat(limit) : x; }
FASTATTN_INLINE F32 hard_sigmoid(F32 x) { return at_most(6, relu(x + 3)) * (1.0f / 6); }

FASTATTN_INLINE F32 sigmoid(F32 x) {
  const F32 e = exp<float>(-abs(x));
  return (x > 0 ? splat(1.0f) : e) / (1 + e);
}

// x Phi(x) = relu(x) - t Phi(-t), where t = |x|. The terms are a minimax fit of log Phi(-t) up to
// t = 6, past which the correction is below 1e-8; the result's absolute error is about 1e-7.
FASTATTN_INLINE F32 gelu_erf(F32 x) {
  constexpr float kTerms[] = {-0.693146527f,  -0.797912896f,    -0.318109393f,  -0.0368789546f,
                              0.00551313767f, -0.000507607532f, 2.01309067e-05f};
  constexpr int kDegree = sizeof(kTerms) / sizeof(float) - 1;
  const F32 t = at_most(6, abs(x));
  F32 log_tail = splat(kTerms[kDegree]);
  FASTATTN_UNROLL
  for (int k = kDegree - 1; k >= 0; --k) log_tail = fma(log_tail, t, splat(kTerms[k]));
  return fma(-t, exp<float>(log_tail), relu(x));
}

// (1 + tanh u) / 2 = sigmoid(2 u), where u = sqrt(2 / pi) (x + 0.044715 x^3).
FASTATTN_INLINE F32 gelu_tanh(F32 x) {
  constexpr float kTwiceRoot = 1.5957691216f;
  return x * sigmoid(x * fma(x * x, splat(kTwiceRoot * 0.044715f), splat(kTwiceRoot)));
}

// x = activation(x), for whole vectors.
void activate(Activation activation, float* x, int64_t count) {
  const auto map = [&](auto function) FASTATTN_LAMBDA {
    for (int64_t i = 0; i < count; i += kLanes<float>) store(x + i, function(load(x + i)));
  };
  switch (activation) {
    case kIdentity:
      return;
    case kRelu:
      return map([](F32 v) { return relu(v); });
    case kRelu6:
      return map([](F32 v) { return at_most(6, relu(v)); });
    case kLeakyRelu:
      return map([](F32 v) { return max(0.2f * v, v); });
    case kElu:
      return map([](F32 v) { return v > 0 ? v : exp<float>(-abs(v)) - 1; });
    case kGeluTanh:
      return map([](F32 v) { return gelu_tanh(v); });
    case kGeluErf:
      return map([](F32 v) { return gelu_erf(v); });
    case kFastGelu:
      return map([](F32 v) { return v * sigmoid(1.702f * v); });
    case kSilu:
      return map([](F32 v) { return v * sigmoid(v); });
    case kSigmoid:
      return map([](F32 v) { return sigmoid(v); });
    case kTanh:
      return map([](F32 v) { return tanh<float>(v); });
    case kHardSigmoid:
      return map([](F32 v) { return hard_sigmoid(v); });
    case kHardSwish:
      return map([](F32 v) { return v * hard_sigmoid(v); });
  }
}

}  // namespace
}  // namespace fastattn
