// The pool, the devices and the server's life.
#include "server/rpc/wait.h"
#include "tests/support/gated.h"

namespace quantd::test {
namespace {

using absl::StatusCode;
using ServerTest = GatedTest;

TEST_F(ServerTest, PiecesOfOneCallOverlapUpToItsShareOfThePool) {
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
  EXPECT_EQ(server_->Metric("quantd_pool_waits_total"), 1);
  Open();
  EXPECT_TRUE(running.get().ok());
  EXPECT_TRUE(waiting.get().ok());
  EXPECT_LE(server_->Metric("quantd_pool_waits_total"), 2) << "an operation counts once";
  // One slot is enough for every stage, and for a reply of several parts.
  const QuantizedTensor held = Must(server_->client().Quantize(large_, Nf4{64, true}));
  EXPECT_TRUE(server_->client().Matmul(held, large_).ok());
}

TEST_F(ServerTest, ACancelledCallsSlotsStayWithTheDeviceUntilItHasDone) {
  options_.engine.backend.streams = 1;
  StartWithMetrics();
  std::stop_source stop;
  auto call = Call(large_, {.stop = stop.get_token()});
  EXPECT_TRUE(Entered(1));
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
  failure_ = StatusCode::kInternal;
  EXPECT_TRUE(Fails(Call(large_).get().status(), StatusCode::kInternal, "the device broke"));
  EXPECT_TRUE(AtRest());
  failure_ = StatusCode::kOk;
  EXPECT_TRUE(Call(large_).get().ok());
}

TEST_F(ServerTest, PartsMayRunAheadOnlyWithinTheBudget) {
  options_.engine.reorder_bytes = 1 << 20;
  Start();
  Open();
  Random random(3);
  const QuantizedTensor tensor =
      RandomQuantized({Affine{8, 32}, {DType::kF16, {3072, 4096}}}, random);
  v1::DequantizeRequest request = RequestFor(DequantizeOp{tensor.info});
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
  const Client other = Must(Client::Create({.address = server_->address(), .retry_timeout = {}}));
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
  ASSERT_TRUE(stream->Write(RequestFor(QuantizeOp{{Nf4{}, large_.info}})) && stream->Read(&header));
  server_ = nullptr;
  EXPECT_FALSE(stream->Finish().ok());
}

TEST(WaitUntil, AnEndlessWaitSleepsUntilItIsNotified) {
  std::mutex mutex;
  std::condition_variable changed;
  bool done = false;
  std::unique_lock lock(mutex);
  const std::jthread other([&] {
    const std::scoped_lock held(mutex);
    done = true;
    changed.notify_all();
  });
  for (int turn = 0; turn < 10 && !done; ++turn) {
    server::WaitUntil(changed, lock, std::chrono::steady_clock::time_point::max());
  }
  EXPECT_TRUE(done);
  lock.unlock();
}

TEST_F(ServerTest, StoppingGoesUnreadyServesOnAndThenClosesIdleStreams) {
  options_.shutdown_delay = absl::Seconds(3);
  options_.drain_timeout = absl::Hours(1);
  StartWithMetrics();
  Open();
  const int port = server_->metrics_port();
  const Client other = Must(Client::Create({server_->address()}));
  EXPECT_EQ(HttpGet(port, "/readyz").first, 200);
  EXPECT_TRUE(other.GetInfo().ok());
  grpc::ClientContext context;
  const auto idle = v1::Quantizer::NewStub(ChannelTo(*server_))->Quantize(&context);
  const std::jthread stopper([stopping = std::move(server_)]() mutable { stopping = nullptr; });
  EXPECT_TRUE(Eventually([&] { return HttpGet(port, "/readyz").first == 503; }));
  EXPECT_EQ(HttpGet(port, "/livez").first, 200);
  EXPECT_TRUE(other.Quantize(small_, Nf4{}).ok());
  EXPECT_EQ(idle->Finish().error_message(), "the server is stopping");
}

TEST_F(ServerTest, AStickyErrorTakesItsDeviceOutOfService) {
  StartWithMetrics(2);
  Open();
  const Client client = Must(Client::Create({server_->address()}));
  const Weights weights = Must(client.PutWeights(small_, Nf4{}));
  const Tensor y = Must(client.Matmul(weights, small_));
  ASSERT_GT(server_->engine().weights().budget(0).used(), 0);
  failure_ = StatusCode::kUnavailable;
  EXPECT_EQ(Must(client.Matmul(weights, small_)).data, y.data);
  failure_ = StatusCode::kOk;
  for (int i = 0; i < 4; ++i) EXPECT_EQ(Must(Call(small_).get()), "1");
  EXPECT_EQ(server_->Metric(R"(quantd_device_up{device="0"})"), 0);
  EXPECT_FALSE(Must(client.GetInfo()).devices[0].in_service);
  EXPECT_EQ(HttpGet(server_->metrics_port(), "/readyz").first, 200);
}

TEST_F(ServerTest, WithNoDeviceLeftEveryProbeFails) {
  StartWithMetrics();
  Open();
  failure_ = StatusCode::kUnavailable;
  EXPECT_TRUE(Fails(Call(large_).get().status(), StatusCode::kUnavailable, "out of service"));
  for (const char* page : {"/livez", "/readyz"}) {
    EXPECT_EQ(HttpGet(server_->metrics_port(), page).first, 503);
  }
  // HealthCheckResponse{status: NOT_SERVING}.
  EXPECT_EQ(RawCall("/grpc.health.v1.Health/Check", ""), "\x08\x02");
  EXPECT_TRUE(AtRest());
}

TEST_F(ServerTest, AHungDeviceFailsItsCallsAndTheProbes) {
  options_.device_timeout = absl::Milliseconds(300);
  StartWithMetrics();
  EXPECT_TRUE(Fails(Call(small_).get().status(), StatusCode::kUnavailable, "out of service"));
  EXPECT_EQ(HttpGet(server_->metrics_port(), "/livez").first, 503);
  Open();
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
