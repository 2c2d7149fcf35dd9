// The two halves of one attempt at a segment.
#pragma once

#include <absl/status/statusor.h>

#include <vector>

#include "client/payload.h"
#include "proto/chunk_codec.h"
#include "proto/convert.h"

namespace quantd::client {

// A stretch, and how much of it has gone or come in this attempt.
struct Cursor {
  Stretch* stretch;
  int64_t done = 0;
  // The start of an element whose end is in the next chunk.
  absl::Cord carry = {};
};

// Cuts the input into messages, in the order in which the server can use it: first the parts that
// every piece needs, then the others abreast.
class Sender {
 public:
  Sender(wire::Rpc rpc, Segment& segment, Payload& payload);

  bool finished() const { return writer_.empty() && left_ == 0; }
  absl::StatusOr<grpc::ByteBuffer> NextMessage();

 private:
  absl::StatusOr<grpc::Slice> SliceOf(const Cursor& cursor, int64_t bytes);

  Payload& payload_;
  std::vector<Cursor> cursors_;
  int64_t total_ = 0;
  int64_t left_ = 0;
  wire::FrameWriter writer_;
};

struct Outcome {
  Summary summary;
  std::string handle = {};
  bool weights_missing = false;
  // Whether an earlier attempt failed.
  bool retried = false;
};

// Checks the reply and passes its bytes on.
class Receiver {
 public:
  Receiver(Segment& segment, Payload& payload);

  absl::Status Accept(grpc::ByteBuffer& message);
  bool finished() const { return reply_.has_summary() || reply_.weights_missing(); }
  absl::StatusOr<Outcome> Finish();

 private:
  absl::Status Accept(const wire::Chunk& chunk);

  Segment& segment_;
  Payload& payload_;
  std::vector<Cursor> cursors_;
  v1::Response reply_;
  bool announced_ = false;
};

}  // namespace quantd::client
