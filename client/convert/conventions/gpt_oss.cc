// gpt-oss's experts: MXFP4, with a dimension of its own for each group's 16 bytes.
#include <absl/strings/match.h>

#include "client/convert/conventions/convention.h"

namespace quantd::convert {
namespace {

class GptOssFiles : public Convention {
 public:
  bool Defines(const Scheme& /*scheme*/) const override { return false; }

  std::optional<std::string> Marks(const Inspector& file, const std::string& key) const override {
    std::string name(absl::StripSuffix(key, "_blocks"));
    if (name == key || file.TypeOf(key) != "U8" || !file.Has(name + "_scales")) return std::nullopt;
    return name;
  }

  Recognized Read(const Inspector& file, const std::string& name,
                  const std::string& key) const override {
    const TensorInfo scales = file.Get(name + "_scales").info;
    format::RequireRank(name + "_scales", scales, 2, 3);
    Shape blocks = scales.shape;
    blocks.push_back(16);
    Require(file.Get(key).info.shape == blocks, "'", key, "' must have shape ", ToString(blocks));
    return {.info = {Mxfp4{}, {DType::kBF16, WithCols(scales.shape, Cols(scales.shape) * 32)}},
            .renamed = {{"codes", key}, {"scales", name + "_scales"}},
            .typed = false,
            .transposed = true};
  }

  bool Understands(const Json& section) const override {
    return Member(section, "quant_method") == "mxfp4";
  }
};

}  // namespace

const Convention& GptOssConvention() {
  static const GptOssFiles kConvention;
  return kConvention;
}

}  // namespace quantd::convert
