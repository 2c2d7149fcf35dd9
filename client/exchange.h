#pragma once

#include <grpcpp/generic/generic_stub.h>

#include <map>
#include <memory>
#include <string>

#include "client/channel.h"
#include "client/transfer.h"

namespace quantd::client {

using Headers = std::map<std::string, std::string>;

void Prepare(grpc::ClientContext& context, const Headers& headers, absl::Time deadline);

// One stream. It keeps one read and one write outstanding, on the thread that runs it.
class Exchange {
 public:
  // `deadline` is for the whole stream.
  Exchange(Channels::Lease channel, wire::Rpc rpc, const Headers& headers, absl::Time deadline);
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  // Ends the stream after the `last` operation, and after any failure or exception.
  absl::StatusOr<Outcome> Run(Segment& segment, Payload& payload, const CallOptions& call,
                              bool last);

  bool open() const { return !finished_ && !cancelled_; }
  absl::Duration age() const;

 private:
  // Returns whether the server has ended the stream.
  absl::StatusOr<bool> Pump(Sender& sender, Receiver& receiver, Payload& payload,
                            absl::Time deadline, bool last);
  absl::Status Write(Sender& sender, bool last);
  void Read();
  // An operation's tag is the flag that says that it is outstanding. Null past the deadline.
  const bool* Next(bool& ok, absl::Time deadline, bool eager = false);
  void Cancel();
  // Cancels the stream if it has not ended by the deadline.
  absl::Status Finish(absl::Time deadline);

  const Channels::Lease channel_;
  const wire::Rpc rpc_;
  const absl::Time opened_;
  grpc::CompletionQueue queue_;
  // These two go once the stream has ended: until then gRPC keeps the slices that it never sent.
  std::unique_ptr<grpc::ClientContext> context_ = std::make_unique<grpc::ClientContext>();
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  grpc::ByteBuffer incoming_;
  bool reading_ = false;
  bool writing_ = false;
  bool finished_ = false;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace quantd::client
