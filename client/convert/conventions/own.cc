// The schemes that no library keeps in files.
#include "client/convert/conventions/convention.h"

namespace quantd::convert {
namespace {

class OwnFiles : public Convention {
 public:
  bool Defines(const Scheme& /*scheme*/) const override { return true; }

  void Rename(const std::string& /*name*/, const QuantizedInfo& info, Keys& keys) const override {
    if (!IsAnyOf<Int8Product>(info.scheme)) return;
    for (auto& [part, key] : keys.parts) key = part == "codes" ? "acc" : part;
  }

  // Only the record tells of the others.
  std::optional<std::string> Marks(const Inspector& file,
                                   const std::string& /*key*/) const override {
    return file.Hint<Int8Product>() != nullptr ? std::optional("y") : std::nullopt;
  }

  Recognized Read(const Inspector& file, const std::string& /*name*/,
                  const std::string& /*key*/) const override {
    Int8Product scheme;
    if (file.Has("bias")) scheme.bias = file.Get("bias").info.dtype;
    return {{scheme, {DType::kF16, file.Get("acc").info.shape}}};
  }
};

}  // namespace

const Convention& OwnConvention() {
  static const OwnFiles kConvention;
  return kConvention;
}

}  // namespace quantd::convert
