// Reads and writes safetensors files, in bounded memory.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/convert/containers/atomic_file.h"
#include "client/convert/containers/mapped_file.h"
#include "quantd/client.h"

namespace quantd::convert {

using Metadata = std::map<std::string, std::string>;

// A tensor of any type that the file format has, which is more than quantd computes with.
struct StoredTensor {
  // As the file spells it, such as "BF16".
  std::string dtype;
  Shape shape;
  ByteView bytes;

  static StoredTensor Of(const TensorInfo& info, ByteView bytes = {});
  // Empty for a type that quantd does not have.
  std::optional<TensorInfo> info() const;
  // What it takes, whether or not it has its bytes.
  int64_t size() const;
};

struct SafetensorsFile : MappedFile {
  Metadata metadata;
  std::map<std::string, StoredTensor> tensors;

  static absl::StatusOr<SafetensorsFile> Open(const std::string& path);

  // Null if there is none.
  const StoredTensor* Find(const std::string& key) const;
  // Fails, naming the file and the key, if there is none or quantd does not have its type.
  absl::StatusOr<TensorView> View(const std::string& key) const;
};

// Declare every tensor, call Begin, write them in any order, and call Commit.
class SafetensorsWriter {
 public:
  // See AtomicFile for `source`.
  SafetensorsWriter(std::string path, std::filesystem::perms source)
      : path_(std::move(path)), source_(source) {}

  absl::Status Declare(const std::string& key, const StoredTensor& tensor);
  // For a list of u8 or i64 whose length is not known yet: `most` is its bound. It is kept in
  // memory and is as long as what is written to it.
  absl::Status DeclareRagged(const std::string& key, const TensorInfo& most);

  // Whether the file has just the tensors that have been declared.
  bool Matches(const SafetensorsFile& file) const;

  // Lays the file out, and with `create` makes it.
  absl::Status Begin(Metadata metadata, bool create = true);
  // Changes an entry of the metadata to a text of the same length.
  void Amend(const std::string& key, const std::string& text) { metadata_.at(key) = text; }
  absl::Status Write(const std::string& key, int64_t offset, ByteView bytes);
  absl::Status Read(const std::string& key, int64_t offset, MutableByteView out) const;
  absl::Status Commit();

 private:
  struct Entry {
    StoredTensor tensor;
    int64_t bytes = 0;
    // From the end of the header.
    int64_t position = 0;
    bool ragged = false;
    std::vector<uint8_t> kept = {};
  };

  std::string Header() const;
  absl::Status Widen(int64_t bytes);

  std::string path_;
  std::filesystem::perms source_;
  Metadata metadata_;
  std::map<std::string, Entry> entries_;
  std::unique_ptr<AtomicFile> file_;
  // Where the header ends. From there: where the tensors of known size end, and where ragged i64
  // will go between them.
  int64_t fixed_begin_ = 0;
  int64_t fixed_end_ = 0;
  int64_t seam_ = 0;
};

// Writes an operation's parts to the tensors that `keys` names.
class FileSink : public Sink {
 public:
  FileSink(SafetensorsWriter& writer, std::map<std::string, std::string> keys)
      : writer_(writer), keys_(std::move(keys)) {}

  absl::Status Write(const Part& part, int64_t offset, ByteView bytes) override {
    return writer_.Write(keys_.at(part.name), offset, bytes);
  }

 private:
  SafetensorsWriter& writer_;
  std::map<std::string, std::string> keys_;
};

}  // namespace quantd::convert
