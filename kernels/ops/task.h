// Tasks: what a backend's kernels run. Each is bound to a device's memory.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "kernels/format/fault.h"
#include "kernels/format/storage.h"
#include "kernels/method/gptq_plan.h"
#include "quantd/format/block.h"

namespace quantd::ops {

// By the format's own rule.
struct QuantizeTask {
  format::Matrix out;
  const void* values = nullptr;
};

struct SearchTask {
  format::Matrix out;
  const void* values = nullptr;
  method::Importance importance = {};
  bool signed_scales = false;
};

// For ggml's types, whose own rule searches too.
struct GgmlTask {
  format::Matrix out;
  const void* values = nullptr;
  method::Importance importance = {};
  // Whether this is the method `search`, and not ggml's rule.
  bool searches = false;
};

struct GptqTask {
  format::Matrix out;
  const void* values = nullptr;
  method::GptqProblem problem;
  method::GptqTurn turn = {};
  // The Hessian, or the activations of the turn's round.
  const void* data = nullptr;
  // As long as the backend's GptqPlan asks for.
  void* workspace = nullptr;
  // If set, they are copied here after the turn.
  method::GptqFindings* findings = nullptr;
};

struct DequantizeTask {
  // Weights whose parts are gone. `in` is the run of their values from `first` on.
  struct Packed {
    format::Matrix weights;
    bool transpose = true;
    const void* bytes = nullptr;
    int64_t first = 0;
  };

  format::Matrix in;
  void* values = nullptr;
  std::optional<Packed> packed = {};
};

// The dense side of a matmul: y[m, n] = sum over k of x[m, k] * w(n, k), plus bias[n].
struct Dense {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  const void* x = nullptr;
  // Only when `x` is i8.
  const float* x_stats = nullptr;
  const void* bias = nullptr;
  void* y = nullptr;
  DType x_dtype = DType::kF32;
  DType bias_dtype = DType::kF32;
  DType y_dtype = DType::kF32;

  QUANTD_HD float Biased(int64_t col, float sum) const {
    return bias == nullptr ? sum : sum + format::LoadAs(bias_dtype, bias, col);
  }
  QUANTD_HD void operator()(int64_t row, int64_t col, float sum) const {
    format::StoreAs(y_dtype, y, row * n + col, Biased(col, sum));
  }
};

struct MatmulTask {
  format::Matrix weights;
  bool transpose = true;
  Dense dense;
  // What a PrepackTask made of the weights, if the backend asked for one.
  const void* packed = nullptr;
  // Whether each row of x is first quantized, as fp8_rows.h says.
  bool fp8_rows = false;
  // Whether `packed` was made for the other value of `transpose`, and the parts are gone.
  bool backward = false;
};

// An int32 cannot overflow within this many products of two int8 values.
inline constexpr int64_t kInt8SafeDepth = (int64_t{1} << 17) - 1;

// Whether a matmul runs in integers. Int8 weights stored as [K, N] are scaled along K, which rules
// that out: they are decoded like any other format's.
inline bool IsInt8Layer(const MatmulTask& task) {
  return task.transpose && std::holds_alternative<Int8>(task.weights.scheme);
}

// Rewrites weights, once, into the layout that a backend's matmul prefers.
struct PrepackTask {
  format::Matrix weights;
  bool transpose = true;
  void* packed = nullptr;
};

// Writes three floats for each stretch of values. See QuantizeOp::measure.
struct CompareTask {
  DType dtype = DType::kF32;
  const void* original = nullptr;
  const void* restored = nullptr;
  int64_t count = 0;
  int64_t stretch = 1;
  float* errors = nullptr;
};

// A resident layer, with weights [N, K].
struct Linear {
  format::Matrix weights;
  const void* bias = nullptr;
  DType bias_dtype = DType::kF32;
  void* packed = nullptr;
};

// The rows that go into one or more layers, and those that come out.
struct RowsThrough {
  int64_t count = 0;
  const void* x = nullptr;
  DType x_dtype = DType::kF32;
  void* y = nullptr;
  DType y_dtype = DType::kF32;
};

// Between the layers of a feed-forward network.
struct ActivateTask {
  Activation activation = Activation::kSilu;
  bool gated = false;
  const void* gate = nullptr;
  const void* up = nullptr;
  int64_t count = 0;
  void* out = nullptr;
  // Of all three. `out` may be one of the others.
  DType dtype = DType::kF32;
};

// Reports a number outside the layer as Fault::Kind::kNotFinite. One outside the range adds
// nothing.
struct ExpertsTask {
  Activation activation = Activation::kSilu;
  ExpertRange range;
  // The first expert's. Each later one's parts and biases lie `stride` bytes further on.
  std::vector<Linear> layers;
  int64_t stride = 0;
  RowsThrough rows;
  // Both are [rows, top_k].
  int64_t top_k = 0;
  const int32_t* numbers = nullptr;
  const float* shares = nullptr;
};

using Task = std::variant<QuantizeTask, DequantizeTask, MatmulTask, PrepackTask, CompareTask,
                          SearchTask, GgmlTask, GptqTask, ActivateTask, ExpertsTask>;

// These run in order, so each may use all of `scratch`.
struct TaskList {
  std::vector<Task> tasks;
  void* scratch = nullptr;
};

// What memory a backend's kernels need. No call reads through a pointer that it is given.
class Sizer {
 public:
  virtual ~Sizer() = default;

  // What the method needs and this machine lacks, or nothing.
  virtual std::string Lacks(const Method& /*method*/) const { return {}; }
  virtual int64_t ScratchBytes(const Task& task) const = 0;
  // What a PrepackTask writes, for matmuls of these weights. 0 if they read the weights as they are
  // stored.
  virtual int64_t PackedBytes(const format::Matrix& weights, bool transpose) const = 0;
  // Whether every task can do with those bytes alone.
  virtual bool PacksWhole(const format::Matrix& /*weights*/, bool /*transpose*/) const {
    return false;
  }
  virtual method::GptqPlan PlanGptq(const method::GptqProblem& problem) const = 0;
};

}  // namespace quantd::ops
