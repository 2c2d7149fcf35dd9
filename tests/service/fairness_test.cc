// A caller holds only what it is using.
#include <array>
#include <list>

#include "server/rpc/admission.h"
#include "tests/support/gated.h"
#include "tests/support/manual.h"

namespace quantd::test {
namespace {

using absl::StatusCode;

class FairnessTest : public GatedTest {
 protected:
  static constexpr int64_t kMebibyte = 1 << 20;

  // No clock comes to a test's aid.
  FairnessTest() {
    options_.stall_timeout = absl::Hours(1);
    Open();
  }

  // Of about 1 MiB for each 256 rows.
  static QuantizedInfo Matrix(int64_t rows) {
    return {Spec("fp8:scale=channel"), {DType::kF16, {rows, 4096}}};
  }
  QuantizedTensor NewMatrix(int64_t rows) {
    return Must(
        Reference().Quantize(Gaussian(DType::kF16, {rows, 4096}, random_), Matrix(0).scheme));
  }
  void FillCache() {
    while (Stats().evictions == 0) Must(server_->client().PutWeights(NewMatrix(128)));
  }
  server::WeightStore::Stats Stats() const { return server_->engine().weights().stats(); }
  int64_t DeviceBytes() const { return server_->engine().devices()[0]->memory().used(); }

  Random random_{13};
};

TEST_F(FairnessTest, HundredsOfIdleHeaderOnlyAndSlowStreamsHoldNoSlot) {
  StartWithMetrics();
  const auto channel = ChannelTo(*server_);
  std::list<Manual<v1::QuantizeRequest>> streams;
  for (int i = 0; i < 300; ++i) {
    auto& stream = streams.emplace_back(channel);
    if (i % 3 == 0) continue;
    ASSERT_TRUE(stream.Begin(RequestFor(QuantizeOp{{Nf4{}, {DType::kF32, {1 << 14, 1 << 14}}}})));
    if (i % 3 == 1) stream.Send("values", 80 << 10);
  }
  EXPECT_TRUE(Reads(R"(quantd_open_calls{rpc="Quantize"})", 300));
  EXPECT_TRUE(Reads("quantd_pool_used_bytes", 0));
  EXPECT_TRUE(Call(large_).get().ok());
  EXPECT_TRUE(Reads(R"(quantd_open_calls{rpc="Quantize"})", 300));
}

TEST_F(FairnessTest, ClientsThatReadNothingLeaveAQuarterOfThePool) {
  StartWithMetrics();
  grpc::ChannelArguments narrow;
  narrow.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  const auto channel =
      grpc::CreateCustomChannel(server_->address(), grpc::InsecureChannelCredentials(), narrow);
  const QuantizedTensor quantized =
      Must(Reference().Quantize(Gaussian(DType::kF32, {256, 1024}, random_), Nf4{}));
  v1::DequantizeRequest request = RequestFor(DequantizeOp{quantized.info});
  for (const auto& [name, bytes] : quantized.parts) AddChunk(request, name, 0, bytes);
  std::list<Manual<v1::DequantizeRequest>> deaf;
  for (int i = 0; i < 40; ++i) ASSERT_TRUE(deaf.emplace_back(channel).Write(request));
  EXPECT_TRUE(Eventually([&] { return server_->engine().reorder().used() > 20 * (40 << 10); }));
  EXPECT_TRUE(Call(large_).get().ok());
  EXPECT_TRUE(Eventually([&] { return server_->engine().pool().stats().slots_in_use <= 12; }));

  // The replies that were moved out of their slots are whole.
  const Tensor expected = Must(Reference().Dequantize(quantized));
  for (auto& stream : deaf) {
    std::string got;
    for (v1::Response reply; !reply.has_summary();) {
      reply = stream.Read();
      for (const v1::Chunk& chunk : reply.chunks()) got += chunk.data();
    }
    EXPECT_TRUE(got == std::string(expected.data.begin(), expected.data.end()));
  }
  EXPECT_TRUE(AtRest());
}

TEST_F(FairnessTest, UnusedStreamsGiveWayAtTheLimitOnCalls) {
  options_.max_calls = 4;
  options_.stall_timeout = absl::Seconds(6);
  StartWithMetrics();
  const Client patient =
      Must(Client::Create({.address = server_->address(), .retry_timeout = absl::Minutes(1)}));
  for (const bool with_header : {false, true}) {
    const double before = server_->Metric("quantd_calls_displaced_total");
    EXPECT_TRUE(Reads(R"(quantd_open_calls{rpc="Quantize"})", 0));
    std::list<Manual<v1::QuantizeRequest>> streams;
    for (int i = 0; i < 4; ++i) {
      streams.emplace_back(ChannelTo(*server_));
      if (with_header) streams.back().Begin(RequestFor(QuantizeOp{{Nf4{}, large_.info}}));
      EXPECT_TRUE(Reads(R"(quantd_open_calls{rpc="Quantize"})", i + 1));
    }
    EXPECT_TRUE(patient.GetInfo().ok());
    EXPECT_EQ(server_->Metric("quantd_calls_displaced_total"), before + 1);
    EXPECT_TRUE(Reads(R"(quantd_open_calls{rpc="Quantize"})", 3));
    if (with_header) continue;
    // Which one is up to the scheduler: a call's seat is not spare while its thread is awake.
    std::vector<absl::Status> ends;
    for (auto& stream : streams) ends.push_back(stream.Close());
    std::erase(ends, absl::OkStatus());
    ASSERT_EQ(ends.size(), 1);
    EXPECT_TRUE(Fails(ends[0], StatusCode::kUnavailable, "gave way"));
  }
}

TEST_F(FairnessTest, TheSeatThatHasBeenSpareForLongestGoesFirst) {
  Start();
  const auto tokens = Must(server::Tokens::Load(""));
  server::Door door(1, {});
  server::Metrics metrics(server_->engine());
  server::Admission admission(*tokens, door, metrics, 4);
  const auto enter = [&] {
    grpc::ServerContext context;
    return admission.Enter("Quantize", context, std::make_shared<server::Waker>(nullptr));
  };
  const std::array seats = {enter().seat, enter().seat, enter().seat, enter().seat};
  const auto now = server::Clock::now();
  seats[0]->spare_from = now + std::chrono::hours(1);
  seats[1]->spare_from = now - std::chrono::seconds(2);
  seats[2]->spare_from = now - std::chrono::seconds(3);
  seats[3]->spare_from = now - std::chrono::seconds(1);
  for (const int next : {2, 1, 3}) {
    EXPECT_FALSE(seats[next]->displaced);
    EXPECT_TRUE(enter().verdict.ok());
    EXPECT_TRUE(seats[next]->displaced);
  }
  EXPECT_TRUE(Fails(enter().verdict, StatusCode::kResourceExhausted, "--max_calls"));
  EXPECT_FALSE(seats[0]->displaced);
}

TEST_F(FairnessTest, WeightsAreEvictedOnlyForBytesThatArrive) {
  options_.engine.device_memory_bytes = 8 * kMebibyte;
  Start();
  FillCache();
  const int64_t evictions = Stats().evictions;
  const auto channel = ChannelTo(*server_);
  const QuantizedInfo large = Matrix(1280);
  Manual<v1::PutWeightsRequest> put(channel);
  Manual<v1::PutWeightsRequest> silent(channel);
  Manual<v1::MatmulRequest> matmul(channel);
  Manual<v1::QuantizeRequest> whole(channel);
  const int64_t before = DeviceBytes();
  ASSERT_TRUE(put.Begin(RequestFor(PutWeightsOp{{large}})) && put.Send("codes", kMebibyte));
  ASSERT_TRUE(silent.Begin(RequestFor(PutWeightsOp{{large}})));
  ASSERT_TRUE(matmul.Begin(RequestFor(MatmulOp{large, {DType::kF16, {1, 4096}}})) &&
              matmul.Send("codes", kMebibyte));
  ASSERT_TRUE(whole.Begin(RequestFor(QuantizeOp{{Nf4{64, true}, Matrix(512).tensor}})) &&
              whole.Send("values", kMebibyte));
  // On the same connection, and so after those bytes.
  Manual<v1::QuantizeRequest> last(channel);
  ASSERT_TRUE(last.Begin(RequestFor(QuantizeOp{{Nf4{}, small_.info}})));
  EXPECT_TRUE(Call(large_).get().ok());
  EXPECT_EQ(Stats().evictions, evictions);
  EXPECT_EQ(DeviceBytes(), before);

  // Nor do they keep room from weights that do arrive.
  EXPECT_TRUE(server_->client().PutWeights(NewMatrix(1280)).ok());
  EXPECT_GT(Stats().evictions, evictions);
}

TEST_F(FairnessTest, AdvancesLeaveMostOfTheFreeMemory) {
  options_.engine.device_memory_bytes = 64 * kMebibyte;
  Start();
  const auto channel = ChannelTo(*server_);
  std::list<Manual<v1::PutWeightsRequest>> slow;
  for (int i = 0; i < 40; ++i) {
    ASSERT_TRUE(slow.emplace_back(channel).Begin(RequestFor(PutWeightsOp{{Matrix(512)}})));
    slow.back().Send("codes", 128 << 10);
  }
  EXPECT_TRUE(Eventually([&] { return DeviceBytes() > 6 * kMebibyte; }));
  EXPECT_TRUE(Call(large_).get().ok());
  EXPECT_LE(DeviceBytes(), 8 * kMebibyte);
}

TEST_F(FairnessTest, WeightsThatAreInUseCanBePutAgain) {
  const QuantizedTensor matrix = NewMatrix(768);
  // With room on the device for a second copy, and without.
  for (const int64_t device_bytes : {64 * kMebibyte, 5 * kMebibyte}) {
    options_.engine.device_memory_bytes = device_bytes;
    options_.engine.weights_bytes = 4 * kMebibyte;
    Start();
    const Weights weights = Must(server_->client().PutWeights(matrix));
    Manual<v1::MatmulRequest> busy(ChannelTo(*server_));
    ASSERT_TRUE(
        busy.Begin(RequestFor(ResidentMatmulOp{weights.handle(), {DType::kF16, {1, 4096}}})));
    EXPECT_EQ(Must(server_->client().PutWeights(matrix)).handle(), weights.handle());
    EXPECT_EQ(Stats().evictions, 0);
    EXPECT_TRUE(absl::IsResourceExhausted(server_->client().PutWeights(NewMatrix(768)).status()));
  }
}

TEST_F(FairnessTest, AStalledMatmulLetsGoOfWeightsThatOthersNeedRoomFor) {
  options_.engine.weights_bytes = 4 * kMebibyte;
  Start();
  const Client patient =
      Must(Client::Create({.address = server_->address(), .retry_timeout = absl::Minutes(1)}));
  const Weights weights = Must(patient.PutWeights(NewMatrix(768)));
  Manual<v1::MatmulRequest> stalled(ChannelTo(*server_));
  ASSERT_TRUE(
      stalled.Begin(RequestFor(ResidentMatmulOp{weights.handle(), {DType::kF16, {1, 4096}}})));
  EXPECT_TRUE(patient.PutWeights(NewMatrix(768)).ok());
  EXPECT_TRUE(Fails(stalled.End(), StatusCode::kDeadlineExceeded, "sent too little"));
}

}  // namespace
}  // namespace quantd::test
