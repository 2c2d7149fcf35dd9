#pragma once

#include <absl/status/statusor.h>
#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <string>

#include "quantd/client.h"

namespace quantd::client {

absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const std::string& address);

// A call's context, with the caller's deadline and cancellation attached.
class CallContext {
 public:
  explicit CallContext(const CallOptions& options);

  grpc::ClientContext* get() { return &context_; }

 private:
  struct Cancel {
    grpc::ClientContext* context;
    void operator()() const { context->TryCancel(); }
  };

  grpc::ClientContext context_;
  std::stop_callback<Cancel> on_stop_;
};

absl::Status FromGrpc(const grpc::Status& status);

}  // namespace quantd::client
