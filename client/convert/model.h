// What a conversion reads: a safetensors file, or a Hugging Face model's directory.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/convert/architectures/architecture.h"
#include "client/convert/companions.h"
#include "client/convert/value.h"

namespace quantd::convert {

inline constexpr const char* kConfigName = "config.json";
inline constexpr const char* kIndexName = "model.safetensors.index.json";

struct ModelConfig {
  // A JSON object.
  std::string text;
  Architecture architecture;
  std::optional<DType> dtype;
};

struct Model {
  std::string path;
  // Every shard's tensors, as if they were in one file.
  SafetensorsFile file;
  std::vector<SafetensorsFile> shards;
  std::map<std::string, size_t> shard_of;

  // The rest is for a directory only.
  std::optional<ModelConfig> config;
  Companions companions;

  // `path` may also be the id of a model in the local cache of the Hugging Face hub.
  static absl::StatusOr<Model> Open(const std::string& path);

  // As they are stored.
  Values Tensors() const;
  // Fails if a file of weights has been written to since it was opened.
  absl::Status CheckUnchanged() const;
  // Those that all of these files have.
  std::filesystem::perms permissions() const;
};

// Takes the pages of some of a mapped file's bytes out of this process's resident memory. They can
// still be read.
void Forget(ByteView mapped);

}  // namespace quantd::convert
