// Reads types.json, which the build puts into the program.
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <nlohmann/json.hpp>

#include "client/convert/architectures/architecture.h"

extern const char kQuantdModelTypes[];

namespace quantd::convert {
namespace {

using nlohmann::json;

const json& Table() {
  static const json kTable = json::parse(static_cast<const char*>(kQuantdModelTypes));
  return kTable;
}

// From "ROLE FLAG... as=MODULE". Without the last, the module has the name that the key has.
Layer ReadLayer(const std::string& key, const std::string& text) {
  using enum TensorRole;
  static const std::map<std::string, TensorRole> kRoles = {
      {"linear", kLinear},        {"conv1d", kConv1d},       {"expert", kExpert},
      {"experts", kFusedExperts}, {"embedding", kEmbedding}, {"head", kHead},
      {"router", kRouter},        {"tied", kTied},           {"reshaped", kReshaped},
      {"other", kOtherMatrix}};
  const std::vector<std::string> words = absl::StrSplit(text, ' ');
  const auto has = [&](const char* flag) { return std::ranges::count(words, flag) > 0; };
  const bool renamed = absl::StartsWith(words.back(), "as=");
  return {kRoles.at(words[0]),
          true,
          renamed ? words.back().substr(3) : key.substr(0, key.rfind('.')),
          has("bias"),
          has("subclass"),
          has("f32"),
          has("read"),
          has("deep")};
}

std::vector<Regrouping> ReadRegroupings(const json& rules) {
  using enum Regrouping::Share;
  static const std::map<std::string, Regrouping::Share> kShares = {
      {"all", kAll}, {"first", kFirst}, {"second", kSecond}, {"even", kEven}, {"odd", kOdd}};
  std::vector<Regrouping> list;
  for (auto rule = rules.begin(); rule != rules.end(); ++rule) {
    list.push_back(
        {rule->at("from"), rule.key(), kShares.at(rule->at("share")), rule->at("transposed")});
  }
  return list;
}

void ReadMlx(const json& entry, TypeFacts& facts) {
  MlxFacts& mlx = facts.mlx.emplace();
  mlx.tried = entry.value("tried", false);
  mlx.keeps_the_rest = entry.value("keeps_the_rest", false);
  mlx.failure = entry.value("fails", "");
  if (entry.contains("experts")) {
    mlx.experts =
        entry["experts"] == "stacked" ? MlxFacts::Experts::kStacked : MlxFacts::Experts::kSeparate;
  }
  mlx.stacks = ReadRegroupings(entry.value("stacks", json::object()));
  for (const json& key : entry.value("floats", json::array()))
    facts.tensors.at(key).mlx_floats = true;
}

TypeFacts ReadType(const json& entry) {
  TypeFacts facts;
  facts.prefix = entry.value("prefix", "");
  facts.tried = entry.value("tried", false);
  facts.tried_microscaled = entry.value("tried_microscaled", false);
  facts.init_reads_weights = entry.value("init_reads_weights", false);
  facts.cuts = ReadRegroupings(entry.value("cuts", json::object()));
  facts.must_cut = entry.value("must_cut", false);
  facts.failures = entry.value("fails", facts.failures);
  facts.doubts = entry.value("doubts", facts.doubts);
  const json& tensors = entry.at("tensors");
  for (auto tensor = tensors.begin(); tensor != tensors.end(); ++tensor) {
    facts.tensors[tensor.key()] = ReadLayer(tensor.key(), *tensor);
  }
  if (entry.contains("mlx")) ReadMlx(entry["mlx"], facts);
  if (entry.contains("vllm")) {
    auto& groups = facts.vllm_fuses.emplace();
    for (const json& group : entry["vllm"].at("fuses"))
      groups.push_back(absl::StrSplit(group.get<std::string>(), ' '));
    facts.vllm_tried = entry["vllm"].value("tried", false);
  }
  return facts;
}

}  // namespace

Architecture Architecture::Of(const std::string& model_type, int64_t vocab_size) {
  const json& types = Table().at("types");
  if (!types.contains(model_type)) return {model_type, vocab_size};
  return {model_type, vocab_size, std::make_shared<TypeFacts>(ReadType(types[model_type]))};
}

}  // namespace quantd::convert
