// The cases of tests/golden/manifest.json.
#pragma once

#include <fstream>
#include <nlohmann/json.hpp>

#include "client/convert/containers/safetensors.h"
#include "tests/support/tensors.h"

namespace quantd::test {

class Golden {
 public:
  explicit Golden(const nlohmann::json& entry)
      : entry_(entry),
        file_(Must(convert::SafetensorsFile::Open(
            DataPath("golden/" + entry["file"].get<std::string>())))) {}

  // Runs `check` on the cases of a scheme, which must number `count`.
  template <class Check>
  static void ForEach(const std::string& scheme, int count, const Check& check) {
    static const auto kManifest =
        nlohmann::json::parse(std::ifstream(DataPath("golden/manifest.json")));
    for (const auto& entry : kManifest["cases"]) {
      if (entry["scheme"] != scheme) continue;
      SCOPED_TRACE(entry["name"].get<std::string>());
      check(Golden(entry));
      --count;
    }
    EXPECT_EQ(count, 0) << "cases of " << scheme << " are missing";
  }

  const convert::SafetensorsFile& file() const { return file_; }
  bool Has(const std::string& key) const { return file_.Find(key) != nullptr; }
  TensorView operator[](const std::string& key) const { return Must(file_.View(key)); }

  template <class T>
  T Param(const std::string& name) const {
    return entry_["params"].at(name).get<T>();
  }
  DType dtype() const { return DTypeNamed(Param<std::string>("dtype")); }

  // `keys` maps part names to the file's.
  QuantizedView Parts(const Scheme& scheme, const TensorInfo& tensor,
                      const std::map<std::string, std::string>& keys) const {
    QuantizedView view{{scheme, tensor}, {}};
    for (const auto& [part, key] : keys) view.parts[part] = (*this)[key].data;
    return view;
  }

  // Compares as the manifest says to.
  testing::AssertionResult Matches(const TensorView& got, const std::string& key) const {
    const TensorView expected = (*this)[key];
    const nlohmann::json& rule = entry_["tensors"].at(key).at("compare");
    if (got.info.shape != expected.info.shape) {
      return testing::AssertionFailure() << key << " has shape " << ToString(got.info.shape);
    }
    if (rule == "bit-exact") return SameBytes(got.data, expected.data) << " in " << key;
    // The remaining rule with no tolerance ignores only the sign of zero, as == does.
    const double rtol = rule.is_object() ? rule["rtol"].get<double>() : 0;
    const double atol = rule.is_object() ? rule["atol"].get<double>() : 0;
    const std::vector<float> a = ValuesOf(got);
    const std::vector<float> b = ValuesOf(expected);
    for (size_t i = 0; i < a.size(); ++i) {
      if (std::abs(static_cast<double>(a[i]) - b[i]) <= atol + rtol * std::abs(b[i])) continue;
      return testing::AssertionFailure() << key << "[" << i << "] is " << a[i] << ", not " << b[i];
    }
    return testing::AssertionSuccess();
  }

 private:
  const nlohmann::json& entry_;
  convert::SafetensorsFile file_;
};

}  // namespace quantd::test
