#include "client/convert/gguf/mix.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <re2/re2.h>

namespace quantd::convert {
namespace {

// -1 for a tensor of no layer.
int64_t LayerOf(const GgufTensor& tensor) {
  static const LazyRE2 kLayer = {R"(^blk\.(\d{1,9}))"};
  int layer = -1;
  RE2::PartialMatch(tensor.name, *kLayer, &layer);
  return layer;
}

bool IsEmbedding(const GgufTensor& tensor) {
  return tensor.name == "token_embd.weight" || tensor.name == "per_layer_token_embd.weight";
}

bool MakesValues(const GgufTensor& tensor) {
  static const LazyRE2 kValues = {R"(attn_(v|qkv|kv_b)\.weight)"};
  return RE2::PartialMatch(tensor.name, *kValues);
}

// The first eighth, the last eighth, and every third in between.
bool IsFavoured(int64_t index, int64_t count) {
  return index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2;
}

}  // namespace

Mix Mix::Named(std::string_view name) {
  struct Row {
    const char* name;
    uint32_t number;
    const char* type;
  };
  constexpr std::array<Row, 21> kMixes = {{
      {"Q2_K", 10, "Q2_K"},     {"Q2_K_S", 21, "Q2_K"},   {"Q3_K_S", 11, "Q3_K"},
      {"Q3_K_M", 12, "Q3_K"},   {"Q3_K_L", 13, "Q3_K"},   {"Q4_K_S", 14, "Q4_K"},
      {"Q4_K_M", 15, "Q4_K"},   {"Q5_K_S", 16, "Q5_K"},   {"Q5_K_M", 17, "Q5_K"},
      {"Q6_K", 18, "Q6_K"},     {"Q4_0", 2, "Q4_0"},      {"Q4_1", 3, "Q4_1"},
      {"Q5_0", 8, "Q5_0"},      {"Q5_1", 9, "Q5_1"},      {"Q8_0", 7, "Q8_0"},
      {"IQ4_NL", 25, "IQ4_NL"}, {"IQ4_XS", 30, "IQ4_XS"}, {"MXFP4_MOE", 38, "MXFP4"},
      {"F16", 1, "F16"},        {"BF16", 32, "BF16"},     {"F32", 0, "F32"},
  }};
  const std::string wanted =
      absl::AsciiStrToUpper(absl::StripAsciiWhitespace({name.data(), name.size()}));
  std::string known;
  for (const Row& row : kMixes) {
    // Q4_K and its like stand for their middle mix.
    if (row.name == wanted || row.name == wanted + "_M")
      return {row.name, row.number, GgufType::Named(row.type)};
    absl::StrAppend(&known, known.empty() ? "" : ", ", row.name);
  }
  Reject("'", name, "' is not a mix that quantd has for GGUF files; those are ", known);
}

void SortByLayer(std::vector<GgufTensor>& tensors) {
  std::ranges::sort(tensors, {}, [](const GgufTensor& tensor) {
    return std::pair(LayerOf(tensor), std::string_view(tensor.name));
  });
}

const char* ReasonToLeave(const GgufTensor& tensor) {
  static const LazyRE2 kNotMultiplied = {
      R"(_norm\.weight|^(position_embd|token_types)\.weight$|\.position_embd|attn_rel_b\.weight|\.rel_pos|)"
      R"(ssm_conv1d|shortconv\.conv\.weight|sam\.(pos_embd|neck\.|net_)|\.patch_(embd|merger))"};
  static const LazyRE2 kSmall = {
      R"(altup|laurel|per_layer_model_proj|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight)"};
  if (Rows(tensor.shape) <= 1 || tensor.size() == 0) return "not a matrix";
  if (!absl::EndsWith(tensor.name, "weight") || RE2::PartialMatch(tensor.name, *kNotMultiplied)) {
    return "not a linear layer's weight";
  }
  if (absl::StrContains(tensor.name, "ffn_gate_inp.weight")) return "a router of experts";
  if (!tensor.type.floats() && !tensor.type.quantized)
    return "not of a float type that ggml multiplies";
  return RE2::PartialMatch(tensor.name, *kSmall) ? "a small layer, which llama.cpp leaves too"
                                                 : nullptr;
}

bool SpansVocabulary(const GgufTensor& tensor) {
  return IsEmbedding(tensor) || tensor.name == "output.weight";
}

GgufType Fitted(const GgufType& type, int64_t cols) {
  if (cols % type.values == 0) return type;
  static const std::map<std::string, const char*> kShorter = {
      {"Q2_K", "Q4_0"}, {"Q3_K", "Q4_0"}, {"Q4_K", "Q5_0"},
      {"Q5_K", "Q5_1"}, {"Q6_K", "Q8_0"}, {"IQ4_XS", "IQ4_NL"}};
  return GgufType::Named(cols % 32 == 0 ? kShorter.at(type.name) : "F16");
}

Mixer::Mixer(Mix mix, const Gguf& model, bool has_importance)
    : mix_(std::move(mix)), has_importance_(has_importance) {
  const std::string family = model.metadata.Text("general.architecture").value_or("");
  const auto setting = [&](const char* key) {
    return model.metadata.Integer(absl::StrCat(family, ".", key));
  };
  const int64_t heads = setting("attention.head_count").value_or(0);
  const int64_t key_heads = setting("attention.head_count_kv").value_or(heads);
  layers_ = setting("block_count").value_or(0);
  experts_ = setting("expert_count").value_or(0);
  falcon_ = family == "falcon";
  grouped_ = key_heads > 0 && heads / key_heads >= 4;
  // The sizes to which llama.cpp gives that name.
  const bool eighty = family == "qwen2" || family == "olmo" || family == "deci" ||
                      (family == "llama" && heads != key_heads);
  seventy_billion_ = (eighty && layers_ == 80) || (family == "jais2" && layers_ == 68);
  value_tensors_ = std::ranges::count_if(model.tensors, MakesValues);
  tied_ = std::ranges::count(model.tensors, "output.weight", &GgufTensor::name) == 0;
}

GgufType Mixer::Next(const GgufTensor& tensor) {
  if (!mix_.type.quantized) return mix_.type;
  const auto has = [&](const char* text) { return absl::StrContains(tensor.name, text); };
  const char* name = nullptr;
  if (SpansVocabulary(tensor) && (tied_ || !IsEmbedding(tensor))) {
    name = ForOutput(tensor);
  } else if (Is({"MXFP4_MOE"})) {
    const bool stacked = tensor.shape.size() > 2 && tensor.shape.end()[-3] > 1;
    name = stacked ? nullptr : "Q8_0";
  } else if (MakesValues(tensor)) {
    name = ForValues(values_seen_++);
    const std::string chosen = name != nullptr ? name : mix_.type.name;
    if (seventy_billion_ && (chosen == "Q3_K" || chosen == "Q4_K")) name = "Q5_K";
    if (experts_ == 8) name = "Q8_0";
  } else if (has("attn_k.weight")) {
    name = experts_ == 8 ? "Q8_0" : nullptr;
  } else if (has("attn_output.weight")) {
    name = ForAttentionOutput();
  } else if (has("ffn_down")) {
    // A layer of experts can have several.
    name = ForDown(experts_ > 1 ? LayerOf(tensor) : downs_seen_++);
  }
  return name != nullptr ? GgufType::Named(name) : mix_.type;
}

bool Mixer::Is(std::initializer_list<std::string_view> names) const {
  return std::ranges::count(names, mix_.name) > 0;
}

const char* Mixer::ForOutput(const GgufTensor& tensor) const {
  return falcon_ || Is({"Q8_0", "MXFP4_MOE"}) || Cols(tensor.shape) % mix_.type.values != 0
             ? "Q8_0"
             : "Q6_K";
}

const char* Mixer::ForValues(int64_t index) const {
  if (Is({"Q2_K", "Q2_K_S"}) && grouped_) return "Q4_K";
  if (Is({"Q2_K"})) return "Q3_K";
  if (Is({"Q3_K_M"}) && index >= 2) return "Q4_K";
  if (Is({"Q3_K_M", "Q3_K_L"}) || (Is({"IQ4_NL", "IQ4_XS"}) && grouped_) ||
      (Is({"Q4_K_S"}) && index < 4))
    return "Q5_K";
  return Is({"Q4_K_M", "Q5_K_M"}) && IsFavoured(index, value_tensors_) ? "Q6_K" : nullptr;
}

const char* Mixer::ForDown(int64_t layer) const {
  const bool favoured = IsFavoured(layer, layers_);
  const bool earliest = layer < layers_ / 16;
  if (Is({"Q2_K"})) return "Q3_K";
  if (Is({"Q3_K_L"})) return falcon_ ? "Q4_K" : "Q5_K";
  if (Is({"Q3_K_M"}) && earliest) return "Q5_K";
  if (Is({"Q3_K_M"})) return favoured || !falcon_ ? "Q4_K" : nullptr;
  if (Is({"Q4_K_M", "Q5_K_M"}) && favoured)
    return Is({"Q4_K_M"}) && falcon_ && !earliest ? "Q5_K" : "Q6_K";
  if (layer >= layers_ / 8) return nullptr;
  if (Is({"Q2_K_S"})) return "Q4_K";
  if ((Is({"IQ4_NL", "IQ4_XS"}) && !has_importance_) || (Is({"Q4_K_S"}) && !falcon_)) return "Q5_K";
  if (!has_importance_ || !Is({"Q4_0", "Q5_0"})) return nullptr;
  return Is({"Q4_0"}) ? "Q4_1" : "Q5_1";
}

const char* Mixer::ForAttentionOutput() const {
  if (falcon_) return Is({"Q3_K_L"}) ? "Q4_K" : nullptr;
  if (experts_ == 8)
    return Is({"Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS"}) ? "Q5_K"
                                                                                    : nullptr;
  if (Is({"Q2_K"})) return "Q3_K";
  if (Is({"Q3_K_M"})) return "Q4_K";
  return Is({"Q3_K_L"}) ? "Q5_K" : nullptr;
}

}  // namespace quantd::convert
