#include "client/convert/containers/json.h"

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include <array>
#include <set>

namespace quantd::convert {
namespace {

constexpr int kMostDepth = 64;
constexpr std::array kConstants = {"-Infinity", "Infinity", "NaN"};

// A string that stands for one of Python's constants. No config has a NUL in its text.
std::string StandIn(const char* constant) { return absl::StrCat(R"("\u0000)", constant, "\""); }

// Replaces the constants, and checks what the parser does not. Its own hook for that is quadratic.
std::string Prepared(absl::string_view text, RepeatedKeys repeated) {
  std::string prepared;
  std::set<std::string> keys;
  absl::string_view last_string;
  int depth = 0;
  while (!text.empty()) {
    size_t length = 1;
    if (text[0] == '"') {
      while (length < text.size() && text[length] != '"') length += text[length] == '\\' ? 2 : 1;
      last_string = text.substr(0, ++length);
    } else if (text[0] == '{' || text[0] == '[') {
      Require(++depth < kMostDepth, "is nested too deeply");
    } else if (text[0] == '}' || text[0] == ']') {
      --depth;
    } else if (text[0] == ':' && depth == 1 && repeated == RepeatedKeys::kRefuse) {
      const auto key = Json::parse(last_string.begin(), last_string.end()).get<std::string>();
      Require(keys.insert(key).second, "names '", key, "' twice");
    }
    const auto* constant = std::ranges::find_if(kConstants, [&](const char* one) {
      return text[0] == one[0] && absl::StartsWith(text, one);
    });
    if (constant != kConstants.end()) {
      prepared += StandIn(*constant);
      length = absl::string_view(*constant).size();
    } else {
      absl::StrAppend(&prepared, text.substr(0, length));
    }
    text.remove_prefix(std::min(length, text.size()));
  }
  return prepared;
}

}  // namespace

Json ParseJson(absl::string_view text, RepeatedKeys repeated) {
  return Json::parse(Prepared(text, repeated));
}

OrderedJson ParseConfig(absl::string_view text) {
  return OrderedJson::parse(Prepared(text, RepeatedKeys::kLastWins));
}

std::string ConfigText(const OrderedJson& config) {
  std::string text = config.dump(2) + "\n";
  for (const char* constant : kConstants)
    absl::StrReplaceAll({{StandIn(constant), constant}}, &text);
  return text;
}

const Json& Member(const Json& object, const std::string& key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

const char* TorchName(DType dtype) {
  if (dtype == DType::kF16) return "float16";
  return dtype == DType::kBF16 ? "bfloat16" : "float32";
}

std::optional<DType> TorchType(const Json& name) {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    if (name == TorchName(dtype)) return dtype;
  }
  return std::nullopt;
}

}  // namespace quantd::convert
