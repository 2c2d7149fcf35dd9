// A long solve among other calls: its memory, its turns, and its end.
#include "tests/support/gated.h"

namespace quantd::test {
namespace {

class SolveTest : public GatedTest {
 protected:
  SolveTest() { options_.engine.backend.streams = 1; }

  std::future<absl::Status> Solve(const CallOptions& call = {}) {
    return std::async(std::launch::async, [this, call] {
      return server_->client()
          .QuantizeWith(weights_, Int4{64}, {GptqMethod{x_.info}, x_.data}, call)
          .status();
    });
  }

  Random random_{1};
  const Tensor weights_ = Gaussian(DType::kF16, {8, 64}, random_);
  const Tensor x_ = Gaussian(DType::kF16, {200, 64}, random_);
};

TEST_F(SolveTest, AnotherCallGetsTheOnlyLaneBetweenItsTurns) {
  std::vector<std::string> order;
  server::Backend backend = Must(server::OpenCpuBackend(options_.engine.backend));
  struct Noting : ForwardingDriver {
    Noting(std::unique_ptr<Driver> inner, std::function<void(const ops::Task&)> the_note)
        : ForwardingDriver(std::move(inner)), note(std::move(the_note)) {}
    absl::StatusOr<server::Phases> Execute(int lane, const server::Work& work) override {
      if (work.bind) note(work.bind(work.slot).tasks.at(0));
      return ForwardingDriver::Execute(lane, work);
    }
    std::function<void(const ops::Task&)> note;
  };
  backend.drivers[0] =
      std::make_unique<Noting>(std::move(backend.drivers[0]), [&](const ops::Task& task) {
        order.emplace_back(std::holds_alternative<ops::GptqTask>(task) ? "turn" : "other");
        ++entered_;
        open_.wait(false);
      });
  server_ = std::make_unique<TestServer>(std::move(backend), options_);
  auto solve = Solve();
  ASSERT_TRUE(Entered(1));
  auto other = Call(small_);
  ASSERT_TRUE(Eventually([&] { return server_->engine().pool().stats().slots_in_use == 2; }));
  Open();
  EXPECT_TRUE(other.get().ok());
  EXPECT_TRUE(solve.get().ok());
  ASSERT_TRUE(AtRest());
  EXPECT_EQ(order.front(), "turn");
  EXPECT_EQ(order.back(), "turn");
  EXPECT_EQ(std::ranges::count(order, "other"), 1);
}

TEST_F(SolveTest, ACancelStopsItAndFreesItsMemory) {
  Start();
  const std::stop_source stop;
  auto solve = Solve({.stop = stop.get_token()});
  ASSERT_TRUE(Entered(1));
  EXPECT_GT(server_->engine().devices()[0]->memory().used(), 64 * 64 * 4);
  stop.request_stop();
  EXPECT_TRUE(absl::IsCancelled(solve.get()));
  ASSERT_TRUE(Eventually([&] { return server_->engine().devices()[0]->load().used() == 0; }));
  Open();
  EXPECT_TRUE(AtRest());
  EXPECT_EQ(entered_, 1);
}

TEST_F(SolveTest, OneThatCouldNeverFitIsRefusedAtItsHeader) {
  options_.engine.device_memory_bytes = 32 << 10;
  Start();
  EXPECT_TRUE(Fails(Solve().get(), absl::StatusCode::kResourceExhausted, "--device_memory_mib"));
  EXPECT_EQ(entered_, 0);
}

TEST_F(SolveTest, WarningsReachTheCaller) {
  Open();
  Start();
  const Tensor x = Filled(DType::kF32, {0, 64}, 0);
  std::vector<std::string> warnings;
  Must(server_->client().PutWeights(
      weights_, Affine{}, {.method = {GptqMethod{x.info}, x.data}},
      {.warn = [&](const std::string& warning) { warnings.push_back(warning); }}));
  ASSERT_EQ(warnings.size(), 2);
  EXPECT_TRUE(warnings[0].starts_with("gptq: 0 tokens are too few")) << warnings[0];
  EXPECT_TRUE(warnings[1].starts_with("gptq: 64 of the 64 columns are dead")) << warnings[1];
}

}  // namespace
}  // namespace quantd::test
