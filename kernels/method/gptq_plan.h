// The work of the method `gptq`, cut into turns.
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
// The first feeds errors forward, and the others polish.
inline constexpr int64_t kGptqSweeps = 3;

struct GptqProblem {
  GptqProblem(const GptqMethod& method, const QuantizedInfo& info);

  Scheme scheme;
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
  // With no tokens, one round clears the sums.
  int64_t Rounds(int64_t batches) const {
    return std::max<int64_t>(format::CeilDiv(tokens, batches * kBatchTokens), 1);
  }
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

// A backend may do a phase's work within a later phase.
struct GptqTurn {
  enum class Phase : uint8_t {
    // Over rows of the Hessian. Each round of the first takes the next activations.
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

// How one backend solves a problem. Turns are brief, so that a cancel takes effect and other calls
// get the device in between.
class GptqPlan {
 public:
  // Each round of kAccumulate takes so many batches.
  GptqPlan(int64_t workspace_bytes, int64_t batches)
      : workspace_bytes_(workspace_bytes), batches_(batches) {}

  // Rounds that go from 0 to `length`, in turns of `step`.
  void Add(GptqTurn::Phase phase, int64_t rounds = 1, int64_t length = 1, int64_t step = 1);

  int64_t workspace_bytes() const { return workspace_bytes_; }
  int64_t batches() const { return batches_; }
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

  int64_t workspace_bytes_;
  int64_t batches_;
  std::vector<Stretch> stretches_;
};

// For a format with short blocks: the tensor as `search` quantizes it, whose scales are kept.
format::Storage DraftOf(const GptqProblem& problem, format::ScratchArena& arena);

// Added to the diagonal of the normalized H.
inline constexpr float kDamping = 0.05F;
// The share of a column's power below which a pivot is the noise of f32 sums.
inline constexpr float kLeastPivot = 3e-5F;
// Up to this, no sum of the activations' squares overflows.
inline constexpr float kMostActivation = 0x1p40F;
// What the Hessian's other entries are multiplied by. Those are mostly noise if the tokens are few.
float Trust(const GptqProblem& problem);

}  // namespace quantd::method
