// GPTQ's packing, which is only read.
#include "client/convert/conventions/qweight.h"

namespace quantd::convert {
namespace {

class GptqFiles : public QweightFiles {
 public:
  bool Defines(const Scheme& scheme) const override { return IsAnyOf<Gptq>(scheme); }

  Recognized Read(const Inspector& file, const std::string& name,
                  const std::string& key) const override {
    if (!PacksInputs(file, name)) return AwqConvention().Read(file, name, key);
    const int64_t cols = file.Matrix(key).shape[0] * 8;
    const TensorInfo scales = file.Matrix(Sibling(name, "scales"));
    const Json& config = file.Config();
    const Gptq* hint = file.Hint<Gptq>();
    const std::string format = config.value("checkpoint_format", "gptq");
    Require(format == "gptq" || format == "gptq_v2", "checkpoint_format is ", format);
    Gptq scheme{.version = hint != nullptr ? hint->version : (format == "gptq" ? 1 : 2)};
    Recognized found{{scheme, {scales.dtype, {scales.shape[1], cols}}}};
    if (hint == nullptr && config.empty()) {
      found.caveat = "no config beside the file: read as GPTQ v1 (or pass --scheme gptq:version=2)";
    }
    ReadGroups(file, scheme, hint != nullptr ? hint->group : config.value("group_size", 0),
               scales.shape[0], Sibling(name, "g_idx"), found);
    return found;
  }
};

}  // namespace

const Convention& GptqConvention() {
  static const GptqFiles kConvention;
  return kConvention;
}

}  // namespace quantd::convert
