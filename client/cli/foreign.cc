#include "client/cli/foreign.h"

#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <bit>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "client/cli/checkpoint.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

using format::CeilDiv;
using nlohmann::json;

json ParseJson(ByteView bytes) { return json::parse(bytes.begin(), bytes.end()); }

// Its methods throw for a tensor that looks like a library's but cannot be read.
class Recognizer {
 public:
  Recognizer(const SafetensorsFile& file, const std::optional<Scheme>& hint)
      : file_(file), hint_(hint) {}

  std::map<std::string, absl::StatusOr<Recognized>> Run() {
    if (Hint<Int8Product>() != nullptr) Try("y", [&] { return Product(); });
    for (const auto& tensor : file_.tensors) Examine(tensor.first, tensor.second.dtype);
    return std::move(found_);
  }

 private:
  void Examine(const std::string& key, const std::string& dtype) {
    const auto without = [&](const char* suffix) {
      return std::string(absl::StripSuffix(key, suffix));
    };
    const size_t state = key.rfind(kQuantStateInfix);
    if (state != std::string::npos) {
      Try(key.substr(0, state), [&] { return Bitsandbytes(key.substr(0, state), key); });
    } else if (absl::EndsWith(key, "_packed") && Has(without("_packed") + "_scale")) {
      Try(without("_packed"), [&] { return CompressedTensors(without("_packed")); });
    } else if (key == "qweight" || absl::EndsWith(key, ".qweight")) {
      Try(without("qweight") + "weight", [&] { return GptqOrAwq(without("qweight")); });
    } else if (dtype == "F8_E4M3" && (Has(key + "_scale") || Has(key + "_scale_inv"))) {
      Try(key, [&] { return Float8(key); });
    } else if (dtype == "I8" && Has(Sibling(key, "SCB"))) {
      Try(key, [&] { return LlmInt8(key); });
    } else if (dtype == "U32" && Has(Sibling(key, "scales"))) {
      Try(key, [&] { return Mlx(key); });
    }
  }

  template <class F>
  void Try(const std::string& name, const F& recognize) {
    try {
      found_[name] = recognize();
    } catch (const std::exception& error) {
      found_[name] = Invalid(error.what());
    }
  }

  Recognized Bitsandbytes(const std::string& name, const std::string& state_key) const {
    const json state = ParseJson(Get(state_key).data);
    TensorInfo tensor{DType::kU8, state.at("shape").get<Shape>()};
    for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
      if (state.at("dtype") == TorchName(dtype)) tensor.dtype = dtype;
    }
    Require(IsFloat(tensor.dtype), "its quant_state has the dtype ", state.at("dtype").dump());
    Require(state.value("nested_blocksize", 256) == 256, "its nested_blocksize is not 256");
    const auto describe = [&](auto scheme) {
      scheme.block = state.at("blocksize").get<int>();
      scheme.nested = state.contains("nested_offset");
      scheme.codebook = Values<float>(name + ".quant_map");
      if (scheme.nested) scheme.nested_codebook = Values<float>(name + ".nested_quant_map");
      return Recognized{{scheme, tensor}};
    };
    if (state.at("quant_type") == "nf4") return describe(Nf4{});
    Require(state.at("quant_type") == "fp4", "its quant_type is ", state.at("quant_type").dump());
    return describe(Fp4{});
  }

  Recognized CompressedTensors(const std::string& name) const {
    const Shape shape = Values<int64_t>(name + "_shape");
    Require(shape.size() == 2, "'", name, "_shape' must have 2 entries");
    Elements(shape);
    Require(Matrix(name + "_packed").shape[1] == CeilDiv(shape[1], 8),
            "only 4-bit codes can be read");
    const TensorInfo scales = Matrix(name + "_scale");
    const Int4* hint = Hint<Int4>();
    Int4 scheme{.symmetric = !Has(name + "_zero_point")};
    Recognized found{{scheme, {scales.dtype, shape}}};
    ReadGroups(scheme, hint != nullptr ? hint->group : 0, scales.shape[1], name + "_g_idx", found);
    return found;
  }

  Recognized GptqOrAwq(const std::string& prefix) const {
    const Shape codes = Matrix(prefix + "qweight").shape;
    const TensorInfo scales = Matrix(prefix + "scales");
    const int64_t n = scales.shape[1];
    const bool is_gptq = codes[1] == n;
    Require(Matrix(prefix + "qzeros").shape[1] * 8 == n && (is_gptq || codes[1] * 8 == n),
            "only 4-bit GPTQ and AWQ's gemm packing can be read");
    const json& config = Config();
    const int group = config.value("group_size", 0);
    if (!is_gptq) {
      const Awq* hint = Hint<Awq>();
      const Awq scheme{Group(hint != nullptr ? hint->group : group, codes[0], scales.shape[0])};
      return {{scheme, {scales.dtype, {n, codes[0]}}}};
    }
    const Gptq* hint = Hint<Gptq>();
    const std::string format = config.value("checkpoint_format", "gptq");
    Require(format == "gptq" || format == "gptq_v2", "checkpoint_format is ", format);
    Gptq scheme{.version = hint != nullptr ? hint->version : (format == "gptq" ? 1 : 2)};
    Recognized found{{scheme, {scales.dtype, {n, codes[0] * 8}}}};
    if (hint == nullptr && config.empty()) {
      found.caveat = "no config beside the file: read as GPTQ v1 (or pass --scheme gptq:version=2)";
    }
    ReadGroups(scheme, hint != nullptr ? hint->group : group, scales.shape[0], prefix + "g_idx",
               found);
    return found;
  }

  // Completes `scheme` and stores it in `found`.
  template <class S>
  void ReadGroups(S scheme, int stated, int64_t groups, const std::string& key,
                  Recognized& found) const {
    const int64_t cols = found.info.tensor.shape[1];
    const std::vector<int32_t> order = Has(key) ? Values<int32_t>(key) : std::vector<int32_t>();
    // compressed-tensors writes -1 where there is no order.
    const bool absent = order.empty() || (std::is_same_v<S, Int4> &&
                                          std::find(order.begin(), order.end(), -1) != order.end());
    if (!absent) stated = static_cast<int>(std::count(order.begin(), order.end(), 0));
    scheme.group = Group(stated, cols, groups);
    // An order that changes nothing would only keep the tensor from the fast kernels.
    const int64_t size = format::Int4Groups(scheme.group, cols).size;
    for (int64_t k = 0; !absent && k < std::ssize(order); ++k) scheme.g_idx |= order[k] != k / size;
    if (!scheme.g_idx) found.unused.push_back(key);
    found.info.scheme = scheme;
  }

  // A size that does not divide K cannot be told from the shapes, so only a power of two is taken
  // on their word.
  static int Group(int stated, int64_t cols, int64_t groups) {
    if (groups == 1) return -1;
    if (stated > 0 && CeilDiv(cols, stated) == groups) return stated;
    Require(groups > 0 && cols % groups == 0 && std::has_single_bit<uint64_t>(cols / groups),
            "cannot tell the group size from ", groups, " groups over ", cols,
            " inputs; give it in --scheme");
    return static_cast<int>(cols / groups);
  }

  Recognized Float8(const std::string& name) const {
    const std::string key = Has(name + "_scale") ? name + "_scale" : name + "_scale_inv";
    const TensorInfo scales = Get(key).info;
    const TensorInfo tensor{scales.dtype, Get(name).info.shape};
    if (Elements(scales.shape) == 1) return {{Fp8{Fp8::Scale::kTensor}, tensor}, {{"scales", key}}};
    for (const Fp8 scheme : {Fp8{Fp8::Scale::kChannel}, Fp8{Fp8::Scale::kBlock}}) {
      if (scheme.Describe(tensor).parts[1].tensor == scales)
        return {{scheme, tensor}, {{"scales", key}}};
    }
    Reject("scales of shape ", ToString(scales.shape), " are not by tensor, row or 128x128 block");
  }

  Recognized LlmInt8(const std::string& name) const {
    const bool row_major =
        !Has(name + "_format") || Values<uint8_t>(name + "_format") == std::vector<uint8_t>{0};
    Require(row_major, "only weight_format 0, row-major, can be read");
    return {{Int8{}, {DType::kF16, Get(name).info.shape}}};
  }

  Recognized Mlx(const std::string& name) const {
    const Affine* hint = Hint<Affine>();
    json config = Config();
    // A model may give a layer settings of its own.
    const json own = config.value(std::string(absl::StripSuffix(name, ".weight")), json());
    if (own.is_object()) config.update(own);
    Require(config.value("mode", "affine") == "affine", "only MLX's affine mode can be read");
    const Affine scheme =
        hint != nullptr ? *hint : Affine{config.value("bits", 0), config.value("group_size", 0)};
    Require(scheme.bits != 0, "an MLX file does not record its bits and group size; give them as ",
            "--scheme affine:bits=B,group=G");
    scheme.Check();
    const TensorInfo scales = Get(Sibling(name, "scales")).info;
    return {{scheme, {scales.dtype, WithCols(scales.shape, Cols(scales.shape) * scheme.group)}}};
  }

  Recognized Product() const {
    Int8Product scheme;
    if (Has("bias")) scheme.bias = Get("bias").info.dtype;
    return {{scheme, {DType::kF16, Get("acc").info.shape}}};
  }

  // The quantization settings that lie beside the file, if any do.
  const json& Config() const {
    if (!config_) config_ = ReadConfig();
    return *config_;
  }

  json ReadConfig() const {
    const std::filesystem::path directory = std::filesystem::path(file_.path).parent_path();
    for (const char* name : {"quantize_config.json", "quant_config.json", "config.json"}) {
      std::ifstream stream(directory / name);
      if (!stream) continue;
      json config = json::parse(stream, nullptr, false);
      Require(config.is_object(), (directory / name).string(), " is not a JSON object");
      if (!absl::StartsWith(name, "config")) return config;
      for (const char* key : {"quantization", "quantization_config"}) {
        if (config[key].is_object()) return config[key];
      }
    }
    return json::object();
  }

  template <class S>
  const S* Hint() const {
    return hint_ ? std::get_if<S>(&*hint_) : nullptr;
  }

  bool Has(const std::string& key) const { return file_.Find(key) != nullptr; }

  TensorView Get(const std::string& key) const {
    const absl::StatusOr<TensorView> view = file_.View(key);
    Require(view.ok(), view.status().message());
    return *view;
  }

  TensorInfo Matrix(const std::string& key) const {
    TensorInfo info = Get(key).info;
    format::RequireRank(key, info, 2, 2);
    return info;
  }

  template <class T>
  std::vector<T> Values(const std::string& key) const {
    const TensorView view = Get(key);
    Require(SizeOf(view.info.dtype) == sizeof(T) &&
                IsFloat(view.info.dtype) == std::is_same_v<T, float>,
            "'", key, "' has the unexpected dtype ", Name(view.info.dtype));
    std::vector<T> values(view.data.size() / sizeof(T));
    std::copy(view.data.begin(), view.data.end(), AsMutableBytes(values).begin());
    return values;
  }

  const SafetensorsFile& file_;
  const std::optional<Scheme>& hint_;
  std::map<std::string, absl::StatusOr<Recognized>> found_;
  mutable std::optional<json> config_;
};

}  // namespace

std::map<std::string, absl::StatusOr<Recognized>> Recognize(const SafetensorsFile& file,
                                                            const std::optional<Scheme>& hint) {
  return Recognizer(file, hint).Run();
}

absl::StatusOr<float> NestedOffset(const SafetensorsFile& file, const std::string& key) {
  QUANTD_ASSIGN_OR_RETURN(const TensorView state, file.View(key));
  try {
    return ParseJson(state.data).at("nested_offset").get<float>();
  } catch (const json::exception& error) {
    return Invalid("'", key, "': ", error.what());
  }
}

const char* TorchName(DType dtype) {
  if (dtype == DType::kF16) return "float16";
  return dtype == DType::kBF16 ? "bfloat16" : "float32";
}

}  // namespace quantd::cli
