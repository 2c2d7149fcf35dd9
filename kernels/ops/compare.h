// The passes of a CompareTask. Sums are in f64, and in the same order on every backend.
#pragma once

#include "kernels/ops/task.h"

namespace quantd::ops {

struct Deviation {
  double squared_difference;
  double squared_original;
  double largest;
};

// A ForEach body for one run of a stretch.
template <class T>
struct CompareRun {
  static constexpr int64_t kValues = 128;
  // Independent sums, for a CPU's vector units.
  static constexpr int kLanes = 8;

  CompareTask task;
  int64_t runs;
  Deviation* out;

  struct Span {
    int64_t first;
    int64_t count;
  };

  // A run past the end of a short stretch is empty.
  QUANTD_HD Span SpanOf(int64_t step) const {
    const int64_t start = step / runs * task.stretch;
    const int64_t end = format::Min(start + task.stretch, task.count);
    const int64_t first = format::Min(start + step % runs * kValues, end);
    return {first, format::Min(end - first, kValues)};
  }

  QUANTD_HD void operator()(int64_t step) const {
    const Span span = SpanOf(step);
    out[step] = Between(static_cast<const T*>(task.original) + span.first,
                        static_cast<const T*>(task.restored) + span.first, span.count);
  }

  QUANTD_HD static Deviation Between(const T* before, const T* after, int64_t count) {
    double differences[kLanes] = {};
    double originals[kLanes] = {};
    float largest[kLanes] = {};
    const auto add = [&](int64_t i, int lane) {
      const float original = format::Widen(before[i]);
      const float difference = format::Widen(after[i]) - original;
      differences[lane] += double{difference} * difference;
      originals[lane] += double{original} * original;
      largest[lane] = format::Max(largest[lane], fabsf(difference));
    };
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) add(i + lane, lane);
    }
    for (; i < count; ++i) add(i, 0);
    Deviation sum{};
    for (int lane = 0; lane < kLanes; ++lane) {
      sum = {sum.squared_difference + differences[lane], sum.squared_original + originals[lane],
             format::Max<double>(sum.largest, largest[lane])};
    }
    return sum;
  }
};

struct SumRuns {
  const Deviation* deviations;
  int64_t runs;
  int64_t stretch;
  float* errors;

  QUANTD_HD void operator()(int64_t i) const {
    Deviation sum{};
    for (const Deviation* run = deviations + i * runs; run < deviations + (i + 1) * runs; ++run) {
      sum = {sum.squared_difference + run->squared_difference,
             sum.squared_original + run->squared_original, format::Max(sum.largest, run->largest)};
    }
    errors[3 * i] = static_cast<float>(sqrt(sum.squared_difference / static_cast<double>(stretch)));
    errors[3 * i + 1] =
        static_cast<float>(sqrt(sum.squared_original / static_cast<double>(stretch)));
    errors[3 * i + 2] = static_cast<float>(sum.largest);
  }
};

template <class Passes>
void RunCompare(const CompareTask& task, Passes& passes) {
  const int64_t stretches = format::CeilDiv(task.count, task.stretch);
  const int64_t runs = format::CeilDiv(task.stretch, CompareRun<float>::kValues);
  auto* deviations = passes.template Scratch<Deviation>(stretches * runs);
  format::VisitFloat(task.dtype, [&]<class T>(T /*tag*/) {
    passes.ForEach(stretches * runs, CompareRun<T>{task, runs, deviations});
  });
  passes.ForEach(stretches, SumRuns{deviations, runs, task.stretch, task.errors});
}

}  // namespace quantd::ops
