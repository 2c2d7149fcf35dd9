// GPTQ's packing, which is only read.
#include <absl/strings/str_cat.h>

#include "client/convert/conventions/qweight.h"

namespace quantd::convert {
namespace {

class GptqFiles : public QweightFiles {
 public:
  bool Defines(const Scheme& scheme) const override { return IsAnyOf<Gptq, Gptq8>(scheme); }

  Recognized Read(const Inspector& file, const std::string& name,
                  const std::string& key) const override {
    // GPTQ packs along the inputs, so that its codes have a column for each output. AWQ does not.
    if (file.Matrix(key).shape[1] != file.Matrix(Sibling(name, "scales")).shape[1]) {
      return AwqConvention().Read(file, name, key);
    }
    const int64_t bits = BitsOf(file, name);
    Require(bits == 4 || bits == 8, "only 4-bit and 8-bit GPTQ can be read");
    return bits == 4 ? ReadAs<Gptq>(file, name, 8) : ReadAs<Gptq8>(file, name, 4);
  }

  bool Understands(const Json& section) const override {
    const bool own_file = !section.contains("quant_method") &&
                          (section.contains("desc_act") || section.contains("checkpoint_format"));
    if (!own_file && Member(section, "quant_method") != "gptq" && PackingOf(section).empty())
      return false;
    if (absl::StrContains(PackingOf(section), "awq")) return false;
    VersionOf(section);
    return true;
  }

 private:
  // Version 1 stores each zero point less one. Throws for settings that change the weights'
  // meaning.
  static int VersionOf(const Json& section) {
    RequireSetting(section, "is_marlin_format", {false});
    RequireSetting(section, "pack_dtype", {"int32"});
    for (const char* key : {"rotation", "rotation_config", "adapter"})
      RequireSetting(section, key, {false, "", Json::object()});
    if (absl::StrContains(Member(section, "quant_method").dump(), "auto-round")) {
      RequireSetting(section, "data_type", {"int"});
      static const std::map<std::string, int> kVersions = {{"auto_round:auto_gptq", 1},
                                                           {"auto_round", 2},
                                                           {"auto_round:gptqmodel", 2},
                                                           {"auto_round:exllamav2", 2}};
      const auto found = kVersions.find(PackingOf(section));
      Require(found != kVersions.end(), "the config's packing_format is '", PackingOf(section),
              "', which quantd cannot read");
      return found->second;
    }
    for (const char* key : {"checkpoint_format", "format"})
      RequireSetting(section, key, {"gptq", "gptq_v2"});
    const Json& older = Member(section, "checkpoint_format");
    const Json& newer = Member(section, "format");
    Require(older.is_null() || newer.is_null() || older == newer,
            "the config's checkpoint_format and format disagree");
    return older == "gptq_v2" || newer == "gptq_v2" ? 2 : 1;
  }

  template <class S>
  static Recognized ReadAs(const Inspector& file, const std::string& name, int64_t codes_in_word) {
    const int64_t cols = file.Matrix(Sibling(name, "qweight")).shape[0] * codes_in_word;
    const TensorInfo scales = file.Matrix(Sibling(name, "scales"));
    const Json& config = file.Config();
    const S* hint = file.Hint<S>();
    const S scheme{.version = hint != nullptr ? hint->version : VersionOf(config)};
    Recognized found{{scheme, {scales.dtype, {scales.shape[1], cols}}}};
    if (hint == nullptr && config.empty()) {
      found.caveat = absl::StrCat("no config beside the file: read as GPTQ v1 (or pass --scheme ",
                                  std::string(S::kName), ":version=2)");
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
