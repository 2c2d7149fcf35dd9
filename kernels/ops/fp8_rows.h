// Activations in FP8: each row of x becomes e4m3 codes and one scale.
#pragma once

#include "quantd/format/numeric.h"

namespace quantd::ops {

struct Fp8Row {
  // NaN for a row that is not finite, so that its outputs are.
  float scale;
  float inverse = 1.0F / scale;

  QUANTD_HD static Fp8Row Spanning(float amax) {
    return {format::IsFinite(amax) ? format::Max(amax / 448.0F, 0x1p-126F) : NAN};
  }

  QUANTD_HD uint32_t Encode(float x) const { return format::EncodeE4M3(x * inverse); }
};

}  // namespace quantd::ops
