// The work of the method `gptq`, cut into turns, and the memory that those share.
//
// With E the weights' error, it minimizes the sum over rows of E H E^T. The columns are sorted by
// ascending H[k, k], and H = L L^T. From the last column to the first, each is rounded after it has
// taken up the error of those behind it. Further sweeps then move single codes while that helps.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/method/groups.h"
#include "quantd/format/method.h"

namespace quantd::method {

// Activations are summed in batches of this many, so no result depends on how they arrived.
inline constexpr int64_t kBatchTokens = 2048;
// Turns start at multiples of this.
inline constexpr int64_t kGptqBlock = 128;
// The first feeds errors forward, and the others polish.
inline constexpr int64_t kGptqSweeps = 4;

struct GptqProblem {
  GptqProblem(const GptqMethod& method, const QuantizedInfo& info);

  int64_t rows;
  int64_t cols;
  // Columns that share a scale.
  int64_t group;
  // Whether the data is activations, and not a Hessian.
  bool accumulates;
  DType data_dtype;
  // -1 if unknown.
  int64_t tokens;
  bool signed_scales;
  // Of each part, for a format with short blocks. Otherwise 0.
  std::array<int64_t, 3> draft_bytes = {};

  int64_t groups() const { return cols / group; }
  bool few_tokens() const { return tokens >= 0 && tokens < 2 * cols; }
};

// What is wrong with a Hessian that can be used all the same.
struct GptqFindings {
  // Columns whose input is always 0.
  int64_t dead = 0;
  // Set if the input of a live column follows from that of the others.
  int64_t singular = 0;
  // Set if it has no factor, even when damped. Only its diagonal is then used.
  int64_t indefinite = 0;
};

std::vector<std::string> WarningsOf(const GptqProblem& problem, const GptqFindings& findings);

struct GptqTurn {
  enum class Phase : uint8_t {
    // Over rows of the Hessian. Each round of the first takes one batch.
    kAccumulate,
    kCheckHessian,
    // Over rows of the weights.
    kWiden,
    // In one turn.
    kOrder,
    // Over columns, in their new order.
    kPermute,
    // Factors H as it was given, only to see whether it is singular.
    kProbe,
    kFactor,
    // Over rows of the weights.
    kSearch,
    // Over blocks of columns, counted from the last.
    kSweep,
    // Writes the format's parts, after all the turns.
    kStore,
  };

  Phase phase = Phase::kStore;
  int64_t round = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

// Turns are brief, so that a cancel takes effect and other calls get the device in between.
class GptqSchedule {
 public:
  explicit GptqSchedule(const GptqProblem& problem);

  int64_t count() const;
  GptqTurn At(int64_t turn) const;

 private:
  struct Stretch {
    GptqTurn::Phase phase;
    int64_t rounds;
    int64_t length;
    int64_t step;

    int64_t turns_in_round() const;
  };

  // `cost` is in floating-point operations, for each of `length`.
  void Add(GptqTurn::Phase phase, int64_t rounds, int64_t length, int64_t cost);

  std::vector<Stretch> stretches_;
};

struct GptqWorkspace {
  GptqWorkspace(const GptqProblem& problem, format::ScratchArena& arena);

  // [K, K]. Activations are summed into the lower triangle. From there, or from the caller's
  // Hessian, H goes into the upper one, sorted and damped. L then takes the lower and the diagonal.
  float* matrix;
  // The diagonal of that H, and the one for the probe.
  float* diagonal;
  float* undamped;
  // The column at each place of the order.
  int32_t* order;
  // By column: what a unit of error costs once the others have made up for it.
  float* weights;
  // One batch of activations.
  float* batch;
  // First the values, [N, K]. From the first sweep on, their errors, in a backend's own order.
  float* errors;
  // [column, N].
  uint8_t* codes;
  LevelTable levels;
  // What H is multiplied by, so that its diagonal has a mean of 1.
  double* norm;
  GptqFindings* findings;
  // For a format with short blocks: the tensor as `search` quantizes it, whose scales are kept.
  format::Storage draft;
};

// Added to the diagonal of the normalized H.
inline constexpr float kDamping = 0.05F;
// What its other entries are multiplied by. Those are mostly noise if the tokens are few.
float Trust(const GptqProblem& problem);

}  // namespace quantd::method
