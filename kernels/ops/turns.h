// Work that comes before an operation's pieces, and is too long to do at once. Its turns run one
// after another, and share a workspace.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/ops/operands.h"

namespace quantd::ops {

// The input in which kernels count the position of a bad value.
struct Watched {
  std::string_view input;
  // The element that they count from.
  int64_t first = 0;
  // What Fault::Kind::kNotFinite means there.
  std::string_view not_finite = "is NaN or infinite";
};

// Of an operation that has passed Describe. Most have none.
class Turns {
 public:
  // What the last turn has to tell takes no more.
  static constexpr int64_t kNoteBytes = sizeof(method::GptqFindings);

  Turns() = default;
  Turns(const Operation& operation, const Sizer& sizer);

  int64_t count() const { return gptq_ ? gptq_->plan.count() : 0; }
  int64_t WorkspaceBytes() const { return gptq_ ? gptq_->plan.workspace_bytes() : 0; }
  // How many units of the accumulated operand make a batch.
  int64_t BatchUnits() const { return solve().plan.batches(); }
  // The batch of the accumulated operand that a turn reads. One that reads none may read any other
  // operand, and comes after those that do.
  std::optional<int64_t> BatchOf(int64_t turn) const;
  Watched WatchedBy(int64_t turn) const;
  Task TaskOf(int64_t turn, const Bindings& at, void* note) const;
  std::vector<std::string> Warnings(const uint8_t* note) const;

 private:
  struct Solve {
    QuantizeOp op;
    method::GptqProblem problem;
    method::GptqPlan plan;
  };

  const Solve& solve() const;

  std::optional<Solve> gptq_;
};

}  // namespace quantd::ops
