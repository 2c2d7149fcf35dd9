#include "proto/chunk_codec.h"

#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <utility>

namespace quantd::wire {
namespace {

using google::protobuf::io::CodedInputStream;

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

constexpr uint32_t Tag(uint32_t field, WireType type) { return field << 3 | type; }

constexpr uint32_t kChunksTag = Tag(15, kDelimited);
constexpr uint32_t kPartTag = Tag(1, kDelimited);
constexpr uint32_t kOffsetTag = Tag(2, kVarint);
constexpr uint32_t kDataTag = Tag(15, kDelimited);

// When gRPC 1.51 is short of buffers, freeing one of its slices outside its own code crashes it. It
// frees a buffer's slices by itself, so the last reference goes into one.
void Release(grpc::Slice& slice) {
  const grpc::ByteBuffer last(&slice, 1);
  slice = grpc::Slice();
}

absl::Cord ShareSlices(const grpc::ByteBuffer& message) {
  // A short slice may keep its bytes inside itself, where a pointer would not survive a move.
  constexpr size_t kCopyBelow = 512;
  std::vector<grpc::Slice> slices;
  absl::Cord cord;
  if (!message.Dump(&slices).ok()) return cord;
  for (const grpc::Slice& slice : slices) {
    const absl::string_view bytes(reinterpret_cast<const char*>(slice.begin()), slice.size());
    if (bytes.size() < kCopyBelow) {
      cord.Append(bytes);
    } else {
      cord.Append(absl::MakeCordFromExternal(bytes, [held = slice]() mutable { Release(held); }));
    }
  }
  return cord;
}

// Walks a message's fields, and takes payloads from a cord of the same bytes.
class Parser {
 public:
  explicit Parser(grpc::ByteBuffer& message)
      : bytes_(ShareSlices(message)), reader_(&message), input_(&reader_) {}

  bool Parse(Frame& frame) {
    const int end = static_cast<int>(bytes_.size());
    while (input_.CurrentPosition() < end) {
      const int start = input_.CurrentPosition();
      const uint32_t tag = input_.ReadTag();
      if (tag == kChunksTag) {
        if (!ParseChunk(end, frame.chunks.emplace_back())) return false;
      } else {
        if (!SkipValue(tag, end)) return false;
        frame.envelope += std::string(Since(start));
      }
    }
    return true;
  }

 private:
  bool ParseChunk(int outer_end, Chunk& chunk) {
    int length = 0;
    if (!ReadLength(outer_end, length)) return false;
    const int end = input_.CurrentPosition() + length;
    while (input_.CurrentPosition() < end) {
      const uint32_t tag = input_.ReadTag();
      if (tag == kPartTag) {
        if (!ReadLength(end, length) || !input_.ReadString(&chunk.part, length)) return false;
      } else if (tag == kOffsetTag) {
        if (!input_.ReadVarint64(&chunk.offset)) return false;
      } else if (tag == kDataTag) {
        if (!ReadLength(end, length) || !input_.Skip(length)) return false;
        chunk.data = Since(input_.CurrentPosition() - length);
      } else if (!SkipValue(tag, end)) {
        return false;
      }
    }
    return input_.CurrentPosition() == end;
  }

  bool ReadLength(int end, int& length) {
    return input_.ReadVarintSizeAsInt(&length) && length <= end - input_.CurrentPosition();
  }

  bool SkipValue(uint32_t tag, int end) {
    uint64_t ignored = 0;
    int length = 0;
    if (tag >> 3 == 0) return false;
    switch (tag & 7) {
      case kVarint:
        return input_.ReadVarint64(&ignored);
      case kFixed64:
        return input_.Skip(8);
      case kDelimited:
        return ReadLength(end, length) && input_.Skip(length);
      case kFixed32:
        return input_.Skip(4);
      default:
        return false;
    }
  }

  absl::Cord Since(int start) const {
    return bytes_.Subcord(start, input_.CurrentPosition() - start);
  }

  absl::Cord bytes_;
  grpc::ProtoBufferReader reader_;
  CodedInputStream input_;
};

void AppendVarint(uint64_t value, std::string& out) {
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  out += static_cast<char>(value);
}

}  // namespace

absl::StatusOr<Frame> Decode(grpc::ByteBuffer& message) {
  Frame frame;
  if (message.Length() == 0 || Parser(message).Parse(frame)) return frame;
  return absl::InvalidArgumentError("a message is not valid Protocol Buffers");
}

void FrameWriter::AddFields(const std::string& fields) { slices_.emplace_back(fields); }

void FrameWriter::AddChunk(const std::string& part, uint64_t offset, grpc::Slice data) {
  std::string fields;
  AppendVarint(kPartTag, fields);
  AppendVarint(part.size(), fields);
  fields += part;
  AppendVarint(kOffsetTag, fields);
  AppendVarint(offset, fields);
  AppendVarint(kDataTag, fields);
  AppendVarint(data.size(), fields);
  std::string prefix;
  AppendVarint(kChunksTag, prefix);
  AppendVarint(fields.size() + data.size(), prefix);
  slices_.emplace_back(prefix + fields);
  payload_bytes_ += static_cast<int64_t>(data.size());
  slices_.push_back(std::move(data));
}

grpc::ByteBuffer FrameWriter::Finish() {
  const std::vector<grpc::Slice> slices = std::exchange(slices_, {});
  payload_bytes_ = 0;
  return {slices.data(), slices.size()};
}

grpc::Slice Borrow(std::span<const uint8_t> bytes, std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  // gRPC only reads the slices that it sends.
  return {const_cast<uint8_t*>(bytes.data()), bytes.size(),
          [](void* held) { delete static_cast<Owner*>(held); }, new Owner(std::move(owner))};
}

}  // namespace quantd::wire
