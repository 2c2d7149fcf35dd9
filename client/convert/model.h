// What a conversion reads: a safetensors file, or a Hugging Face model's directory.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/convert/architectures/architecture.h"
#include "client/convert/containers/safetensors.h"

namespace quantd::convert {

inline constexpr const char* kConfigName = "config.json";
inline constexpr const char* kIndexName = "model.safetensors.index.json";

struct ModelConfig {
  // A JSON object.
  std::string text;
  Architecture architecture;
  std::optional<DType> dtype;
  bool quantized = false;
};

struct Model {
  std::string path;
  // Every shard's tensors, as if they were in one file.
  SafetensorsFile file;
  std::vector<SafetensorsFile> shards;
  std::map<std::string, size_t> shard_of;

  // The rest is for a directory only.
  std::optional<ModelConfig> config;
  // The names of what belongs with the weights, such as the tokenizer's files.
  std::vector<std::string> companions;
  // The names of other copies of the weights, and of directories.
  std::vector<std::string> others;

  static absl::StatusOr<Model> Open(const std::string& path);
};

// Takes the pages of some of a mapped file's bytes out of this process's resident memory. They can
// still be read.
void Forget(ByteView mapped);

}  // namespace quantd::convert
