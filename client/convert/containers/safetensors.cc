#include "client/convert/containers/safetensors.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "client/convert/containers/json.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

using nlohmann::json;

// The reference reader's limit.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr const char* kMetadataKey = "__metadata__";

// 0 for an unknown type.
int64_t BitsOf(const std::string& dtype) {
  static const std::map<std::string, int64_t> kBits = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},        {"U8", 8},
      {"I8", 8},      {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8},
      {"F8_E8M0", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},        {"BF16", 16},
      {"I32", 32},    {"U32", 32},    {"F32", 32},    {"I64", 64},        {"U64", 64},
      {"F64", 64},    {"C64", 64}};
  const auto found = kBits.find(dtype);
  return found == kBits.end() ? 0 : found->second;
}

Shape CountsOf(const json& list, const char* field) {
  Require(list.is_array(), field, " is not a list");
  Shape counts;
  for (const json& count : list) {
    Require(count.is_number_unsigned() && count.get<uint64_t>() <= INT64_MAX, field,
            " must hold integers that are not negative");
    counts.push_back(count.get<int64_t>());
  }
  return counts;
}

StoredTensor ParseTensor(const json& entry, ByteView data) {
  StoredTensor tensor{
      entry.at("dtype").get<std::string>(), CountsOf(entry.at("shape"), "shape"), {}};
  const Shape range = CountsOf(entry.at("data_offsets"), "data_offsets");
  Require(BitsOf(tensor.dtype) != 0, "dtype ", tensor.dtype, " is unknown");
  Require(range.size() == 2 && range[1] - range[0] == tensor.size(), tensor.dtype, " ",
          ToString(tensor.shape), " takes ", tensor.size(), " bytes, but data_offsets are ",
          ToString(range));
  Require(range[1] <= std::ssize(data), "it ends at byte ", range[1], " of ", data.size(),
          ": the file is truncated");
  tensor.bytes = data.subspan(range[0], range[1] - range[0]);
  return tensor;
}

json ParseHeader(absl::string_view text) {
  try {
    json header = ParseJson(text, RepeatedKeys::kRefuse);
    if (header.is_object()) return header;
  } catch (const FormatError& error) {
    Reject("the header ", error.what());
  } catch (const json::exception&) {
    // The parser's message would quote the file.
    Reject("the header is not a JSON object");
  }
  Reject("the header is not a JSON object");
}

void CheckDisjoint(const SafetensorsFile& file) {
  std::multimap<const uint8_t*, const std::string*> starts;
  for (const auto& [key, tensor] : file.tensors) {
    if (!tensor.bytes.empty()) starts.emplace(tensor.bytes.data(), &key);
  }
  const std::string* last = nullptr;
  for (const auto& [start, key] : starts) {
    if (last != nullptr && file.tensors.at(*last).bytes.end() > start)
      Reject("'", *last, "' and '", *key, "' overlap");
    last = key;
  }
}

void Parse(ByteView content, SafetensorsFile& file) {
  const absl::string_view text(reinterpret_cast<const char*>(content.data()), content.size());
  const uint64_t length = text.size() > 8 ? format::LoadAligned<uint64_t>(text.data()) : UINT64_MAX;
  Require(length <= kMaxHeaderBytes, "not a safetensors file: ", Impostor(content));
  Require(length <= text.size() - 8, "the header needs ", length + 8, " bytes of ", text.size(),
          ": the file is truncated");
  const json header = ParseHeader(text.substr(8, length));
  for (auto entry = header.begin(); entry != header.end(); ++entry) {
    try {
      if (entry.key() != kMetadataKey) {
        file.tensors[entry.key()] = ParseTensor(*entry, content.subspan(8 + length));
      } else if (!entry->is_null()) {
        file.metadata = entry->get<Metadata>();
      }
    } catch (const std::exception& error) {
      Reject("'", entry.key(), "': ", error.what());
    }
  }
  CheckDisjoint(file);
}

}  // namespace

StoredTensor StoredTensor::Of(const TensorInfo& info, ByteView bytes) {
  return {absl::AsciiStrToUpper(std::string(Name(info.dtype))), info.shape, bytes};
}

int64_t StoredTensor::size() const { return format::CeilDiv(Elements(shape) * BitsOf(dtype), 8); }

std::optional<TensorInfo> StoredTensor::info() const {
  const auto known = Checked([&] { return DTypeNamed(absl::AsciiStrToLower(dtype)); });
  return known.ok() ? std::optional(TensorInfo{*known, shape}) : std::nullopt;
}

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(const std::string& path) {
  QUANTD_ASSIGN_OR_RETURN(MappedFile mapped, MappedFile::Open(path, "a safetensors file"));
  SafetensorsFile file{std::move(mapped), {}, {}};
  QUANTD_RETURN_IF_ERROR(Annotate(Checked([&] { Parse(file.content(), file); }), path));
  return file;
}

const StoredTensor* SafetensorsFile::Find(const std::string& key) const {
  const auto found = tensors.find(key);
  return found == tensors.end() ? nullptr : &found->second;
}

absl::StatusOr<TensorView> SafetensorsFile::View(const std::string& key) const {
  const StoredTensor* tensor = Find(key);
  if (tensor == nullptr) return Invalid(path, " has no tensor '", key, "'");
  const std::optional<TensorInfo> info = tensor->info();
  if (!info) return Invalid(path, ": '", key, "' has the unsupported dtype ", tensor->dtype);
  return TensorView{*info, tensor->bytes};
}

absl::Status SafetensorsWriter::Declare(const std::string& key, const StoredTensor& tensor) {
  if (entries_.emplace(key, Entry{tensor, tensor.size()}).second) return absl::OkStatus();
  return Invalid("the output would have two tensors named '", key, "'");
}

absl::Status SafetensorsWriter::DeclareRagged(const std::string& key, const TensorInfo& most) {
  QUANTD_RETURN_IF_ERROR(Declare(key, StoredTensor::Of(most)));
  entries_.at(key).ragged = true;
  return absl::OkStatus();
}

bool SafetensorsWriter::Matches(const SafetensorsFile& file) const {
  return std::ranges::equal(entries_, file.tensors, [](const auto& declared, const auto& found) {
    const Entry& entry = declared.second;
    return declared.first == found.first && entry.tensor.dtype == found.second.dtype &&
           (entry.ragged || entry.tensor.shape == found.second.shape);
  });
}

// The format allows no gaps, and readers like aligned tensors, so wider types come first. Ragged u8
// go at the end. Ragged i64 go in front of the few tensors whose size is no multiple of 8.
absl::Status SafetensorsWriter::Begin(Metadata metadata, bool create) {
  metadata_ = std::move(metadata);
  std::vector<Entry*> fixed;
  bool has_seam = false;
  for (auto& [key, entry] : entries_) {
    // The longest offsets that there can be.
    entry.position = int64_t{1} << 60;
    if (!entry.ragged) fixed.push_back(&entry);
    has_seam |= entry.ragged && entry.tensor.dtype == "I64";
  }
  fixed_begin_ = format::RoundUp(8 + std::ssize(Header()), 8);
  if (fixed_begin_ > static_cast<int64_t>(kMaxHeaderBytes)) {
    return Invalid("the header of '", path_, "' would pass the format's limit of 100 MB");
  }
  std::ranges::stable_sort(fixed, {}, [&](const Entry* entry) {
    return std::pair(has_seam && entry->bytes % 8 != 0, -BitsOf(entry->tensor.dtype));
  });
  for (Entry* entry : fixed) {
    entry->position = std::exchange(fixed_end_, fixed_end_ + entry->bytes);
    if (entry->position == seam_ && entry->bytes % 8 == 0) seam_ = fixed_end_;
  }
  if (!create) return absl::OkStatus();
  QUANTD_ASSIGN_OR_RETURN(file_, AtomicFile::Create(path_, source_));
  file_->Expect(fixed_begin_ + fixed_end_);
  return absl::OkStatus();
}

absl::Status SafetensorsWriter::Write(const std::string& key, int64_t offset, ByteView bytes) {
  Entry& entry = entries_.at(key);
  if (!entry.ragged) return file_->Write(fixed_begin_ + entry.position + offset, bytes);
  entry.kept.resize(std::max(entry.kept.size(), offset + bytes.size()));
  std::copy(bytes.begin(), bytes.end(), entry.kept.begin() + offset);
  return absl::OkStatus();
}

absl::Status SafetensorsWriter::Read(const std::string& key, int64_t offset,
                                     MutableByteView out) const {
  return file_->Read(fixed_begin_ + entries_.at(key).position + offset, out);
}

// Moves all from the seam on towards the end of the file, the last bytes first.
absl::Status SafetensorsWriter::Widen(int64_t bytes) {
  std::vector<uint8_t> block;
  for (int64_t end = fixed_end_; bytes > 0 && end > seam_; end -= std::ssize(block)) {
    block.resize(std::min<int64_t>(end - seam_, 1 << 20));
    const int64_t at = fixed_begin_ + end - std::ssize(block);
    QUANTD_RETURN_IF_ERROR(file_->Read(at, AsMutableBytes(block)));
    QUANTD_RETURN_IF_ERROR(file_->Write(at + bytes, block));
  }
  return absl::OkStatus();
}

absl::Status SafetensorsWriter::Commit() {
  int64_t inserted = 0;
  for (const auto& [key, entry] : entries_) {
    if (entry.tensor.dtype == "I64") inserted += std::ssize(entry.kept);
  }
  QUANTD_RETURN_IF_ERROR(Widen(inserted));
  int64_t middle = seam_;
  int64_t end = fixed_end_ + inserted;
  for (auto& [key, entry] : entries_) {
    if (!entry.ragged) {
      if (entry.position >= seam_ && entry.bytes > 0) entry.position += inserted;
      continue;
    }
    const int64_t width = BitsOf(entry.tensor.dtype) / 8;
    int64_t& next = width == 8 ? middle : end;
    entry.bytes = std::ssize(entry.kept);
    entry.tensor.shape = {entry.bytes / width};
    entry.position = std::exchange(next, next + entry.bytes);
    QUANTD_RETURN_IF_ERROR(file_->Write(fixed_begin_ + entry.position, entry.kept));
  }
  std::string header(8, '\0');
  format::StoreAligned(header.data(), static_cast<uint64_t>(fixed_begin_ - 8));
  header += Header();
  header.resize(fixed_begin_, ' ');
  QUANTD_RETURN_IF_ERROR(file_->Write(0, AsBytes(header)));
  return file_->Commit();
}

std::string SafetensorsWriter::Header() const {
  json header = json::object();
  if (!metadata_.empty()) header[kMetadataKey] = metadata_;
  for (const auto& [key, entry] : entries_) {
    header[key] = {{"dtype", entry.tensor.dtype},
                   {"shape", entry.tensor.shape},
                   {"data_offsets", {entry.position, entry.position + entry.bytes}}};
  }
  return header.dump();
}

}  // namespace quantd::convert
