// A handle is the SHA-256 of PreambleOf and then of every stored part. Released handles must
// never change: replicas of different releases have to agree on them.
#pragma once

#include <bit>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/format/fields.h"
#include "kernels/ops/block.h"

namespace quantd::server {

// Writes floats by their bits, so that no two values read the same.
struct FieldPrinter {
  std::string& text;

  template <class T>
  void operator()(std::string_view name, const T& value) const {
    if constexpr (std::is_same_v<T, std::vector<float>>) {
      for (const float entry : value) (*this)(name, entry);
    } else if constexpr (std::is_same_v<T, float>) {
      (*this)(name, std::bit_cast<uint32_t>(value));
    } else if constexpr (std::is_scalar_v<T>) {
      text.append(" ").append(name).append("=").append(std::to_string(static_cast<int64_t>(value)));
    } else if (value.has_value()) {
      (*this)(name, *value);
    }
  }
};

template <class S>
std::string SchemePreamble(const S& scheme) {
  std::string text(S::kName);
  format::VisitStatedFields(scheme, FieldPrinter{text});
  return text;
}

inline std::string HandlePreamble(const WeightsInfo& info) {
  const TensorInfo& tensor = info.quantized.tensor;
  std::string text =
      std::visit([](const auto& scheme) { return SchemePreamble(scheme); }, info.quantized.scheme);
  const FieldPrinter print{text};
  print("dtype", tensor.dtype);
  print("transpose", info.transpose);
  print("bias", info.bias);
  return text + " " + ToString(tensor.shape) + "\n";
}

inline std::string PreambleOf(const ResidentInfo& info) {
  std::string text;
  if (const std::optional<BlockRecipe>& recipe = info.recipe) {
    text = "block";
    const FieldPrinter print{text};
    print("layers", info.layers.size());
    print("activation", recipe->activation);
    if (const std::optional<ExpertRange>& experts = recipe->experts) {
      print("first", experts->first);
      print("count", experts->count);
      print("total", experts->total);
    }
    text += "\n";
  }
  for (const WeightsInfo& layer : info.layers) text += HandlePreamble(layer);
  return text;
}

}  // namespace quantd::server
