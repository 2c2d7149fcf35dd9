// Resident layers give what weights in the call give, and blocks what their layers do one by one.
#include <array>
#include <future>

#include "tests/support/servers.h"

namespace quantd::test {
namespace {

using LayerTest = Conformance;
QUANTD_ON_BACKENDS(LayerTest, "cpu", "cuda", "cuda_portable");

using RunBlockTest = Conformance;
QUANTD_ON_BACKENDS(RunBlockTest, "cpu");

constexpr std::array kReadOnlySpecs = {"gptq:group=32,g_idx=true", "awq:group=64"};

std::vector<QuantizedTensor> InEveryFormat(const Shape& shape, Random& random) {
  std::vector<std::string> specs = FloatSpecs();
  specs.insert(specs.end(), BlockSpecs().begin(), BlockSpecs().end());
  std::vector<QuantizedTensor> tensors;
  tensors.reserve(specs.size() + kReadOnlySpecs.size());
  for (const std::string& spec : specs)
    tensors.push_back(Must(Reference().Quantize(Gaussian(DType::kF16, shape, random), Spec(spec))));
  for (const char* spec : kReadOnlySpecs)
    tensors.push_back(RandomQuantized({Spec(spec), {DType::kF16, shape}}, random));
  return tensors;
}

BlockView BlockOf(const std::vector<QuantizedTensor>& layers, const BlockRecipe& recipe = {}) {
  BlockView block{{}, recipe};
  for (const QuantizedTensor& layer : layers) block.layers.push_back({layer});
  return block;
}

TEST_P(LayerTest, EveryFormatIsDequantizedAndMultipliedBackFromItsHandle) {
  const Tensor bias = Gaussian(DType::kF16, {584}, random_);
  const Tensor x = Gaussian(DType::kF16, {3, 256}, random_);
  const Tensor gradient = Gaussian(DType::kF16, {5, 584}, random_);
  for (const QuantizedTensor& tensor : InEveryFormat({584, 256}, random_)) {
    const std::string spec = ToString(tensor.info.scheme);
    SCOPED_TRACE(spec);
    const Weights weights = Must(client().PutWeights(tensor, {.bias = bias}));
    const Tensor dense = Must(client().Dequantize(tensor));
    // The small one takes several pieces, and has to be sent the weights first.
    for (const TestServer* host : {&server(), &small_server()}) {
      const Client& own = host->client();
      EXPECT_TRUE(SameBytes(Must(own.DequantizeLayer(weights)).data, dense.data));
      EXPECT_TRUE(
          SameBytes(Must(own.MatmulLayer(weights, x)).data, Must(own.Matmul(weights, x)).data));
      const absl::StatusOr<Tensor> back = own.MatmulLayer(weights, gradient, {.backward = true});
      if (const auto* int8 = std::get_if<Int8>(&tensor.info.scheme); int8 && int8->threshold > 0) {
        EXPECT_TRUE(IsInvalid(back, "threshold"));
      } else {
        EXPECT_TRUE(IsProduct(Must(back), gradient, dense, {.transpose = false}));
      }
      EXPECT_TRUE(Must(own.DropWeights(weights)));
    }
  }
}

TEST_P(LayerTest, WeightsStoredTheOtherWayDoNotMultiplyBack) {
  const Tensor values = Gaussian(DType::kF16, {64, 64}, random_);
  const Weights weights = Must(client().PutWeights(values, Nf4{}, {.transpose = false}));
  EXPECT_TRUE(IsInvalid(client().MatmulLayer(weights, values, {.backward = true}), "transpose"));
  EXPECT_TRUE(SameBytes(Must(client().MatmulLayer(weights, values)).data,
                        Must(client().Matmul(weights, values)).data));
}

TEST_P(RunBlockTest, ProjectionsOfMixedFormatsGiveEachOnesProduct) {
  std::vector<QuantizedTensor> all = InEveryFormat({136, 256}, random_);
  std::erase_if(all, [](const auto& one) { return std::holds_alternative<Int8>(one.info.scheme); });
  const Tensor bias = Gaussian(DType::kF32, {136}, random_);
  for (auto first = all.begin(); first < all.end();
       first += std::min<int64_t>(7, all.end() - first)) {
    const std::vector layers(first, first + std::min<int64_t>(7, all.end() - first));
    BlockView view = BlockOf(layers);
    view.layers[0].bias = bias;
    const ResidentBlock block = Must(small_server().client().PutBlock(view));
    for (const int64_t m : {0, 1, 70}) {
      const Tensor x = Gaussian(DType::kF16, {m, 256}, random_);
      const std::vector<Tensor> ys = Must(small_server().client().RunBlock(block, x));
      ASSERT_EQ(ys.size(), layers.size());
      for (size_t i = 0; i < layers.size(); ++i) {
        EXPECT_TRUE(IsProduct(ys[i], x, Must(client().Dequantize(layers[i])),
                              {.bias = view.layers[i].bias}))
            << ToString(layers[i].info.scheme);
      }
    }
    EXPECT_TRUE(Must(small_server().client().DropBlock(block)));
  }
}

TEST_P(RunBlockTest, TablesMayOutgrowASlot) {
  const Tensor values = Gaussian(DType::kF32, {8, 256}, random_);
  const std::vector layers(8, Must(client().Quantize(values, Spec("blockwise8:nested=true"))));
  const ResidentBlock block = Must(small_server().client().PutBlock(BlockOf(layers)));
  EXPECT_TRUE(SameBytes(Must(small_server().client().DequantizeLayer({block, 7})).data,
                        Must(client().Dequantize(layers[7])).data));
}

TEST_P(RunBlockTest, AnExpertOfAnyFormatIsItsOwnNetwork) {
  const Tensor x = Gaussian(DType::kF32, {1, 256}, random_, 0.1F);
  const std::vector<QuantizedTensor> first = InEveryFormat({256, 256}, random_);
  const std::vector<QuantizedTensor> second = InEveryFormat({256, 256}, random_);
  for (size_t i = 0; i < first.size(); ++i) {
    SCOPED_TRACE(ToString(first[i].info.scheme));
    const std::vector layers = {first[i], first[i], second[i], first[i]};
    const auto experts = client().PutBlock(BlockOf(layers, {Activation::kRelu, {{4, 2, 9}}}));
    if (std::holds_alternative<Int8>(first[i].info.scheme)) {
      EXPECT_TRUE(IsInvalid(experts, "layer 0: int8 quantizes its activations"));
      continue;
    }
    const ResidentBlock alone =
        Must(client().PutBlock(BlockOf({second[i], first[i]}, {Activation::kRelu})));
    const std::vector<int32_t> numbers = {8, 5};
    const std::vector<float> shares = {3, 1};
    EXPECT_EQ(ValuesOf(Must(client().RunBlock(Must(experts), x, {2, numbers, shares}))[0]),
              ValuesOf(Must(client().RunBlock(alone, x))[0]));
    EXPECT_TRUE(SameBytes(Must(client().DequantizeLayer({*experts, 2})).data,
                          Must(client().Dequantize(second[i])).data));
    EXPECT_TRUE(Must(client().DropBlock(alone)) && Must(client().DropBlock(*experts)));
  }
}

TEST_P(RunBlockTest, ConcurrentCallersEachGetTheirOwnRowsAndFaults) {
  std::vector<QuantizedTensor> layers(6);
  for (auto& layer : layers)
    layer = Must(client().Quantize(Gaussian(DType::kF32, {256, 256}, random_, 0.1F), Affine{}));
  const ResidentBlock experts =
      Must(client().PutBlock(BlockOf(layers, {Activation::kSilu, {{0, 2, 2}}})));
  layers.resize(3);
  const ResidentBlock network = Must(client().PutBlock(BlockOf(layers, {Activation::kSilu})));
  const auto call = [&](int64_t id, const Tensor& x) {
    const int64_t top_k = 1 + id % 2;
    const std::vector<int32_t> numbers(x.info.shape[0] * top_k, id == 5 ? 2 : 0);
    const std::vector<float> shares(numbers.size(), 1.0F / static_cast<float>(top_k));
    const std::vector<float> alone =
        ValuesOf(Must(client().RunBlock(network, x, {.reproducible = true}))[0]);
    for (int i = 0; i < 20; ++i) {
      const auto y = id < 8 ? client().RunBlock(experts, x, {top_k, numbers, shares})
                            : client().RunBlock(network, x);
      if (id == 5) {
        EXPECT_TRUE(IsInvalid(y, "experts[0, 0]"));
        continue;
      }
      const std::vector<float> got = ValuesOf(Must(y)[0]);
      ASSERT_EQ(got.size(), alone.size());
      for (size_t j = 0; j < got.size(); ++j) ASSERT_NEAR(got[j], alone[j], 1e-3);
    }
  };
  std::vector<std::future<void>> callers(32);
  for (int64_t id = 0; id < std::ssize(callers); ++id) {
    callers[id] =
        std::async(std::launch::async, call, id, Gaussian(DType::kF32, {1 + id % 3, 256}, random_));
  }
  for (auto& caller : callers) caller.get();
}

TEST_P(RunBlockTest, TheHandleCoversTheRecipeAndTheOrder) {
  const auto layer = [&] { return RandomQuantized({Nf4{}, {DType::kF16, {64, 64}}}, random_); };
  const std::vector layers = {layer(), layer()};
  std::set<std::string> handles = {
      Must(client().PutWeights(layers[0])).handle(),
      Must(client().PutBlock(BlockOf({layers[0]}))).handle(),
      Must(client().PutBlock(BlockOf({layers[1], layers[0]}))).handle()};
  for (const BlockRecipe& recipe : {BlockRecipe(),
                                    {Activation::kGelu},
                                    {Activation::kRelu},
                                    {Activation::kRelu, {{0, 1, 2}}},
                                    {Activation::kRelu, {{1, 1, 2}}},
                                    {Activation::kRelu, {{1, 1, 3}}}}) {
    const std::string handle = Must(client().PutBlock(BlockOf(layers, recipe))).handle();
    EXPECT_EQ(Must(Reference().PutBlock(BlockOf(layers, recipe))).handle(), handle);
    handles.insert(handle);
  }
  EXPECT_EQ(handles.size(), 9);
}

TEST_P(RunBlockTest, BorrowedBytesAreReadAgainAndMustBeTheSame) {
  const auto layers = std::make_shared<std::vector<QuantizedTensor>>(
      1, RandomQuantized({Nf4{}, {DType::kF16, {64, 64}}}, random_));
  BlockView view = BlockOf(*layers);
  const ResidentBlock copied = Must(client().PutBlock(view));
  view.owner = layers;
  const ResidentBlock borrowed = Must(client().PutBlock(view));
  const Tensor dense = Must(client().Dequantize(layers->at(0)));
  EXPECT_TRUE(Must(client().DropBlock(borrowed)));
  EXPECT_TRUE(SameBytes(Must(client().DequantizeLayer({borrowed, 0})).data, dense.data));
  layers->at(0).parts.at("codes")[9] ^= 1;
  EXPECT_TRUE(Must(client().DropBlock(borrowed)));
  EXPECT_TRUE(Fails(client().DequantizeLayer({borrowed, 0}).status(), absl::StatusCode::kDataLoss,
                    "changed"));
  EXPECT_TRUE(SameBytes(Must(client().DequantizeLayer({copied, 0})).data, dense.data));
}

TEST_P(RunBlockTest, ALaterExpertsIndicesAreChecked) {
  std::vector layers(
      4, RandomQuantized({Spec("gptq:group=32,g_idx=true"), {DType::kF16, {64, 64}}}, random_));
  layers[3].parts.at("g_idx")[0] = 9;
  const BlockRecipe recipe{Activation::kSilu, {{0, 2, 2}}};
  EXPECT_TRUE(IsInvalid(client().PutBlock(BlockOf(layers, recipe)), "g_idx[0] is 9"));
  layers[3] = RandomQuantized({Nf4{}, {DType::kF16, {64, 64}}}, random_);
  EXPECT_TRUE(IsInvalid(client().PutBlock(BlockOf(layers, recipe)), "layer 3 differs"));
  layers.pop_back();
  EXPECT_TRUE(IsInvalid(client().PutBlock(BlockOf(layers, recipe)), "cannot share evenly"));
}

}  // namespace
}  // namespace quantd::test
