#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <deque>
#include <string>

#include "server/engine/execution.h"

namespace quantd::server {

// One operation's reply, as far as it is ready and not yet sent, cut into messages.
class Outbox {
 public:
  void AddHeader(const Report& report);
  void Add(Output output);
  void AddSummary(const Report& report);
  // The whole of a reply.
  void AddWeightsMissing();

  // Whether to send now. A small operation whose input is all here is answered in one message, and
  // a larger one's header travels with its first bytes.
  bool Ready(bool input_complete) const;
  bool empty() const { return header_.empty() && pieces_.empty() && summary_.empty(); }

  grpc::ByteBuffer TakeMessage();

 private:
  struct Piece {
    std::string part;
    int64_t offset;
    grpc::Slice bytes;
  };

  bool small_ = false;
  std::string header_;
  std::deque<Piece> pieces_;
  std::string summary_;
};

}  // namespace quantd::server
