// Decides what becomes of each tensor of a GGUF file. Nothing is computed until a value is loaded.
#pragma once

#include "client/convert/containers/imatrix.h"
#include "client/convert/gguf/mix.h"
#include "client/convert/selection.h"

namespace quantd::convert {

struct GgufRule {
  std::string pattern;
  GgufType type;

  // From "REGEX=TYPE". Throws FormatError.
  static GgufRule Parse(const std::string& text);
};

struct GgufRecipe {
  Mix mix;
  // The first that matches a tensor counts, in place of the mix.
  std::vector<GgufRule> rules = {};
  Filters filters = {};
  // One that takes no input of its own.
  Method method = {};
  // Gives every tensor the mix's own type.
  bool pure = false;
  // The path of llama-imatrix's file, or empty.
  std::string imatrix = {};
};

struct GgufPlan {
  // The input's tensors, in the output's order; and the same with the types that they will have.
  std::vector<GgufTensor> from;
  std::vector<GgufTensor> to;
  // One for each matrix that is quantized, and for each the number of its tensor.
  std::vector<Job> jobs = {};
  std::vector<size_t> tensor_of = {};
  // Without the biases and norms, which are most of a model's tensors and none of its bulk.
  std::vector<Passed> left = {};
  std::vector<std::string> warnings = {};
  // The jobs point into it.
  std::shared_ptr<const Imatrix> imatrix = nullptr;
};

// The server and the model must outlive the result.
absl::StatusOr<GgufPlan> PlanGguf(const Server& server, const Gguf& model,
                                  const GgufRecipe& recipe);

// A tensor's values, as floats of this type if they are quantized, and otherwise as they are.
Value ValuesOf(const Server& server, const GgufTensor& tensor, DType dtype);

}  // namespace quantd::convert
