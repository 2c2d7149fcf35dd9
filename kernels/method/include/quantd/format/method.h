// The methods: how Quantize chooses codes. A scheme says only how they are stored, so Dequantize,
// matmuls, handles and files never depend on a method. docs/methods.md describes them.
//
// K is the last dimension of the values. A field that describes a tensor adds an input part of the
// same name. Later releases add fields, at the ends of these structs.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

#include "quantd/format/tensor.h"

namespace quantd {

// The format's own rule, which gives the bytes of the library that defined it.
struct NearestMethod {
  static constexpr std::string_view kName = "nearest";

  // [K]: the mean square of each column's input. Only ggml's types have a rule that takes it.
  std::optional<TensorInfo> importance = {};

  bool operator==(const NearestMethod&) const = default;
  void Fields(auto&& field) { field("importance", importance); }
};

// Searches each group's scale and zero for the least squared error.
struct SearchMethod {
  static constexpr std::string_view kName = "search";

  // [K]: a weight for each column's squared error, such as the mean square of its input.
  std::optional<TensorInfo> importance = {};
  // Whether symmetric int4 may have negative scales. By default it may.
  std::optional<bool> signed_scales = {};

  bool operator==(const SearchMethod&) const = default;
  void Fields(auto&& field) {
    field("importance", importance);
    field("signed_scales", signed_scales);
  }
};

// Chooses the codes for the least error in a layer's output. It takes one of the first two.
struct GptqMethod {
  static constexpr std::string_view kName = "gptq";

  // [..., K]: the layer's inputs X.
  std::optional<TensorInfo> activations = {};
  // [K, K]: any positive multiple of X^T X.
  std::optional<TensorInfo> hessian = {};
  // The rows of that X, if known. The fewer they are, the less the Hessian is trusted.
  std::optional<int64_t> tokens = {};
  // As in SearchMethod.
  std::optional<bool> signed_scales = {};

  bool operator==(const GptqMethod&) const = default;
  void Fields(auto&& field) {
    field("activations", activations);
    field("hessian", hessian);
    field("tokens", tokens);
    field("signed_scales", signed_scales);
  }
};

// Later releases add alternatives, so give a visitor a generic case.
using Method = std::variant<NearestMethod, SearchMethod, GptqMethod>;

inline std::string_view Name(const Method& method) {
  return std::visit([]<class M>(const M& /*unused*/) { return M::kName; }, method);
}

}  // namespace quantd
