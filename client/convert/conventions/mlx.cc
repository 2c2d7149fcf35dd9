// MLX: affine and microscaled codes, as mlx-lm loads them.
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

#include "client/convert/conventions/convention.h"

namespace quantd::convert {
namespace {

// The words of codes for each scale tell the modes apart. MLX takes the values' type for bf16.
Recognized ReadMlxMicro(const Shape& codes, const Shape& scales) {
  const int64_t words = Cols(codes) / std::max<int64_t>(Cols(scales), 1);
  const Scheme scheme = words == 2   ? Scheme(Nvfp4{MicroRecipe::kMlx})
                        : words == 4 ? Scheme(Mxfp4{MicroRecipe::kMlx})
                                     : Mxfp8{MicroRecipe::kMlx};
  return {.info = {scheme, {DType::kBF16, WithCols(scales, Cols(scales) * (words == 2 ? 16 : 32))}},
          .typed = false};
}

class MlxFiles : public Convention {
 public:
  bool Defines(const Scheme& scheme) const override {
    return IsAnyOf<Affine>(scheme) || MicroRecipeOf(scheme) == MicroRecipe::kMlx;
  }

  void Rename(const std::string& name, const QuantizedInfo& info, Keys& keys) const override {
    keys.parts["scales"] = Sibling(name, "scales");
    if (IsAnyOf<Affine>(info.scheme)) keys.parts["biases"] = Sibling(name, "biases");
  }

  std::optional<std::string> Marks(const Inspector& file, const std::string& key) const override {
    if (file.TypeOf(key) == "U32" && file.Has(Sibling(key, "scales"))) return key;
    return std::nullopt;
  }

  Recognized Read(const Inspector& file, const std::string& name,
                  const std::string& /*key*/) const override {
    const TensorInfo scales = file.Get(Sibling(name, "scales")).info;
    if (scales.dtype == DType::kU8) return ReadMlxMicro(file.Get(name).info.shape, scales.shape);
    const Affine* hint = file.Hint<Affine>();
    const Json& all = file.Config();
    // A model may give a layer settings of its own.
    const Json& own = Member(all, std::string(absl::StripSuffix(name, ".weight")));
    Json config = Json::object();
    for (const char* key : {"bits", "group_size"}) {
      const Json& settings = own.contains(key) ? own : all;
      if (settings.contains(key)) config[key] = settings[key];
    }
    const Affine scheme =
        hint != nullptr ? *hint : Affine{config.value("bits", 0), config.value("group_size", 0)};
    Require(scheme.bits != 0, "an MLX file does not record its bits and group size; give them as ",
            "--scheme affine:bits=B,group=G");
    format::Check(scheme);
    return {{scheme, {scales.dtype, WithCols(scales.shape, Cols(scales.shape) * scheme.group)}}};
  }

  absl::Status CheckExportable(const Scheme& /*scheme*/) const override { return absl::OkStatus(); }

  // mlx-lm transposes GPT-2's weights as it loads them, unless they have this prefix.
  std::string LoadersName(const Architecture& architecture, const std::string& name,
                          bool quantized) const override {
    if (!architecture.UsesConv1d()) return name;
    return absl::StrCat(quantized ? "model." : "", absl::StripPrefix(name, "transformer."));
  }
  std::string PlainName(const Architecture& architecture, const std::string& name) const override {
    return architecture.UsesConv1d() ? std::string(absl::StripPrefix(name, "model.")) : name;
  }

  const char* Framework() const override { return "mlx"; }

  bool Understands(const Json& section) const override {
    if (section.contains("quant_method") || !section.contains("bits") ||
        !section.contains("group_size"))
      return false;
    RequireSetting(section, "mode", {"affine", "mxfp4", "mxfp8", "nvfp4"});
    return true;
  }

  const char* ReasonToLeave(const Architecture& architecture, const Layer& layer,
                            const Scheme& /*scheme*/) const override {
    if (layer.mlx_floats) return "a layer that mlx-lm drops or rearranges as it loads";
    const MlxFacts* facts = FactsOf(architecture);
    const bool floats = facts != nullptr && facts->experts == MlxFacts::Experts::kFloats;
    return layer.role == TensorRole::kExpert && floats
               ? "an expert, which mlx-lm is not known to take quantized"
               : nullptr;
  }

  std::span<const Regrouping> Regroupings(const Architecture& architecture) const override {
    const MlxFacts* facts = FactsOf(architecture);
    if (facts == nullptr) return {};
    return facts->stacks;
  }
  std::span<const Regrouping> NeededRegroupings(const Architecture& architecture) const override {
    const MlxFacts* facts = FactsOf(architecture);
    if (facts == nullptr || facts->experts != MlxFacts::Experts::kStacked) return {};
    return facts->stacks;
  }
  const char* DoubtOfPlain(const Architecture& architecture) const override {
    const MlxFacts* facts = FactsOf(architecture);
    if (facts != nullptr && facts->keeps_the_rest) return nullptr;
    return "mlx-lm may have renamed or reordered other tensors of this type, so the plain model is "
           "for mlx-lm only";
  }

  void WriteConfig(const Export& model, OrderedJson& config) const override {
    OrderedJson section = Settings(model.scheme);
    // Appended, since to look each one up would take quadratic time.
    auto& members = section.get_ref<OrderedJson::object_t&>();
    for (const ExportedTensor& tensor : model.tensors) {
      if (tensor.scheme && Settings(*tensor.scheme) != Settings(model.scheme)) {
        members.emplace_back(LoadersName(model.architecture, tensor.module(), true),
                             Settings(*tensor.scheme));
      }
    }
    config["quantization_config"] = section;
    config["quantization"] = section;
  }

  std::vector<Verdict> Judge(const Export& model) const override {
    using enum Verdict::Outcome;
    const MlxFacts* facts = FactsOf(model.architecture);
    Verdict mlx{"mlx-lm"};
    if (model.architecture.facts == nullptr) {
      mlx = {"mlx-lm", kUntried, "the model type is unknown"};
    } else if (facts == nullptr || !facts->failure.empty()) {
      mlx = {"mlx-lm", kFails,
             facts == nullptr ? "it has no " + model.architecture.model_type : facts->failure};
    } else if (!facts->tried) {
      mlx = {"mlx-lm", kUntried, "no model of this type has been run"};
    } else if (const auto* odd = model.FindQuantized(
                   [](const ExportedTensor& one) { return !one.layer.known; })) {
      mlx = {"mlx-lm", kUntried, "it is not known to have " + odd->module()};
    }
    return {UnlessMicroUntried(model, mlx),
            {"transformers", kFails, "it does not read MLX's format"},
            {"vLLM", kFails, "it does not read MLX's format"}};
  }

 private:
  static const MlxFacts* FactsOf(const Architecture& architecture) {
    const TypeFacts* facts = architecture.facts.get();
    return facts != nullptr && facts->mlx ? &*facts->mlx : nullptr;
  }

  static OrderedJson Settings(const Scheme& scheme) {
    if (MicroRecipeOf(scheme)) {
      return {{"group_size", IsAnyOf<Nvfp4>(scheme) ? 16 : 32},
              {"bits", IsAnyOf<Mxfp8>(scheme) ? 8 : 4},
              {"mode", Name(scheme)}};
    }
    const auto& affine = std::get<Affine>(scheme);
    return {{"group_size", affine.group}, {"bits", affine.bits}, {"mode", "affine"}};
  }
};

}  // namespace

const Convention& MlxConvention() {
  static const MlxFiles kConvention;
  return kConvention;
}

}  // namespace quantd::convert
