// Finds the Level with the least weighted squared error for one group of values.
//
// Each trial rounds the values, and fits a line to those codes by least squares. The best line of
// each lane is made storable, and judged by what a decoder would give.
#pragma once

#include "kernels/method/grids.h"
#include "kernels/method/groups.h"

// Before a loop over a group. A GPU then waits for memory a quarter as often.
#ifdef __CUDA_ARCH__
#define QUANTD_READ_AHEAD _Pragma("unroll 4")
#else
#define QUANTD_READ_AHEAD
#endif

namespace quantd::method {

using Lanes = std::array<float, kLanes>;

struct Group {
  const float* values;
  // From 0 to 1, and not all 0.
  const float* weights;
  int64_t count;
  // From one value to the next.
  int64_t stride = 1;

  QUANTD_HD float operator[](int64_t i) const { return values[i * stride]; }
};

// These two index only by constants, so that a GPU keeps the lanes in registers.
QUANTD_HD int LeastLane(const Lanes& errors) {
  int least = 0;
  float error = errors[0];
  for (int lane = 1; lane < kLanes; ++lane) {
    least = errors[lane] < error ? lane : least;
    error = errors[lane] < error ? errors[lane] : error;
  }
  return least;
}
QUANTD_HD float Pick(const Lanes& lanes, int chosen) {
  float picked = lanes[0];
  for (int lane = 1; lane < kLanes; ++lane) picked = lane == chosen ? lanes[lane] : picked;
  return picked;
}

template <class Grid>
class GroupSearch {
 public:
  QUANTD_HD GroupSearch(const Grid& grid, Group group)
      : grid_(grid), group_(group), range_{group[0], group[0]} {
    for (int64_t i = 1; i < group.count; ++i) {
      range_ = {Min(range_.lo, group[i]), Max(range_.hi, group[i])};
    }
    frame_.centre = grid.has_bias() ? range_.lo / 2 + range_.hi / 2 : 0;
    frame_.unit = Max(Max(range_.hi - frame_.centre, frame_.centre - range_.lo), 0x1p-120F);
    norm_ = 1 / frame_.unit;
    for (int64_t i = 0; i < group.count; ++i) {
      weight_ += group.weights[i];
      mean_ += group.weights[i] * Framed(group[i]);
    }
    mean_ = grid.has_bias() ? mean_ / weight_ : 0;
  }

  // If the grid does not hold the result, it holds none that was tried.
  QUANTD_HD Level Run() { return grid_.has_bias() ? Run<true>() : Run<false>(); }

 private:
  template <bool kBiased>
  QUANTD_HD Level Run() {
    for (int round = 0; round < grid_.rounds(); ++round) RunRound<kBiased>(round);
    // The format's own choice takes the worst lane's place.
    const int worst = LeastLane(gains_);
    Lanes scales;
    Lanes zeros;
    Lanes biases;
    Lanes errors;
    for (int lane = 0; lane < kLanes; ++lane) {
      const Level level =
          lane == worst || gains_[lane] == 0
              ? grid_.Plain(range_)
              : grid_.Fit({slopes_[lane], intercepts_[lane], lowests_[lane]}, frame_);
      scales[lane] = level.scale;
      zeros[lane] = level.zero;
      biases[lane] = level.bias;
    }
    Lanes inverses;
    for (int lane = 0; lane < kLanes; ++lane) {
      inverses[lane] = Level{scales[lane]}.inverse();
      errors[lane] = 0;
    }
    QUANTD_READ_AHEAD
    for (int64_t i = 0; i < group_.count; ++i) {
      const float x = group_[i];
      const float weight = group_.weights[i];
      QUANTD_LANES
      for (int lane = 0; lane < kLanes; ++lane) {
        const Level level{scales[lane], zeros[lane], kBiased ? biases[lane] : 0};
        const float value =
            grid_.template Value<kBiased>(grid_.Code(x, level, inverses[lane]), level);
        const float miss = (x - value) * norm_;
        errors[lane] = fmaf(weight * miss, miss, errors[lane]);
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const bool usable = grid_.Holds({scales[lane], zeros[lane], biases[lane]});
      errors[lane] = usable ? Min(errors[lane], 0x1p127F) : INFINITY;
    }
    const int best = LeastLane(errors);
    return {Pick(scales, best), Pick(zeros, best), Pick(biases, best)};
  }

  QUANTD_HD float Framed(float x) const { return (x - frame_.centre) * norm_; }

  template <bool kBiased>
  QUANTD_HD void RunRound(int round) {
    const Range range{Framed(range_.lo), Framed(range_.hi)};
    Lanes inverses;
    Lanes offsets;
    Lanes lowests;
    QUANTD_LANES
    for (int lane = 0; lane < kLanes; ++lane) {
      const Trial trial = grid_.Try(round, lane, range);
      inverses[lane] = trial.inverse;
      offsets[lane] = trial.offset;
      lowests[lane] = trial.lowest;
    }
    // The weighted sums of q, q^2 and q (y - mean).
    Lanes sums = {};
    Lanes squares = {};
    Lanes products = {};
    QUANTD_READ_AHEAD
    for (int64_t i = 0; i < group_.count; ++i) {
      const float y = Framed(group_[i]);
      const float weight = group_.weights[i];
      QUANTD_LANES
      for (int lane = 0; lane < kLanes; ++lane) {
        const float step = grid_.Step(y, {inverses[lane], offsets[lane], lowests[lane]});
        const float weighted = weight * step;
        if constexpr (kBiased) sums[lane] += weighted;
        squares[lane] = fmaf(weighted, step, squares[lane]);
        products[lane] = fmaf(weighted, y - mean_, products[lane]);
      }
    }
    const float share = grid_.has_bias() ? 1 / weight_ : 0;
    QUANTD_LANES
    for (int lane = 0; lane < kLanes; ++lane) {
      const float mean_step = sums[lane] * share;
      const float spread = squares[lane] - mean_step * sums[lane];
      const float slope = products[lane] / spread;
      // What the line takes off the squared error.
      const float gain = spread > 0x1p-20F * squares[lane] ? slope * products[lane] : 0;
      const bool better = gain > gains_[lane];
      gains_[lane] = better ? gain : gains_[lane];
      slopes_[lane] = better ? slope : slopes_[lane];
      intercepts_[lane] = better ? mean_ - slope * mean_step : intercepts_[lane];
      lowests_[lane] = better ? lowests[lane] : lowests_[lane];
    }
  }

  Grid grid_;
  Group group_;
  Range range_;
  Frame frame_;
  float norm_ = 1;
  float weight_ = 0;
  // Of the framed values, where the line has an intercept.
  float mean_ = 0;
  // Each lane's best line so far.
  Lanes gains_ = {};
  Lanes slopes_ = {};
  Lanes intercepts_ = {};
  Lanes lowests_ = {};
};

// The weight of each value of a tensor, by its place in its row.
struct Weighting {
  // It goes on past `period` for the length of a group.
  const float* weights;
  int64_t period;
  // The place of the first value.
  int64_t first = 0;

  QUANTD_HD const float* From(int64_t element) const {
    return weights + (first + element) % period;
  }
};

// Values as `rows` of `groups`. Only the tensor's last group may be short.
struct Grouping {
  int64_t rows;
  int64_t groups;
  int64_t size;
  int64_t elements;

  QUANTD_HD int64_t count() const { return rows * groups; }
  // In a LevelTable.
  QUANTD_HD int64_t Place(int64_t group) const { return group % groups * rows + group / groups; }
  QUANTD_HD int64_t LengthOf(int64_t group) const { return Min(size, elements - group * size); }
};

QUANTD_HD Level LevelAt(const LevelTable& table, int64_t place) {
  return {table.scales[place], table.zeros[place], table.biases[place]};
}

QUANTD_HD void SetLevel(const LevelTable& table, int64_t place, Level level) {
  table.scales[place] = level.scale;
  table.zeros[place] = level.zero;
  table.biases[place] = level.bias;
}

// A ForEach body, for the groups from `first` on.
template <class Grid>
struct SearchGroups {
  Grid grid;
  const float* values;
  Weighting weighting;
  Grouping grouping;
  LevelTable levels;
  format::Fault* fault;
  int64_t first = 0;

  QUANTD_HD void operator()(int64_t i) const {
    const int64_t group = first + i;
    const int64_t start = group * grouping.size;
    const Level level =
        GroupSearch(grid, {values + start, weighting.From(start), grouping.LengthOf(group)}).Run();
    if (!grid.Holds(level)) fault->Report(format::Fault::Kind::kScaleOverflow, start);
    SetLevel(levels, grouping.Place(group), level);
  }
};

}  // namespace quantd::method
