#include "kernels/method/inputs.h"

#include <array>

#include "kernels/method/groups.h"

namespace quantd::method {
namespace {

template <class... Schemes>
bool IsOneOf(const Scheme& scheme) {
  return (std::holds_alternative<Schemes>(scheme) || ...);
}

void RequireShape(const Part& input, const Shape& expected, const TensorInfo& values) {
  Require(input.tensor.shape == expected, input.name, ": shape ", ToString(input.tensor.shape),
          " must be ", ToString(expected), ", for values of shape ", ToString(values.shape));
}

void CheckGptq(const GptqMethod& gptq, const Shape& shape) {
  const int64_t cols = Cols(shape);
  Require(Elements(shape) > 0, "gptq: the values have shape ", ToString(shape),
          ", and so are empty");
  Require(gptq.activations.has_value() != gptq.hessian.has_value(),
          "gptq: give either activations or their hessian");
  Require(!gptq.tokens || gptq.hessian, "gptq: tokens goes with a hessian");
  Require(gptq.tokens.value_or(1) > 0, "gptq: tokens=", gptq.tokens.value_or(1),
          " must be positive");
  Require(cols <= kMostGptqCols, "gptq: the values have ", cols, " columns; the limit is ",
          kMostGptqCols);
}

}  // namespace

std::span<const Method> AllMethods() {
  static const std::array<Method, std::variant_size_v<Method>> kAll = {
      NearestMethod(), SearchMethod(), GptqMethod()};
  return kAll;
}

std::optional<Part> InputOf(const Method& method) {
  std::optional<Part> input;
  const auto look = [&]<class T>(std::string_view name, const T& value) {
    if constexpr (std::is_same_v<T, std::optional<TensorInfo>>) {
      if (value) input = Part{std::string(name), *value};
    }
  };
  std::visit([&](auto chosen) { chosen.Fields(look); }, method);
  return input;
}

void CheckScheme(const Method& method, const Scheme& scheme) {
  if (std::holds_alternative<SearchMethod>(method)) {
    Require(HasShortBlocks(scheme) || IsOneOf<Int4, Affine, Nf4, Fp4, Fp8>(scheme),
            "the method search is for int4, affine, nf4, fp4, fp8, and the microscaled and GGUF "
            "types, not ",
            Name(scheme));
  } else if (std::holds_alternative<GptqMethod>(method)) {
    Require(HasShortBlocks(scheme) || IsOneOf<Int4, Affine>(scheme),
            "the method gptq is for int4, affine, and the microscaled and GGUF types, not ",
            Name(scheme));
  } else {
    Require(method == Method() || GgmlTypeOf(scheme),
            "importance is for the method search, since the rule of ", Name(scheme), " takes none");
  }
}

void Check(const Method& method, const QuantizedInfo& info) {
  CheckScheme(method, info.scheme);
  const int64_t cols = Cols(info.tensor.shape);
  const auto* gptq = std::get_if<GptqMethod>(&method);
  if (gptq != nullptr) CheckGptq(*gptq, info.tensor.shape);
  const std::optional<Part> input = InputOf(method);
  if (!input) return;
  format::RequireFloat(input->name, input->tensor);
  format::RequireRank(input->name, input->tensor, 1, kMaxRank);
  const Shape expected = gptq == nullptr ? Shape{cols}
                         : gptq->hessian ? Shape{cols, cols}
                                         : WithCols(input->tensor.shape, cols);
  RequireShape(*input, expected, info.tensor);
}

void CheckImportance(DType dtype, int64_t offset, std::span<const uint8_t> bytes) {
  const int64_t size = SizeOf(dtype);
  for (int64_t i = 0; i < std::ssize(bytes) / size; ++i) {
    const float weight = format::LoadAs(dtype, bytes.data(), i);
    Require(format::IsFinite(weight) && weight >= 0, "importance[", offset / size + i, "] is ",
            weight, "; it must be finite and not negative");
  }
}

}  // namespace quantd::method
