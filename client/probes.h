#pragma once

#include <absl/time/time.h>
#include <grpcpp/generic/generic_stub.h>

#include <list>
#include <memory>

namespace quantd::client {

// Health checks, sent all at once. A channel gives them to its servers in turn.
class Probes {
 public:
  explicit Probes(const std::shared_ptr<grpc::Channel>& channel);
  // Cancels those that have not ended.
  ~Probes();
  Probes(const Probes&) = delete;
  Probes& operator=(const Probes&) = delete;

  // Returns whether all have ended, well or not.
  bool Wait(absl::Duration time);
  // Whether any has reached a server, whatever that said.
  bool answered() const { return answered_; }

 private:
  struct Probe {
    grpc::ClientContext context;
    grpc::ByteBuffer reply;
    grpc::Status status;
    std::unique_ptr<grpc::GenericClientAsyncResponseReader> call;
  };

  grpc::CompletionQueue queue_;
  std::list<Probe> probes_;
  size_t ended_ = 0;
  bool answered_ = false;
};

}  // namespace quantd::client
