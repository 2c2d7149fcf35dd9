// Which weights and which searches quantize each of ggml's types.
#pragma once

#include "kernels/method/span_search.h"

namespace quantd::method {

struct GgmlRule {
  // Of a value x's error. I is its column's importance.
  enum class Weights : uint8_t {
    kNone,
    kSquare,
    kMagnitude,
    // |x| plus the span's root mean square.
    kRaisedMagnitude,
    // I * sqrt(variance + x^2).
    kBlended,
    kImportance,
  };
  // How each span gets its scale.
  enum class Fit : uint8_t { kPeak, kExtremes, kExponent, kScale, kIq4, kPolish, kLine };
  // How those scales are quantized in turn.
  enum class Nest : uint8_t { kNone, kGreatest, kPeak, kUnsigned, kSigned };

  Weights weights = Weights::kNone;
  Fit fit = Fit::kPeak;
  Trials trials = {};
  Nest nest = Nest::kNone;
  // The variance is this times the mean square of the block, or of the whole row if it is 0.
  float variance_gain = 2;
  // Whether to judge the nearby scales that can be stored, by their true error.
  bool refines = false;
};

QUANTD_HD constexpr Trials ScaleTrials() { return {-9, 9, 0.1F}; }

// ggml's own.
inline GgmlRule RuleOf(GgmlType type, bool has_importance) {
  using enum GgmlType;
  using W = GgmlRule::Weights;
  using Fit = GgmlRule::Fit;
  using Nest = GgmlRule::Nest;
  constexpr Trials kFine{0, 36, 0.05F, -0.9F};
  const auto either = [has_importance](GgmlRule without, GgmlRule with) {
    return has_importance ? with : without;
  };
  switch (type) {
    case kQ4_0:
    case kQ5_0:
      return either({}, {W::kBlended, Fit::kScale, ScaleTrials(), Nest::kNone, 0});
    case kQ4_1:
    case kQ5_1:
      return either({W::kNone, Fit::kExtremes}, {W::kBlended, Fit::kLine, kFine, Nest::kNone, 0});
    case kQ2_K:
      return either({W::kMagnitude, Fit::kLine, {0, 15, 0.1F, -0.5F}, Nest::kGreatest},
                    {W::kBlended, Fit::kLine, kFine, Nest::kUnsigned, 1});
    case kQ3_K:
      return either({W::kSquare, Fit::kPolish, {}, Nest::kPeak},
                    {W::kBlended, Fit::kScale, ScaleTrials(), Nest::kSigned});
    case kQ4_K:
    case kQ5_K:
      return either(
          {W::kRaisedMagnitude, Fit::kLine,
           type == kQ4_K ? Trials{0, 20, 0.1F, -1} : Trials{0, 15, 0.1F, -0.5F}, Nest::kGreatest},
          {W::kBlended, Fit::kLine, kFine, Nest::kUnsigned});
    case kQ6_K:
      return {has_importance ? W::kImportance : W::kSquare, Fit::kScale, ScaleTrials(),
              Nest::kPeak};
    case kIq4_Nl:
    case kIq4_Xs:
      // ggml's trials go from the greatest reach to the least.
      return {has_importance ? W::kBlended : W::kSquare,
              Fit::kIq4,
              {-7, 7, -1},
              type == kIq4_Xs ? Nest::kPeak : Nest::kNone};
    case kMxfp4:
      return {W::kNone, Fit::kExponent};
    case kQ8_0:
      break;
  }
  return {};
}

// That of the method `search`: the error itself is what counts, and the trials reach further.
inline GgmlRule SearchRuleOf(GgmlType type) {
  using Fit = GgmlRule::Fit;
  const format::GgmlLayout layout = format::LayoutOf(type);
  GgmlRule rule = RuleOf(type, true);
  rule.weights = GgmlRule::Weights::kImportance;
  rule.refines = true;
  if (rule.fit == Fit::kPeak) rule.fit = Fit::kScale;
  const float step = Clamp(static_cast<float>(layout.top_code()) / 120, 0.07F, 0.3F);
  if (rule.fit == Fit::kScale) rule.trials = {-12, 20, step, 0, true};
  if (rule.fit == Fit::kLine) rule.trials = {0, 48, 0.07F, -1.2F};
  if (rule.fit == Fit::kIq4) rule.trials = {-12, 12, 2.5F, 0, true};
  return rule;
}

}  // namespace quantd::method
