#pragma once

#include <set>
#include <string>

#include "client/convert/conventions/convention.h"

namespace quantd::convert {

// What a config has to name so that transformers and vLLM leave an export's float layers alone.
class FloatModules {
 public:
  explicit FloatModules(const Export& model);

  // Under the file's names and transformers', and with those that are in no file, such as a tied
  // head. transformers' are without the base model's prefix.
  const std::set<std::string>& names() const { return names_; }
  // False for one that is only a usual name of a head.
  bool Exists(const std::string& name) const { return !guesses_.contains(name); }
  // The modules that hold a layer's experts, where those are floats.
  const std::set<std::string>& experts() const { return experts_; }

  // Whether a pattern that matches any module that ends, or starts, so would catch a quantized one.
  bool EndsQuantized(const std::string& suffix) const;
  bool StartsQuantized(const std::string& prefix) const;
  // A regular expression for that module alone, with the base model's prefix or without.
  std::string Exactly(const std::string& name) const;

 private:
  const Export& model_;
  std::set<std::string> names_;
  std::set<std::string> guesses_;
  std::set<std::string> experts_;
  std::set<std::string> quantized_;
  // Each of those, backwards.
  std::set<std::string> reversed_;
};

}  // namespace quantd::convert
