// The CUDA backend and the kernels' launchers, on machines that are not at hand.
#include <future>

#include "tests/cuda/fake_server.h"

namespace quantd::test {
namespace {

using absl::StatusCode;

class FakeGpuTest : public FakeServerTest {
 protected:
  // Weights go to the emptier device, so two of one size are on both. Every kind of kernel runs on
  // each, from threads that serve both.
  void WorkOnBoth() {
    const Client& client = server_->client();
    for (const char* spec :
         {"affine:bits=4,group=64", "nf4", "int8", "fp8:scale=channel", "q4_k", "nvfp4"}) {
      const Tensor values = Gaussian(DType::kF16, {1024, 2048}, random_);
      const Tensor others = Gaussian(DType::kF16, {1024, 2048}, random_);
      const std::array weights = {
          Must(client.PutWeights(Must(Reference().Quantize(values, Spec(spec))))),
          Must(client.PutWeights(Must(Reference().Quantize(others, Spec(spec)))))};
      for (const int64_t rows : {1, 16, 64, 512}) {
        const Tensor x = Filled(DType::kF16, {rows, 2048}, 1);
        std::vector<uint8_t> y(rows * 1024 * 2);
        EXPECT_NE(Must(client.MatmulInto(weights[0], x, AsMutableBytes(y))).device,
                  Must(client.MatmulInto(weights[1], x, AsMutableBytes(y))).device);
      }
      auto beside =
          std::async(std::launch::async, [&] { return client.Quantize(values, Spec(spec)); });
      Must(client.Dequantize(weights[0].tensor()));
      Must(beside.get());
    }
    server_ = nullptr;
  }
};

TEST_F(FakeGpuTest, EachOfTwoAlikeGetsItsOwnKernelAttributes) {
  ASSERT_TRUE(Start({.gpus = {{}, {}}}).ok());
  WorkOnBoth();
  for (const FakeGpu& gpu : TheMachine().gpus) {
    EXPECT_GT(gpu.large_launches, 0);
    EXPECT_EQ(gpu.cluster_launches > 0, QUANTD_HAS_HOPPER);
    EXPECT_GT(gpu.pool_allocations, 0);
  }
}

TEST_F(FakeGpuTest, ASmallerOneWithoutMemoryPoolsServesBesideAHopper) {
  ASSERT_TRUE(Start({.gpus = {{}, {89, 99 << 10, false}}}).ok());
  EXPECT_EQ(Must(server_->client().GetInfo()).devices[1].description,
            "Fake, sm_89, portable kernels");
  WorkOnBoth();
  EXPECT_GT(TheMachine().gpus[1].large_launches, 0);
  EXPECT_EQ(TheMachine().gpus[1].pool_allocations, 0);
}

TEST_F(FakeGpuTest, BlocksAndTheirLayersAreServed) {
  ASSERT_TRUE(Start({.gpus = {{}}}).ok());
  const Client& client = server_->client();
  const Tensor values = Filled(DType::kF16, {64, 64}, 1);
  const QuantizedTensor layer = Must(Reference().Quantize(values, Nf4{}));
  EXPECT_EQ(Must(client.GetInfo()).blocks.size(), 3);
  const ResidentBlock block =
      Must(client.PutBlock({{{layer}, {layer}}, {Activation::kRelu, {{0, 1, 1}}}}));
  const std::vector<int32_t> numbers(64);
  const std::vector<float> shares(64);
  EXPECT_EQ(Must(client.RunBlock(block, values, {1, numbers, shares})).at(0).info, values.info);
  EXPECT_EQ(Must(client.MatmulLayer({block, 1}, values, {.backward = true})).info, values.info);
  EXPECT_EQ(Must(client.DequantizeLayer({block, 1})).info, values.info);
}

TEST_F(FakeGpuTest, TheLossOfMpsTakesEachDeviceOutAndThenFailsLiveness) {
  ASSERT_TRUE(Start({.gpus = {{}, {}}}).ok());
  const Tensor values = Filled(DType::kF16, {64, 64}, 1);
  for (const int device : {0, 1}) {
    EXPECT_EQ(HttpGet(server_->metrics_port(), "/livez").first, 200);
    {
      const std::scoped_lock lock(MachineMutex());
      TheMachine().gpus[device].failure =
          device == 0 ? cudaErrorMpsRpcFailure : cudaErrorMpsClientTerminated;
    }
    EXPECT_TRUE(Eventually(
        [&] { return absl::IsUnavailable(server_->client().Quantize(values, Nf4{}).status()); }));
    EXPECT_EQ(server_->client().Quantize(values, Nf4{}).ok(), device == 0);
  }
  EXPECT_EQ(HttpGet(server_->metrics_port(), "/livez").first, 503);
}

TEST_F(FakeGpuTest, OnlyAMachineWithNoGpuMayFallBackToTheCpu) {
  EXPECT_TRUE(absl::IsNotFound(Start({})));
  EXPECT_TRUE(Fails(Start({.driver_version = 11080, .gpus = {{}}}), StatusCode::kFailedPrecondition,
                    CUDART_VERSION >= 13000 ? "driver R580 or later" : "driver R525 or later"));
  EXPECT_TRUE(Fails(Start({.gpus = {{75}}}), StatusCode::kFailedPrecondition, "older than sm_80"));
  ASSERT_TRUE(Start({.gpus = {{75}, {80, 163 << 10}}}).ok());
  EXPECT_EQ(Must(server_->client().GetInfo()).devices.at(0).id, "cuda:1");
}

}  // namespace
}  // namespace quantd::test
