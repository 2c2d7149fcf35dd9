// Reads GGUF files, of versions 2 and 3.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/convert/containers/mapped_file.h"
#include "client/convert/containers/safetensors.h"

namespace quantd::convert {

// A tensor's type: a plain one, or one of ggml's that quantd has.
struct GgufType {
  uint32_t number = 0;
  // In capitals. Plain types have the names that safetensors gives them.
  std::string name;
  // Of one block.
  int64_t values = 1;
  int64_t bytes = 0;
  std::optional<GgmlType> quantized = {};

  // These throw FormatError. Case does not matter.
  static GgufType Numbered(uint32_t number);
  static GgufType Named(std::string_view name);

  // For f32, f16 and bf16.
  std::optional<DType> floats() const;
  bool operator==(const GgufType& other) const { return number == other.number; }
};

struct GgufTensor {
  std::string name;
  GgufType type;
  // Outermost first, as everywhere in quantd. The file has them the other way round.
  Shape shape;
  ByteView bytes = {};
  // Which file of a split model has it.
  size_t file = 0;

  // What it takes, whether or not it has its bytes.
  int64_t size() const { return Elements(shape) / type.values * type.bytes; }
};

// Entries are kept as the file has them, and so pass through unchanged.
class GgufMetadata {
 public:
  enum class Kind : uint8_t { kU16 = 2, kU32 = 4, kI32 = 5, kText = 8, kList = 9 };

  struct Entry {
    std::string key;
    // The number of its kind, and then its value.
    std::string encoded;
  };

  const std::vector<Entry>& entries() const { return entries_; }
  void Append(Entry entry) { entries_.push_back(std::move(entry)); }

  // Of a list, these give the first. They are empty if there is none of that kind.
  std::optional<int64_t> Integer(std::string_view key) const;
  std::optional<std::string> Text(std::string_view key) const;

  // An entry that is set goes last.
  void SetInteger(const std::string& key, Kind kind, uint32_t value);
  void SetText(const std::string& key, std::string_view text);
  void Erase(std::string_view prefix);

  // Of each tensor's bytes.
  int64_t alignment() const { return Integer("general.alignment").value_or(32); }

 private:
  void Set(const std::string& key, std::string encoded);

  std::vector<Entry> entries_;
};

struct Gguf {
  GgufMetadata metadata;
  std::vector<GgufTensor> tensors;
  // Those of a split model, or the one.
  std::vector<MappedFile> files = {};

  // One file's bytes, which must outlive the result. Throws FormatError.
  static Gguf Parse(ByteView content);
  // For a split model, `path` is its first file. The metadata is then as if it were not split.
  static absl::StatusOr<Gguf> Open(const std::string& path);

  absl::Status CheckUnchanged() const;
  // Those that all of its files have.
  std::filesystem::perms permissions() const;
};

// By its first bytes or, failing that, by its name.
bool IsGguf(const std::string& path);

// The path of one file of a split model. `stem` has no ".gguf".
std::string SplitPath(std::string_view stem, size_t index, size_t count);

}  // namespace quantd::convert
