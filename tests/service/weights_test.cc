// The life of resident weights, and batching.
#include "tests/support/gated.h"
#include "tests/support/manual.h"

namespace quantd::test {
namespace {

using absl::StatusCode;

class WeightsTest : public GatedTest {
 protected:
  static constexpr int64_t kBytesOfEach = 46 << 10;

  Weights Put(const std::string& spec = "nf4") {
    return Must(
        server_->client().PutWeights(Gaussian(DType::kF16, {256, 256}, random_), Spec(spec)));
  }

  std::future<absl::StatusOr<Summary>> Multiply(const Weights& weights, const Tensor& x,
                                                const ResidentMatmulOptions& options = {},
                                                const CallOptions& call = {}) {
    return std::async(std::launch::async, [=, client = server_->client()] {
      std::vector<uint8_t> y(Bytes(Must(weights.ResultOf(x.info))));
      return client.MatmulInto(weights, x, AsMutableBytes(y), options, call);
    });
  }

  bool Waiting(int64_t count) const {
    return Eventually([&] { return server_->engine().express(0).waiting() == count; });
  }
  server::WeightStore::Stats Stats() const { return server_->engine().weights().stats(); }

  Random random_{5};
  const Tensor x_ = Gaussian(DType::kF16, {1, 256}, random_);
};

TEST_F(WeightsTest, TheLeastRecentlyUsedGoAndComeBackByThemselves) {
  options_.engine.weights_bytes = 2 * kBytesOfEach + 4096;
  StartWithMetrics();
  Open();
  const Weights first = Put();
  const Weights second = Put();
  const Tensor y = Must(server_->client().Matmul(second, x_));
  Must(Multiply(first, x_).get());
  EXPECT_TRUE(AtRest());
  Put();
  Must(Multiply(first, x_).get());
  EXPECT_EQ(Stats().evictions, 1);
  EXPECT_EQ(Stats().misses, 0);
  EXPECT_EQ(Must(server_->client().Matmul(second, x_)).data, y.data);
  EXPECT_EQ(server_->Metric(R"(quantd_weights_lookups_total{result="miss"})"), 1);
  EXPECT_EQ(server_->Metric("quantd_weights_resident"), 2);
}

TEST_F(WeightsTest, WeightsInUseAreNeitherEvictedNorFreedByADrop) {
  options_.engine.weights_bytes = kBytesOfEach + 4096;
  Start();
  Open();
  const Weights weights = Put();
  const Tensor y = Must(server_->client().Matmul(weights, x_));
  Manual<v1::MatmulRequest> running(ChannelTo(*server_));
  ASSERT_TRUE(running.Begin(RequestFor(ResidentMatmulOp{weights.handle(), x_.info})));
  EXPECT_TRUE(
      Fails(server_->client().PutWeights(Filled(DType::kF16, {256, 256}, 1), Nf4{}).status(),
            StatusCode::kResourceExhausted, "too few are idle"));
  EXPECT_TRUE(Must(server_->client().DropWeights(weights)));
  EXPECT_GT(server_->engine().weights().budget(0).used(), 0);
  v1::MatmulRequest rows;
  AddChunk(rows, "x", 0, x_.data);
  ASSERT_TRUE(running.Write(rows));
  EXPECT_EQ(running.Read().chunks(0).data(), std::string(y.data.begin(), y.data.end()));
  EXPECT_TRUE(Eventually([&] { return server_->engine().devices()[0]->memory().used() == 0; }));
}

TEST_F(WeightsTest, WhatCanNeverFitIsNotTriedAgain) {
  options_.engine.weights_bytes = 4096;
  StartWithMetrics();
  const Client patient =
      Must(Client::Create({.address = server_->address(), .retry_timeout = absl::Hours(1)}));
  EXPECT_TRUE(Fails(patient.PutWeights(large_, Nf4{}).status(), StatusCode::kResourceExhausted,
                    "--weights_mib"));
  EXPECT_TRUE(Reads(R"(quantd_calls_total{rpc="PutWeights",status="RESOURCE_EXHAUSTED"})", 1));
}

TEST_F(WeightsTest, CallsGoToTheDeviceThatHoldsThem) {
  Start(2);
  Open();
  const std::array weights = {Put(), Put()};
  const Tensor many_rows = Filled(DType::kF16, {512, 256}, 1);
  for (const Tensor* x : {&x_, &x_, &many_rows, &many_rows}) {
    EXPECT_EQ(Must(Multiply(weights[0], *x).get()).device, "0");
    EXPECT_EQ(Must(Multiply(weights[1], *x).get()).device, "1");
  }
}

TEST_F(WeightsTest, OneStreamServesManyCallsAndARestartIsUnseen) {
  StartWithMetrics();
  Open();
  const Client client = Must(Client::Create({server_->address()}));
  const Weights weights = Put();
  const Tensor y = Must(client.Matmul(weights, x_));
  for (int i = 0; i < 20; ++i) Must(client.Matmul(weights, x_));
  EXPECT_EQ(server_->Metric(R"(quantd_open_calls{rpc="QuantizedMatmul"})"), 1);
  EXPECT_EQ(server_->Metric(R"(quantd_calls_total{rpc="QuantizedMatmul",status="OK"})"), 0);
  options_.listen = server_->address();
  server_ = nullptr;
  Start();
  EXPECT_EQ(Must(client.Matmul(weights, x_)).data, y.data);
}

TEST_F(WeightsTest, CallsThatWaitAreMergedUnlessTheyMustNotBe) {
  Start();
  Open();
  const Weights weights = Put();
  const Weights other = Put();
  const Weights outliers = Put("int8:threshold=2");
  Close();
  auto first = Multiply(weights, x_);
  EXPECT_TRUE(Entered(1));
  std::array merged = {Multiply(weights, x_), Multiply(weights, x_), Multiply(weights, x_)};
  std::array alone = {Multiply(weights, x_, {.reproducible = true}),
                      Multiply(weights, Filled(DType::kBF16, {1, 256}, 1)), Multiply(other, x_),
                      Multiply(outliers, x_), Multiply(outliers, x_)};
  EXPECT_TRUE(Waiting(8));
  Open();
  EXPECT_EQ(Must(first.get()).batch_size, 1);
  for (auto& call : merged) EXPECT_EQ(Must(call.get()).batch_size, 3);
  for (auto& call : alone) EXPECT_EQ(Must(call.get()).batch_size, 1);
  EXPECT_EQ(entered_, 7);
}

TEST_F(WeightsTest, OneCallersBadInputOrDeadlineSparesItsBatch) {
  Start();
  Open();
  const Weights weights = Put("int8");
  Close();
  auto first = Multiply(weights, x_);
  EXPECT_TRUE(Entered(1));
  auto bad = Multiply(weights, Filled(DType::kF16, {1, 256}, NAN));
  auto good = Multiply(weights, x_);
  auto late = Multiply(weights, x_, {}, {.deadline = absl::Now() + absl::Milliseconds(200)});
  EXPECT_EQ(late.get().status().code(), StatusCode::kDeadlineExceeded);
  Open();
  EXPECT_TRUE(IsInvalid(bad.get(), "x[0, 0]"));
  EXPECT_TRUE(first.get().ok() && good.get().ok());
}

TEST_F(WeightsTest, ManyCallersOfOneClientShareMessagesButNotTheirErrors) {
  StartWithMetrics();
  Open();
  const Weights weights = Put("int8");
  for (const bool with_bad : {false, true}) {
    std::vector<Tensor> inputs(40);
    std::vector<Tensor> expected;
    for (Tensor& x : inputs) {
      x = Gaussian(DType::kF16, {1 + static_cast<int64_t>(random_() % 2), 1, 256}, random_);
      expected.push_back(Must(server_->client().Matmul(weights, x)));
    }
    if (with_bad) inputs.back() = Filled(DType::kF16, {1, 256}, NAN);
    const int64_t before = Stats().hits;
    Close();
    std::vector<std::future<absl::StatusOr<Tensor>>> calls;
    calls.reserve(inputs.size());
    for (const Tensor& x : inputs) {
      calls.push_back(
          std::async(std::launch::async, [&] { return server_->client().Matmul(weights, x); }));
    }
    EXPECT_TRUE(Waiting(7));
    const CallOptions hurried{.deadline = absl::Now() + absl::Milliseconds(300)};
    EXPECT_TRUE(
        absl::IsDeadlineExceeded(server_->client().Matmul(weights, x_, {}, hurried).status()));
    Open();
    for (size_t i = 0; i < calls.size(); ++i) {
      if (with_bad && i == calls.size() - 1) {
        EXPECT_TRUE(IsInvalid(calls[i].get(), "x[0, 0]"));
      } else {
        EXPECT_TRUE(SameBytes(Must(calls[i].get()).data, expected[i].data));
      }
    }
    EXPECT_TRUE(with_bad || Stats().hits - before < 40);
  }
}

TEST_F(WeightsTest, ASmallMatmulPassesBulkWorkThatFillsThePool) {
  options_.engine.backend.pool_bytes = options_.engine.backend.slot_bytes;
  Start();
  Open();
  const Weights weights = Put();
  Close();
  auto hog = Call(large_);
  EXPECT_TRUE(Entered(1));
  auto queued = Call(large_);
  EXPECT_TRUE(Eventually([&] { return server_->engine().pool().stats().waiting == 1; }));
  auto small = Multiply(weights, x_);
  EXPECT_TRUE(Entered(2));
  EXPECT_EQ(server_->engine().pool().stats().waiting, 1);
  Open();
  EXPECT_TRUE(small.get().ok() && hog.get().ok() && queued.get().ok());
}

}  // namespace
}  // namespace quantd::test
