// The roundings that encoders and decoders share.
#pragma once

#include <cstdint>

#include "quantd/format/numeric.h"

namespace quantd::format {

// The nearest of the codes 0..`top`.
QUANTD_HD uint32_t NearestCode(float x, float top) { return NearestInt(Clamp(x, 0.0F, top)); }

// `a + b` rounded to odd, so that narrowing the result equals rounding the exact sum once.
QUANTD_HD float AddToOdd(float a, float b) {
#ifdef __CUDA_ARCH__
  const float down = __fadd_rd(a, b);
  return (BitCast<uint32_t>(down) & 1) != 0 ? down : __fadd_ru(a, b);
#else
  const float sum = a + b;
  const float b_part = sum - a;
  const float error = (a - (sum - b_part)) + (b - b_part);
  const auto bits = BitCast<uint32_t>(sum);
  const uint32_t truncated = bits - ((bits ^ BitCast<uint32_t>(error)) >> 31);
  return fabsf(error) > 0 ? BitCast<float>(truncated | 1) : sum;
#endif
}

// log2(x), so near to the host's that both have the same floor and the same nearest integer.
QUANTD_HD float Log2(float x) {
  const float y = log2f(x);
#ifdef __CUDA_ARCH__
  if (fabsf(2 * y - rintf(2 * y)) < 0x1p-12F) {
    const auto bits = BitCast<uint32_t>(x);
    return bits << 9 == 0 ? rintf(y) : static_cast<float>(log2(double{x}));
  }
#endif
  return y;
}

// Divides many values by one divisor. The quotient is the IEEE one, except that a quotient below
// 2^-40, or a zero's sign, may differ: every caller rounds those to the same code.
//
// The device has no divide instruction. With the correctly rounded reciprocal at hand, one
// residual step gives the correctly rounded quotient. Both operands are first scaled by a power of
// two, which is exact, so that neither the reciprocal nor the residual leaves the normal range.
class Divider {
 public:
  Divider() = default;
  QUANTD_HD explicit Divider(float divisor) : divisor_(divisor) {
#ifdef __CUDA_ARCH__
    const float magnitude = fabsf(divisor);
    gain_ = magnitude < 0x1p-60F ? 0x1p90F : (magnitude > 0x1p60F ? 0x1p-64F : 1.0F);
    divisor_ *= gain_;
    reciprocal_ = __frcp_rn(divisor_);
#endif
  }

  QUANTD_HD float operator()(float x) const {
#ifdef __CUDA_ARCH__
    x *= gain_;
    const float estimate = x * reciprocal_;
    return fmaf(fmaf(-estimate, divisor_, x), reciprocal_, estimate);
#else
    return x / divisor_;
#endif
  }

 private:
  float divisor_ = 1;
  [[maybe_unused]] float gain_ = 1;
  [[maybe_unused]] float reciprocal_ = 1;
};

}  // namespace quantd::format
