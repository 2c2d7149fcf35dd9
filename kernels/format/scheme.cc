#include "quantd/format/scheme.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <map>
#include <set>

#include "kernels/format/fields.h"

namespace quantd {
namespace {

// Each type that a scheme's field can have is written by Print and read by Parse. An empty text
// stands for a field that is not set.

template <class Number>
  requires std::is_same_v<Number, int> || std::is_same_v<Number, float>
std::string Print(Number value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value).ptr};
}
std::string Print(bool value) { return value ? "true" : "false"; }
std::string Print(DType value) { return std::string(Name(value)); }
template <class Enum>
  requires std::is_enum_v<Enum>
std::string Print(Enum value) {
  return Names(value).at(static_cast<size_t>(value));
}
template <class T>
std::string Print(const std::optional<T>& value) {
  return value ? Print(*value) : "";
}
std::string Print(const std::vector<float>& values) {
  std::string text;
  for (const float value : values) text.append(text.empty() ? 0 : 1, ';').append(Print(value));
  return text;
}

std::vector<std::string_view> Split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    if (end > 0) pieces.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return pieces;
}

void Append(std::string& list, std::string_view item) {
  if (!list.empty()) list += ", ";
  list += item;
}

template <class Number>
  requires std::is_same_v<Number, int> || std::is_same_v<Number, float>
void Parse(std::string_view text, Number& value) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  Require(error == std::errc() && end == text.end(), "'", text, "' is not ",
          std::is_same_v<Number, int> ? "a 32-bit integer" : "a number");
}
void Parse(std::string_view text, bool& value) {
  value = text == "true" || text == "1";
  Require(value || text == "false" || text == "0", "'", text, "' is not true or false");
}
void Parse(std::string_view text, DType& value) { value = DTypeNamed(text); }
template <class Enum>
  requires std::is_enum_v<Enum>
void Parse(std::string_view text, Enum& value) {
  const auto names = Names(value);
  std::string known;
  for (size_t i = 0; i < names.size(); ++i) {
    if (text == names.at(i)) {
      value = static_cast<Enum>(i);
      return;
    }
    Append(known, names.at(i));
  }
  Reject("'", text, "' is not one of ", known);
}
template <class T>
void Parse(std::string_view text, std::optional<T>& value) {
  Parse(text, value.emplace());
}
void Parse(std::string_view text, std::vector<float>& values) {
  for (const std::string_view piece : Split(text, ';')) Parse(piece, values.emplace_back());
}

template <class S>
void SetField(S& scheme, std::string_view key, std::string_view text) {
  std::string known;
  bool found = false;
  scheme.Fields([&](std::string_view name, auto& value) {
    Append(known, name);
    if (name != key) return;
    found = true;
    try {
      Parse(text, value);
    } catch (const FormatError& error) {
      Reject(S::kName, ": ", key, ": ", error.what());
    }
  });
  Require(found, S::kName, " has no parameter '", key, "'; it takes ",
          known.empty() ? "none" : known);
}

// Drops case, and white space other than between two words.
std::string Normalize(std::string_view spec) {
  std::string text;
  bool gap = false;
  for (const unsigned char c : spec) {
    if (std::isspace(c) != 0) {
      gap = !text.empty() && std::isalnum(static_cast<unsigned char>(text.back())) != 0;
      continue;
    }
    if (gap && std::isalnum(c) != 0) text += ' ';
    gap = false;
    text += static_cast<char>(std::tolower(c));
  }
  return text;
}

// No lambda: that would be constexpr, and GCC 12 takes exponential time to evaluate it.
template <size_t... kIndex>
std::vector<Scheme> Defaults(std::index_sequence<kIndex...> /*all*/) {
  return {Scheme(std::in_place_index<kIndex>)...};
}

Scheme SchemeNamed(std::string_view name) {
  std::string known;
  for (const Scheme& scheme : format::AllSchemes()) {
    if (Name(scheme) == name) return scheme;
    Append(known, Name(scheme));
  }
  Reject("unknown scheme '", name, "'; the schemes are ", known);
}

}  // namespace

std::string_view Name(const Scheme& scheme) {
  return std::visit([]<class S>(const S& /*unused*/) { return S::kName; }, scheme);
}

std::string ToString(const Scheme& scheme) {
  std::string spec(Name(scheme));
  char separator = ':';
  const auto print = [&](std::string_view name, const auto& value) {
    const std::string text = Print(value);
    if (text.empty()) return;
    spec.append(1, std::exchange(separator, ',')).append(name).append("=").append(text);
  };
  std::visit([&](const auto& chosen) { format::VisitStatedFields(chosen, print); }, scheme);
  return spec;
}

std::optional<GgmlType> GgmlTypeOf(const Scheme& scheme) {
  const auto* mxfp4 = std::get_if<Mxfp4>(&scheme);
  if (mxfp4 != nullptr && mxfp4->recipe != MicroRecipe::kGgml) return std::nullopt;
  const auto* found = std::ranges::find(kGgmlTypes, Name(scheme), &GgmlTypeInfo::name);
  return found == kGgmlTypes.end() ? std::nullopt : std::optional(found->type);
}

Scheme SchemeOf(GgmlType type) {
  return type == GgmlType::kMxfp4 ? Mxfp4{MicroRecipe::kGgml} : SchemeNamed(Name(type));
}

namespace format {

const std::vector<Scheme>& AllSchemes() {
  static const std::vector<Scheme> kAll =
      Defaults(std::make_index_sequence<std::variant_size_v<Scheme>>());
  return kAll;
}

Scheme ParseSpec(std::string_view spec) {
  const std::string normalized = Normalize(spec);
  const std::string_view text = normalized;
  const size_t colon = std::min(text.find(':'), text.size());
  Scheme scheme = SchemeNamed(text.substr(0, colon));
  std::set<std::string_view> seen;
  for (const std::string_view item : Split(text.substr(std::min(colon + 1, text.size())), ',')) {
    const size_t equals = item.find('=');
    Require(equals != std::string_view::npos, Name(scheme), ": expected name=value, not '", item,
            "'");
    const std::string_view key = item.substr(0, equals);
    Require(seen.insert(key).second, Name(scheme), ": ", key, " is given twice");
    std::visit([&](auto& chosen) { SetField(chosen, key, item.substr(equals + 1)); }, scheme);
  }
  Check(scheme);
  return scheme;
}

bool AlwaysStated(std::string_view scheme, std::string_view field) {
  // The first release's fields. This list is closed.
  static const std::map<std::string_view, std::set<std::string_view>> kFields = [] {
    const std::set<std::string_view> blockwise = {"block", "nested", "codebook", "nested_codebook",
                                                  "offset"};
    return decltype(kFields){{"affine", {"bits", "group", "recipe"}},
                             {"rowwise", {"bits", "layout"}},
                             {"uint4", {"order"}},
                             {"blockwise8", blockwise},
                             {"nf4", blockwise},
                             {"fp4", blockwise},
                             {"int8", {"threshold"}},
                             {"int8_product", {"bias"}},
                             {"fp8", {"scale"}},
                             {"int4", {"group", "symmetric", "g_idx"}},
                             {"gptq", {"group", "version", "g_idx"}},
                             {"awq", {"group"}}};
  }();
  const auto fields = kFields.find(scheme);
  return fields != kFields.end() && fields->second.contains(field);
}

}  // namespace format
}  // namespace quantd
