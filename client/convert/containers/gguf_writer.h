#pragma once

#include "client/convert/containers/gguf.h"

namespace quantd::convert {

// Writes a GGUF file, or the files of a split model. Tensors' bytes may come in any order.
class GgufWriter {
 public:
  // Lays out a model with this metadata and these tensors, whose bytes it does not read. Unless
  // `files` is 1, each goes into the file that it names.
  GgufWriter(const std::string& path, const GgufMetadata& metadata,
             const std::vector<GgufTensor>& tensors, size_t files);

  int64_t bytes() const;

  // See AtomicFile for `source`.
  absl::Status Create(std::filesystem::perms source);
  absl::Status Write(size_t tensor, int64_t offset, ByteView bytes);
  absl::Status Read(size_t tensor, int64_t offset, MutableByteView out) const;
  absl::Status Commit();

 private:
  struct File {
    std::string path;
    std::string header = {};
    int64_t bytes = 0;
    std::unique_ptr<AtomicFile> file = nullptr;
  };
  struct Place {
    size_t file = 0;
    // From the end of its header.
    int64_t offset = 0;
  };

  std::vector<File> files_;
  std::vector<Place> places_;
};

}  // namespace quantd::convert
