#pragma once

#include <absl/status/statusor.h>
#include <sys/stat.h>

#include <filesystem>
#include <memory>
#include <string>

#include "quantd/io.h"

namespace quantd::convert {

// A file mapped into memory. Its bytes last as long as it, or a copy of it, does.
struct MappedFile {
  std::string path;
  std::shared_ptr<const void> mapping;
  // As it was when it was opened.
  struct stat status = {};

  // `kind` is for messages, such as "a safetensors file".
  static absl::StatusOr<MappedFile> Open(const std::string& path, absl::string_view kind);

  ByteView content() const {
    return {static_cast<const uint8_t*>(mapping.get()), static_cast<size_t>(status.st_size)};
  }
  // Fails if someone has written to it since. A file that was put in its place changes nothing.
  absl::Status CheckUnchanged() const;
  std::filesystem::perms permissions() const {
    return static_cast<std::filesystem::perms>(status.st_mode & 0777);
  }
};

// What a file is that does not start as a model's should, by what people hand over in error.
const char* Impostor(ByteView bytes);

}  // namespace quantd::convert
