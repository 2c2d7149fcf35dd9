// Quantizes a few blocks of one of ggml's types, with a lane for each of their spans.
#pragma once

#include "kernels/method/ggml_rule.h"

namespace quantd::method {

struct GgmlProblem {
  GgmlType type;
  GgmlRule rule;
  // Whole rows, finite.
  const float* values;
  int64_t elements;
  int64_t cols;
  // One for each column. Read only if the rule's weights have a use for it.
  const float* importance;
  format::Fault* fault;
  // The position that a fault gives for the first value.
  int64_t origin = 0;
  // One for each stretch, if the weights are blended.
  float* variances = nullptr;

  format::GgmlLayout layout = format::LayoutOf(type);
  int64_t stretch = rule.variance_gain == 0 ? cols : layout.values;

  QUANTD_HD void SetVariance(int64_t index) const {
    float sum = 0;
    for (int64_t i = index * stretch; i < (index + 1) * stretch; i += 32) {
      const auto run = format::LoadAligned<format::Vector<float, 32>>(values + i);
      for (const float x : run.at) sum += x * x;
    }
    variances[index] = Max(rule.variance_gain, 1.0F) * sum / static_cast<float>(stretch);
  }
};

// On a CPU, kLanes is a multiple of the spans in any block. A GPU's thread has one span, of kSpan
// values, and `neighbours` through which it reads the others of its block.
template <int kLanes, int kSpan = 0>
class GgmlTile {
 public:
  // For the spans from `first` on.
  template <class... Neighbours>
  QUANTD_HD GgmlTile(const GgmlProblem& problem, int64_t first, const Neighbours&... neighbours)
      : problem_(problem),
        layout_(problem.layout),
        rule_(problem.rule),
        start_(first * layout_.span),
        lanes_(static_cast<int>(Min<int64_t>(kLanes, (problem.elements - start_) / layout_.span))) {
    Load();
    Weigh();
    FitSpans();
    d_ = search_.scales;
    dmin_ = search_.offsets;
    s_.fill(1);
    t_.fill(1);
    for (int lane = 0; lane < kLanes && layout_.nested(); lane += layout_.spans())
      Nest(lane, neighbours...);
    if (layout_.levels == Levels::kEven) {
      if (layout_.nested() || rule_.refines) Settle<Levels::kEven>();
    } else if (layout_.levels == Levels::kIq4) {
      Settle<Levels::kIq4>();
    } else {
      Settle<Levels::kFp4>();
    }
    Finish();
  }

  QUANTD_HD int blocks() const { return lanes_ / layout_.spans(); }

  // Puts a lane's numbers into a block, as one of its spans.
  QUANTD_HD void Get(int lane, int span, format::GgmlBlock& block) const {
    if (span == 0) {
      block.d = d_[lane];
      block.dmin = dmin_[lane];
    }
    block.scales[span] = static_cast<int>(s_[lane]) + layout_.scale_zero;
    block.scales[layout_.spans() + span] = static_cast<int>(t_[lane]);
    QUANTD_SPAN
    for (int word = 0; word < size() / 4; ++word)
      memcpy(&block.codes[span * size() + 4 * word], &words_[word][lane], 4);
  }

 private:
  using Lanes = typename SpanSearch<kLanes>::Lanes;
  using Weights = GgmlRule::Weights;
  using Fit = GgmlRule::Fit;

  QUANTD_HD int size() const { return kSpan > 0 ? kSpan : layout_.span; }
  QUANTD_HD int least() const { return layout_.least_code() - layout_.zero; }
  QUANTD_HD int most() const { return layout_.top_code() - layout_.zero; }

  // Spare lanes repeat the last span.
  QUANTD_HD int64_t StartOf(int lane) const {
    return start_ + Min(lane, lanes_ - 1) * layout_.span;
  }

  template <class Span>
  QUANTD_HD void Read(const float* from, int lane, Span& to) const {
    QUANTD_SPAN
    for (int i = 0; i < size(); i += 4) {
      const auto four = format::LoadAligned<format::Vector<float, 4>>(from + i);
      for (int j = 0; j < 4; ++j) to[i + j][lane] = four.at[j];
    }
  }

  QUANTD_HD void Load() {
    search_.length = layout_.span;
    for (int lane = 0; lane < kLanes; ++lane)
      Read(problem_.values + StartOf(lane), lane, search_.values);
    peaks_ = search_.Peaks();
    search_.offsets = {};
  }

  QUANTD_HD void Weigh() {
    const Weights kind = rule_.weights;
    if (kind == Weights::kNone) return;
    Lanes lifts = {};
    if (kind == Weights::kBlended || kind == Weights::kImportance) {
      for (int lane = 0; lane < kLanes; ++lane) {
        Read(problem_.importance + StartOf(lane) % problem_.cols, lane, search_.weights);
        if (kind == Weights::kBlended)
          lifts[lane] = problem_.variances[StartOf(lane) / problem_.stretch];
      }
    } else if (kind == Weights::kRaisedMagnitude) {
      QUANTD_SPAN
      for (int i = 0; i < size(); ++i) {
        for (int j = 0; j < kLanes; ++j) lifts[j] += search_.values[i][j] * search_.values[i][j];
      }
      for (float& lift : lifts) lift = sqrtf(lift / 32);
    }
    if (kind == Weights::kImportance) return;
    QUANTD_SPAN
    for (int i = 0; i < size(); ++i) {
      const Lanes& x = search_.values[i];
      Lanes& w = search_.weights[i];
      if (kind == Weights::kBlended) {
        for (int j = 0; j < kLanes; ++j) w[j] *= sqrtf(lifts[j] + x[j] * x[j]);
      } else {
        for (int j = 0; j < kLanes; ++j)
          w[j] = kind == Weights::kSquare ? x[j] * x[j] : lifts[j] + fabsf(x[j]);
      }
    }
  }

  QUANTD_HD void FitSpans() {
    switch (rule_.fit) {
      case Fit::kPeak:
      case Fit::kExtremes:
        if constexpr (kSpan == 0) Divide();
        break;
      case Fit::kExponent:
        for (int j = 0; j < kLanes; ++j) search_.scales[j] = HalfPowerFor(fabsf(peaks_[j]));
        break;
      case Fit::kScale:
        search_.template FitScale<false>(least(), most(), rule_.trials);
        break;
      case Fit::kIq4:
        search_.template FitScale<true>(-127, 113, rule_.trials);
        break;
      case Fit::kPolish:
        search_.FitByPolishing(least(), most());
        break;
      case Fit::kLine:
        search_.FitLine(most(), rule_.trials, rule_.weights != Weights::kMagnitude);
        break;
    }
  }

  // The rules with no search. Q8_0 takes halves away from 0, and the others take them up.
  QUANTD_HD void Divide() {
    const bool bytes = layout_.codes.bits == 8;
    const auto zero = static_cast<float>(layout_.zero);
    const auto top = static_cast<float>(layout_.top_code());
    Lanes lows = {};
    Lanes gains;
    if (rule_.fit == Fit::kExtremes) search_.Extremes(lows, gains);
    for (int j = 0; j < kLanes; ++j) {
      const float even = bytes ? fabsf(peaks_[j]) / 127 : peaks_[j] / -zero;
      search_.scales[j] = rule_.fit == Fit::kExtremes ? (gains[j] - lows[j]) / top : even;
      search_.offsets[j] = -lows[j];
      gains[j] = InverseOrZero(search_.scales[j]);
    }
    const int offset = bytes ? 0 : layout_.zero;
    const int top_code = layout_.top_code();
    const float lift = bytes ? 0x1.fffffep-2F : zero + 0.5F;
    const uint32_t sign = bytes ? format::kSignBit : 0;
    QUANTD_SPAN
    for (int i = 0; i < size(); ++i) {
      for (int j = 0; j < kLanes; ++j) {
        const float y = (search_.values[i][j] - lows[j]) * gains[j];
        const float raised = y + format::BitCast<float>(format::BitCast<uint32_t>(lift) |
                                                        (format::BitCast<uint32_t>(y) & sign));
        // A scale can be too small to invert, but is then stored as 0.
        const int code =
            static_cast<int>(Clamp(raised, -256, 256)) & (fabsf(raised) < 256 ? -1 : 0);
        search_.codes[i][j] = static_cast<float>(Min(code, top_code) - offset);
      }
    }
  }

  // Leaves each lane's codes as they are stored, four to a word, and reports what cannot be stored.
  QUANTD_HD void Finish() {
    const int zero = layout_.zero;
    QUANTD_SPAN
    for (int word = 0; word < size() / 4; ++word) {
      for (int j = 0; j < kLanes; ++j) {
        uint32_t four = 0;
        for (int i = 0; i < 4; ++i)
          four |= static_cast<uint32_t>(static_cast<int>(search_.codes[4 * word + i][j]) + zero)
                  << (8 * i);
        words_[word][j] = four;
      }
    }
    if (layout_.levels == Levels::kFp4) return;
    int unsound = kLanes;
    for (int j = 0; j < kLanes; ++j) {
      // Beyond 2^29 no scale can hold a value, and the searches' sums can overflow.
      const bool sound = (fabsf(d_[j]) < 65520) & (fabsf(dmin_[j]) < 65520) &
                         (fabsf(peaks_[j]) < 0x1p29F) & format::IsFinite(search_.scales[j]);
      unsound = Min(unsound, sound ? kLanes : j);
    }
    if (unsound >= lanes_) return;
    problem_.fault->Report(format::Fault::Kind::kScaleOverflow,
                           problem_.origin + (StartOf(unsound) & -layout_.values));
  }

  // Sets `d_`, `dmin_`, `s_` and `t_` for the block that starts at this lane.
  QUANTD_HD void Nest(int first) {
    for (int side = 0; side < (layout_.has_offsets() ? 2 : 1); ++side) {
      SpanSearch<1> scales;
      scales.length = layout_.spans();
      for (int span = 0; span < scales.size(); ++span) {
        scales.values[span][0] = (side == 0 ? search_.scales : search_.offsets)[first + span];
        scales.weights[span][0] = 0;
      }
      QUANTD_SPAN
      for (int i = 0; i < size(); ++i) {
        for (int span = 0; span < scales.size(); ++span)
          scales.weights[span][0] += search_.weights[i][first + span];
      }
      FitScales(scales, first);
      for (int span = 0; span < scales.size(); ++span) {
        (side == 0 ? d_ : dmin_)[first + span] = scales.scales[0];
        (side == 0 ? s_ : t_)[first + span] = scales.codes[span][0];
      }
    }
  }

  // Even threads fit the block's scales, and odd ones its offsets.
  template <class Neighbours>
  QUANTD_HD void Nest(int /*first*/, const Neighbours& neighbours) {
    const int mine = neighbours.mine();
    float weight = 0;
    QUANTD_SPAN
    for (int i = 0; i < size(); ++i) weight += search_.weights[i][0];
    SpanSearch<1, 256 / kSpan> scales;
    QUANTD_SPAN
    for (int span = 0; span < scales.size(); ++span) {
      const float scale = neighbours(search_.scales[0], span);
      const float offset = neighbours(search_.offsets[0], span);
      scales.values[span][0] = layout_.has_offsets() && mine % 2 != 0 ? offset : scale;
      scales.weights[span][0] = neighbours(weight, span);
    }
    FitScales(scales, 0);
    QUANTD_SPAN
    for (int span = 0; span < scales.size(); ++span) {
      const float s = neighbours(scales.codes[span][0], 0);
      const float t = neighbours(scales.codes[span][0], 1);
      s_[0] = span == mine ? s : s_[0];
      t_[0] = span == mine && layout_.has_offsets() ? t : t_[0];
    }
    d_[0] = neighbours(scales.scales[0], 0);
    if (layout_.has_offsets()) dmin_[0] = neighbours(scales.scales[0], 1);
  }

  template <class Scales>
  QUANTD_HD void FitScales(Scales& scales, int first) {
    const int least = -layout_.scale_zero;
    const int most = layout_.top_scale() + least;
    if (rule_.nest == GgmlRule::Nest::kUnsigned) return scales.FitUnsigned(most);
    if (rule_.nest == GgmlRule::Nest::kSigned)
      return scales.template FitScale<false>(least, most, ScaleTrials());
    float peak = scales.Peaks()[0];
    const auto reach = static_cast<float>(least < 0 ? least : most);
    float gain = 0;
    if (rule_.nest == GgmlRule::Nest::kGreatest) {
      peak = 0;
      for (int i = 0; i < scales.size(); ++i) peak = Max(scales.values[i][0], peak);
      gain = peak > 0 ? reach / peak : 0;
      scales.scales[0] = peak / reach;
    } else if (layout_.levels == Levels::kIq4) {
      scales.scales[0] = peak / reach;
      gain = InverseOrZero(scales.scales[0]);
    } else if (least == -128 ? fabsf(peak) < kNegligible : peak == 0) {
      return ClearBlock(scales, first);
    } else {
      gain = reach / peak;
      scales.scales[0] = 1 / gain;
    }
    for (int i = 0; i < scales.size(); ++i) {
      const float x = scales.values[i][0];
      scales.codes[i][0] = x == 0 ? 0 : GgmlCode(gain * x, least, most);
    }
  }

  // Q3_K then has scales of all zero bits, and Q6_K codes too.
  template <class Scales>
  QUANTD_HD void ClearBlock(Scales& scales, int first) {
    const bool bytes = layout_.scales.bits == 8;
    scales.scales[0] = 0;
    QUANTD_SPAN
    for (int span = 0; span < scales.size(); ++span) {
      scales.codes[span][0] = static_cast<float>(bytes ? 0 : -layout_.scale_zero);
      if (!bytes || first + span >= kLanes) continue;
      QUANTD_SPAN
      for (int i = 0; i < size(); ++i) search_.codes[i][first + span] = static_cast<float>(least());
    }
  }

  template <Levels kLevels>
  QUANTD_HD Snapped Snap(float x, float scale, float inverse, int least, int most) const {
    if constexpr (kLevels == Levels::kIq4) {
      return SnapIq4(inverse * x);
    } else if constexpr (kLevels == Levels::kFp4) {
      const uint32_t code = format::EncodeE2M1(x / scale / 2, true);
      return {format::CodeValue(code), 2 * format::DecodeE2M1(code)};
    } else {
      const float code = GgmlCode(x / scale, least, most);
      return {code, code};
    }
  }

  // Makes the codes again, for the scales as they are stored.
  template <Levels kLevels>
  QUANTD_HD void Settle() {
    if (kLevels == Levels::kEven || (kLevels == Levels::kIq4 && rule_.refines)) {
      for (int j = 0; j < kLanes; ++j) {
        d_[j] = format::RoundTo<format::F16>(d_[j]);
        dmin_[j] = format::RoundTo<format::F16>(dmin_[j]);
      }
    }
    if (rule_.refines) Refine<kLevels>();
    const int lowest = least();
    const int highest = most();
    Lanes inverses;
    for (int j = 0; j < kLanes; ++j) inverses[j] = InverseOrZero(d_[j] * s_[j]);
    QUANTD_SPAN
    for (int i = 0; i < size(); ++i) {
      for (int j = 0; j < kLanes; ++j) {
        const float scale = d_[j] * s_[j];
        const float x = search_.values[i][j] + dmin_[j] * t_[j];
        const float code = Snap<kLevels>(x, scale, inverses[j], lowest, highest).code;
        search_.codes[i][j] = kLevels == Levels::kEven && scale == 0 ? search_.codes[i][j] : code;
      }
    }
  }

  // Tries the neighbours of each span's s and t, or of MXFP4's exponent.
  template <Levels kLevels>
  QUANTD_HD void Refine() {
    constexpr bool kExponent = kLevels == Levels::kFp4;
    if (!kExponent && !layout_.nested()) return;
    const int lowest = least();
    const int highest = most();
    const auto least_s = static_cast<float>(-layout_.scale_zero);
    const auto most_s = static_cast<float>(layout_.top_scale() - layout_.scale_zero);
    const Lanes first_d = d_;
    const Lanes first_s = s_;
    const Lanes first_t = t_;
    Lanes best;
    best.fill(INFINITY);
    for (int turn = 0; turn < (layout_.has_offsets() ? 9 : 3); ++turn) {
      // 0, 1 and -1.
      const int more_s = (turn + 1) % 3 - 1;
      const int more_t = (turn / 3 + 1) % 3 - 1;
      Lanes d = first_d;
      Lanes s = first_s;
      Lanes t = first_t;
      Lanes inverses;
      Lanes errors = {};
      for (int j = 0; j < kLanes; ++j) {
        if constexpr (kExponent) {
          d[j] = Clamp(ldexpf(d[j], more_s), 0x1p-128F, 0x1p124F);
        } else {
          s[j] = Clamp(s[j] + static_cast<float>(more_s), least_s, most_s);
          t[j] = Clamp(t[j] + static_cast<float>(more_t), 0, most_s);
        }
        inverses[j] = InverseOrZero(d[j] * s[j]);
      }
      QUANTD_SPAN
      for (int i = 0; i < size(); ++i) {
        for (int j = 0; j < kLanes; ++j) {
          const float scale = d[j] * s[j];
          const float x = search_.values[i][j] + dmin_[j] * t[j];
          const float miss =
              x - scale * Snap<kLevels>(x, scale, inverses[j], lowest, highest).level;
          errors[j] += search_.weights[i][j] * miss * miss;
        }
      }
      for (int j = 0; j < kLanes; ++j) {
        const bool better = errors[j] < best[j];
        best[j] = better ? errors[j] : best[j];
        d_[j] = better ? d[j] : d_[j];
        s_[j] = better ? s[j] : s_[j];
        t_[j] = better ? t[j] : t_[j];
      }
    }
  }

  const GgmlProblem& problem_;
  const format::GgmlLayout layout_;
  const GgmlRule rule_;
  int64_t start_;
  int lanes_;
  alignas(64) Lanes peaks_;
  // A span's scale is d * s, and its offset dmin * t. Here s has its sign.
  Lanes d_;
  Lanes dmin_;
  Lanes s_;
  Lanes t_;
  std::array<std::array<uint32_t, kLanes>, 8> words_;
  SpanSearch<kLanes, kSpan> search_;
};

}  // namespace quantd::method
