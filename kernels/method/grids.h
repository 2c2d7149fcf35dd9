// The values that a group's codes can stand for, as the searching methods see a format.
//
// A grid has:
//
//   rounds(), Try(round, lane, range)   the trials, in a Frame's units
//   Step(y, trial)                      the nearest step of a trial
//   Plain(range), Fit(line, frame)      the storable Level by the extremes, and nearest to a line
//   Holds(level)                        whether all its values are finite in the tensor's type
//   Code(x, level, inverse), Value(code, level), Stored(code), Restored(stored)
//
// Codes are floats here, and the tensor's type is a run-time value, so that one loop serves all.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/format/codec.h"
#include "kernels/format/schemes/fp8.h"

// Before a loop over lanes. GCC would unroll it first, and then fail to vectorize it.
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#define QUANTD_LANES _Pragma("GCC unroll 1")
#else
#define QUANTD_LANES
#endif

namespace quantd::method {

using format::Clamp;
using format::Max;
using format::Min;
using format::Range;

// Trials that are made side by side.
inline constexpr int kLanes = 16;

// A code stands for (code - zero) * scale + bias.
struct Level {
  float scale = 0;
  float zero = 0;
  float bias = 0;

  QUANTD_HD float inverse() const { return fabsf(scale) > 0x1p-126F ? 1.0F / scale : 0.0F; }
};

// A search sees (x - centre) / unit, which lies within [-1, 1].
struct Frame {
  float centre = 0;
  float unit = 1;
};

// A value y goes to the step nearest to y * inverse + offset. The steps start at `lowest`. In an
// EvenGrid, that sum counts from the first step, and is 1 at the last.
struct Trial {
  float inverse = 0;
  float offset = 0;
  float lowest = 0;
};

// A step q stands for q * slope + intercept.
struct Line {
  float slope = 0;
  float intercept = 0;
  float lowest = 0;
};

// The tensor's type, in which a decoder rounds.
class Precision {
 public:
  explicit Precision(DType dtype)
      : dtype_(dtype),
        splitter_(dtype == DType::kF16 ? 0x1p13F + 1 : (dtype == DType::kBF16 ? 0x1p16F + 1 : 2)),
        largest_(dtype == DType::kF16 ? 65504.0F : 0x1p100F) {}

  QUANTD_HD DType dtype() const { return dtype_; }
  // Veltkamp's splitting, which has no branch. It ignores the type's range.
  QUANTD_HD float Round(float x) const {
    const float large = x * splitter_;
    return large - (large - x);
  }
  QUANTD_HD bool Holds(float x) const { return fabsf(x) <= largest_; }
  QUANTD_HD float Exact(float x) const { return format::RoundAs(dtype_, x); }
  // As compressed-tensors stores a scale.
  QUANTD_HD float Nonzero(float scale) const {
    if (dtype_ == DType::kF16) return format::NonzeroScale<format::F16>(scale);
    return dtype_ == DType::kBF16 ? format::NonzeroScale<format::BF16>(scale)
                                  : format::NonzeroScale<float>(scale);
  }

 private:
  DType dtype_;
  float splitter_;
  float largest_;
};

QUANTD_HD float NearestStep(float t) {
  return (t + format::kIntegerShifter) - format::kIntegerShifter;
}

QUANTD_HD float Saturate(float x) {
#ifdef __CUDA_ARCH__
  return __saturatef(x);
#else
  return Clamp(x, 0, 1);
#endif
}

// From -0.1 to 0.9, and densest at the start: by how much a trial lets the values outgrow the grid.
QUANTD_HD float Overreach(int index, int count) {
  const float t = static_cast<float>(index) / static_cast<float>(count - 1);
  return t * (0.5F + 0.5F * t * t) - 0.1F;
}

// Evenly spaced values: int4 and affine.
class EvenGrid {
 public:
  enum class Kind : uint8_t { kSymmetric, kEitherSign, kZeroPoint, kBias };

  EvenGrid(const Scheme& scheme, DType dtype, bool signed_scales) : precision_(dtype) {
    if (const auto* affine = std::get_if<Affine>(&scheme)) {
      bits_ = affine->bits;
    } else if (std::get<Int4>(scheme).symmetric) {
      kind_ = signed_scales ? Kind::kEitherSign : Kind::kSymmetric;
    } else {
      kind_ = Kind::kZeroPoint;
    }
    top_ = static_cast<float>((1 << bits_) - 1);
  }

  // Only for rounding to levels that are given.
  explicit EvenGrid(int top) : precision_(DType::kF32), top_(static_cast<float>(top)) {}

  QUANTD_HD int bits() const { return bits_; }
  QUANTD_HD bool has_bias() const { return kind_ == Kind::kBias; }
  QUANTD_HD int rounds() const {
    return kind_ == Kind::kSymmetric ? 2 : (kind_ == Kind::kEitherSign ? 4 : 6);
  }

  QUANTD_HD Trial Try(int round, int lane, Range range) const {
    const Trial trial = TryInSteps(round, lane, range);
    const float share = 1 / top_;
    return {trial.inverse * share, (trial.offset - trial.lowest) * share, trial.lowest};
  }
  // Three instructions on a GPU.
  QUANTD_HD float Step(float y, Trial trial) const {
    const float along = Saturate(fmaf(y, trial.inverse, trial.offset));
    return fmaf(along, top_, format::kIntegerShifter + trial.lowest) - format::kIntegerShifter;
  }

  QUANTD_HD Level Plain(Range range) const {
    if (kind_ == Kind::kBias) {
      return {precision_.Exact((range.hi - range.lo) / top_), 0, precision_.Exact(range.lo)};
    }
    if (kind_ != Kind::kZeroPoint) return {precision_.Nonzero(range.amax() / 7.5F), 8};
    const float lo = Min(range.lo, 0.0F);
    const float scale = precision_.Nonzero((Max(range.hi, 0.0F) - lo) / top_);
    return {scale, Snap(-lo / scale)};
  }
  QUANTD_HD Level Fit(Line line, Frame frame) const {
    const float slope = line.slope * frame.unit;
    if (kind_ != Kind::kBias) return {precision_.Nonzero(slope), -line.lowest};
    const float scale = precision_.Exact(slope);
    return {scale, 0,
            precision_.Exact(frame.centre + line.intercept * frame.unit + line.lowest * scale)};
  }
  QUANTD_HD bool Holds(Level level) const {
    return precision_.Holds((top_ - level.zero) * level.scale) &&
           precision_.Holds(Value(0, level)) && precision_.Holds(Value(top_, level));
  }

  QUANTD_HD float Code(float x, Level level, float inverse) const {
    return Snap((x - level.bias) * inverse + level.zero);
  }
  // Without kBiased, the level's bias must be 0.
  template <bool kBiased = true>
  QUANTD_HD float Value(float code, Level level) const {
    const float scaled = precision_.Round((code - level.zero) * level.scale);
    return kBiased ? precision_.Round(scaled + level.bias) : scaled;
  }
  QUANTD_HD static uint32_t Stored(float code) { return format::NearestInt(code); }
  QUANTD_HD static float Restored(uint32_t stored) { return format::CodeValue(stored); }

 private:
  QUANTD_HD Trial TryInSteps(int round, int lane, Range range) const {
    const float half = (top_ + 1) / 2;
    const float steps = top_ + Clamp(top_, 5, 15) * Overreach(2 * lane + (round & 1), 2 * kLanes);
    const auto turn = static_cast<float>(round >> 1);
    if (kind_ == Kind::kBias) return {steps / 2, (turn - 1) * (steps - top_ + 2) / 6 - 0.5F, -half};
    if (kind_ != Kind::kZeroPoint) return {steps / 2 * (1 - 2 * turn), 0, -half};
    const float lo = Min(range.lo, 0.0F);
    const float hi = Max(range.hi, 0.0F);
    const float inverse = steps / Max(hi - lo, 1.0F);
    return {inverse, 0, -Clamp(NearestStep((top_ - (hi + lo) * inverse) / 2) + turn - 1, 0, top_)};
  }
  QUANTD_HD float Snap(float t) const { return NearestStep(Clamp(t, 0, top_)); }

  Precision precision_;
  Kind kind_ = Kind::kBias;
  int bits_ = 4;
  float top_ = 0;
};

// A table of 16 values, times an f32 scale: NF4 and FP4. A code here is the table's value itself.
class TableGrid {
 public:
  TableGrid(std::span<const float> table, DType dtype) : precision_(dtype) {
    std::ranges::copy(table, table_.begin());
    for (uint32_t code = 0; code < 16; ++code) codes_[code] = code;
    std::ranges::stable_sort(codes_, {}, [&](uint32_t code) { return table[code]; });
    for (int rank = 0; rank < 16; ++rank) values_[rank] = table[codes_[rank]];
    for (int rank = 1; rank < 16; ++rank) limits_[rank] = (values_[rank - 1] + values_[rank]) / 2;
  }

  QUANTD_HD static int bits() { return 4; }
  QUANTD_HD static bool has_bias() { return false; }
  QUANTD_HD static int rounds() { return 2; }

  QUANTD_HD static Trial Try(int round, int lane, Range /*range*/) {
    return {0.9F + Overreach(2 * lane + round, 2 * kLanes)};
  }
  QUANTD_HD float Step(float y, Trial trial) const { return Climb<15>(y * trial.inverse); }

  QUANTD_HD static Level Plain(Range range) { return {range.amax()}; }
  QUANTD_HD static Level Fit(Line line, Frame frame) {
    return {Max(line.slope * frame.unit, 0.0F)};
  }
  QUANTD_HD bool Holds(Level level) const {
    return precision_.Holds(values_[0] * level.scale) &&
           precision_.Holds(values_[15] * level.scale);
  }

  QUANTD_HD float Code(float x, Level /*level*/, float inverse) const {
    return Climb<15>(x * inverse);
  }
  template <bool kBiased = false>
  QUANTD_HD float Value(float code, Level level) const {
    return precision_.Round(code * level.scale);
  }
  QUANTD_HD uint32_t Stored(float code) const {
    int rank = 0;
    for (const float value : values_) rank += value < code ? 1 : 0;
    return codes_[rank];
  }
  QUANTD_HD float Restored(uint32_t stored) const { return table_[stored]; }

 private:
  // Unrolled, so that a loop around it vectorizes.
  template <int kRank>
  QUANTD_HD float Climb(float t) const {
    if constexpr (kRank == 0) {
      return values_[0];
    } else {
      const float below = Climb<kRank - 1>(t);
      const float value = values_[kRank];
      return t > limits_[kRank] ? value : below;
    }
  }

  Precision precision_;
  std::array<float, 16> table_ = {};
  // By rank. A limit is the least t of its rank.
  std::array<uint32_t, 16> codes_ = {};
  std::array<float, 16> values_ = {};
  std::array<float, 16> limits_ = {};
};

// MXFP8's, only for rounding to levels that are given. A code here is its e4m3 value.
struct E4M3Grid {
  QUANTD_HD static float Code(float x, Level /*level*/, float inverse) {
    return Restored(Stored(x * inverse));
  }
  QUANTD_HD static float Value(float code, Level level) { return code * level.scale; }
  QUANTD_HD static uint32_t Stored(float code) { return format::EncodeE4M3(code); }
  QUANTD_HD static float Restored(uint32_t stored) { return format::DecodeE4M3(stored); }
};

}  // namespace quantd::method
