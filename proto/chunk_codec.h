// Reads and writes the streaming messages without copying their payload.
//
// The generated classes copy every `bytes` field into a string. All the streaming messages keep
// their chunks in field 15, so this codec handles that field and leaves the others to them.
#pragma once

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/slice.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace quantd::wire {

// What both ends put in a message at most. A stock client accepts four times as much.
inline constexpr int64_t kMessagePayloadBytes = 1 << 20;
// What the server accepts.
inline constexpr int kMaxMessageBytes = 64 << 20;

struct Chunk {
  std::string part;
  uint64_t offset = 0;
  // Shares the slices in which the message arrived.
  absl::Cord data;
};

struct Frame {
  // The message's other fields, for the generated class to parse.
  std::string envelope;
  std::vector<Chunk> chunks;
};

absl::StatusOr<Frame> Decode(grpc::ByteBuffer& message);

// Builds one message.
class FrameWriter {
 public:
  // Adds serialized fields.
  void AddFields(const std::string& fields);
  void AddChunk(const std::string& part, uint64_t offset, grpc::Slice data);

  bool empty() const { return slices_.empty(); }
  int64_t payload_bytes() const { return payload_bytes_; }

  // Leaves the writer empty.
  grpc::ByteBuffer Finish();

 private:
  std::vector<grpc::Slice> slices_;
  int64_t payload_bytes_ = 0;
};

// A slice over `bytes` that holds `owner` until gRPC has done with it.
grpc::Slice Borrow(std::span<const uint8_t> bytes, std::shared_ptr<const void> owner);

}  // namespace quantd::wire
