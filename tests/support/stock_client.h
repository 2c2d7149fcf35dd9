// The service as a stock generated client sees it, with default options.
#pragma once

#include <grpcpp/create_channel.h>

#include <thread>
#include <vector>

#include "common/local_socket.h"
#include "quantd/v1/quantizer.grpc.pb.h"
#include "tests/support/requests.h"
#include "tests/support/servers.h"

namespace quantd::test {

struct Reply {
  absl::Status status;
  std::vector<v1::Response> messages;
  // The parts of each operation that reached its summary.
  std::vector<std::map<std::string, std::vector<uint8_t>>> results;
};

template <class Request>
void AddChunk(Request& request, const std::string& part, uint64_t offset, ByteView bytes) {
  v1::Chunk& chunk = *request.add_chunks();
  chunk.set_part(part);
  chunk.set_offset(offset);
  chunk.mutable_data()->assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

inline std::shared_ptr<grpc::Channel> ChannelTo(const TestServer& server) {
  return grpc::CreateChannel(server.address(), grpc::InsecureChannelCredentials());
}

template <class Request>
auto OpenStream(v1::Quantizer::Stub& stub, grpc::ClientContext& context) {
  if constexpr (std::is_same_v<Request, v1::QuantizeRequest>) {
    return stub.Quantize(&context);
  } else if constexpr (std::is_same_v<Request, v1::DequantizeRequest>) {
    return stub.Dequantize(&context);
  } else if constexpr (std::is_same_v<Request, v1::PutWeightsRequest>) {
    return stub.PutWeights(&context);
  } else {
    return stub.QuantizedMatmul(&context);
  }
}

// On a connection to the socket for shared memory.
inline absl::StatusOr<std::string> AskForRegion(const Descriptor& owner,
                                                const v1::ShareRequest& request,
                                                int descriptor = -1) {
  Must(SendPacket(owner, request.SerializeAsString(), descriptor));
  v1::ShareResponse reply;
  EXPECT_TRUE(reply.ParseFromString(Must(ReceivePacket(owner)).bytes));
  if (reply.code() == 0) return reply.region();
  return absl::Status(static_cast<absl::StatusCode>(reply.code()), reply.message());
}

// Sends the messages on one stream, and reads meanwhile.
template <class Request>
Reply Send(const TestServer& server, const std::vector<Request>& requests) {
  const auto stub = v1::Quantizer::NewStub(ChannelTo(server));
  grpc::ClientContext context;
  const auto stream = OpenStream<Request>(*stub, context);
  std::thread writer([&] {
    for (const Request& request : requests) stream->Write(request);
    stream->WritesDone();
  });
  Reply reply;
  std::map<std::string, std::vector<uint8_t>> parts;
  for (v1::Response response; stream->Read(&response);) {
    for (const v1::PartInfo& part : response.header().parts()) parts[part.name()];
    for (const v1::Chunk& chunk : response.chunks()) {
      std::vector<uint8_t>& bytes = parts.at(chunk.part());
      EXPECT_EQ(chunk.offset(), bytes.size());
      bytes.insert(bytes.end(), chunk.data().begin(), chunk.data().end());
    }
    if (response.has_summary()) reply.results.push_back(std::exchange(parts, {}));
    reply.messages.push_back(response);
  }
  writer.join();
  const grpc::Status status = stream->Finish();
  reply.status = {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  return reply;
}

}  // namespace quantd::test
