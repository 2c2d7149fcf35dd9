// Overload, and clients that misbehave.
#include <filesystem>
#include <fstream>

#include "server/backend/host_memory.h"
#include "tests/support/gated.h"
#include "tests/support/manual.h"

namespace quantd::test {
namespace {

using absl::StatusCode;

class LimitsTest : public GatedTest {
 protected:
  using Stream = Manual<v1::QuantizeRequest>;

  const v1::QuantizeRequest gigabyte_ = RequestFor(QuantizeOp{{Uint4{}, {DType::kU8, {1 << 30}}}});
};

TEST_F(LimitsTest, TooLargeATensorIsRefusedAtItsHeader) {
  options_.engine.max_tensor_bytes = 1 << 20;
  Start();
  Open();
  EXPECT_TRUE(IsInvalid(Call(large_).get(), "the limit is 1048576 (--max_tensor_mib)"));
  EXPECT_TRUE(Call(small_).get().ok());
}

TEST_F(LimitsTest, CallsPastTheLimitAreRefusedAndARetryGetsIn) {
  options_.max_calls = 1;
  StartWithMetrics();
  auto running = Call(small_);
  EXPECT_TRUE(Entered(1));
  EXPECT_TRUE(Fails(Call(small_).get().status(), StatusCode::kResourceExhausted, "--max_calls"));
  const Client patient =
      Must(Client::Create({.address = server_->address(), .retry_timeout = absl::Minutes(1)}));
  auto retried = std::async(std::launch::async, [&] { return patient.Quantize(small_, Nf4{}); });
  EXPECT_TRUE(Eventually([&] {
    return server_->Metric(R"(quantd_calls_total{rpc="Quantize",status="RESOURCE_EXHAUSTED"})") > 2;
  }));
  Open();
  EXPECT_TRUE(running.get().ok());
  EXPECT_TRUE(retried.get().ok());
}

TEST_F(LimitsTest, AnIdleStreamIsClosedAndTheClientOpensAnother) {
  options_.idle_timeout = absl::Milliseconds(200);
  StartWithMetrics();
  Open();
  EXPECT_TRUE(Fails(Stream(ChannelTo(*server_)).End(), StatusCode::kUnavailable, "--idle_timeout"));
  const Client client = Must(Client::Create({server_->address()}));
  const Weights weights = Must(client.PutWeights(small_, Nf4{}));
  Must(client.Matmul(weights, small_));
  EXPECT_TRUE(Reads(R"(quantd_open_calls{rpc="QuantizedMatmul"})", 0));
  EXPECT_TRUE(client.Matmul(weights, small_).ok());
}

TEST_F(LimitsTest, AClientThatStallsOrTricklesIsCutOff) {
  options_.stall_timeout = absl::Milliseconds(700);
  Start();
  Open();
  for (const bool trickle : {false, true}) {
    Stream slow(ChannelTo(*server_));
    ASSERT_TRUE(slow.Begin(gigabyte_));
    while (trickle && slow.Send("values", 2)) absl::SleepFor(absl::Milliseconds(5));
    EXPECT_TRUE(Fails(slow.End(), StatusCode::kDeadlineExceeded, "sent too little"));
  }
}

TEST_F(LimitsTest, AStalledStreamCannotHideBehindABusyConnection) {
  options_.stall_timeout = absl::Milliseconds(700);
  Start();
  Open();
  const auto channel = ChannelTo(*server_);
  Stream stalled(channel);
  ASSERT_TRUE(stalled.Begin(gigabyte_));
  const std::jthread traffic([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      Stream busy(channel);
      busy.Write(RequestFor(QuantizeOp{{Uint4{}, {DType::kU8, {1 << 20}}}}));
      busy.Send("values", 1 << 20);
      while (!busy.Read().has_summary() && !stop.stop_requested()) {
      }
    }
  });
  EXPECT_TRUE(Fails(stalled.End(), StatusCode::kDeadlineExceeded, "sent too little"));
}

TEST_F(LimitsTest, ASlowDeviceIsNotTakenForAStall) {
  options_.stall_timeout = absl::Seconds(1);
  Start();
  auto call = Call(large_);
  EXPECT_EQ(call.wait_for(std::chrono::milliseconds(1500)), std::future_status::timeout);
  Open();
  EXPECT_TRUE(call.get().ok());
}

TEST_F(LimitsTest, AClientThatWritesAGigabyteBeforeItReadsIsToldWhy) {
  options_.stall_timeout = absl::Seconds(3);
  Start();
  Open();
  Stream greedy(ChannelTo(*server_));
  std::thread writer([&] {
    for (bool open = greedy.Begin(gigabyte_); open && greedy.sent() < 1 << 30;) {
      open = greedy.Send("values", 1 << 20);
    }
  });
  for (int i = 0; i < 20; ++i) EXPECT_TRUE(Call(large_).get().ok());
  writer.join();
  EXPECT_TRUE(Fails(greedy.End(), StatusCode::kDeadlineExceeded, "must read while it writes"));
  EXPECT_TRUE(AtRest());
}

TEST_F(LimitsTest, AClientThatNeverReadsIsCutOff) {
  options_.stall_timeout = absl::Milliseconds(500);
  StartWithMetrics();
  Open();
  Stream deaf(ChannelTo(*server_));
  for (bool open = deaf.Begin(gigabyte_); open && deaf.sent() < 64 << 20;) {
    open = deaf.Send("values", 1 << 20);
  }
  EXPECT_TRUE(Reads(R"(quantd_calls_total{rpc="Quantize",status="DEADLINE_EXCEEDED"})", 1));
  EXPECT_FALSE(deaf.End().ok());
  EXPECT_TRUE(AtRest());
}

TEST_F(LimitsTest, WorkPastItsDeadlineNeverReachesTheDevice) {
  options_.engine.backend.streams = 1;
  Start();
  auto running = Call(small_);
  EXPECT_TRUE(Entered(1));
  v1::QuantizeRequest request = RequestFor(QuantizeOp{{Nf4{}, small_.info}});
  request.mutable_options()->set_timeout_seconds(0.05);
  AddChunk(request, "values", 0, small_.data);
  EXPECT_EQ(Send(*server_, std::vector{request}).status.code(), StatusCode::kDeadlineExceeded);
  Open();
  EXPECT_TRUE(running.get().ok());
  EXPECT_TRUE(AtRest());
  EXPECT_EQ(entered_, 1);
}

TEST_F(LimitsTest, RunningOutOfDeviceMemoryFailsThatCallAlone) {
  options_.engine.device_memory_bytes = 1 << 20;
  Start();
  auto streaming = Call(large_);
  EXPECT_TRUE(Fails(server_->client().Quantize(large_, Nf4{64, true}).status(),
                    StatusCode::kResourceExhausted, "--device_memory_mib"));
  Open();
  EXPECT_TRUE(streaming.get().ok());
  EXPECT_TRUE(server_->client().Quantize(small_, Nf4{64, true}).ok());
}

TEST(Cgroup, TheLowestLimitOnTheWayUpCountsAndBoundsThePool) {
  const std::filesystem::path root = NewSocketPath();
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  EXPECT_EQ(server::CgroupMemoryLimit(root), std::nullopt);
  write("proc/self/cgroup", "0::/pod/app\n");
  write("sys/fs/cgroup/pod/app/memory.max", "max\n");
  write("sys/fs/cgroup/pod/memory.max", "134217728\n");
  EXPECT_EQ(server::CgroupMemoryLimit(root), 128 << 20);
  write("proc/self/cgroup", "5:cpu:/\n4:memory:/old\n");
  write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "1048576\n");
  EXPECT_EQ(server::CgroupMemoryLimit(root), 1 << 20);
  std::filesystem::remove_all(root);
  EXPECT_TRUE(Fails(server::Engine::Check({}, 128 << 20), StatusCode::kInvalidArgument,
                    "--pool_mib is 256, but this process may use only 128 MiB"));
}

}  // namespace
}  // namespace quantd::test
