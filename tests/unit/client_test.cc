// What the client library adds to the protocol.
#include <absl/time/clock.h>
#include <grpcpp/server_builder.h>

#include "quantd/v1/quantizer.grpc.pb.h"
#include "tests/support/servers.h"

namespace quantd::test {
namespace {

using absl::StatusCode;

class ClientTest : public testing::Test {
 protected:
  // Zeros, as many as asked for, and a record of how far they ran ahead of the output.
  struct Stream : Source, Sink {
    absl::Status Read(const Part& /*part*/, int64_t offset, MutableByteView out) override {
      std::fill(out.begin(), out.end(), 0);
      lead = std::max(lead, offset - 2 * written);
      return on_read(offset);
    }
    absl::Status Write(const Part& /*part*/, int64_t offset, ByteView bytes) override {
      written += std::ssize(bytes);
      return on_write(offset);
    }

    int64_t written = 0;
    int64_t lead = 0;
    std::function<absl::Status(int64_t)> on_read = [](int64_t) { return absl::OkStatus(); };
    std::function<absl::Status(int64_t)> on_write = on_read;
  };

  absl::Status Pack(int64_t bytes, const CallOptions& call = {}) {
    return server_.client()
        .Run(QuantizeOp{{Uint4{}, {DType::kU8, {bytes}}}}, stream_, stream_, call)
        .status();
  }

  TestServer server_;
  Stream stream_;
};

TEST_F(ClientTest, StreamsWithoutHoldingTheTensorAndReportsProgress) {
  constexpr int64_t kBytes = 512 << 20;
  Progress last;
  Must(Pack(kBytes, {.progress =
                         [&](const Progress& now) {
                           EXPECT_GE(now.bytes_sent, last.bytes_sent);
                           EXPECT_GE(now.bytes_received, last.bytes_received);
                           last = now;
                         },
                     .stripes = 1}));
  EXPECT_EQ(stream_.written, kBytes / 2);
  EXPECT_LT(stream_.lead, kBytes / 4);
  EXPECT_EQ(last.bytes_sent, kBytes);
  EXPECT_EQ(last.bytes_to_send, kBytes);
  EXPECT_EQ(last.bytes_received, kBytes / 2);
  EXPECT_EQ(last.bytes_to_receive, kBytes / 2);
}

TEST_F(ClientTest, TheCallersOwnFailureEndsTheCall) {
  const auto fine = stream_.on_read;
  const auto failing = [](int64_t offset) {
    return offset > 3 << 20 ? absl::AbortedError("disk") : absl::OkStatus();
  };
  stream_.on_read = failing;
  EXPECT_TRUE(Fails(Pack(1LL << 40), StatusCode::kAborted, "disk"));
  stream_.on_read = fine;
  stream_.on_write = failing;
  EXPECT_TRUE(Fails(Pack(1LL << 40), StatusCode::kAborted, "disk"));
  stream_.on_write = [](int64_t) -> absl::Status { throw std::runtime_error("thrown"); };
  EXPECT_THROW(Pack(1LL << 40).IgnoreError(), std::runtime_error);
  EXPECT_TRUE(Eventually([&] { return server_.AtRest(); }));
}

TEST_F(ClientTest, DeadlinesAndStopsEndEvenAnEndlessCall) {
  EXPECT_EQ(Pack(1LL << 40, {.deadline = absl::Now() + absl::Milliseconds(100)}).code(),
            StatusCode::kDeadlineExceeded);
  EXPECT_EQ(Pack(2, {.deadline = absl::Now() - absl::Seconds(1)}).code(),
            StatusCode::kDeadlineExceeded);
  const std::stop_source stop;
  stop.request_stop();
  EXPECT_EQ(Pack(1LL << 40, {.stop = stop.get_token()}).code(), StatusCode::kCancelled);
  EXPECT_TRUE(Pack(2).ok());
}

TEST_F(ClientTest, BuffersOfTheWrongSizeAreRefusedBeforeAnythingIsSent) {
  Tensor tensor = Filled(DType::kF16, {2, 64}, 1);
  QuantizedTensor quantized = Must(server_.client().Quantize(tensor, Affine{}));
  tensor.data.pop_back();
  EXPECT_TRUE(IsInvalid(
      server_.client().Quantize(tensor, Affine{}),
      "too few bytes: part 'values' is f16 [2, 64], or 256 bytes, but its buffer has 255"));
  quantized.parts.erase("biases");
  EXPECT_TRUE(IsInvalid(server_.client().Dequantize(quantized), "no buffer for part 'biases'"));
}

TEST_F(ClientTest, SeveralServersTakeCallsInTurn) {
  server::ServerOptions options = SmallOptions();
  options.engine.max_queue = 7;
  const TestServer second(options);
  const std::string by_name = "localhost" + second.address().substr(second.address().find(':'));
  const Client client = Must(Client::Create({server_.address() + ", " + by_name}));
  const auto who = [&] { return Must(client.GetInfo()).limits.at("max_queue"); };
  EXPECT_TRUE(Eventually([&] { return who() == 7; }));
  EXPECT_TRUE(Eventually([&] { return who() != 7; }));
}

TEST_F(ClientTest, HeadersThatHttpForbidsAreRefused) {
  EXPECT_TRUE(Pack(2, {.metadata = {{"traceparent", "00-01"}}}).ok());
  EXPECT_TRUE(
      Fails(Pack(2, {.metadata = {{"Trace", "a"}}}), StatusCode::kInvalidArgument, "'Trace'"));
  EXPECT_TRUE(Fails(Pack(2, {.metadata = {{"a", "b\n"}}}), StatusCode::kInvalidArgument, "ASCII"));
  EXPECT_TRUE(IsInvalid(Client::Create({.token = "s\xc3\xa9same"}), "'authorization'"));
}

TEST(ClientAddress, ABadOneOrADeadServerIsNamed) {
  for (const char* address :
       {"", "localhost", "http://localhost:50051", "localhost:99999", "127.0.0.1:1,"}) {
    EXPECT_TRUE(IsInvalid(Client::Create({address}), "is not HOST:PORT")) << address;
  }
  const std::string gone = TestServer().address();
  const Client client =
      Must(Client::Create({.address = gone, .retry_timeout = absl::Milliseconds(100)}));
  EXPECT_TRUE(Fails(client.Quantize(Filled(DType::kF16, {1, 64}, 1), Affine{}).status(),
                    StatusCode::kUnavailable, gone));
}

// Has lost the weights that it called "first", and calls them "second" when they come again.
class RenamingService : public v1::Quantizer::Service {
 public:
  grpc::Status PutWeights(
      grpc::ServerContext* /*context*/,
      grpc::ServerReaderWriter<v1::Response, v1::PutWeightsRequest>* stream) override {
    v1::Response reply;
    reply.mutable_summary()->set_handle("first");
    for (v1::PutWeightsRequest request; stream->Read(&request);) stream->Write(reply);
    return grpc::Status::OK;
  }

  grpc::Status QuantizedMatmul(
      grpc::ServerContext* /*context*/,
      grpc::ServerReaderWriter<v1::Response, v1::MatmulRequest>* stream) override {
    for (v1::MatmulRequest request; stream->Read(&request);) {
      v1::Response reply;
      if (request.has_put()) ++puts;
      if (request.has_put() || request.header().handle() == "second") {
        reply.mutable_summary()->set_handle("second");
      } else {
        reply.set_weights_missing(true);
      }
      stream->Write(reply);
    }
    return grpc::Status::OK;
  }

  std::atomic<int> puts = 0;
};

TEST_F(ClientTest, UsesTheHandleThatItGetsBack) {
  RenamingService service;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  const auto server = builder.RegisterService(&service).BuildAndStart();
  const Client client = Must(Client::Create({.address = "127.0.0.1:" + std::to_string(port)}));
  const Weights weights = Must(
      client.PutWeights(Must(server_.client().Quantize(Filled(DType::kF16, {2, 64}, 1), Nf4{}))));
  const std::string& first = weights.handle();
  for (int i = 0; i < 2; ++i) Must(client.Matmul(weights, Filled(DType::kF16, {0, 64}, 1)));
  EXPECT_EQ(first, "first");
  EXPECT_EQ(weights.handle(), "second");
  EXPECT_EQ(service.puts, 1);
}

}  // namespace
}  // namespace quantd::test
