#include "client/cli/checkpoint.h"

#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "client/cli/foreign.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

using nlohmann::json;

constexpr const char* kRecordKey = "quantd";
constexpr int kRecordVersion = 1;

template <class Values>
Tensor Constant(DType dtype, Shape shape, const Values& values) {
  const ByteView bytes = AsBytes(values);
  return {{dtype, std::move(shape)}, {bytes.begin(), bytes.end()}};
}

// Each overload changes what its format's library does differently from `name.part`.

void Adjust(const auto& /*scheme*/, const std::string& /*name*/, const Shape& /*shape*/,
            Keys& /*keys*/) {}

void Adjust(const Affine& /*scheme*/, const std::string& name, const Shape& /*shape*/, Keys& keys) {
  keys.parts["scales"] = Sibling(name, "scales");
  keys.parts["biases"] = Sibling(name, "biases");
}

template <format::BlockwiseKind kKind>
void Adjust(const Blockwise<kKind>& scheme, const std::string& name, const Shape& /*shape*/,
            Keys& keys) {
  keys.constants[name + ".quant_map"] = Constant(DType::kF32, {1 << scheme.kBits}, scheme.table());
  if (scheme.nested) {
    keys.constants[name + ".nested_quant_map"] =
        Constant(DType::kF32, {256}, scheme.nested_table());
  }
  if (scheme.kBits == 4) {
    keys.parts.erase("offset");
    keys.quant_state = name + kQuantStateInfix + std::string(scheme.kName);
  }
}

void Adjust(const Int8& /*scheme*/, const std::string& name, const Shape& /*shape*/, Keys& keys) {
  keys.parts["stats"] = Sibling(name, "SCB");
  keys.constants[name + "_format"] = Constant(DType::kU8, {}, std::vector<uint8_t>{0});
}

void Adjust(const Int8Product& /*scheme*/, const std::string& /*name*/, const Shape& /*shape*/,
            Keys& keys) {
  for (auto& [part, key] : keys.parts) key = part == "codes" ? "acc" : part;
}

void Adjust(const Fp8& /*scheme*/, const std::string& name, const Shape& /*shape*/, Keys& keys) {
  keys.parts["scales"] = name + "_scale";
}

void Adjust(const Int4& scheme, const std::string& name, const Shape& shape, Keys& keys) {
  keys.parts = {{"codes", name + "_packed"}, {"scales", name + "_scale"}};
  if (!scheme.symmetric) keys.parts["zeros"] = name + "_zero_point";
  if (scheme.g_idx) keys.parts["g_idx"] = name + "_g_idx";
  keys.constants[name + "_shape"] = Constant(DType::kI64, {2}, shape);
}

template <class S>
  requires std::is_same_v<S, Gptq> || std::is_same_v<S, Awq>
void Adjust(const S& /*scheme*/, const std::string& name, const Shape& /*shape*/, Keys& keys) {
  for (auto& [part, key] : keys.parts) key = Sibling(name, part);
  keys.parts["codes"] = Sibling(name, "qweight");
  keys.parts["zeros"] = Sibling(name, "qzeros");
}

// The shortest digits that give the same f64, laid out as Python lays them out.
std::string PythonRepr(double value) {
  const bool fixed = value == 0 || (value >= 1e-4 && value < 1e16);
  std::array<char, 40> buffer{};
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  const std::string text(buffer.data(),
                         std::to_chars(buffer.begin(), buffer.end(), value, format).ptr);
  return fixed && !absl::StrContains(text, '.') ? text + ".0" : text;
}

Record ParseRecord(const std::string& text) {
  const json parsed = json::parse(text);
  Require(parsed.at("version") == kRecordVersion, "it has version ", parsed.at("version").dump(),
          ", which needs a later quantctl");
  Record record;
  const json& tensors = parsed.at("tensors");
  for (auto entry = tensors.begin(); entry != tensors.end(); ++entry) {
    const QuantizedInfo info{
        format::ParseSpec(entry->at("scheme").get<std::string>()),
        {DTypeNamed(entry->at("dtype").get<std::string>()), entry->at("shape").get<Shape>()}};
    format::Describe(info);
    record.emplace(entry.key(), info);
  }
  return record;
}

// Other libraries keep codes as other types, and bitsandbytes' Triton backend pads its arrays.
absl::StatusOr<ByteView> ReadPart(const SafetensorsFile& file, const std::string& key,
                                  const Part& part, bool may_be_padded) {
  QUANTD_ASSIGN_OR_RETURN(const TensorView stored, file.View(key));
  const auto size = static_cast<int64_t>(stored.data.size());
  if ((stored.info.dtype == part.tensor.dtype || (part.name == "codes" && may_be_padded)) &&
      (size == part.bytes() || (may_be_padded && size > part.bytes()))) {
    return stored.data.first(part.bytes());
  }
  const auto text = [](const TensorInfo& info) {
    return absl::StrCat(std::string(Name(info.dtype)), " ", ToString(info.shape));
  };
  return Invalid("'", key, "' is ", text(stored.info), ", but should be ", text(part.tensor));
}

absl::StatusOr<StoredQuantized> Load(const SafetensorsFile& file, const std::string& name,
                                     Recognized found, const ReadHints& hints) {
  if (hints.dtype) found.info.tensor.dtype = *hints.dtype;
  QUANTD_ASSIGN_OR_RETURN(const Signature signature, Describe(DequantizeOp{found.info}));
  Keys keys = KeysFor(name, found.info);
  for (const auto& [part, key] : found.renamed) keys.parts[part] = key;

  StoredQuantized stored{{found.info, {}}, found.unused, found.caveat, nullptr};
  for (const Part& part : signature.inputs) {
    if (keys.parts.contains(part.name)) {
      QUANTD_ASSIGN_OR_RETURN(
          stored.view.parts[part.name],
          ReadPart(file, keys.parts[part.name], part, !keys.quant_state.empty()));
    } else {
      QUANTD_ASSIGN_OR_RETURN(const float offset, NestedOffset(file, keys.quant_state));
      stored.offset = std::make_shared<float>(offset);
      stored.view.parts[part.name] = AsBytes(std::span(stored.offset.get(), 1));
    }
  }
  for (const auto& [part, key] : keys.parts) {
    stored.keys.push_back(key);
    const StoredTensor* tensor = file.Find(key);
    if (part == "outlier_cols" && tensor != nullptr && !tensor->bytes.empty()) {
      stored.caveat = absl::StrCat(tensor->bytes.size() / 8, " outlier columns are zero");
    }
  }
  for (const auto& constant : keys.constants) stored.keys.push_back(constant.first);
  if (!keys.quant_state.empty()) stored.keys.push_back(keys.quant_state);
  return stored;
}

}  // namespace

std::string Sibling(const std::string& name, const std::string& leaf) {
  if (name != "weight" && !absl::EndsWith(name, ".weight")) return name + "." + leaf;
  return std::string(absl::StripSuffix(name, "weight")) + leaf;
}

Keys KeysFor(const std::string& name, const QuantizedInfo& info) {
  Keys keys;
  for (const Part& part : format::Describe(info).parts) {
    keys.parts[part.name] = part.name == "codes" ? name : name + "." + part.name;
  }
  std::visit([&](const auto& scheme) { Adjust(scheme, name, info.tensor.shape, keys); },
             info.scheme);
  return keys;
}

// Spelled as Python's json.dumps spells it.
std::string QuantState(const QuantizedInfo& info, std::optional<float> offset) {
  const auto* nf4 = std::get_if<Nf4>(&info.scheme);
  std::string state = absl::StrCat(
      R"({"quant_type": ")", std::string(Name(info.scheme)), R"(", "blocksize": )",
      nf4 != nullptr ? nf4->block : std::get<Fp4>(info.scheme).block, R"(, "dtype": ")",
      TorchName(info.tensor.dtype), R"(", "shape": )", ToString(info.tensor.shape));
  if (offset) {
    absl::StrAppend(&state,
                    R"(, "nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": )",
                    PythonRepr(*offset));
  }
  return state + "}";
}

absl::StatusOr<Record> ReadRecord(const SafetensorsFile& file) {
  const auto text = file.metadata.find(kRecordKey);
  try {
    return text == file.metadata.end() ? Record() : ParseRecord(text->second);
  } catch (const std::exception& error) {
    return Invalid(file.path, ": cannot read the metadata entry 'quantd': ", error.what());
  }
}

Metadata WithRecord(Metadata metadata, const Record& record) {
  json tensors;
  for (const auto& [name, info] : record) {
    tensors[name] = {{"scheme", ToString(info.scheme)},
                     {"dtype", Name(info.tensor.dtype)},
                     {"shape", info.tensor.shape}};
  }
  metadata.erase(kRecordKey);
  if (!record.empty()) {
    metadata[kRecordKey] = json{{"version", kRecordVersion}, {"tensors", tensors}}.dump();
  }
  return metadata;
}

absl::StatusOr<QuantizedTensors> FindQuantized(const SafetensorsFile& file,
                                               const ReadHints& hints) {
  QUANTD_ASSIGN_OR_RETURN(const Record record, ReadRecord(file));
  auto recognized = Recognize(file, hints.scheme);
  for (const auto& [name, info] : record) recognized[name] = Recognized{info};
  QuantizedTensors tensors;
  for (const auto& [name, found] : recognized) {
    auto& tensor = tensors[name] = found.ok() ? Load(file, name, *found, hints) : found.status();
    if (!tensor.ok()) tensor = Annotate(tensor.status(), name);
  }
  return tensors;
}

}  // namespace quantd::cli
