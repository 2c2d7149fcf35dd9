// The activations of feed-forward networks.
#pragma once

#include <cmath>

#include "quantd/format/block.h"
#include "quantd/format/numeric.h"

namespace quantd::ops {

// x * sigmoid(z).
QUANTD_HD float Swish(float x, float z) { return x / (1 + expf(-z)); }

// A NaN stays one.
QUANTD_HD float Activate(Activation activation, float x) {
  switch (activation) {
    case Activation::kSilu:
      return Swish(x, x);
    case Activation::kGelu:
      return x / 2 * erfcf(-0.70710678F * x);
    case Activation::kGeluTanh:
      return Swish(x, 1.59576912F * (x + 0.044715F * x * x * x));
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kRelu2:
      return x < 0 ? 0 : x * x;
    case Activation::kQuickGelu:
    case Activation::kClampedSwiglu:
      break;
  }
  return Swish(x, 1.702F * x);
}

QUANTD_HD float Gate(Activation activation, float gate, float up) {
  if (activation != Activation::kClampedSwiglu) return Activate(activation, gate) * up;
  constexpr float kLimit = 7;
  return Activate(activation, gate > kLimit ? kLimit : gate) *
         ((fabsf(up) > kLimit ? copysignf(kLimit, up) : up) + 1);
}

// Calls `f<activation>()`.
template <class F>
void VisitActivation(Activation activation, const F& f) {
  switch (activation) {
    case Activation::kSilu:
      return f.template operator()<Activation::kSilu>();
    case Activation::kGelu:
      return f.template operator()<Activation::kGelu>();
    case Activation::kGeluTanh:
      return f.template operator()<Activation::kGeluTanh>();
    case Activation::kQuickGelu:
      return f.template operator()<Activation::kQuickGelu>();
    case Activation::kRelu:
      return f.template operator()<Activation::kRelu>();
    case Activation::kRelu2:
      return f.template operator()<Activation::kRelu2>();
    case Activation::kClampedSwiglu:
      return f.template operator()<Activation::kClampedSwiglu>();
  }
}

}  // namespace quantd::ops
