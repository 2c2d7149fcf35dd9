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
  // GPTQ packs along the inputs, so that its codes have a column for each output. AWQ does not.
  static bool PacksInputs(const Inspector& file, const std::string& name) {
    const int64_t n = file.Matrix(Sibling(name, "scales")).shape[1];
    const int64_t columns = file.Matrix(Sibling(name, "qweight")).shape[1];
    Require(file.Matrix(Sibling(name, "qzeros")).shape[1] * 8 == n &&
                (columns == n || columns * 8 == n),
            "only 4-bit GPTQ and AWQ's gemm packing can be read");
    return columns == n;
  }
};

}  // namespace quantd::convert
