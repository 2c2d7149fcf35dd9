// The searches by which ggml fits a scale, and perhaps an offset, to one span of values.
//
// Its bytes depend on the order of each sum, and a trial can depend on the one before it. So the
// lanes here are spans: each goes through exactly ggml's operations, side by side with the others.
#pragma once

#include <array>
#include <utility>

#include "kernels/format/ggml_block.h"
#include "kernels/format/schemes/microscaled.h"
#include "kernels/method/grids.h"

#ifdef __CUDA_ARCH__
#define QUANTD_SPAN _Pragma("unroll")
#else
#define QUANTD_SPAN
#endif

namespace quantd::method {

using Levels = format::GgmlLayout::Levels;

// Below this, ggml takes a span for all zero.
inline constexpr float kNegligible = 1e-15F;

// Halves go to even. Beyond 2^22 the result is as arbitrary as ggml's, and the same.
QUANTD_HD int32_t GgmlRound(float x) {
  return (format::BitCast<int32_t>(x + format::kIntegerShifter) & 0x7fffff) - 0x400000;
}
// The host's NaN gives 0, and the device's does not. So none is passed where the code is kept.
QUANTD_HD float GgmlCode(float x, int32_t least, int32_t most) {
#ifdef __CUDA_ARCH__
  constexpr float kShifter = format::kIntegerShifter;
  const auto shifted =
      format::BitCast<float>((format::BitCast<uint32_t>(x + kShifter) & 0x7fffff) | 0x4b000000);
  return Clamp(shifted, kShifter + static_cast<float>(least), kShifter + static_cast<float>(most)) -
         kShifter;
#else
  return static_cast<float>(Min(Max(GgmlRound(x), least), most));
#endif
}
// The scale that ggml gives a block of MXFP4.
QUANTD_HD float HalfPowerFor(float amax) {
  return format::HalfPower(static_cast<int>(Max(floorf(format::Log2(amax)) + 125, 0.0F)));
}
QUANTD_HD float InverseOrZero(float x) { return x != 0 ? 1 / x : 0; }

struct Snapped {
  float code;
  float level;
};

// The nearest of IQ4's levels, and the upper one at a tie.
template <int kCode = 15>
QUANTD_HD Snapped SnapIq4(float y) {
  constexpr float kLevel = format::TableLevel(Levels::kIq4, kCode);
  if constexpr (kCode == 0) {
    return {0, kLevel};
  } else {
    constexpr float kLimit = (format::TableLevel(Levels::kIq4, kCode - 1) + kLevel) / 2;
    const Snapped below = SnapIq4<kCode - 1>(y);
    return {y >= kLimit ? static_cast<float>(kCode) : below.code,
            y >= kLimit ? kLevel : below.level};
  }
}

// Each trial spreads a span over `step * k` more levels than there are, for k from `first` to
// `last`.
struct Trials {
  int first = 0;
  int last = 0;
  float step = 0;
  // Added to that, in a fit with an offset.
  float start = 0;
  // Without an offset: whether to try the scale's other sign too.
  bool mirrored = false;
};

// With a kSize, loops over a span are unrolled, so that a GPU keeps it in registers.
template <int kLanes, int kSize = 0>
struct SpanSearch {
  static constexpr int kRoom = kSize > 0 ? kSize : 32;

  using Lanes = std::array<float, kLanes>;

  // By [place in the span][lane].
  std::array<Lanes, kRoom> values;
  std::array<Lanes, kRoom> weights;
  // The results. A value is about scale * code - offset.
  std::array<Lanes, kRoom> codes;
  Lanes scales;
  Lanes offsets;
  // Values in a span.
  int length = kSize;

  QUANTD_HD int size() const { return kSize > 0 ? kSize : length; }

  // The first value of greatest magnitude.
  QUANTD_HD Lanes Peaks() const {
    Lanes peaks = {};
    QUANTD_SPAN
    for (int i = 0; i < size(); ++i) {
      for (int j = 0; j < kLanes; ++j)
        peaks[j] = fabsf(values[i][j]) > fabsf(peaks[j]) ? values[i][j] : peaks[j];
    }
    return peaks;
  }

  QUANTD_HD void Extremes(Lanes& least, Lanes& most) const {
    least = most = values[0];
    QUANTD_SPAN
    for (int i = 1; i < size(); ++i) {
      for (int j = 0; j < kLanes; ++j) {
        least[j] = Min(values[i][j], least[j]);
        most[j] = Max(values[i][j], most[j]);
      }
    }
  }

  // With codes from `least` to `most`; or with IQ4's levels, for which it sets no codes.
  template <bool kIq4>
  QUANTD_HD void FitScale(int least, int most, Trials trials) {
    const Lanes peaks = Peaks();
    Lanes gains;
    Lanes chosen;
    Lanes best = {};
    for (int j = 0; j < kLanes; ++j)
      gains[j] = kIq4 ? 1 / (peaks[j] / 127) : static_cast<float>(least) / peaks[j];
    TryScale<kIq4>(gains, least, most, true, best, chosen);
    for (int side = 0; side < (trials.mirrored ? 2 : 1); ++side) {
      for (int k = trials.first; k <= trials.last; ++k) {
        if (k == 0 && side == 0 && !kIq4) continue;
        const float more = trials.step * static_cast<float>(k);
        const float reach =
            side == 0 ? -(static_cast<float>(-least) + more) : static_cast<float>(most) + more;
        for (int j = 0; j < kLanes; ++j) gains[j] = reach / peaks[j];
        TryScale<kIq4>(gains, least, most, false, best, chosen);
      }
    }
    if constexpr (!kIq4) SetCodes(chosen, least, most);
    ClearNegligible(peaks, static_cast<float>(least));
  }

  // From the peak's own scale, with no other trial.
  QUANTD_HD void FitByPolishing(int least, int most) {
    const Lanes peaks = Peaks();
    Lanes gains;
    for (int j = 0; j < kLanes; ++j) gains[j] = static_cast<float>(least) / peaks[j];
    SetCodes(gains, least, most);
    Polish(least, most, -INFINITY);
    ClearNegligible(peaks, static_cast<float>(least));
  }

  // For values that are scales themselves, with codes from 0 to `most`.
  QUANTD_HD void FitUnsigned(int most) {
    Lanes least;
    Lanes peaks;
    Extremes(least, peaks);
    Lanes chosen = {};
    Lanes best = {};
    for (int turn = 0; turn < 9; ++turn) {
      const int k = turn == 0 ? 0 : turn - (turn < 5 ? 5 : 4);
      for (int j = 0; j < kLanes; ++j) {
        const float gain = (0.1F * static_cast<float>(k) + static_cast<float>(most)) / peaks[j];
        const float scale = 1 / gain;
        float error = 0;
        QUANTD_SPAN
        for (int i = 0; i < size(); ++i) {
          const float miss = values[i][j] - scale * GgmlCode(gain * values[i][j], 0, most);
          error += weights[i][j] * miss * miss;
        }
        if (turn > 0 && !(error < best[j])) continue;
        best[j] = error;
        chosen[j] = gain;
      }
    }
    SetCodes(chosen, 0, most);
    Polish(0, most, 0);
    ClearNegligible(peaks, 0);
  }

  // With codes from 0 to `most`, and an offset that is not negative. The error is the weighted sum
  // of the misses' squares, or of their magnitudes.
  QUANTD_HD void FitLine(int most, Trials trials, bool squared) {
    Line best;
    Lanes highest;
    Extremes(best.low, highest);
    Lanes weight;
    Lanes moment;
    for (int j = 0; j < kLanes; ++j) {
      best.from[j] = best.low[j] = Min(0.0F, best.low[j]);
      best.gain[j] = static_cast<float>(most) / (highest[j] - best.low[j]);
      best.scale[j] = 1 / best.gain[j];
      weight[j] = moment[j] = -0.0F;
    }
    const Lanes lowest = best.low;
    QUANTD_SPAN
    for (int i = 0; i < size(); ++i) {
      for (int j = 0; j < kLanes; ++j) {
        weight[j] += weights[i][j];
        moment[j] += weights[i][j] * values[i][j];
      }
    }
    SetCodes(best, most);
    Judge(best, squared);
    for (int k = trials.first; k <= trials.last; ++k) {
      Line trial;
      const float reach =
          trials.start + trials.step * static_cast<float>(k) + static_cast<float>(most);
      trial.from = best.low;
      for (int j = 0; j < kLanes; ++j) trial.gain[j] = reach / (highest[j] - best.low[j]);
      SetCodes(trial, most);
      Regress(weight, moment, trial);
      Judge(trial, squared);
      best.TakeIfBetter(trial);
    }
    for (int j = 0; j < kLanes; ++j) {
      const bool flat = highest[j] <= lowest[j];
      best.gain[j] = flat ? 0 : best.gain[j];
      scales[j] = flat ? 0 : best.scale[j];
      offsets[j] = flat ? -lowest[j] : -best.low[j];
    }
    SetCodes(best, most);
  }

 private:
  // A value's code is that of gain * (value - from), and stands for scale * code + low.
  struct Line {
    Lanes gain;
    Lanes from;
    Lanes scale;
    Lanes low;
    Lanes error;

    QUANTD_HD void TakeIfBetter(const Line& other) {
      for (int j = 0; j < kLanes; ++j) {
        const bool better = other.error[j] < error[j];
        gain[j] = better ? other.gain[j] : gain[j];
        from[j] = better ? other.from[j] : from[j];
        scale[j] = better ? other.scale[j] : scale[j];
        low[j] = better ? other.low[j] : low[j];
        error[j] = better ? other.error[j] : error[j];
      }
    }
  };

  QUANTD_HD void SetCodes(const Lanes& gains, int least, int most) {
    QUANTD_SPAN
    for (int i = 0; i < size(); ++i) {
      for (int j = 0; j < kLanes; ++j) codes[i][j] = GgmlCode(gains[j] * values[i][j], least, most);
    }
  }

  QUANTD_HD void SetCodes(const Line& line, int most) {
    Lanes gains;
    for (int j = 0; j < kLanes; ++j) gains[j] = format::IsFinite(line.gain[j]) ? line.gain[j] : 0;
    QUANTD_SPAN
    for (int i = 0; i < size(); ++i) {
      for (int j = 0; j < kLanes; ++j)
        codes[i][j] = GgmlCode(gains[j] * (values[i][j] - line.from[j]), 0, most);
    }
  }

  QUANTD_HD void ClearNegligible(const Lanes& peaks, float code) {
    for (int j = 0; j < kLanes; ++j) scales[j] = fabsf(peaks[j]) < kNegligible ? 0 : scales[j];
    QUANTD_SPAN
    for (int i = 0; i < size(); ++i) {
      for (int j = 0; j < kLanes; ++j)
        codes[i][j] = fabsf(peaks[j]) < kNegligible ? code : codes[i][j];
    }
  }

  // A sum that has overflowed gives NaN, so that it is reported.
  QUANTD_HD static float Slope(float product, float square) {
    return square == 0 ? 0 : product / square;
  }

  template <bool kIq4>
  QUANTD_HD void TryScale(const Lanes& gains, int least, int most, bool first, Lanes& best,
                          Lanes& chosen) {
    Lanes products = {};
    Lanes squares = {};
    QUANTD_SPAN
    for (int i = 0; i < size(); ++i) {
      for (int j = 0; j < kLanes; ++j) {
        const float x = values[i][j];
        const float w = weights[i][j];
        const float level =
            kIq4 ? SnapIq4(gains[j] * x).level : GgmlCode(gains[j] * x, least, most);
        products[j] += kIq4 ? w * level * x : w * x * level;
        squares[j] += w * level * level;
      }
    }
    if (first) {
      for (int j = 0; j < kLanes; ++j) scales[j] = Slope(products[j], squares[j]);
      for (int j = 0; j < kLanes; ++j) best[j] = scales[j] * products[j];
      chosen = gains;
      return;
    }
    for (int j = 0; j < kLanes; ++j) {
      const bool better = (squares[j] > 0) & (products[j] * products[j] > best[j] * squares[j]);
      const float scale = products[j] / squares[j];
      scales[j] = better ? scale : scales[j];
      best[j] = better ? scale * products[j] : best[j];
      chosen[j] = better ? gains[j] : chosen[j];
    }
  }

  // Moves single codes while that helps, and sets the scale. A code stays unless the others'
  // squares sum to more than `floor`.
  QUANTD_HD void Polish(int least, int most, float floor) {
    Lanes products = {};
    Lanes squares = {};
    QUANTD_SPAN
    for (int i = 0; i < size(); ++i) {
      for (int j = 0; j < kLanes; ++j) {
        products[j] += weights[i][j] * values[i][j] * codes[i][j];
        squares[j] += weights[i][j] * codes[i][j] * codes[i][j];
      }
    }
    for (int turn = 0, moved = 1; turn < 5 && moved != 0; ++turn) {
      moved = 0;
      QUANTD_SPAN
      for (int i = 0; i < size(); ++i) {
        for (int j = 0; j < kLanes; ++j) {
          const float x = values[i][j];
          const float w = weights[i][j];
          const float old = codes[i][j];
          const float other_products = products[j] - w * x * old;
          const float other_squares = squares[j] - w * old * old;
          const float code = GgmlCode(x * other_squares / other_products, least, most);
          const float product = other_products + w * x * code;
          const float square = other_squares + w * code * code;
          const bool better = (other_products > 0) & (other_squares > floor) & (code != old) &
                              (square > 0) &
                              (product * product * squares[j] > products[j] * products[j] * square);
          codes[i][j] = better ? code : old;
          products[j] = better ? product : products[j];
          squares[j] = better ? square : squares[j];
          moved |= better ? 1 : 0;
        }
      }
    }
    for (int j = 0; j < kLanes; ++j) scales[j] = Slope(products[j], squares[j]);
  }

  // Fits the line to the codes by least squares. Where they are all the same, it is NaN.
  QUANTD_HD void Regress(const Lanes& weight, const Lanes& moment, Line& line) const {
    Lanes sums = {};
    Lanes squares = {};
    Lanes products = {};
    QUANTD_SPAN
    for (int i = 0; i < size(); ++i) {
      for (int j = 0; j < kLanes; ++j) {
        const float weighted = weights[i][j] * codes[i][j];
        sums[j] += weighted;
        squares[j] += weighted * codes[i][j];
        products[j] += weighted * values[i][j];
      }
    }
    for (int j = 0; j < kLanes; ++j) {
      const float spread = weight[j] * squares[j] - sums[j] * sums[j];
      const float low = (squares[j] * moment[j] - sums[j] * products[j]) / spread;
      const float free = (weight[j] * products[j] - moment[j] * sums[j]) / spread;
      const float scale = low > 0 ? products[j] / squares[j] : free;
      line.scale[j] = spread > 0 ? scale : NAN;
      line.low[j] = low > 0 ? 0 : low;
    }
  }

  QUANTD_HD void Judge(Line& line, bool squared) const {
    squared ? Judge<true>(line) : Judge<false>(line);
  }

  template <bool kSquared>
  QUANTD_HD void Judge(Line& line) const {
    line.error = {};
    QUANTD_SPAN
    for (int i = 0; i < size(); ++i) {
      for (int j = 0; j < kLanes; ++j) {
        const float miss = line.scale[j] * codes[i][j] + line.low[j] - values[i][j];
        line.error[j] += weights[i][j] * (kSquared ? miss * miss : fabsf(miss));
      }
    }
  }
};

}  // namespace quantd::method
