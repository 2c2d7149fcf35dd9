// compressed-tensors: int4, FP8, int8 and the microscaled formats, as transformers and vLLM load
// them. Other libraries' FP8 files and ModelOpt's NVFP4 differ little, and are read here too.
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <re2/re2.h>

#include "client/convert/conventions/float_modules.h"
#include "client/convert/conventions/groups.h"
#include "client/convert/conventions/vllm.h"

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
  const auto as = [&](Fp8::Scale scale) {
    return Recognized{.info = {Fp8{scale}, tensor},
                      .renamed = {{"scales", key}},
                      .typed = scales.dtype != DType::kF32};
  };
  if (Elements(scales.shape) == 1) return as(Fp8::Scale::kTensor);
  // ModelOpt leaves the last dimension out.
  if (WithCols(tensor.shape, 1) == scales.shape || scales.shape == Shape{Rows(tensor.shape)})
    return as(Fp8::Scale::kChannel);
  if (format::Describe({Fp8{Fp8::Scale::kBlock}, tensor}).parts[1].tensor == scales)
    return as(Fp8::Scale::kBlock);
  Reject("scales of shape ", ToString(scales.shape), " are not by tensor, row or 128x128 block");
}

Recognized ReadW8(const Inspector& file, const std::string& name) {
  const TensorView scales = file.Get(name + "_scale");
  const TensorInfo tensor{scales.info.dtype, file.Get(name).info.shape};
  Recognized found{.info = {W8{}, tensor}, .typed = tensor.dtype != DType::kF32};
  if (file.Has(name + "_zero_point")) {
    const ByteView zeros = file.Get(name + "_zero_point").data;
    Require(std::ranges::count(zeros, 0) == std::ssize(zeros), "only symmetric int8 can be read");
    found.unused.push_back(name + "_zero_point");
  }
  if (Elements(scales.info.shape) == 1) {
    Require(Elements(tensor.shape) > 0, "it is empty");
    auto& each = found.made["scales"];
    for (int64_t row = 0; row < Rows(tensor.shape); ++row)
      each.insert(each.end(), scales.data.begin(), scales.data.end());
  }
  return found;
}

// `key` has the codes. The values' type is not recorded, and compressed-tensors takes it for bf16.
Recognized ReadMicro(const Inspector& file, const std::string& name, const std::string& key) {
  const TensorInfo codes = file.Get(key).info;
  const bool bytes = codes.dtype == DType::kF8E4M3;
  Scheme scheme = bytes ? Scheme(Mxfp8{}) : Mxfp4{};
  if (file.TypeOf(name + "_scale") == "F8_E4M3") {
    scheme = Nvfp4{name == key ? MicroRecipe::kModelOpt : MicroRecipe::kCompressedTensors};
  }
  return {
      .info = {scheme, {DType::kBF16, WithCols(codes.shape, Cols(codes.shape) * (bytes ? 1 : 2))}},
      .typed = false};
}

void RequireReadable(const Json& section) {
  const std::vector<Json> formats = {
      "pack-quantized",       "float-quantized",      "int-quantized",
      "naive-quantized",      "mixed-precision",      "dense",
      "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"};
  RequireSetting(section, "format", formats);
  RequireSetting(Member(section, "sparsity_config"), "format", {"dense"});
  const Json& transforms = Member(section, "transform_config");
  Require(Member(transforms, "config_groups").empty(),
          "the config's transform_config rotates the weights, and a plain model cannot undo that");
  for (const Json& group : Member(section, "config_groups")) {
    RequireSetting(group, "format", formats);
    const Json& weights = Member(group, "weights");
    RequireSetting(weights, "num_bits", {4, 8});
    RequireSetting(weights, "strategy", {"tensor", "channel", "group", "block", "tensor_group"});
    RequireSetting(weights, "block_structure", {Json::array({128, 128}), "128x128"});
  }
}

const char* FormatOf(const Scheme& scheme) {
  if (IsAnyOf<Int4>(scheme)) return "pack-quantized";
  if (IsAnyOf<Nvfp4>(scheme)) return "nvfp4-pack-quantized";
  if (IsAnyOf<Mxfp4>(scheme)) return "mxfp4-pack-quantized";
  if (IsAnyOf<Mxfp8>(scheme)) return "mxfp8-quantized";
  return IsAnyOf<Fp8>(scheme) ? "float-quantized" : "int-quantized";
}

OrderedJson Arguments(const Scheme& scheme, const char* strategy) {
  const auto* int4 = std::get_if<Int4>(&scheme);
  return {{"num_bits", IsAnyOf<Int4, Mxfp4, Nvfp4>(scheme) ? 4 : 8},
          {"type", IsAnyOf<Int4, W8>(scheme) ? "int" : "float"},
          {"symmetric", int4 == nullptr || int4->symmetric},
          {"strategy", strategy}};
}

OrderedJson WeightArguments(const Scheme& scheme) {
  OrderedJson weights = Arguments(scheme, "channel");
  if (const auto* int4 = std::get_if<Int4>(&scheme); int4 != nullptr && int4->group > 0) {
    weights.update({{"strategy", "group"}, {"group_size", int4->group}});
  } else if (const auto* fp8 = std::get_if<Fp8>(&scheme)) {
    weights["strategy"] = Names(fp8->scale).at(static_cast<size_t>(fp8->scale));
    if (fp8->scale == Fp8::Scale::kBlock) weights["block_structure"] = {128, 128};
  } else if (IsAnyOf<Nvfp4>(scheme)) {
    weights.update(
        {{"strategy", "tensor_group"}, {"group_size", 16}, {"scale_dtype", "torch.float8_e4m3fn"}});
  } else if (IsAnyOf<Mxfp4, Mxfp8>(scheme)) {
    weights.update({{"strategy", "group"}, {"group_size", 32}, {"scale_dtype", "torch.uint8"}});
  }
  return weights;
}

// vLLM's kernels pair each kind of weights' scale with one kind for the activations.
OrderedJson ActivationArguments(const Scheme& scheme) {
  OrderedJson activations = Arguments(scheme, "token");
  if (scheme == Scheme(Fp8{Fp8::Scale::kTensor})) activations["strategy"] = "tensor";
  if (scheme == Scheme(Fp8{Fp8::Scale::kBlock}))
    activations.update({{"strategy", "group"}, {"group_size", 128}});
  activations["dynamic"] = true;
  return activations;
}

std::string AnywhereBelow(const std::string& module) {
  return absl::StrCat(R"(re:(.*\.)?)", RE2::QuoteMeta(module), R"((\..*)?$)");
}

// The default scheme's group comes first, since transformers gives it to what no other names.
OrderedJson Groups(const Export& model) {
  std::vector<std::pair<Scheme, std::set<std::string>>> groups = {{model.scheme, {"Linear"}}};
  for (const ExportedTensor& tensor : model.tensors) {
    if (!tensor.scheme || *tensor.scheme == model.scheme) continue;
    auto group = std::ranges::find(groups, *tensor.scheme, &decltype(groups)::value_type::first);
    if (group == groups.end()) group = groups.insert(group, {*tensor.scheme, {}});
    const std::string& own = tensor.layer.module;
    const std::string experts = ExpertsOf(tensor.key);
    if (tensor.layer.role == TensorRole::kExpert && !experts.empty()) {
      group->second.insert(AnywhereBelow(experts));
    } else {
      const TypeFacts* facts = model.architecture.facts.get();
      group->second.insert(
          {tensor.module(), own, facts != nullptr ? facts->prefix + "." + own : own});
    }
  }
  OrderedJson all;
  for (const auto& [scheme, targets] : groups) {
    const bool dynamic = model.dynamic_activations && IsAnyOf<Fp8, W8>(scheme);
    all[absl::StrCat("group_", all.size())] = {
        {"targets", targets},
        {"weights", WeightArguments(scheme)},
        {"input_activations", dynamic ? ActivationArguments(scheme) : OrderedJson()},
        {"output_activations", nullptr},
        {"format", FormatOf(scheme)}};
  }
  return all;
}

OrderedJson Ignored(const Export& model) {
  const FloatModules floats(model);
  OrderedJson list = OrderedJson::array({"lm_head"});
  for (const std::string& name : floats.names()) {
    // A loader may put a prefix before the file's names.
    if (!floats.EndsQuantized("." + name)) {
      list.push_back(R"(re:(.*\.)?)" + RE2::QuoteMeta(name) + "$");
    } else if (floats.Exists(name)) {
      list.push_back("re:" + floats.Exactly(name));
    }
  }
  for (const std::string& experts : floats.experts()) list.push_back(AnywhereBelow(experts));
  // vLLM turns a plain name of the file into its own.
  for (const ExportedTensor& tensor : model.tensors) {
    const Layer& layer = tensor.layer;
    const bool plain = layer.role != TensorRole::kEmbedding && layer.role != TensorRole::kExpert &&
                       tensor.shape.size() == 2;
    if (!tensor.scheme && layer.known && plain && tensor.module() != "lm_head")
      list.push_back(tensor.module());
  }
  return list;
}

// Whether transformers can take the weights only by restoring them as it loads.
bool NeedsRestoring(const Export& model) {
  if (model.architecture.UsesConv1d()) return true;
  const TypeFacts* facts = model.architecture.facts.get();
  return facts != nullptr && model.FindQuantized([&](const ExportedTensor& one) {
    const Layer& layer = one.layer;
    return layer.role == TensorRole::kConv1d || layer.subclass || layer.keeps_f32 ||
           layer.read_directly || (facts->init_reads_weights && !IsAnyOf<Fp8>(*one.scheme));
  }) != nullptr;
}

// Why transformers cannot load it, or empty.
std::string TransformersFault(const Export& model) {
  std::set<std::string> dense;
  std::set<std::string> experts;
  bool float_experts = false;
  for (const ExportedTensor& tensor : model.tensors) {
    const bool joined = tensor.layer.role == TensorRole::kExpert && tensor.layer.known;
    float_experts |= joined && !tensor.scheme;
    if (!tensor.scheme) continue;
    (joined ? experts : dense).insert(ToString(*tensor.scheme));
    if (!joined) continue;
    const auto* int4 = std::get_if<Int4>(&*tensor.scheme);
    if (int4 != nullptr && !int4->symmetric) return "it drops the zero points of experts";
    if (IsAnyOf<Nvfp4>(*tensor.scheme)) return "it drops the global scales of experts";
    if (IsAnyOf<W8>(*tensor.scheme)) return "it takes no experts in int8";
    if (IsAnyOf<Mxfp8>(*tensor.scheme)) return "it takes no experts in MXFP8";
    if (*tensor.scheme == Scheme(Fp8{Fp8::Scale::kBlock}))
      return "it takes no experts with scales by block";
  }
  if (experts.size() > 1) return "it takes all experts in one scheme";
  const Scheme for_experts = experts.empty() ? model.scheme : format::ParseSpec(*experts.begin());
  if (float_experts && !IsAnyOf<Fp8>(for_experts)) {
    return absl::StrCat("beside ", std::string(Name(for_experts)),
                        " it loses experts that are left as floats");
  }
  dense.erase(ToString(model.scheme));
  if (!dense.empty() && NeedsRestoring(model))
    return "it restores this type's weights as it loads them, and then knows only one scheme";
  return "";
}

class CompressedTensorsFiles : public Convention {
 public:
  bool Defines(const Scheme& scheme) const override {
    const std::optional<MicroRecipe> recipe = MicroRecipeOf(scheme);
    return IsAnyOf<Int4, Fp8, W8>(scheme) || recipe == MicroRecipe::kCompressedTensors ||
           recipe == MicroRecipe::kModelOpt;
  }

  void Rename(const std::string& name, const QuantizedInfo& info, Keys& keys) const override {
    keys.parts["scales"] = name + "_scale";
    const bool modelopt = MicroRecipeOf(info.scheme) == MicroRecipe::kModelOpt;
    if (IsAnyOf<Nvfp4>(info.scheme))
      keys.parts["global_scale"] = name + (modelopt ? "_scale_2" : "_global_scale");
    if (IsAnyOf<Int4, Mxfp4, Nvfp4>(info.scheme) && !modelopt)
      keys.parts["codes"] = name + "_packed";
    const auto* int4 = std::get_if<Int4>(&info.scheme);
    if (int4 == nullptr) return;
    if (!int4->symmetric) keys.parts["zeros"] = name + "_zero_point";
    if (int4->g_idx) keys.parts["g_idx"] = name + "_g_idx";
    keys.constants[name + "_shape"] = Constant(DType::kI64, {2}, info.tensor.shape);
  }

  std::optional<std::string> Marks(const Inspector& file, const std::string& key) const override {
    std::string name(absl::StripSuffix(key, "_packed"));
    const std::string& type = file.TypeOf(key);
    if (file.Has(name + "_scale") && (name != key || type == "I8" || type == "F8_E4M3"))
      return name;
    if (type == "F8_E4M3" && file.Has(key + "_scale_inv")) return key;
    if (type == "U8" && file.Has(key + "_scale") && file.Has(key + "_scale_2")) return key;
    return std::nullopt;
  }

  Recognized Read(const Inspector& file, const std::string& name,
                  const std::string& key) const override {
    if (file.TypeOf(key) == "U8" ||
        (file.Has(name + "_scale") && file.TypeOf(name + "_scale") == "U8")) {
      return ReadMicro(file, name, key);
    }
    if (name != key) return ReadPacked(file, name);
    return file.TypeOf(key) == "I8" ? ReadW8(file, name) : ReadFloat8(file, name);
  }

  bool Understands(const Json& section) const override {
    const Json& method = Member(section, "quant_method");
    if (method == "compressed-tensors" || method == "compressed_tensors") {
      RequireReadable(section);
    } else if (method == "fp8" || method == "fbgemm_fp8") {
      RequireSetting(section, "weight_block_size", {Json::array({128, 128})});
      RequireSetting(section, "fmt", {"e4m3"});
    } else if (section.contains("quant_algo")) {
      RequireSetting(section, "quant_algo", {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4"});
    } else {
      return false;
    }
    return true;
  }

  absl::Status CheckExportable(const Scheme& /*scheme*/) const override { return absl::OkStatus(); }
  bool ServesVllm() const override { return true; }
  bool TransposesConv1d() const override { return false; }

  std::span<const Regrouping> UsefulRegroupings(const Architecture& architecture) const override {
    if (architecture.facts == nullptr) return {};
    return architecture.facts->cuts;
  }

  void WriteConfig(const Export& model, OrderedJson& config) const override {
    const bool mixed = model.FindQuantized([&](const ExportedTensor& one) {
      return one.scheme->index() != model.scheme.index();
    }) != nullptr;
    OrderedJson section = {{"quant_method", "compressed-tensors"},
                           {"format", mixed ? "mixed-precision" : FormatOf(model.scheme)},
                           {"quantization_status", "compressed"},
                           {"config_groups", Groups(model)},
                           {"ignore", Ignored(model)}};
    if (NeedsRestoring(model)) section["dequantize"] = true;
    config["quantization_config"] = section;
    // The library decodes these to bf16, so a model of another type would fail when it is run.
    if (NeedsRestoring(model) || !IsMicroscaled(model)) return;
    config["dtype"] = "bfloat16";
    if (config.contains("torch_dtype")) config["torch_dtype"] = "bfloat16";
  }

  std::vector<Verdict> Judge(const Export& model) const override {
    const std::string fault = TransformersFault(model);
    return {fault.empty() ? TransformersVerdict(model)
                          : Verdict{"transformers", Verdict::Outcome::kFails, fault},
            VllmVerdict(model)};
  }
};

}  // namespace

const Convention& CompressedTensorsConvention() {
  static const CompressedTensorsFiles kConvention;
  return kConvention;
}

}  // namespace quantd::convert
