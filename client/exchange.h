#pragma once

#include <absl/strings/str_cat.h>
#include <grpcpp/generic/generic_stub.h>

#include <map>
#include <memory>
#include <string>

#include "client/channel.h"
#include "client/transfer.h"
#include "client/watch.h"

namespace quantd::client {

using Headers = std::map<std::string, std::string>;

inline std::string MethodOf(wire::Rpc rpc) { return absl::StrCat("/quantd.v1.Quantizer/", rpc); }
void Prepare(grpc::ClientContext& context, const Headers& headers, absl::Time deadline);

// One stream. It keeps one read and one write outstanding, on the thread that runs it.
class Exchange {
 public:
  // `deadline` is for the whole stream.
  Exchange(Watch& watch, Channels::Lease channel, wire::Rpc rpc, const Headers& headers,
           absl::Time deadline);
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  // Ends the stream after the `last` operation, and after any failure or exception.
  absl::StatusOr<Outcome> Run(Segment& segment, Payload& payload, const CallOptions& call,
                              bool last);
  // From any thread.
  void Cancel();

  bool open() const { return !finished_ && !cancelled_; }
  absl::Duration age() const;
  // An Apply stream takes matmuls too.
  bool Carries(wire::Rpc rpc) const;
  int64_t generation() const { return channel_->generation; }

 private:
  // All that gRPC uses until each operation has ended. A write that lies in the socket of a frozen
  // server does not end when it is cancelled, so this may have to outlive the exchange.
  struct Stream {
    // Waits for the operations.
    ~Stream();
    bool busy() const { return reading || writing || finishing; }
    // An operation's tag is the flag that says that it is outstanding. Null if none ends in time.
    const bool* Next(bool& ok, absl::Duration time, bool eager = false);

    grpc::CompletionQueue queue;
    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call;
    grpc::ByteBuffer incoming;
    grpc::Status status;
    bool reading = false;
    bool writing = false;
    bool finishing = false;
  };

  // Returns whether the server has ended the stream.
  absl::StatusOr<bool> Pump(Sender& sender, Receiver& receiver, Payload& payload,
                            Watch::Attempt& attempt, const CallOptions& call, bool last);
  absl::Status Write(Sender& sender, bool last);
  void Read();
  // Cancels the stream if it has not ended by the deadline.
  absl::Status Finish(absl::Time deadline);

  Watch& watch_;
  const Channels::Lease channel_;
  const wire::Rpc rpc_;
  const absl::Time opened_;
  std::unique_ptr<Stream> stream_ = std::make_unique<Stream>();
  bool finished_ = false;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace quantd::client
