// gRPC with nothing on top: the ceiling for the service. It has quantd's transport settings, and
// like quantd a thread and a completion queue for each stream.
#pragma once

#include <grpcpp/generic/generic_stub.h>

#include <memory>
#include <span>
#include <string>

namespace quantd::bench {

// Prints its port, and serves for ever. "/bare/Sink" copies each message once and drops it;
// "/bare/Echo" sends each back.
[[noreturn]] void ServeBare();

// On a connection of its own.
std::shared_ptr<grpc::Channel> BareChannel(const std::string& address);

// Its methods throw if the stream fails.
class BareStream {
 public:
  BareStream(const std::shared_ptr<grpc::Channel>& channel, const std::string& method);

  // In messages of 1 MiB, without a copy.
  void Send(std::span<const uint8_t> bytes);
  void Echo(std::span<uint8_t> bytes);
  void Finish();

 private:
  void Await(int events);

  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
};

}  // namespace quantd::bench
