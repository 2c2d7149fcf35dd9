#include "bench/bare.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <iostream>
#include <thread>

#include "proto/chunk_codec.h"
#include "proto/transport.h"

namespace quantd::bench {
namespace {

bool Next(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  return queue.Next(&tag, &ok) && ok;
}

void Copy(const grpc::ByteBuffer& message, uint8_t* out) {
  std::vector<grpc::Slice> slices;
  if (!message.Dump(&slices).ok()) return;
  for (const grpc::Slice& slice : slices) out = std::copy(slice.begin(), slice.end(), out);
}

struct Call {
  void Serve() {
    const bool echo = context.method() == "/bare/Echo";
    std::vector<uint8_t> copy;
    grpc::ByteBuffer message;
    for (stream.Read(&message, this); Next(queue); stream.Read(&message, this)) {
      if (echo) {
        stream.Write(message, this);
        Next(queue);
      } else {
        copy.resize(message.Length());
        Copy(message, copy.data());
      }
    }
    stream.Finish(grpc::Status::OK, this);
    Next(queue);
  }

  grpc::CompletionQueue queue;
  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter stream{&context};
};

}  // namespace

void ServeBare() {
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  for (const auto& [name, value] : wire::kTransportArguments) {
    builder.AddChannelArgument(name, value);
  }
  builder.RegisterAsyncGenericService(&service);
  const auto arrivals = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  std::cout << port << '\n' << std::flush;
  while (true) {
    const auto call = std::make_shared<Call>();
    service.RequestCall(&call->context, &call->stream, &call->queue, arrivals.get(), call.get());
    if (Next(*arrivals)) std::thread([call] { call->Serve(); }).detach();
  }
}

std::shared_ptr<grpc::Channel> BareChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  for (const auto& [name, value] : wire::kTransportArguments) arguments.SetInt(name, value);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

BareStream::BareStream(const std::shared_ptr<grpc::Channel>& channel, const std::string& method)
    : stream_(grpc::GenericStub(channel).PrepareCall(&context_, method, &queue_)) {
  stream_->StartCall(this);
  Await(1);
}

void BareStream::Send(std::span<const uint8_t> bytes) {
  while (!bytes.empty()) {
    const size_t size = std::min<size_t>(bytes.size(), wire::kMessagePayloadBytes);
    const grpc::Slice slice = wire::Borrow(bytes.first(size), nullptr);
    stream_->Write(grpc::ByteBuffer(&slice, 1), this);
    Await(1);
    bytes = bytes.subspan(size);
  }
}

void BareStream::Echo(std::span<uint8_t> bytes) {
  const grpc::Slice slice(bytes.data(), bytes.size());
  grpc::ByteBuffer reply;
  stream_->Write(grpc::ByteBuffer(&slice, 1), this);
  stream_->Read(&reply, &reply);
  Await(2);
  Copy(reply, bytes.data());
}

void BareStream::Finish() {
  grpc::Status status;
  stream_->WritesDone(this);
  stream_->Finish(&status, &status);
  Await(2);
  if (!status.ok()) throw std::runtime_error(status.error_message());
}

void BareStream::Await(int events) {
  for (int i = 0; i < events; ++i) {
    if (!Next(queue_)) throw std::runtime_error("the bare stream broke");
  }
}

}  // namespace quantd::bench
