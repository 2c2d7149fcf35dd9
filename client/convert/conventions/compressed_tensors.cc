// compressed-tensors: int4 and FP8, as transformers and vLLM load them.
#include <absl/strings/match.h>
#include <absl/strings/strip.h>
#include <re2/re2.h>

#include "client/convert/conventions/groups.h"

namespace quantd::convert {
namespace {

Recognized ReadPacked(const Inspector& file, const std::string& name) {
  const Shape shape = file.Values<int64_t>(name + "_shape");
  Require(shape.size() == 2, "'", name, "_shape' must have 2 entries");
  Elements(shape);
  Require(file.Matrix(name + "_packed").shape[1] == format::CeilDiv(shape[1], 8),
          "only 4-bit codes can be read");
  const TensorInfo scales = file.Matrix(name + "_scale");
  const Int4* hint = file.Hint<Int4>();
  Int4 scheme{.symmetric = !file.Has(name + "_zero_point")};
  Recognized found{{scheme, {scales.dtype, shape}}};
  ReadGroups(file, scheme, hint != nullptr ? hint->group : 0, scales.shape[1], name + "_g_idx",
             found);
  return found;
}

Recognized ReadFloat8(const Inspector& file, const std::string& name) {
  const std::string key = file.Has(name + "_scale") ? name + "_scale" : name + "_scale_inv";
  const TensorInfo scales = file.Get(key).info;
  const TensorInfo tensor{scales.dtype, file.Get(name).info.shape};
  if (Elements(scales.shape) == 1) return {{Fp8{Fp8::Scale::kTensor}, tensor}, {{"scales", key}}};
  for (const Fp8 scheme : {Fp8{Fp8::Scale::kChannel}, Fp8{Fp8::Scale::kBlock}}) {
    if (format::Describe({scheme, tensor}).parts[1].tensor == scales)
      return {{scheme, tensor}, {{"scales", key}}};
  }
  Reject("scales of shape ", ToString(scales.shape), " are not by tensor, row or 128x128 block");
}

Json WeightArguments(const Scheme& scheme) {
  if (const auto* int4 = std::get_if<Int4>(&scheme)) {
    Json weights = {{"num_bits", 4},
                    {"type", "int"},
                    {"symmetric", int4->symmetric},
                    {"strategy", int4->group > 0 ? "group" : "channel"}};
    if (int4->group > 0) weights["group_size"] = int4->group;
    return weights;
  }
  const Fp8::Scale scale = std::get<Fp8>(scheme).scale;
  Json weights = {{"num_bits", 8},
                  {"type", "float"},
                  {"symmetric", true},
                  {"strategy", Names(scale).at(static_cast<size_t>(scale))}};
  if (scale == Fp8::Scale::kBlock) weights["block_structure"] = {128, 128};
  return weights;
}

class CompressedTensorsFiles : public Convention {
 public:
  bool Defines(const Scheme& scheme) const override { return IsAnyOf<Int4, Fp8>(scheme); }

  void Rename(const std::string& name, const QuantizedInfo& info, Keys& keys) const override {
    keys.parts["scales"] = name + "_scale";
    const auto* int4 = std::get_if<Int4>(&info.scheme);
    if (int4 == nullptr) return;
    keys.parts["codes"] = name + "_packed";
    if (!int4->symmetric) keys.parts["zeros"] = name + "_zero_point";
    if (int4->g_idx) keys.parts["g_idx"] = name + "_g_idx";
    keys.constants[name + "_shape"] = Constant(DType::kI64, {2}, info.tensor.shape);
  }

  std::optional<std::string> Marks(const Inspector& file, const std::string& key) const override {
    std::string name(absl::StripSuffix(key, "_packed"));
    if (name != key && file.Has(name + "_scale")) return name;
    const bool scaled = file.Has(key + "_scale") || file.Has(key + "_scale_inv");
    if (file.TypeOf(key) == "F8_E4M3" && scaled) return key;
    return std::nullopt;
  }

  Recognized Read(const Inspector& file, const std::string& name,
                  const std::string& key) const override {
    return name == key ? ReadFloat8(file, name) : ReadPacked(file, name);
  }

  absl::Status CheckExportable(const Scheme& /*scheme*/) const override { return absl::OkStatus(); }

  bool TransposesConv1d() const override { return false; }

  void WriteConfig(const Export& model, Json& config) const override {
    const char* packing = IsAnyOf<Int4>(model.scheme) ? "pack-quantized" : "float-quantized";
    // A loader may put a prefix before the file's names.
    Json ignored = Json::array({"lm_head"});
    for (const std::string& module : model.left)
      ignored.push_back(R"(re:(.*\.)?)" + RE2::QuoteMeta(module) + "$");
    const Json group = {{"targets", {"Linear"}},
                        {"weights", WeightArguments(model.scheme)},
                        {"input_activations", nullptr},
                        {"output_activations", nullptr},
                        {"format", packing}};
    Json section = {{"quant_method", "compressed-tensors"},
                    {"format", packing},
                    {"quantization_status", "compressed"},
                    {"config_groups", {{"group_0", group}}},
                    {"ignore", ignored}};
    // compressed-tensors cannot wrap a Conv1D, but transformers can restore one as it loads.
    if (model.architecture.UsesConv1d()) section["dequantize"] = true;
    config["quantization_config"] = section;
  }
};

}  // namespace

const Convention& CompressedTensorsConvention() {
  static const CompressedTensorsFiles kConvention;
  return kConvention;
}

}  // namespace quantd::convert
