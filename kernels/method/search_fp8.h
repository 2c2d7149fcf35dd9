// The method `search` for FP8. Its grid repeats with each doubling, so the trials span one.
#pragma once

#include "kernels/method/group_search.h"

namespace quantd::method {

// Cuts the values into stretches of a row, so that each has one scale and all can go side by side.
struct Fp8Stretches {
  static constexpr int64_t kLength = format::kSquareSide;

  Fp8Stretches(Fp8::Scale scale, const format::Storage& out)
      : rows(out.rows),
        cols(out.cols),
        across(format::CeilDiv(cols, kLength)),
        tall(scale == Fp8::Scale::kBlock ? kLength : 1),
        wide(scale == Fp8::Scale::kBlock ? 1 : Max<int64_t>(across, 1)) {}

  QUANTD_HD int64_t count() const { return rows * across; }
  QUANTD_HD int64_t scales_across() const { return Max<int64_t>(across / wide, 1); }
  int64_t scales() const { return format::CeilDiv(rows, tall) * scales_across(); }
  QUANTD_HD int64_t First(int64_t i) const { return i / across * cols + i % across * kLength; }
  QUANTD_HD int64_t LengthOf(int64_t i) const { return Min(kLength, cols - i % across * kLength); }
  QUANTD_HD int64_t ScaleOf(int64_t i) const {
    return i / across / tall * scales_across() + i % across / wide;
  }

  int64_t rows;
  int64_t cols;
  int64_t across;
  // How many stretches share a scale, each way.
  int64_t tall;
  int64_t wide;
};

struct Fp8Search {
  static constexpr int kTrials = 2 * kLanes;

  Fp8Stretches stretches;
  Precision precision;
  const float* values;
  Weighting weighting;
  // For each scale, the bits of the largest magnitude, and then its trials.
  uint32_t* amax;
  float* trials;
  // For each stretch and trial.
  float* errors;
  void* scales;
  uint8_t* codes;

  QUANTD_HD void Measure(int64_t i) const {
    const float* x = values + stretches.First(i);
    uint32_t most = 0;
    for (int64_t j = 0; j < stretches.LengthOf(i); ++j) {
      most = Max(most, format::BitCast<uint32_t>(fabsf(x[j])));
    }
    format::AtomicMax(amax + stretches.ScaleOf(i), most);
  }

  // The first is the format's own.
  QUANTD_HD void Propose(int64_t i) const {
    const float factor = 1 + static_cast<float>(i % kTrials) / kTrials;
    trials[i] = precision.Nonzero(format::BitCast<float>(amax[i / kTrials]) / 448.0F * factor);
  }

  QUANTD_HD void Judge(int64_t i) const {
    const float* x = values + stretches.First(i);
    const float* weights = weighting.From(stretches.First(i));
    const float* scale = trials + stretches.ScaleOf(i) * kTrials;
    std::array<float, kTrials> inverses;
    std::array<float, kTrials> sums = {};
    for (int trial = 0; trial < kTrials; ++trial) inverses[trial] = Level{scale[trial]}.inverse();
    const float norm = inverses[0];
    const Precision type = precision;
    for (int64_t j = 0, length = stretches.LengthOf(i); j < length; ++j) {
      const float magnitude = fabsf(x[j]);
      const float weight = weights[j];
      QUANTD_LANES
      for (int trial = 0; trial < kTrials; ++trial) {
        const float code = format::RoundToGrid<3, -6>(Min(magnitude * inverses[trial], 448.0F));
        const float value = type.Round(code * scale[trial]);
        const float miss = (magnitude - value) * norm;
        sums[trial] += type.Holds(value) ? weight * miss * miss : INFINITY;
      }
    }
    for (int trial = 0; trial < kTrials; ++trial) errors[i * kTrials + trial] = sums[trial];
  }

  QUANTD_HD void Choose(int64_t scale) const {
    const int64_t top = scale / stretches.scales_across() * stretches.tall;
    const int64_t left = scale % stretches.scales_across() * stretches.wide;
    std::array<double, kTrials> sums = {};
    for (int64_t row = top; row < Min(top + stretches.tall, stretches.rows); ++row) {
      for (int64_t col = left; col < Min(left + stretches.wide, stretches.across); ++col) {
        const float* error = errors + (row * stretches.across + col) * kTrials;
        for (int trial = 0; trial < kTrials; ++trial) sums[trial] += error[trial];
      }
    }
    int best = 0;
    for (int trial = 1; trial < kTrials; ++trial) best = sums[trial] < sums[best] ? trial : best;
    format::StoreAs(precision.dtype(), scales, scale, trials[scale * kTrials + best]);
  }

  QUANTD_HD void Encode(int64_t i) const {
    const float scale = format::LoadAs(precision.dtype(), scales, stretches.ScaleOf(i));
    const int64_t first = stretches.First(i);
    const int64_t end = first + stretches.LengthOf(i);
    const float* x = values;
    uint8_t* out = codes;
    for (int64_t j = first; j < end; ++j) {
      out[j] = static_cast<uint8_t>(format::EncodeE4M3(x[j] / scale + 0.0F));
    }
  }
};

enum class Fp8Step : uint8_t { kMeasure, kPropose, kJudge, kChoose, kEncode };

// A ForEach body.
template <Fp8Step kStep>
struct Fp8Pass {
  Fp8Search search;

  QUANTD_HD void operator()(int64_t i) const {
    if constexpr (kStep == Fp8Step::kMeasure) search.Measure(i);
    if constexpr (kStep == Fp8Step::kPropose) search.Propose(i);
    if constexpr (kStep == Fp8Step::kJudge) search.Judge(i);
    if constexpr (kStep == Fp8Step::kChoose) search.Choose(i);
    if constexpr (kStep == Fp8Step::kEncode) search.Encode(i);
  }
};

template <class Passes>
void SearchFp8(const Fp8& scheme, const float* values, Weighting weighting,
               const format::Matrix& out, Passes& passes) {
  constexpr int64_t kTrials = Fp8Search::kTrials;
  constexpr int64_t kLength = Fp8Stretches::kLength;
  const Fp8Stretches stretches(scheme.scale, out.storage);
  const int64_t count = stretches.count();
  const int64_t scales = stretches.scales();
  const Fp8Search search{stretches,
                         Precision(out.dtype),
                         values,
                         weighting,
                         passes.template Scratch<uint32_t>(scales),
                         passes.template Scratch<float>(scales * kTrials),
                         passes.template Scratch<float>(count * kTrials),
                         out.storage.parts[1],
                         out.storage.part<uint8_t>(0)};
  passes.ForEach(scales, format::Clear<uint32_t>{search.amax});
  passes.ForEach(count, kLength, Fp8Pass<Fp8Step::kMeasure>{search});
  passes.ForEach(scales * kTrials, Fp8Pass<Fp8Step::kPropose>{search});
  passes.ForEach(count, kLength, Fp8Pass<Fp8Step::kJudge>{search});
  passes.ForEach(scales, stretches.tall * stretches.wide, Fp8Pass<Fp8Step::kChoose>{search});
  passes.ForEach(count, kLength, Fp8Pass<Fp8Step::kEncode>{search});
}

}  // namespace quantd::method
