// What GPTQ's and AWQ's files share: qweight, qzeros and scales.
#pragma once

#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include "client/convert/conventions/groups.h"

namespace quantd::convert {

class QweightFiles : public Convention {
 public:
  void Rename(const std::string& name, const QuantizedInfo& /*info*/, Keys& keys) const override {
    for (auto& [part, key] : keys.parts) key = Sibling(name, part);
    keys.parts["codes"] = Sibling(name, "qweight");
    keys.parts["zeros"] = Sibling(name, "qzeros");
  }

  std::optional<std::string> Marks(const Inspector& /*file*/,
                                   const std::string& key) const override {
    if (key != "qweight" && !absl::EndsWith(key, ".qweight")) return std::nullopt;
    return std::string(absl::StripSuffix(key, "qweight")) + "weight";
  }

 protected:
  // The width of a code, from the zero points.
  static int64_t BitsOf(const Inspector& file, const std::string& name) {
    const int64_t outputs = file.Matrix(Sibling(name, "scales")).shape[1];
    const int64_t words = file.Matrix(Sibling(name, "qzeros")).shape[1];
    return outputs > 0 && words * 32 % outputs == 0 ? words * 32 / outputs : 0;
  }

  // auto-round writes either packing, and says which.
  static std::string PackingOf(const Json& section) {
    const Json& packing =
        Member(section, section.contains("packing_format") ? "packing_format" : "backend");
    const bool auto_round = absl::StrContains(Member(section, "quant_method").dump(), "auto-round");
    return auto_round && packing.is_string() ? packing.get<std::string>() : "";
  }
};

}  // namespace quantd::convert
