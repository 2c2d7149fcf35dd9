// Reads what llama-imatrix writes: a GGUF file, or the older form that it calls `dat`.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <string>
#include <vector>

#include "quantd/io.h"

namespace quantd::convert {

struct Imatrix {
  // By tensor: the mean square of each column's input, for one expert after another.
  std::map<std::string, std::vector<float>> importance;
  std::string dataset = {};
  int64_t chunks = 0;

  // Throws FormatError.
  static Imatrix Parse(ByteView content);
  static absl::StatusOr<Imatrix> Open(const std::string& path);
};

}  // namespace quantd::convert
