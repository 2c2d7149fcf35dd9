// bitsandbytes: the blockwise formats and LLM.int8, as transformers loads them.
#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include <array>
#include <charconv>

#include "client/convert/conventions/float_modules.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

constexpr const char* kStateInfix = ".quant_state.bitsandbytes__";
// The threshold that transformers uses unless it is told another.
constexpr float kUsualThreshold = 6;

// The shortest digits that give the same f64, laid out as Python lays them out.
std::string PythonRepr(double value) {
  const bool fixed = value == 0 || (value >= 1e-4 && value < 1e16);
  std::array<char, 40> buffer{};
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  const std::string text(buffer.data(),
                         std::to_chars(buffer.begin(), buffer.end(), value, format).ptr);
  return fixed && !absl::StrContains(text, '.') ? text + ".0" : text;
}

// Calls `f(scheme)` if it is one of the blockwise ones.
template <class F>
void IfBlockwise(const Scheme& scheme, const F& f) {
  std::visit(
      [&](const auto& chosen) {
        if constexpr (requires { chosen.codebook; }) f(chosen);
      },
      scheme);
}

Json ParseState(ByteView text) { return ParseJson(std::string(text.begin(), text.end())); }

Recognized ReadFourBit(const Inspector& file, const std::string& name,
                       const std::string& state_key) {
  const ByteView text = file.Get(state_key).data;
  const Json state = ParseState(text);
  const TensorInfo tensor{TorchType(state.at("dtype")).value_or(DType::kU8),
                          state.at("shape").get<Shape>()};
  Require(IsFloat(tensor.dtype), "its quant_state has the dtype ", state.at("dtype").dump());
  Require(state.value("nested_blocksize", 256) == 256, "its nested_blocksize is not 256");
  const auto describe = [&](auto scheme) {
    scheme.block = state.at("blocksize").get<int>();
    scheme.nested = state.contains("nested_offset");
    scheme.codebook = file.Values<float>(name + ".quant_map");
    if (scheme.nested) scheme.nested_codebook = file.Values<float>(name + ".nested_quant_map");
    return Recognized{{scheme, tensor}};
  };
  if (state.at("quant_type") == "nf4") return describe(Nf4{});
  Require(state.at("quant_type") == "fp4", "its quant_type is ", state.at("quant_type").dump());
  return describe(Fp4{});
}

Recognized ReadInt8(const Inspector& file, const std::string& name) {
  const bool row_major = !file.Has(name + "_format") ||
                         file.Values<uint8_t>(name + "_format") == std::vector<uint8_t>{0};
  Require(row_major, "only weight_format 0, row-major, can be read");
  return {.info = {Int8{}, {DType::kF16, file.Get(name).info.shape}}, .typed = false};
}

// transformers takes each entry as the end of a name, as the start of one up to a dot, and as a
// regular expression. Its earlier releases know only plain names, so those are kept where they do.
std::set<std::string> SkipList(const Export& model) {
  const FloatModules floats(model);
  std::set<std::string> list;
  for (const std::string& name : floats.names()) {
    if (!floats.EndsQuantized(name) && !floats.StartsQuantized(name + ".")) {
      list.insert(name);
    } else if (floats.Exists(name)) {
      list.insert(floats.Exactly(name));
    }
  }
  return list;
}

class BitsandbytesFiles : public Convention {
 public:
  bool Defines(const Scheme& scheme) const override {
    return IsAnyOf<Blockwise8, Nf4, Fp4, Int8>(scheme);
  }

  void Rename(const std::string& name, const QuantizedInfo& info, Keys& keys) const override {
    if (IsAnyOf<Int8>(info.scheme)) {
      keys.parts["stats"] = Sibling(name, "SCB");
      keys.constants[name + "_format"] = Constant(DType::kU8, {}, std::vector<uint8_t>{0});
    }
    IfBlockwise(info.scheme, [&](const auto& scheme) {
      keys.constants[name + ".quant_map"] =
          Constant(DType::kF32, {1 << scheme.kBits}, scheme.table());
      if (scheme.nested) {
        keys.constants[name + ".nested_quant_map"] =
            Constant(DType::kF32, {256}, scheme.nested_table());
      }
      if (scheme.kBits == 4) {
        keys.parts.erase("offset");
        keys.state = name + kStateInfix + std::string(scheme.kName);
      }
    });
  }

  // Spelled as Python's json.dumps spells it.
  std::string State(const QuantizedInfo& info, const LooseParts& parts) const override {
    int block = 0;
    IfBlockwise(info.scheme, [&](const auto& scheme) { block = scheme.block; });
    std::string state =
        absl::StrCat(R"({"quant_type": ")", std::string(Name(info.scheme)), R"(", "blocksize": )",
                     block, R"(, "dtype": ")", TorchName(info.tensor.dtype), R"(", "shape": )",
                     ToString(info.tensor.shape));
    if (const auto offset = parts.find("offset"); offset != parts.end()) {
      absl::StrAppend(&state,
                      R"(, "nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": )",
                      PythonRepr(format::LoadAligned<float>(offset->second.data())));
    }
    return state + "}";
  }

  LooseParts ReadState(ByteView state) const override {
    const std::array offset = {ParseState(state).at("nested_offset").get<float>()};
    return {{"offset", Constant(DType::kF32, {1}, offset).data}};
  }

  std::optional<std::string> Marks(const Inspector& file, const std::string& key) const override {
    if (const size_t at = key.rfind(kStateInfix); at != std::string::npos) return key.substr(0, at);
    if (file.TypeOf(key) == "I8" && file.Has(Sibling(key, "SCB"))) return key;
    return std::nullopt;
  }

  Recognized Read(const Inspector& file, const std::string& name,
                  const std::string& key) const override {
    return name == key ? ReadInt8(file, name) : ReadFourBit(file, name, key);
  }

  bool Understands(const Json& section) const override {
    return Member(section, "quant_method") == "bitsandbytes" || section.contains("load_in_8bit");
  }

  absl::Status CheckMixable(const Scheme& a, const Scheme& b) const override {
    if (IsAnyOf<Int8>(a) == IsAnyOf<Int8>(b)) return absl::OkStatus();
    return Invalid("transformers loads a bitsandbytes model in 4 bits or in 8, not in both");
  }

  absl::Status CheckExportable(const Scheme& scheme) const override {
    if (IsAnyOf<Blockwise8>(scheme)) return Convention::CheckExportable(scheme);
    bool own_table = false;
    IfBlockwise(scheme, [&](const auto& chosen) { own_table = !chosen.codebook.empty(); });
    if (!own_table) return absl::OkStatus();
    return Invalid("bitsandbytes' kernels would ignore the codebook, so a model cannot have one");
  }

  const char* ReasonToLeave(const Architecture& /*architecture*/, const Layer& layer,
                            const Scheme& scheme) const override {
    if (layer.role == TensorRole::kExpert)
      return "an expert, which transformers fuses and keeps as floats";
    if (layer.subclass) return "of a class that transformers does not wrap for bitsandbytes";
    if (layer.deep_input && IsAnyOf<Int8>(scheme))
      return "bitsandbytes' int8 takes no input of four dimensions";
    if (layer.keeps_f32) return "a layer that transformers keeps in f32";
    return layer.read_directly ? "the model's code reads these weights as floats" : nullptr;
  }

  // A model's threshold is for its activations, and bitsandbytes narrows int8 weights first.
  QuantizedInfo ForModel(QuantizedInfo info) const override {
    if (!IsAnyOf<Int8>(info.scheme)) return info;
    return {Int8{}, {DType::kF16, info.tensor.shape}};
  }

  void WriteConfig(const Export& model, OrderedJson& config) const override {
    OrderedJson section = {{"quant_method", "bitsandbytes"}};
    if (const auto* int8 = std::get_if<Int8>(&model.scheme)) {
      section.update(
          {{"load_in_4bit", false},
           {"load_in_8bit", true},
           {"llm_int8_threshold", int8->threshold > 0 ? int8->threshold : kUsualThreshold},
           {"llm_int8_has_fp16_weight", false}});
    }
    IfBlockwise(model.scheme, [&](const auto& scheme) {
      section.update({{"load_in_4bit", true},
                      {"load_in_8bit", false},
                      {"bnb_4bit_quant_type", scheme.kName},
                      {"bnb_4bit_use_double_quant", scheme.nested},
                      {"bnb_4bit_compute_dtype", TorchName(model.dtype)},
                      {"bnb_4bit_quant_storage", "uint8"}});
    });
    section["llm_int8_skip_modules"] = SkipList(model);
    config["quantization_config"] = section;
  }

  std::vector<Verdict> Judge(const Export& model) const override {
    return {TransformersVerdict(model),
            {"vLLM", Verdict::Outcome::kFails, "it has no loader of its own for bitsandbytes"}};
  }
};

}  // namespace

const Convention& BitsandbytesConvention() {
  static const BitsandbytesFiles kConvention;
  return kConvention;
}

}  // namespace quantd::convert
