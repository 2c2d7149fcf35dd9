#include "client/convert/architectures/architecture.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <algorithm>

namespace quantd::convert {

std::string Templated::Fill(const std::string& other) const {
  std::string key;
  size_t next = 0;
  for (const char c : other)
    key += c == '#' && next < numbers.size() ? numbers[next++] : std::string(1, c);
  return key;
}

Templated Architecture::Parse(const std::string& key) const {
  Templated parsed;
  if (facts != nullptr && absl::StartsWith(key, facts->prefix + "."))
    parsed.lead = facts->prefix + ".";
  std::vector<std::string> parts = absl::StrSplit(key.substr(parsed.lead.size()), '.');
  for (std::string& part : parts) {
    if (part.empty() || !std::ranges::all_of(part, absl::ascii_isdigit)) continue;
    parsed.numbers.emplace_back(1, '#').swap(part);
  }
  parsed.pattern = absl::StrJoin(parts, ".");
  return parsed;
}

Layer Architecture::LayerOf(const std::string& key, const Shape& shape) const {
  const Templated parsed = Parse(key);
  if (facts != nullptr) {
    const auto found = facts->tensors.find(parsed.pattern);
    if (found != facts->tensors.end() &&
        shape.size() == (found->second.role == TensorRole::kFusedExperts ? 3 : 2)) {
      Layer layer = found->second;
      layer.module = parsed.Fill(layer.module);
      return layer;
    }
  }
  return {GuessRole(*this, key, shape), false,
          std::string(absl::StripSuffix(key.substr(parsed.lead.size()), ".weight"))};
}

std::string Architecture::FusedGroupOf(const std::string& key, const Layer& layer) const {
  if (facts == nullptr || !facts->vllm_fuses || !layer.multiplies()) return "";
  if (std::string experts = ExpertsOf(key); !experts.empty()) return experts;
  const std::string module(absl::StripSuffix(key, ".weight"));
  const size_t leaf = module.rfind('.') + 1;
  for (const std::set<std::string>& group : *facts->vllm_fuses) {
    if (group.contains(module.substr(leaf)))
      return absl::StrCat(module.substr(0, leaf), absl::StrJoin(group, "+"));
  }
  return "";
}

std::string ExpertsOf(const std::string& key) {
  constexpr absl::string_view kExperts = ".experts";
  const size_t at = key.find(absl::StrCat(kExperts, "."));
  return at == std::string::npos ? "" : key.substr(0, at + kExperts.size());
}

}  // namespace quantd::convert
