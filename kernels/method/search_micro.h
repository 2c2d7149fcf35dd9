// The method `search` for the microscaled formats. A scale has few values, so it tries those.
#pragma once

#include "kernels/format/schemes/microscaled.h"
#include "kernels/method/group_search.h"

namespace quantd::method {

// Calls `f(format)`, if the scheme is microscaled and not ggml's.
template <class F>
void VisitMicro(const Scheme& scheme, const F& f) {
  if (const auto* nvfp4 = std::get_if<Nvfp4>(&scheme)) f(format::Format<Nvfp4>{{*nvfp4}});
  if (const auto* mxfp8 = std::get_if<Mxfp8>(&scheme)) f(format::Format<Mxfp8>{{*mxfp8}});
  const auto* mxfp4 = std::get_if<Mxfp4>(&scheme);
  if (mxfp4 != nullptr && !GgmlTypeOf(scheme)) f(format::Format<Mxfp4>{{*mxfp4}});
}

// A ForEach body, for the groups from `first` on.
struct SearchMicroGroups {
  format::MicroScales scales;
  const float* values;
  Weighting weighting;
  uint8_t* codes;
  int64_t first = 0;

  QUANTD_HD void operator()(int64_t i) const {
    scales.bits == 4 ? Search<4>(first + i) : Search<8>(first + i);
  }

 private:
  template <int kBits>
  QUANTD_HD static uint32_t Encode(float y) {
    return kBits == 4 ? format::EncodeE2M1(y, false) : format::EncodeE4M3(y);
  }

  template <int kBits>
  QUANTD_HD void Search(int64_t group) const {
    const int size = scales.group();
    const float* x = values + group * size;
    const float* weights = weighting.From(group * size);
    float amax = 0;
    for (int i = 0; i < size; ++i) amax = Max(amax, fabsf(x[i]));
    // The format's own comes first, and so wins a tie. Then come those above and below it.
    const auto own = static_cast<int>(scales.Choose(amax));
    const auto byte_of = [&](int lane) {
      const int more = scales.nv ? (lane < 10 ? lane : 9 - lane) : (lane + 2) % 4 - 2;
      return lane == 0 ? own : Min(Max(own + more, 1), scales.nv ? 126 : 254);
    };
    Lanes trials;
    for (int lane = 0; lane < kLanes; ++lane) trials[lane] = scales.Decode(byte_of(lane));
    const float norm = 1 / Max(amax, 0x1p-120F);
    const float largest = scales.dtype == DType::kF16 ? 65504.0F : 0x1.fep127F;
    Lanes inverses;
    for (int lane = 0; lane < kLanes; ++lane) inverses[lane] = Level{trials[lane]}.inverse();
    Lanes errors = {};
    for (int i = 0; i < size; ++i) {
      const float magnitude = fabsf(x[i]);
      const float weight = weights[i];
      QUANTD_LANES
      for (int lane = 0; lane < kLanes; ++lane) {
        const float y = Min(magnitude * inverses[lane], kBits == 4 ? 6.0F : 448.0F);
        const float value =
            format::RoundToGrid<kBits == 4 ? 1 : 3, kBits == 4 ? 0 : -6>(y) * trials[lane];
        const float miss = (magnitude - value) * norm;
        errors[lane] += weight * miss * miss + (value <= largest ? 0 : INFINITY);
      }
    }
    const int best = LeastLane(errors);
    scales.bytes[group] = byte_of(best);
    const float scale = Pick(trials, best) == 0 ? INFINITY : Pick(trials, best);
    uint8_t* out = codes + group * size * kBits / 8;
    std::array<uint32_t, 32> chosen;
    for (int i = 0; i < size; ++i) chosen[i] = Encode<kBits>(x[i] / scale);
    for (int i = 0; i < size * kBits / 8; ++i)
      out[i] = kBits == 8 ? chosen[i] : chosen[2 * i] | chosen[2 * i + 1] << 4;
  }
};

}  // namespace quantd::method
