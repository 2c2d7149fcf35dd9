#include "client/cli/loaders.h"

#include <absl/strings/match.h>
#include <absl/strings/strip.h>
#include <re2/re2.h>

#include <nlohmann/json.hpp>
#include <set>

#include "client/cli/foreign.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

using Json = nlohmann::ordered_json;

// The threshold that transformers uses unless it is told another.
constexpr float kUsualThreshold = 6;

// A head that is tied to the embedding is in no file, so its name must be known.
const std::set<std::string>& Heads() {
  static const std::set<std::string> kHeads = {"lm_head",
                                               "embed_out",
                                               "proj_out",
                                               "output_projection",
                                               "cls.predictions.decoder",
                                               "lm_head.decoder",
                                               "vocab_projector",
                                               "classifier",
                                               "qa_outputs",
                                               "score"};
  return kHeads;
}

bool UsesConv1d(const ModelConfig& config) {
  const std::string& type = config.model_type;
  return type == "gpt2" || type == "openai-gpt" || type == "imagegpt" ||
         type == "decision_transformer";
}

bool IsConv1d(const ModelConfig& config, const std::string& name) {
  static const RE2 kLayer(R"(\.(c_attn|q_attn|c_proj|c_fc)\.weight$)");
  return UsesConv1d(config) && RE2::PartialMatch(name, kLayer);
}

std::string ModuleOf(const std::string& name) {
  return std::string(absl::StripSuffix(name, ".weight"));
}

template <class S>
Json FourBit(const S& scheme, DType dtype) {
  return {{"load_in_4bit", true},
          {"load_in_8bit", false},
          {"bnb_4bit_quant_type", S::kName},
          {"bnb_4bit_use_double_quant", scheme.nested},
          {"bnb_4bit_compute_dtype", TorchName(dtype)},
          {"bnb_4bit_quant_storage", "uint8"}};
}

Json BitsandbytesSection(const Scheme& scheme, DType dtype, const std::set<std::string>& left) {
  Json section = {{"quant_method", "bitsandbytes"}};
  if (const auto* int8 = std::get_if<Int8>(&scheme)) {
    section.update({{"load_in_4bit", false},
                    {"load_in_8bit", true},
                    {"llm_int8_threshold", int8->threshold > 0 ? int8->threshold : kUsualThreshold},
                    {"llm_int8_has_fp16_weight", false}});
  } else if (const auto* nf4 = std::get_if<Nf4>(&scheme)) {
    section.update(FourBit(*nf4, dtype));
  } else {
    section.update(FourBit(std::get<Fp4>(scheme), dtype));
  }
  section["llm_int8_skip_modules"] = left;
  return section;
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

Json CompressedSection(const ModelConfig& config, const Scheme& scheme,
                       const std::set<std::string>& left) {
  const char* packing = std::holds_alternative<Int4>(scheme) ? "pack-quantized" : "float-quantized";
  // A loader may put a prefix before the file's names.
  Json ignored = Json::array({"lm_head"});
  for (const std::string& module : left)
    ignored.push_back(R"(re:(.*\.)?)" + RE2::QuoteMeta(module) + "$");
  const Json group = {{"targets", {"Linear"}},
                      {"weights", WeightArguments(scheme)},
                      {"input_activations", nullptr},
                      {"output_activations", nullptr},
                      {"format", packing}};
  Json section = {{"quant_method", "compressed-tensors"},
                  {"format", packing},
                  {"quantization_status", "compressed"},
                  {"config_groups", {{"group_0", group}}},
                  {"ignore", ignored}};
  // compressed-tensors cannot wrap a Conv1D, but transformers can restore one as it loads.
  if (UsesConv1d(config)) section["dequantize"] = true;
  return section;
}

}  // namespace

Loader LoaderFor(const Scheme& scheme) {
  const std::string_view name = Name(scheme);
  if (name == "nf4" || name == "fp4" || name == "int8") return Loader::kBitsandbytes;
  if (name == "int4" || name == "fp8") return Loader::kCompressedTensors;
  return name == "affine" ? Loader::kMlx : Loader::kNone;
}

absl::Status CheckExportable(const Scheme& scheme) {
  if (LoaderFor(scheme) == Loader::kNone) {
    return Invalid("no library loads a model in ", std::string(Name(scheme)),
                   "; use nf4, fp4, int8, affine, int4 or fp8, or convert a single file");
  }
  const auto own_table = [](const auto& chosen) {
    if constexpr (requires { chosen.codebook; }) return !chosen.codebook.empty();
    return false;
  };
  if (!std::visit(own_table, scheme)) return absl::OkStatus();
  return Invalid("bitsandbytes' kernels would ignore the codebook, so a model cannot have one");
}

const char* ReasonToLeave(const ModelConfig& config, Loader loader, const std::string& name,
                          const Shape& shape) {
  static const RE2 kEmbedding(R"((?i)emb|(^|\.)(wte|wpe|shared|w|relative_attention_bias)$)");
  static const RE2 kRouter(R"((^|\.)(gate|shared_expert_gate|router(\..*)?)$)");
  const bool expert =
      absl::StrContains(name, "experts.") && !absl::StrContains(name, "shared_experts.");
  if (shape.size() == 3 && expert)
    return "fused expert weights, which this loader takes only as floats";
  if (shape.size() != 2) return nullptr;
  if (!absl::EndsWith(name, ".weight")) return "not a linear layer's weight";
  const std::string module = ModuleOf(name);
  if (std::ranges::any_of(Heads(), [&](const std::string& head) {
        return module == head || absl::EndsWith(module, "." + head);
      })) {
    return "an output head";
  }
  if (RE2::PartialMatch(module, kEmbedding)) return "an embedding";
  // A layer inside a numbered block is neither, whatever its size.
  static const RE2 kInBlock(R"(\.\d+\.)");
  if (shape[0] == config.vocab_size && !RE2::PartialMatch(name, kInBlock)) {
    return "as long as the vocabulary: an embedding or a head";
  }
  if (RE2::PartialMatch(module, kRouter)) return "a router of experts";
  if (expert && loader == Loader::kBitsandbytes)
    return "an expert, which transformers fuses and keeps as floats";
  return nullptr;
}

bool Transposes(const ModelConfig& config, Loader loader, const std::string& name) {
  return loader != Loader::kCompressedTensors && IsConv1d(config, name);
}

// mlx-lm transposes GPT-2's weights as it loads them, unless they have this prefix.
std::string LoadersName(const ModelConfig& config, Loader loader, const std::string& name) {
  if (loader != Loader::kMlx || !UsesConv1d(config)) return name;
  return absl::StrCat("model.", absl::StripPrefix(name, "transformer."));
}

std::string PlainName(const ModelConfig& config, Loader loader, const std::string& name) {
  if (loader != Loader::kMlx || !UsesConv1d(config)) return name;
  return std::string(absl::StripPrefix(name, "model."));
}

std::string QuantizedConfig(const ModelConfig& config, const Scheme& scheme, DType dtype,
                            const std::vector<std::string>& left) {
  std::set<std::string> modules = Heads();
  for (const std::string& name : left) modules.insert(ModuleOf(name));
  Json object = Json::parse(config.text);
  Json& section = object["quantization_config"];
  if (const auto* affine = std::get_if<Affine>(&scheme)) {
    section = {{"group_size", affine->group}, {"bits", affine->bits}, {"mode", "affine"}};
    object["quantization"] = Json(section);
  } else if (LoaderFor(scheme) == Loader::kBitsandbytes) {
    section = BitsandbytesSection(scheme, config.dtype.value_or(dtype), modules);
  } else {
    section = CompressedSection(config, scheme, modules);
  }
  return object.dump(2) + "\n";
}

std::string PlainConfig(const ModelConfig& config) {
  Json object = Json::parse(config.text);
  for (const char* key : {"quantization_config", "quantization", "compression_config"})
    object.erase(key);
  return object.dump(2) + "\n";
}

}  // namespace quantd::cli
