// The files that belong with a model's weights, such as its tokenizer's.
#pragma once

#include <absl/status/statusor.h>

#include <set>
#include <string>
#include <vector>

namespace quantd::convert {

// By their paths within the model's directory.
struct Companions {
  std::vector<std::string> files;
  // Other copies of the weights, and the directories that hold such.
  std::vector<std::string> others;
};

// Of the directory's entries `names`. Fails now for a file that could not be copied later.
absl::StatusOr<Companions> FindCompanions(const std::string& directory,
                                          const std::set<std::string>& names);

// The entries that are not hidden.
absl::StatusOr<std::set<std::string>> ListDirectory(const std::string& directory);

bool IsPickle(const std::string& name);
// Fails if a file starts as a pointer of Git LFS does.
absl::Status CheckFetched(const std::string& path, absl::string_view start);

}  // namespace quantd::convert
