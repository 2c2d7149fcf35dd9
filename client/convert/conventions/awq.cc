// AWQ's gemm packing, which is only read.
#include "client/convert/conventions/qweight.h"

namespace quantd::convert {
namespace {

class AwqFiles : public QweightFiles {
 public:
  bool Defines(const Scheme& scheme) const override { return IsAnyOf<Awq>(scheme); }

  Recognized Read(const Inspector& file, const std::string& name,
                  const std::string& /*key*/) const override {
    Require(BitsOf(file, name) == 4 && file.Matrix(Sibling(name, "qweight")).shape[1] ==
                                           file.Matrix(Sibling(name, "qzeros")).shape[1],
            "only 4-bit and 8-bit GPTQ, and AWQ's gemm packing, can be read");
    const int64_t cols = file.Matrix(Sibling(name, "qweight")).shape[0];
    const TensorInfo scales = file.Matrix(Sibling(name, "scales"));
    const Awq* hint = file.Hint<Awq>();
    const int stated = hint != nullptr ? hint->group : file.Config().value("group_size", 0);
    return {
        {Awq{GroupSize(stated, cols, scales.shape[0])}, {scales.dtype, {scales.shape[1], cols}}}};
  }

  bool Understands(const Json& section) const override {
    const bool own_file = !section.contains("quant_method") && section.contains("w_bit");
    if (!own_file && Member(section, "quant_method") != "awq" &&
        !absl::StrContains(PackingOf(section), "awq"))
      return false;
    for (const char* key : {"version", "format"}) RequireSetting(section, key, {"gemm", "GEMM"});
    return true;
  }
};

}  // namespace

const Convention& AwqConvention() {
  static const AwqFiles kConvention;
  return kConvention;
}

}  // namespace quantd::convert
