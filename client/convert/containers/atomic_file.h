#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "quantd/io.h"

namespace quantd::convert {

// A file that appears at its path whole, on Commit, or not at all. Until then it has no name where
// the file system allows that, so not even a killed process leaves anything behind.
class AtomicFile {
 public:
  // It gets no permission beyond `source`, which are those of what it is made from, nor beyond
  // those of a file that it replaces.
  static absl::StatusOr<std::unique_ptr<AtomicFile>> Create(const std::string& path,
                                                            std::filesystem::perms source);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  // Says that it will have at least this many bytes, which can make writes faster. Call it first.
  void Expect(int64_t bytes);
  absl::Status Write(int64_t offset, ByteView bytes);
  absl::Status Read(int64_t offset, MutableByteView out) const;
  absl::Status Commit();

 private:
  AtomicFile() = default;

  bool WriteMapped(int64_t offset, ByteView bytes);

  std::string path_;
  std::string temporary_;
  bool named_ = false;
  int descriptor_ = -1;
  // The expected bytes, if the file is in memory.
  MutableByteView mapped_;
};

}  // namespace quantd::convert
