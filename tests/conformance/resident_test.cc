// Resident weights give what weights in the call give.
#include <future>

#include "tests/support/stock_client.h"

namespace quantd::test {
namespace {

using ResidentTest = Conformance;
QUANTD_ON_BACKENDS(ResidentTest, "cpu", "cuda", "cuda_portable");

TEST_P(ResidentTest, EveryFormatGivesTheBytesOfAPlainMatmul) {
  const Tensor values = Gaussian(DType::kF16, {200, 256}, random_);
  const Tensor bias = Gaussian(DType::kF16, {200}, random_);
  for (const std::string& spec : FloatSpecs()) {
    SCOPED_TRACE(spec);
    const Weights weights = Must(client().PutWeights(values, Spec(spec), {.bias = bias}));
    if (spec.find("threshold") == std::string::npos) {
      EXPECT_TRUE(SameParts(weights.tensor(), Must(client().Quantize(values, Spec(spec)))));
    }
    EXPECT_EQ(Must(small_server().client().PutWeights(weights.tensor(), {.bias = bias})).handle(),
              weights.handle());
    // The last is too large for the express lane.
    for (const int64_t m : {0, 1, 33, 1500}) {
      const Tensor x = Gaussian(DType::kF16, {m, 256}, random_, 1.2F);
      const Tensor y = Must(client().Matmul(weights, x));
      EXPECT_EQ(y.info, Must(weights.ResultOf(x.info)));
      EXPECT_TRUE(
          SameBytes(y.data, Must(client().Matmul(weights.tensor(), x, {.bias = bias})).data));
    }
    EXPECT_TRUE(Must(client().DropWeights(weights)));
    EXPECT_FALSE(Must(client().DropWeights(weights)));
  }
}

TEST_P(ResidentTest, TakesEveryOptionOfAMatmul) {
  const Tensor bias = Gaussian(DType::kF32, {128}, random_);
  const Tensor own = Gaussian(DType::kBF16, {128}, random_);
  const Tensor x = Gaussian(DType::kBF16, {2, 3, 128}, random_);
  const QuantizedTensor gptq =
      RandomQuantized({Spec("gptq:group=32,g_idx=true"), {DType::kBF16, {128, 128}}}, random_);
  for (const bool transpose : {true, false}) {
    const Weights weights = Must(client().PutWeights(gptq, {transpose, own}));
    for (const TestServer* host : {&server(), &small_server()}) {
      EXPECT_TRUE(SameBytes(Must(host->client().Matmul(weights, x, {bias, DType::kF32})).data,
                            Must(client().Matmul(gptq, x, {transpose, bias, DType::kF32})).data));
    }
  }
  const Weights int8 = Must(client().PutWeights(Gaussian(DType::kF16, {64, 128}, random_), Int8{}));
  const QuantizedTensor codes = Must(client().Quantize(x, Int8{}));
  const TensorView quantized{{DType::kI8, x.info.shape}, codes.parts.at("codes")};
  const ByteView stats = codes.parts.at("stats");
  EXPECT_TRUE(SameBytes(Must(client().Matmul(int8, quantized, {.x_stats = stats})).data,
                        Must(client().Matmul(int8.tensor(), quantized, {.x_stats = stats})).data));
}

TEST_P(ResidentTest, TheHandleCoversTheDescriptionAndEveryByte) {
  const QuantizedTensor tensor = RandomQuantized({Nf4{}, {DType::kF16, {128, 128}}}, random_);
  std::vector<QuantizedTensor> variants(5, tensor);
  variants[1].parts.at("codes").back() ^= 1;
  variants[2].info.scheme = Fp4{};
  variants[3].info.tensor.shape = {64, 256};
  variants[4].info.tensor.dtype = DType::kBF16;
  std::set<std::string> handles = {
      Must(client().PutWeights(tensor, {.transpose = false})).handle()};
  for (const auto& variant : variants) handles.insert(Must(client().PutWeights(variant)).handle());
  EXPECT_EQ(handles.size(), 6);
  EXPECT_EQ(handles.begin()->size(), 64);
  EXPECT_TRUE(handles.contains(Must(Reference().PutWeights(tensor)).handle()));
}

TEST_P(ResidentTest, ConcurrentCallersEachGetTheirOwnRows) {
  const Weights weights =
      Must(client().PutWeights(Gaussian(DType::kF16, {512, 1024}, random_), Affine{}));
  const Tensor dense = Must(client().Dequantize(weights.tensor()));
  std::vector<std::future<void>> callers(16);
  for (auto& caller : callers) {
    const int64_t m = 1 + static_cast<int64_t>(random_() % 3);
    caller = std::async(std::launch::async, [&, x = Gaussian(DType::kF16, {m, 1024}, random_)] {
      const Tensor alone = Must(client().Matmul(weights.tensor(), x));
      for (int i = 0; i < 10; ++i) {
        EXPECT_TRUE(IsProduct(Must(client().Matmul(weights, x)), x, dense));
        EXPECT_TRUE(
            SameBytes(Must(client().Matmul(weights, x, {.reproducible = true})).data, alone.data));
      }
    });
  }
  for (auto& caller : callers) caller.get();
}

TEST_P(ResidentTest, AStockClientPutsAndMultipliesInOneMessageEachWay) {
  const Tensor values = Gaussian(DType::kF16, {64, 64}, random_);
  const Tensor x = Gaussian(DType::kF16, {1, 64}, random_);
  v1::PutWeightsRequest put = RequestFor(PutWeightsOp{{{Nf4{}, values.info}}, true});
  AddChunk(put, "values", 0, values.data);
  const std::string handle = Send(server(), std::vector{put}).messages.at(0).summary().handle();
  const auto matmul = [&](const std::string& name, bool report_missing) {
    v1::MatmulRequest request =
        RequestFor(ResidentMatmulOp{.handle = name, .x = x.info, .report_missing = report_missing});
    AddChunk(request, "x", 0, x.data);
    return request;
  };
  const Reply reply = Send(server(), std::vector{matmul(handle, false), matmul("gone", true),
                                                 matmul(handle, false), matmul("gone", false)});
  EXPECT_TRUE(Fails(reply.status, absl::StatusCode::kNotFound, "handle 'gone'"));
  ASSERT_EQ(reply.messages.size(), 3);
  EXPECT_TRUE(reply.messages[1].weights_missing());
  const Tensor y = Must(client().Matmul(Must(client().Quantize(values, Nf4{})), x));
  for (const auto& result : reply.results) EXPECT_TRUE(SameBytes(result.at("y"), y.data));
}

TEST_P(ResidentTest, BadWeightsAreRefusedAndNothingIsKept) {
  const int64_t before = server().engine().weights().budget(0).used();
  EXPECT_TRUE(
      IsInvalid(client().PutWeights(Filled(DType::kF16, {2, 64}, NAN), Nf4{}), "values[0, 0]"));
  EXPECT_TRUE(IsInvalid(client().PutWeights(Filled(DType::kF16, {64}, 1), Nf4{}), "weights"));
  QuantizedTensor gptq =
      RandomQuantized({Spec("gptq:group=32,g_idx=true"), {DType::kF16, {8, 64}}}, random_);
  gptq.parts.at("g_idx")[0] = 9;
  EXPECT_TRUE(IsInvalid(client().PutWeights(gptq), "g_idx[0] is 9"));
  EXPECT_TRUE(Eventually([&] { return server().engine().weights().budget(0).used() == before; }));
}

}  // namespace
}  // namespace quantd::test
