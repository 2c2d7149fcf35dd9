#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "client/convert/containers/json.h"
#include "client/convert/containers/safetensors.h"

namespace quantd::convert {

// Where a config, or one of its towers, says how the model is quantized; and the files that do.
inline constexpr std::array kSectionKeys = {"quantization", "quantization_config",
                                            "compression_config"};
inline constexpr std::array kSettingsFiles = {"hf_quant_config.json", "quant_config.json",
                                              "quantize_config.json"};

// Null if the config has none.
const Json& SectionOf(const Json& config);
// What the files in the directory of `path` say, as one object. Throws if they cannot be read.
Json SettingsBeside(const std::string& path);

// Throws unless the setting is absent, null or one of these.
inline void RequireSetting(const Json& section, const char* key, const std::vector<Json>& allowed) {
  const Json& value = Member(section, key);
  if (value.is_null() || std::ranges::count(allowed, value) > 0) return;
  Reject("the config's ", key, " is ", value.dump().substr(0, 80), ", which quantd cannot read");
}

// Looks at another library's file, and at what is known of it besides. Its methods throw.
class Inspector {
 public:
  // `hint` settles what a file leaves open: an affine tensor's bits, GPTQ's version, or the group
  // size where the last group is short.
  Inspector(const SafetensorsFile& file, const std::optional<Scheme>& hint)
      : file_(file), hint_(hint) {}

  // The quantization settings that lie beside the file; an empty object if none do.
  const Json& Config() const;

  template <class S>
  const S* Hint() const {
    return hint_ ? std::get_if<S>(&*hint_) : nullptr;
  }

  bool Has(const std::string& key) const { return file_.Find(key) != nullptr; }

  TensorView Get(const std::string& key) const {
    const absl::StatusOr<TensorView> view = file_.View(key);
    Require(view.ok(), view.status().message());
    return *view;
  }

  TensorInfo Matrix(const std::string& key) const {
    TensorInfo info = Get(key).info;
    format::RequireRank(key, info, 2, 2);
    return info;
  }

  template <class T>
  std::vector<T> Values(const std::string& key) const {
    const TensorView view = Get(key);
    Require(SizeOf(view.info.dtype) == sizeof(T) &&
                IsFloat(view.info.dtype) == std::is_same_v<T, float>,
            "'", key, "' has the unexpected dtype ", Name(view.info.dtype));
    std::vector<T> values(view.data.size() / sizeof(T));
    std::copy(view.data.begin(), view.data.end(), AsMutableBytes(values).begin());
    return values;
  }

  // As the file spells it.
  const std::string& TypeOf(const std::string& key) const { return file_.tensors.at(key).dtype; }

 private:
  const SafetensorsFile& file_;
  const std::optional<Scheme>& hint_;
  mutable std::optional<Json> config_;
};

}  // namespace quantd::convert
