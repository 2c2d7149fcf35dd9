#include "client/convert/conventions/convention.h"

#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include "common/status.h"

namespace quantd::convert {

absl::Status Convention::CheckExportable(const Scheme& scheme) const {
  return Invalid(
      "no library loads a model in ", std::string(Name(scheme)),
      GgmlTypeOf(scheme)
          ? " from a directory; quantize a GGUF file, which llama.cpp's convert_hf_to_gguf.py makes"
          : "; use nf4, fp4, int8, affine, int4, fp8, w8, nvfp4, mxfp4 or mxfp8, or convert a "
            "single file");
}

std::span<const Regrouping> Convention::Regroupings(const Architecture& architecture) const {
  if (architecture.facts == nullptr || !architecture.facts->must_cut) return {};
  return architecture.facts->cuts;
}

std::optional<MicroRecipe> MicroRecipeOf(const Scheme& scheme) {
  if (const auto* mxfp4 = std::get_if<Mxfp4>(&scheme)) return mxfp4->recipe;
  if (const auto* mxfp8 = std::get_if<Mxfp8>(&scheme)) return mxfp8->recipe;
  const auto* nvfp4 = std::get_if<Nvfp4>(&scheme);
  return nvfp4 != nullptr ? std::optional(nvfp4->recipe) : std::nullopt;
}

bool IsMicroscaled(const Export& model) {
  return model.FindQuantized([](const ExportedTensor& one) {
    return MicroRecipeOf(*one.scheme).has_value();
  }) != nullptr;
}

Verdict UnlessMicroUntried(const Export& model, Verdict verdict) {
  if (verdict.outcome != Verdict::Outcome::kLoads || model.architecture.facts->tried_microscaled ||
      !IsMicroscaled(model)) {
    return verdict;
  }
  return {verdict.engine, Verdict::Outcome::kUntried,
          "no model of this type has been run in a microscaled format"};
}

Verdict TransformersVerdict(const Export& model) {
  using enum Verdict::Outcome;
  const TypeFacts* facts = model.architecture.facts.get();
  if (facts == nullptr) return {"transformers", kUntried, "the model type is unknown"};
  for (const ExportedTensor& one : model.tensors) {
    if (!one.scheme || (facts->failures.empty() && facts->doubts.empty())) continue;
    for (const std::string& key : {ToString(*one.scheme), std::string(Name(*one.scheme))}) {
      if (facts->failures.contains(key)) return {"transformers", kFails, facts->failures.at(key)};
      if (facts->doubts.contains(key)) return {"transformers", kUntried, facts->doubts.at(key)};
    }
  }
  if (!facts->tried) return {"transformers", kUntried, "no model of this type has been run"};
  if (const auto* odd =
          model.FindQuantized([](const ExportedTensor& one) { return !one.layer.known; })) {
    return {"transformers", kUntried,
            absl::StrCat("its ", model.architecture.model_type, " is not known to have ",
                         odd->module())};
  }
  return UnlessMicroUntried(model, {"transformers"});
}

std::string Sibling(const std::string& name, const std::string& leaf) {
  if (name != "weight" && !absl::EndsWith(name, ".weight")) return name + "." + leaf;
  return std::string(absl::StripSuffix(name, "weight")) + leaf;
}

}  // namespace quantd::convert
