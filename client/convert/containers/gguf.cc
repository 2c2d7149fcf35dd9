#include "client/convert/containers/gguf.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_format.h>

#include <bit>
#include <set>

#include "client/convert/containers/byte_reader.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

using Kind = GgufMetadata::Kind;

// Far more than any model has. They keep a damaged count from taking all memory.
constexpr uint64_t kMostEntries = 1 << 20;
constexpr size_t kLongestName = 65535;
constexpr int64_t kGreatestAlignment = 1 << 20;

const std::vector<GgufType>& GgufTypes() {
  static const std::vector<GgufType> kTypes = [] {
    std::vector<GgufType> types = {{0, "F32", 1, 4},  {1, "F16", 1, 2},  {30, "BF16", 1, 2},
                                   {24, "I8", 1, 1},  {25, "I16", 1, 2}, {26, "I32", 1, 4},
                                   {27, "I64", 1, 8}, {28, "F64", 1, 8}};
    for (const GgmlTypeInfo& info : kGgmlTypes) {
      types.push_back({static_cast<uint32_t>(info.type),
                       absl::AsciiStrToUpper(std::string(info.name)), info.values, info.bytes,
                       info.type});
    }
    return types;
  }();
  return kTypes;
}

// 0 for a text, a list or an unknown kind.
size_t WidthOf(uint32_t kind) {
  constexpr std::array<size_t, 13> kWidths = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
  return kind < kWidths.size() ? kWidths.at(kind) : 0;
}

// Reads up to a value's first item. Returns the items' kind, and their count.
std::pair<uint32_t, uint64_t> ReadHead(ByteReader& reader) {
  const auto kind = reader.Read<uint32_t>();
  if (kind != static_cast<uint32_t>(Kind::kList)) return {kind, 1};
  const auto items = reader.Read<uint32_t>();
  return {items, reader.Read<uint64_t>()};
}

std::string ReadEncoded(ByteReader& reader) {
  const size_t start = reader.position();
  const auto [kind, count] = ReadHead(reader);
  if (kind == static_cast<uint32_t>(Kind::kText)) {
    for (uint64_t i = 0; i < count; ++i) reader.ReadText<uint64_t>();
  } else {
    Require(WidthOf(kind) != 0, "its value is of kind ", kind,
            ", which llama.cpp does not read either");
    reader.Take(count, WidthOf(kind));
  }
  return {reader.Since(start).begin(), reader.Since(start).end()};
}

// Calls `read(name)` for each of `count` items that start with a name of their own.
template <class F>
void ReadNamed(ByteReader& reader, uint64_t count, const char* what, const F& read) {
  Require(count <= kMostEntries, "it claims ", count, " of '", what, "'; the limit is ",
          kMostEntries);
  std::set<std::string_view> seen;
  for (uint64_t i = 0; i < count; ++i) {
    const std::string_view name = reader.ReadText<uint64_t>();
    try {
      Require(name.size() <= kLongestName, "its name has ", name.size(), " bytes");
      Require(seen.insert(name).second, "it comes twice");
      read(std::string(name));
    } catch (const FormatError& error) {
      Reject(what, " ", Quoted({name.data(), name.size()}), ": ", error.what());
    }
  }
}

GgufTensor ReadTensor(ByteReader& reader, std::string name) {
  const auto rank = reader.Read<uint32_t>();
  Require(rank <= 4, "it has ", rank, " dimensions; the limit is 4");
  Shape shape(rank);
  for (auto size = shape.rbegin(); size != shape.rend(); ++size) *size = reader.Read<int64_t>();
  Elements(shape);
  GgufType type = GgufType::Numbered(reader.Read<uint32_t>());
  Require(Cols(shape) % type.values == 0, "its rows of ", Cols(shape),
          " do not fill the blocks of ", type.name);
  return {std::move(name), std::move(type), std::move(shape)};
}

void Locate(std::vector<GgufTensor>& tensors, const std::vector<uint64_t>& offsets,
            int64_t alignment, ByteView data) {
  std::multimap<uint64_t, GgufTensor*> by_offset;
  for (size_t i = 0; i < tensors.size(); ++i) by_offset.emplace(offsets[i], &tensors[i]);
  uint64_t end = 0;
  for (const auto& [offset, tensor] : by_offset) {
    const auto size = static_cast<uint64_t>(tensor->size());
    if (size == 0) continue;
    const std::string what = "tensor " + Quoted(tensor->name);
    Require(offset <= data.size() && size <= data.size() - offset, what, " takes ", size,
            " bytes from byte ", offset, " of ", data.size(), ": the file is truncated");
    Require(offset % alignment == 0, what, " starts at byte ", offset,
            ", no multiple of the alignment ", alignment);
    Require(offset >= end, what, " overlaps the one before it");
    // A wrong shape or type would otherwise pass.
    Require(offset - end < static_cast<uint64_t>(alignment), what, " starts ", offset - end,
            " bytes after the one before it ends");
    tensor->bytes = data.subspan(offset, size);
    end = offset + size;
  }
}

absl::StatusOr<Gguf> OpenOne(const std::string& path) {
  QUANTD_ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path, "a GGUF file"));
  absl::StatusOr<Gguf> gguf = Checked([&] { return Gguf::Parse(file.content()); });
  QUANTD_RETURN_IF_ERROR(Annotate(gguf.status(), path));
  gguf->files.push_back(std::move(file));
  return gguf;
}

absl::Status AddOtherFiles(const std::string& path, int64_t count, Gguf& whole) {
  const int64_t number = whole.metadata.Integer("split.no").value_or(0);
  const std::string ending = SplitPath("", 0, count);
  if (number != 0 || !absl::EndsWith(path, ending)) {
    return Invalid(path, " is file ", number + 1, " of a model that is split in ", count,
                   "; name the first, which must end in ", ending);
  }
  std::set<std::string> names;
  for (const GgufTensor& tensor : whole.tensors) names.insert(tensor.name);
  for (int64_t index = 1; index < count; ++index) {
    const std::string other = SplitPath(path.substr(0, path.size() - ending.size()), index, count);
    QUANTD_ASSIGN_OR_RETURN(Gguf part, OpenOne(other));
    if (part.metadata.Integer("split.no") != index ||
        part.metadata.Integer("split.count") != count) {
      return Invalid(other, " does not say that it is file ", index + 1, " of ", count);
    }
    for (GgufTensor& tensor : part.tensors) {
      if (!names.insert(tensor.name).second)
        return Invalid(other, " has ", Quoted(tensor.name), ", and so has an earlier file");
      tensor.file = index;
      whole.tensors.push_back(std::move(tensor));
    }
    whole.files.push_back(part.files[0]);
  }
  const int64_t promised = whole.metadata.Integer("split.tensors.count").value_or(-1);
  if (promised == std::ssize(names)) return absl::OkStatus();
  return Invalid(path, ": split.tensors.count is ", promised, ", but the files have ",
                 names.size());
}

template <class T>
std::string Encoded(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

}  // namespace

GgufType GgufType::Numbered(uint32_t number) {
  const auto found = std::ranges::find(GgufTypes(), number, &GgufType::number);
  if (found != GgufTypes().end()) return *found;
  static const std::map<uint32_t, const char*> kOthers = {
      {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"},
      {19, "IQ1_S"}, {21, "IQ3_S"}, {22, "IQ2_S"},   {29, "IQ1_M"},  {34, "TQ1_0"},
      {35, "TQ2_0"}, {40, "NVFP4"}, {41, "Q1_0"}};
  Reject("its type is ",
         kOthers.contains(number) ? kOthers.at(number) : absl::StrCat("number ", number),
         ", which quantd does not have in GGUF files");
}

GgufType GgufType::Named(std::string_view name) {
  std::string known;
  for (const GgufType& type : GgufTypes()) {
    if (!type.floats() && !type.quantized) continue;
    if (absl::EqualsIgnoreCase(type.name, {name.data(), name.size()})) return type;
    absl::StrAppend(&known, known.empty() ? "" : ", ", type.name);
  }
  Reject("unknown type '", name, "'; a GGUF file's tensors can take ", known);
}

std::optional<DType> GgufType::floats() const {
  if (name != "F32" && name != "F16" && name != "BF16") return std::nullopt;
  return DTypeNamed(absl::AsciiStrToLower(name));
}

std::optional<int64_t> GgufMetadata::Integer(std::string_view key) const {
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  if (found == entries_.end()) return std::nullopt;
  ByteReader reader(AsBytes(found->encoded));
  const auto [kind, count] = ReadHead(reader);
  if (count == 0 || (kind > 5 && kind != 10 && kind != 11)) return std::nullopt;
  // Sizes and counts are all that is read, so a negative one may come out as large.
  uint64_t value = 0;
  std::ranges::copy(reader.Take(WidthOf(kind)), reinterpret_cast<uint8_t*>(&value));
  return std::min<uint64_t>(value, UINT32_MAX);
}

std::optional<std::string> GgufMetadata::Text(std::string_view key) const {
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  if (found == entries_.end()) return std::nullopt;
  ByteReader reader(AsBytes(found->encoded));
  const auto [kind, count] = ReadHead(reader);
  if (count == 0 || kind != static_cast<uint32_t>(Kind::kText)) return std::nullopt;
  return std::string(reader.ReadText<uint64_t>());
}

void GgufMetadata::SetInteger(const std::string& key, Kind kind, uint32_t value) {
  const auto number = static_cast<uint32_t>(kind);
  Set(key, Encoded(number) + Encoded(value).substr(0, WidthOf(number)));
}

void GgufMetadata::SetText(const std::string& key, std::string_view text) {
  Set(key,
      Encoded(static_cast<uint32_t>(Kind::kText)) + Encoded<uint64_t>(text.size()).append(text));
}

void GgufMetadata::Set(const std::string& key, std::string encoded) {
  std::erase_if(entries_, [&](const Entry& entry) { return entry.key == key; });
  entries_.push_back({key, std::move(encoded)});
}

void GgufMetadata::Erase(std::string_view prefix) {
  std::erase_if(entries_, [&](const Entry& entry) { return entry.key.starts_with(prefix); });
}

Gguf Gguf::Parse(ByteView content) {
  ByteReader reader(content);
  Require(content.size() >= 4 && std::ranges::equal(reader.Take(4), std::string_view("GGUF")),
          "not a GGUF file: ", Impostor(content));
  const auto version = reader.Read<uint32_t>();
  Require(version % 65536 != 0 || version == 0,
          "it is big-endian; convert it with gguf-convert-endian");
  Require(version == 2 || version == 3, "its version is ", version, "; only 2 and 3 can be read");
  const auto tensors = reader.Read<uint64_t>();
  Gguf gguf;
  ReadNamed(reader, reader.Read<uint64_t>(), "metadata",
            [&](std::string key) { gguf.metadata.Append({std::move(key), ReadEncoded(reader)}); });
  const int64_t alignment = gguf.metadata.alignment();
  Require(std::has_single_bit<uint64_t>(alignment) && alignment <= kGreatestAlignment,
          "general.alignment is ", alignment, "; it must be a power of two, up to ",
          kGreatestAlignment);
  std::vector<uint64_t> offsets;
  ReadNamed(reader, tensors, "tensor", [&](std::string name) {
    gguf.tensors.push_back(ReadTensor(reader, std::move(name)));
    offsets.push_back(reader.Read<uint64_t>());
  });
  const size_t start = format::RoundUp(static_cast<int64_t>(reader.position()), alignment);
  Locate(gguf.tensors, offsets, alignment, content.subspan(std::min(start, content.size())));
  return gguf;
}

absl::StatusOr<Gguf> Gguf::Open(const std::string& path) {
  QUANTD_ASSIGN_OR_RETURN(Gguf whole, OpenOne(path));
  if (const int64_t count = whole.metadata.Integer("split.count").value_or(1); count > 1) {
    QUANTD_RETURN_IF_ERROR(AddOtherFiles(path, count, whole));
  }
  whole.metadata.Erase("split.");
  return whole;
}

absl::Status Gguf::CheckUnchanged() const {
  for (const MappedFile& file : files) QUANTD_RETURN_IF_ERROR(file.CheckUnchanged());
  return absl::OkStatus();
}

std::filesystem::perms Gguf::permissions() const {
  auto common = std::filesystem::perms::all;
  for (const MappedFile& file : files) common &= file.permissions();
  return common;
}

bool IsGguf(const std::string& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) return false;
  const absl::StatusOr<MappedFile> file = std::filesystem::is_regular_file(path, ignored)
                                              ? MappedFile::Open(path, "a file")
                                              : absl::NotFoundError("");
  return (file.ok() &&
          std::ranges::equal(file->content().subspan(0, 4), std::string_view("GGUF"))) ||
         absl::EndsWithIgnoreCase(path, ".gguf");
}

std::string SplitPath(std::string_view stem, size_t index, size_t count) {
  return absl::StrFormat("%s-%05d-of-%05d.gguf", stem, index + 1, count);
}

}  // namespace quantd::convert
