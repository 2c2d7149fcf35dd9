#include "client/convert/conventions/vllm.h"

#include <absl/strings/str_cat.h>

namespace quantd::convert {
namespace {

// Why it cannot load one quantized layer, or null.
const char* VllmFault(const Export& model, const ExportedTensor& tensor, const Scheme& scheme) {
  if (tensor.layer.role == TensorRole::kConv1d) return "it takes no quantized Conv1D";
  if (IsAnyOf<Int4>(scheme) || MicroRecipeOf(scheme)) return nullptr;
  const bool blocks = scheme == Scheme(Fp8{Fp8::Scale::kBlock});
  if (blocks && (tensor.shape[0] % 128 != 0 || tensor.shape[1] % 128 != 0)) {
    return "blocks of 128 do not divide a layer's widths";
  }
  if (model.dynamic_activations) return nullptr;
  if (IsAnyOf<W8>(scheme)) return "it takes int8 only with --activations dynamic";
  if (blocks) return "it takes FP8 by block only with --activations dynamic";
  return ExpertsOf(tensor.key).empty() ? nullptr
                                       : "it takes FP8 experts only with --activations dynamic";
}

// By tests/vllm.
bool HasBeenRun(const Scheme& scheme, bool dynamic_activations) {
  if (const auto* int4 = std::get_if<Int4>(&scheme))
    return int4->group == 32 || int4->group == 64 || int4->group == 128;
  return dynamic_activations &&
         (IsAnyOf<W8>(scheme) || scheme == Scheme(Fp8{Fp8::Scale::kChannel}));
}

}  // namespace

Verdict VllmVerdict(const Export& model) {
  using enum Verdict::Outcome;
  const Architecture& architecture = model.architecture;
  std::map<std::string, const ExportedTensor*> fused;
  for (const ExportedTensor& tensor : model.tensors) {
    if (const char* fault = tensor.scheme ? VllmFault(model, tensor, *tensor.scheme) : nullptr) {
      return {"vLLM", kFails, absl::StrCat(fault, " (", tensor.module(), ")")};
    }
    const std::string group = architecture.FusedGroupOf(tensor.key, tensor.layer);
    const ExportedTensor& first = *fused.emplace(group, &tensor).first->second;
    if (!group.empty() && first.scheme != tensor.scheme) {
      return {
          "vLLM", kFails,
          absl::StrCat("it fuses ", first.module(), " and ", tensor.module(), ", which differ")};
    }
  }
  if (architecture.facts == nullptr) return {"vLLM", kUntried, "the model type is unknown"};
  if (!architecture.facts->vllm_fuses)
    return {"vLLM", kUntried, "it has no model of its own for this type"};
  if (!architecture.facts->vllm_tried)
    return {"vLLM", kUntried, "no model of this type has been run"};
  for (const ExportedTensor& tensor : model.tensors) {
    if (tensor.scheme && !HasBeenRun(*tensor.scheme, model.dynamic_activations)) {
      return {"vLLM", kUntried, ToString(*tensor.scheme) + " has not been run like this"};
    }
  }
  return {"vLLM"};
}

}  // namespace quantd::convert
