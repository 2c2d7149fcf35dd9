// MLX: affine codes, as mlx-lm loads them.
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

#include "client/convert/conventions/convention.h"

namespace quantd::convert {
namespace {

class MlxFiles : public Convention {
 public:
  bool Defines(const Scheme& scheme) const override { return IsAnyOf<Affine>(scheme); }

  void Rename(const std::string& name, const QuantizedInfo& /*info*/, Keys& keys) const override {
    keys.parts["scales"] = Sibling(name, "scales");
    keys.parts["biases"] = Sibling(name, "biases");
  }

  std::optional<std::string> Marks(const Inspector& file, const std::string& key) const override {
    if (file.TypeOf(key) == "U32" && file.Has(Sibling(key, "scales"))) return key;
    return std::nullopt;
  }

  Recognized Read(const Inspector& file, const std::string& name,
                  const std::string& /*key*/) const override {
    const Affine* hint = file.Hint<Affine>();
    Json config = file.Config();
    // A model may give a layer settings of its own.
    const Json own = config.value(std::string(absl::StripSuffix(name, ".weight")), Json());
    if (own.is_object()) config.update(own);
    Require(config.value("mode", "affine") == "affine", "only MLX's affine mode can be read");
    const Affine scheme =
        hint != nullptr ? *hint : Affine{config.value("bits", 0), config.value("group_size", 0)};
    Require(scheme.bits != 0, "an MLX file does not record its bits and group size; give them as ",
            "--scheme affine:bits=B,group=G");
    format::Check(scheme);
    const TensorInfo scales = file.Get(Sibling(name, "scales")).info;
    return {{scheme, {scales.dtype, WithCols(scales.shape, Cols(scales.shape) * scheme.group)}}};
  }

  absl::Status CheckExportable(const Scheme& /*scheme*/) const override { return absl::OkStatus(); }

  // mlx-lm transposes GPT-2's weights as it loads them, unless they have this prefix.
  std::string LoadersName(const Architecture& architecture,
                          const std::string& name) const override {
    if (!architecture.UsesConv1d()) return name;
    return absl::StrCat("model.", absl::StripPrefix(name, "transformer."));
  }
  std::string PlainName(const Architecture& architecture, const std::string& name) const override {
    return architecture.UsesConv1d() ? std::string(absl::StripPrefix(name, "model.")) : name;
  }

  const char* Framework() const override { return "mlx"; }

  void WriteConfig(const Export& model, Json& config) const override {
    const auto& affine = std::get<Affine>(model.scheme);
    const Json section = {{"group_size", affine.group}, {"bits", affine.bits}, {"mode", "affine"}};
    config["quantization_config"] = section;
    config["quantization"] = section;
  }
};

}  // namespace

const Convention& MlxConvention() {
  static const MlxFiles kConvention;
  return kConvention;
}

}  // namespace quantd::convert
