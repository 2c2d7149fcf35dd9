#pragma once

#include <re2/re2.h>

#include <algorithm>
#include <list>
#include <set>
#include <string>
#include <vector>

#include "common/status.h"

namespace quantd::convert {

// One flag's regular expressions.
class Patterns {
 public:
  static constexpr size_t kNone = SIZE_MAX;

  explicit Patterns(const char* flag) : flag_(flag) {}

  absl::Status Add(const std::string& source) {
    const RE2& pattern = patterns_.emplace_back(source, RE2::Quiet);
    unused_.insert(source);
    return pattern.ok() ? absl::OkStatus()
                        : Invalid(flag_, " is not a regular expression: ", pattern.error());
  }

  // The first that matches a tensor's name, or one of those that it had in the plain model.
  size_t Match(const std::string& name, const std::vector<std::string>& origins = {}) {
    size_t first = kNone;
    size_t index = 0;
    for (const RE2& pattern : patterns_) {
      const auto matches = [&](const std::string& one) { return RE2::PartialMatch(one, pattern); };
      if (matches(name) || std::ranges::any_of(origins, matches)) {
        unused_.erase(pattern.pattern());
        first = std::min(first, index);
      }
      ++index;
    }
    return first;
  }

  // A pattern that matches nothing is most likely mistyped.
  std::vector<std::string> Complaints(const std::string& path) const {
    std::vector<std::string> complaints;
    complaints.reserve(unused_.size());
    for (const std::string& source : unused_)
      complaints.push_back(absl::StrCat(flag_, " '", source, "' matches no tensor of ", path));
    return complaints;
  }

 private:
  const char* flag_;
  std::list<RE2> patterns_;
  std::set<std::string> unused_;
};

}  // namespace quantd::convert
