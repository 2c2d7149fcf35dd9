// The pool, the devices and the server's life, with devices that stall and fail on demand.
#include <absl/synchronization/notification.h>
#include <grpcpp/generic/generic_stub.h>

#include <atomic>
#include <future>

#include "tests/support/drivers.h"
#include "tests/support/stock_client.h"

namespace quantd::test {
namespace {

using absl::StatusCode;

class ServerTest : public testing::Test {
 protected:
  ~ServerTest() override { Open(); }

  // Devices named "0", "1", ... whose work waits for Open.
  void Start(int devices = 1) {
    server::Backend backend;
    for (int i = 0; i < devices; ++i) {
      server::Backend cpu = Must(server::OpenCpuBackend(options_.engine.backend));
      backend.pool_memory = cpu.pool_memory;
      backend.drivers.push_back(
          std::make_unique<HookedDriver>(std::move(cpu.drivers[0]), std::to_string(i), [this] {
            ++entered_;
            gate_.WaitForNotification();
            return failing_ ? absl::InternalError("the device broke") : absl::OkStatus();
          }));
    }
    server_ = std::make_unique<TestServer>(std::move(backend), options_);
  }

  void Open() {
    if (!gate_.HasBeenNotified()) gate_.Notify();
  }

  void StartWithMetrics() {
    options_.metrics_listen = "127.0.0.1:0";
    Start();
  }

  // Gives the device that served it.
  std::future<absl::StatusOr<std::string>> Call(const Tensor& tensor,
                                                const CallOptions& call = {}) {
    return std::async(
        std::launch::async,
        [&tensor, call, client = server_->client()]() -> absl::StatusOr<std::string> {
          std::vector<uint8_t> codes(Elements(tensor.info.shape) / 2);
          std::vector<uint8_t> absmax(codes.size() / 8);
          MemorySource source({{"values", tensor.data}});
          MemorySink sink({{"codes", AsMutableBytes(codes)}, {"absmax", AsMutableBytes(absmax)}});
          const auto summary = client.Run(QuantizeOp{{Nf4{}, tensor.info}}, source, sink, call);
          if (!summary.ok()) return summary.status();
          return summary->device;
        });
  }

  bool Entered(int count) const {
    return Eventually([&] { return entered_ == count; });
  }
  bool Reads(const std::string& series, double value) const {
    return Eventually([&] { return server_->Metric(series) == value; });
  }
  bool AtRest() const {
    return Eventually([&] { return server_->AtRest(); });
  }

  // The reply to a method whose generated classes are not at hand.
  std::string RawCall(const std::string& method, const std::string& request) const {
    grpc::ClientContext context;
    grpc::CompletionQueue queue;
    const auto stream =
        grpc::GenericStub(ChannelTo(*server_)).PrepareCall(&context, method, &queue);
    void* tag = nullptr;
    bool ok = false;
    grpc::Slice bytes(request);
    grpc::ByteBuffer reply;
    grpc::Status status;
    stream->StartCall(&ok);
    queue.Next(&tag, &ok);
    stream->WriteLast(grpc::ByteBuffer(&bytes, 1), {}, &ok);
    queue.Next(&tag, &ok);
    stream->Read(&reply, &ok);
    queue.Next(&tag, &ok);
    stream->Finish(&status, &ok);
    queue.Next(&tag, &ok);
    EXPECT_TRUE(status.ok() && reply.DumpToSingleSlice(&bytes).ok()) << status.error_message();
    return {bytes.begin(), bytes.end()};
  }

  const Tensor small_ = Filled(DType::kF16, {64, 64}, 1);
  const Tensor large_ = Filled(DType::kF16, {1024, 1024}, 1);
  server::ServerOptions options_ = SmallOptions();
  absl::Notification gate_;
  std::atomic<int> entered_ = 0;
  std::atomic<bool> failing_ = false;
  std::unique_ptr<TestServer> server_;
};

TEST_F(ServerTest, TilesOfOneCallOverlapUpToItsShareOfThePool) {
  StartWithMetrics();
  auto call = Call(large_);
  EXPECT_TRUE(Entered(server::SlotPool::kDepth));
  EXPECT_EQ(server_->Metric("quantd_pool_used_bytes"), server::SlotPool::kDepth * (64 << 10));
  Open();
  EXPECT_TRUE(call.get().ok());
  EXPECT_TRUE(AtRest());
}

TEST_F(ServerTest, TheLeastLoadedDeviceGetsTheWork) {
  Start(2);
  auto heavy = Call(large_);
  EXPECT_TRUE(Entered(4));
  auto first = Call(small_);
  EXPECT_TRUE(Entered(5));
  auto second = Call(small_);
  EXPECT_TRUE(Entered(6));
  Open();
  const std::string busy = Must(heavy.get());
  EXPECT_NE(Must(first.get()), busy);
  EXPECT_NE(Must(second.get()), busy);
  EXPECT_TRUE(AtRest());
  EXPECT_NE(Must(Call(small_).get()), Must(Call(small_).get()));
}

TEST_F(ServerTest, AFullPoolQueuesAndThenRefuses) {
  options_.engine.backend.pool_bytes = options_.engine.backend.slot_bytes;
  options_.engine.max_queue = 1;
  StartWithMetrics();
  auto running = Call(large_);
  EXPECT_TRUE(Entered(1));
  auto waiting = Call(large_);
  EXPECT_TRUE(Reads("quantd_pool_waiting", 1));
  EXPECT_TRUE(Fails(Call(small_).get().status(), StatusCode::kResourceExhausted, "--max_queue"));
  Open();
  EXPECT_TRUE(running.get().ok());
  EXPECT_TRUE(waiting.get().ok());
  EXPECT_EQ(server_->Metric("quantd_pool_waits_total"), 1);
  // One slot is enough for every stage, and for a reply of several parts.
  const QuantizedTensor held = Must(server_->client().Quantize(large_, Nf4{64, true}));
  EXPECT_TRUE(server_->client().Matmul(held, large_).ok());
}

TEST_F(ServerTest, ACancelledCallsSlotsStayWithTheDeviceUntilItHasDone) {
  options_.engine.backend.streams = 1;
  StartWithMetrics();
  std::stop_source stop;
  auto call = Call(large_, {.stop = stop.get_token()});
  EXPECT_TRUE(Reads("quantd_pool_used_bytes", 4 << 16));
  stop.request_stop();
  EXPECT_EQ(call.get().status().code(), StatusCode::kCancelled);
  EXPECT_TRUE(Reads(R"(quantd_calls_total{rpc="Quantize",status="CANCELLED"})", 1));
  EXPECT_EQ(server_->engine().pool().stats().slots_in_use, 4);
  Open();
  EXPECT_TRUE(AtRest());
  EXPECT_EQ(entered_, 1) << "queued work of a cancelled call must not run";
}

TEST_F(ServerTest, ADeadlineEndsACallThatTheDeviceHolds) {
  Start();
  EXPECT_EQ(Call(large_, {.deadline = absl::Now() + absl::Milliseconds(300)}).get().status().code(),
            StatusCode::kDeadlineExceeded);
  Open();
  EXPECT_TRUE(AtRest());
}

TEST_F(ServerTest, ADeviceErrorFailsOnlyItsCall) {
  Start();
  Open();
  failing_ = true;
  EXPECT_TRUE(Fails(Call(large_).get().status(), StatusCode::kInternal, "the device broke"));
  EXPECT_TRUE(AtRest());
  failing_ = false;
  EXPECT_TRUE(Call(large_).get().ok());
}

TEST_F(ServerTest, PartsMayRunAheadOnlyWithinTheBudget) {
  options_.engine.reorder_bytes = 1 << 20;
  Start();
  Open();
  Random random(3);
  const QuantizedTensor tensor =
      RandomQuantized({Affine{8, 32}, {DType::kF16, {3072, 4096}}}, random);
  v1::DequantizeRequest request = wire::RequestFor(DequantizeOp{tensor.info});
  AddChunk(request, "codes", 0, tensor.parts.at("codes"));
  EXPECT_TRUE(Fails(Send(*server_, std::vector{request}).status, StatusCode::kResourceExhausted,
                    "part 'codes' is 12582912 bytes ahead"));
  EXPECT_TRUE(AtRest());
  // The client library interleaves.
  EXPECT_TRUE(server_->client().Dequantize(tensor).ok());
}

TEST_F(ServerTest, StoppingLetsOpenCallsFinish) {
  Start();
  auto call = Call(large_);
  EXPECT_TRUE(Entered(4));
  const Client other = Must(Client::Create({server_->address()}));
  const std::jthread stopper([stopping = std::move(server_)]() mutable { stopping = nullptr; });
  EXPECT_TRUE(Eventually([&] { return !other.GetInfo().ok(); }));
  Open();
  EXPECT_TRUE(call.get().ok());
}

TEST_F(ServerTest, StoppingCancelsWhatOutlastsTheDrain) {
  options_.drain_timeout = absl::Milliseconds(50);
  Start();
  grpc::ClientContext context;
  const auto stream = v1::Quantizer::NewStub(ChannelTo(*server_))->Quantize(&context);
  v1::Response header;
  ASSERT_TRUE(stream->Write(wire::RequestFor(QuantizeOp{{Nf4{}, large_.info}})) &&
              stream->Read(&header));
  server_ = nullptr;
  EXPECT_FALSE(stream->Finish().ok());
}

TEST_F(ServerTest, ATakenPortIsAnError) {
  Start();
  for (std::string server::ServerOptions::* address :
       {&server::ServerOptions::listen, &server::ServerOptions::metrics_listen}) {
    server::ServerOptions options = options_;
    options.*address = server_->address();
    EXPECT_TRUE(
        Fails(server::Server::Start(Must(server::OpenCpuBackend(options.engine.backend)), options)
                  .status(),
              StatusCode::kUnavailable, "the port is taken"));
  }
}

TEST_F(ServerTest, AnswersHealthAndReflection) {
  Start();
  // HealthCheckResponse{status: SERVING}, for the server and for the service.
  EXPECT_EQ(RawCall("/grpc.health.v1.Health/Check", ""), "\x08\x01");
  EXPECT_EQ(RawCall("/grpc.health.v1.Health/Check", "\x0a\x13quantd.v1.Quantizer"), "\x08\x01");
  // ServerReflectionRequest{file_containing_symbol}.
  const std::string file = RawCall("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
                                   "\x22\x13quantd.v1.Quantizer");
  EXPECT_NE(file.find("QuantizedMatmul"), std::string::npos);
}

TEST_F(ServerTest, CountsWhatItServes) {
  StartWithMetrics();
  Open();
  const Client& client = server_->client();
  const QuantizedTensor weights = Must(client.Quantize(small_, Affine{}));
  Must(client.Matmul(weights, Filled(DType::kF16, {3, 64}, 1)));
  EXPECT_FALSE(client.Quantize(Filled(DType::kF16, {1, 64}, NAN), Affine{}).ok());
  const ServerInfo info = Must(client.GetInfo());
  EXPECT_EQ(info.limits.at("pool_bytes"), 1 << 20);
  EXPECT_EQ(info.schemes.size(), std::variant_size_v<Scheme>);

  const std::string labels = R"(device="0",rpc="Quantize",scheme="affine"})";
  const std::map<std::string, double> expected = {
      {R"(quantd_calls_total{rpc="Quantize",status="OK"})", 1},
      {R"(quantd_calls_total{rpc="Quantize",status="INVALID_ARGUMENT"})", 1},
      {R"(quantd_calls_total{rpc="GetInfo",status="OK"})", 1},
      {R"(quantd_open_calls{rpc="Quantize"})", 0},
      {"quantd_operations_total{" + labels, 1},
      {"quantd_elements_total{" + labels, 4096},
      {R"(quantd_bytes_total{device="0",direction="in",rpc="Quantize",scheme="affine"})", 8192},
      {R"(quantd_bytes_total{device="0",direction="out",rpc="Quantize",scheme="affine"})", 2304},
      {R"(quantd_matmul_flops_total{device="0",scheme="affine"})", 2 * 3 * 64 * 64},
      {R"(quantd_operation_seconds_count{rpc="QuantizedMatmul"})", 1},
      {R"(quantd_phase_seconds_count{phase="download",rpc="Quantize"})", 1},
      {"quantd_pool_bytes", 1 << 20},
      {R"(quantd_device_memory_used_bytes{device="0"})", 0},
      {R"(quantd_device_memory_limit_bytes{device="0"})", info.devices.at(0).memory_limit_bytes}};
  for (const auto& [series, value] : expected) EXPECT_TRUE(Reads(series, value)) << series;
}

}  // namespace
}  // namespace quantd::test
