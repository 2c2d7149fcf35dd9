// format::MicroEncoder, with its recipe fixed at compile time and with fewer divisions.
#pragma once

#include "kernels/format/schemes/microscaled.h"

namespace quantd::cuda {

template <class T, int kCodeBits, bool kNv, bool kMlx>
struct FixedMicroEncoder : format::EncoderDefaults {
  static constexpr int kBits = kCodeBits;
  static constexpr int kRun = kNv ? 16 : 32;
  static constexpr bool kShortSpans = true;
  static constexpr bool kShortSpansOnly = true;

  using Plain = format::MicroEncoder<T, kBits>;
  struct Params : Plain::Params {
    format::Divider divide;
    float inverse;
  };

  format::MicroScales scales;

  __device__ __forceinline__ Plain plain() const {
    const MicroRecipe recipe = kMlx ? MicroRecipe::kMlx : MicroRecipe::kCompressedTensors;
    return {{}, {kBits, kNv, recipe, format::kDTypeOf<T>, scales.bytes, scales.global}};
  }

  __device__ __forceinline__ Params Choose(format::Range range, bool short_span) const {
    const auto params = plain().Choose(range, short_span);
    return {params, format::Divider(params.scale), 1 / params.scale};
  }
  __device__ __forceinline__ bool Store(int64_t span, const Params& params) const {
    return plain().Store(span, params);
  }
  __device__ __forceinline__ uint32_t Encode(float x, const Params& params) const {
    // The inverse of a power of two is exact.
    if constexpr (!kNv) return plain().Code(x * params.inverse);
    // Where the Divider is not exact, the magnitude's code is 0, and only the sign counts.
    const float quotient = params.divide(x);
    return plain().Code(fabsf(quotient) >= 0x1p-40F ? quotient : x * params.inverse);
  }
};

}  // namespace quantd::cuda
