#include "client/convert/containers/gguf_writer.h"

#include <absl/strings/strip.h>

#include <algorithm>

#include "common/status.h"

namespace quantd::convert {
namespace {

template <class T>
void Put(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

void PutText(std::string& out, const std::string& text) {
  Put<uint64_t>(out, text.size());
  out += text;
}

}  // namespace

GgufWriter::GgufWriter(const std::string& path, const GgufMetadata& metadata,
                       const std::vector<GgufTensor>& tensors, size_t files)
    : places_(tensors.size()) {
  using Kind = GgufMetadata::Kind;
  for (size_t index = 0; index < files; ++index) {
    File& file = files_.emplace_back(File{path});
    GgufMetadata own = index == 0 ? metadata : GgufMetadata();
    if (files > 1) {
      file.path = SplitPath(std::string(absl::StripSuffix(path, ".gguf")), index, files);
      own.SetInteger("split.no", Kind::kU16, index);
      own.SetInteger("split.count", Kind::kU16, files);
      own.SetInteger("split.tensors.count", Kind::kI32, tensors.size());
    }
    const int64_t alignment = own.alignment();
    std::string list;
    uint64_t count = 0;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const GgufTensor& tensor = tensors[i];
      if (files > 1 && tensor.file != index) continue;
      places_[i] = {index, file.bytes};
      PutText(list, tensor.name);
      Put<uint32_t>(list, tensor.shape.size());
      std::for_each(tensor.shape.rbegin(), tensor.shape.rend(),
                    [&](int64_t size) { Put(list, size); });
      Put(list, tensor.type.number);
      Put(list, file.bytes);
      file.bytes += format::RoundUp(tensor.size(), alignment);
      ++count;
    }
    file.header = "GGUF";
    Put<uint32_t>(file.header, 3);
    Put(file.header, count);
    Put<uint64_t>(file.header, own.entries().size());
    for (const GgufMetadata::Entry& entry : own.entries()) {
      PutText(file.header, entry.key);
      file.header += entry.encoded;
    }
    file.header += list;
    file.header.resize(format::RoundUp(std::ssize(file.header), alignment));
    file.bytes += std::ssize(file.header);
  }
}

int64_t GgufWriter::bytes() const {
  int64_t total = 0;
  for (const File& file : files_) total += file.bytes;
  return total;
}

absl::Status GgufWriter::Create(std::filesystem::perms source) {
  for (File& file : files_) {
    QUANTD_ASSIGN_OR_RETURN(file.file, AtomicFile::Create(file.path, source));
    file.file->Expect(file.bytes);
    // The last byte gives the file its length, so that any padding reads as zeros.
    QUANTD_RETURN_IF_ERROR(file.file->Write(file.bytes - 1, {0}));
    QUANTD_RETURN_IF_ERROR(file.file->Write(0, AsBytes(file.header)));
  }
  return absl::OkStatus();
}

absl::Status GgufWriter::Write(size_t tensor, int64_t offset, ByteView bytes) {
  const File& file = files_[places_[tensor].file];
  return file.file->Write(std::ssize(file.header) + places_[tensor].offset + offset, bytes);
}

absl::Status GgufWriter::Read(size_t tensor, int64_t offset, MutableByteView out) const {
  const File& file = files_[places_[tensor].file];
  return file.file->Read(std::ssize(file.header) + places_[tensor].offset + offset, out);
}

// The first file comes last, since that is the one by which a model is opened.
absl::Status GgufWriter::Commit() {
  for (auto file = files_.rbegin(); file != files_.rend(); ++file)
    QUANTD_RETURN_IF_ERROR(file->file->Commit());
  return absl::OkStatus();
}

}  // namespace quantd::convert
