// Resident layers give what weights in the call give, and blocks what their layers do one by one.
#include <array>
#include <future>

#include "tests/support/servers.h"

namespace quantd::test {
namespace {

using LayerTest = Conformance;
QUANTD_ON_BACKENDS(LayerTest, "cpu", "cuda", "cuda_portable");

using RunBlockTest = Conformance;
QUANTD_ON_BACKENDS(RunBlockTest, "cpu", "cuda", "cuda_portable");

constexpr std::array kReadOnlySpecs = {"gptq:group=32,g_idx=true", "awq:group=64"};

std::vector<QuantizedTensor> InEveryFormat(const Shape& shape, Random& random,
                                           DType dtype = DType::kF16) {
  std::vector<std::string> specs = FloatSpecs();
  specs.insert(specs.end(), BlockSpecs().begin(), BlockSpecs().end());
  std::vector<QuantizedTensor> tensors;
  tensors.reserve(specs.size() + kReadOnlySpecs.size());
  for (const std::string& spec : specs)
    tensors.push_back(Must(Reference().Quantize(Gaussian(dtype, shape, random), Spec(spec))));
  for (const char* spec : kReadOnlySpecs)
    tensors.push_back(RandomQuantized({Spec(spec), {dtype, shape}}, random));
  return tensors;
}

BlockView BlockOf(const std::vector<QuantizedTensor>& layers, const BlockRecipe& recipe = {}) {
  BlockView block{{}, recipe};
  for (const QuantizedTensor& layer : layers) block.layers.push_back({layer});
  return block;
}

// For results whose intermediates were rounded to `dtype` after sums in another order.
double ToleranceOf(DType dtype) {
  if (dtype == DType::kF32) return 1e-5;
  return dtype == DType::kF16 ? 0x1p-11 : 0x1p-8;
}

// The norm of the difference, as a share of that of `expected`.
double Distance(const Tensor& got, const Tensor& expected) {
  EXPECT_EQ(got.info, expected.info);
  const std::vector<float> a = ValuesOf(got);
  const std::vector<float> b = ValuesOf(expected);
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < b.size(); ++i) {
    error = std::hypot(error, a.at(i) - b[i]);
    size = std::hypot(size, b[i]);
  }
  return error / size;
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
        const Tensor used = GetParam() == "cpu" ? dense : PackedWeights(tensor);
        EXPECT_TRUE(IsProduct(Must(back), gradient, used, {.transpose = false}));
      }
      EXPECT_TRUE(Must(own.DropWeights(weights)));
    }
  }
}

TEST_P(LayerTest, EveryTypeIsDequantizedFromItsHandleWhicheverWayItIsStored) {
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
    for (const QuantizedTensor& tensor : InEveryFormat({328, 512}, random_, dtype)) {
      const Tensor dense = Must(Reference().Dequantize(tensor));
      const auto* int8 = std::get_if<Int8>(&tensor.info.scheme);
      for (const bool transpose : {true, false}) {
        if (int8 != nullptr && int8->threshold > 0 && !transpose) continue;
        const Client& own = small_server().client();
        const Weights weights = Must(own.PutWeights(tensor, {.transpose = transpose}));
        EXPECT_TRUE(SameBytes(Must(own.DequantizeLayer(weights)).data, dense.data))
            << ToString(tensor.info.scheme) << ' ' << Name(dtype) << ' ' << transpose;
        EXPECT_TRUE(Must(own.DropWeights(weights)));
      }
    }
  }
}

TEST_P(LayerTest, Nvfp4KeepsEveryFiniteScaleAndTheSignsOfZeros) {
  for (const char* spec : {"nvfp4", "nvfp4:recipe=modelopt", "nvfp4:recipe=mlx"}) {
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      QuantizedTensor tensor = RandomQuantized({Spec(spec), {dtype, {64, 272}}}, random_);
      uint8_t next = 0;
      for (uint8_t& scale : tensor.parts.at("scales")) scale = (++next & 0x7f) == 0x7f ? 0 : next;
      const Weights weights = Must(client().PutWeights(tensor));
      EXPECT_TRUE(SameBytes(Must(client().DequantizeLayer(weights)).data,
                            Must(Reference().Dequantize(tensor)).data))
          << spec << ' ' << Name(dtype);
    }
  }
}

TEST_P(LayerTest, InputsMayBelongToAnyGroup) {
  for (const auto& [spec, group, k] : {std::tuple("int4:g_idx=true", 128, 421),
                                       {"int4:group=16,symmetric=false,g_idx=true", 16, 128},
                                       {"int4:group=-1,g_idx=true", 200, 200},
                                       {"gptq:group=96,g_idx=true", 96, 416},
                                       {"gptq:group=64,version=2,g_idx=true", 64, 4160}}) {
    std::vector<int32_t> even(k);
    for (int32_t i = 0; i < k; ++i) even[i] = i / group;
    std::ranges::shuffle(even, random_);
    std::vector<int32_t> one_moved = even;
    *std::ranges::max_element(one_moved) = 0;
    for (const auto& groups : {even, one_moved, std::vector(k, (k - 1) / group)}) {
      for (const DType dtype : kFloatTypes) {
        SCOPED_TRACE(testing::Message() << spec << ' ' << Name(dtype) << ' ' << (groups == even));
        QuantizedTensor tensor = RandomQuantized({Spec(spec), {dtype, {136, k}}}, random_);
        std::ranges::copy(AsBytes(groups), tensor.parts.at("g_idx").begin());
        const Tensor dense = Must(Reference().Dequantize(tensor));
        const Weights weights = Must(client().PutWeights(tensor));
        EXPECT_TRUE(SameBytes(Must(client().DequantizeLayer(weights)).data, dense.data));
        for (const int64_t m : {1, 70}) {
          const Tensor x = Gaussian(dtype, {m, k}, random_);
          const Tensor gradient = Gaussian(dtype, {m, 136}, random_);
          EXPECT_TRUE(IsProduct(Must(client().MatmulLayer(weights, x)), x, dense));
          EXPECT_TRUE(IsProduct(Must(client().MatmulLayer(weights, gradient, {.backward = true})),
                                gradient, dense, {.transpose = false}));
        }
        EXPECT_TRUE(Must(client().DropWeights(weights)));
      }
    }
  }
}

TEST_P(LayerTest, ATallLayerWithAnOrderMultipliesBack) {
  QuantizedTensor tensor =
      RandomQuantized({Spec("gptq:group=32,g_idx=true"), {DType::kBF16, {2056, 72}}}, random_);
  std::vector<int32_t> groups(72);
  for (int32_t i = 0; i < 72; ++i) groups[i] = (71 - i) / 32;
  for (const int32_t last : {0, 2}) {
    groups.back() = last;
    std::ranges::copy(AsBytes(groups), tensor.parts.at("g_idx").begin());
    const Weights weights = Must(client().PutWeights(tensor));
    for (const DType dtype : kFloatTypes) {
      const Tensor gradient = Gaussian(dtype, {5, 2056}, random_);
      EXPECT_TRUE(IsProduct(Must(client().MatmulLayer(weights, gradient, {.backward = true})),
                            gradient, Must(Reference().Dequantize(tensor)), {.transpose = false}));
    }
  }
}

TEST_P(LayerTest, WeightsAreHeldOnce) {
  const auto used = [&] { return Must(client().GetInfo()).devices.at(0).weights_used_bytes; };
  const Tensor values = Gaussian(DType::kBF16, {512, 2048}, random_);
  const auto check = [&](const std::string& spec, bool transpose) {
    const QuantizedTensor tensor = spec.ends_with("g_idx=true")
                                       ? RandomQuantized({Spec(spec), values.info}, random_)
                                       : Must(client().Quantize(values, Spec(spec)));
    int64_t bytes = 0;
    for (const auto& [name, part] : tensor.parts) bytes += std::ssize(part);
    const int64_t before = used();
    const Weights weights = Must(client().PutWeights(tensor, {.transpose = transpose}));
    EXPECT_LE(used() - before, bytes + bytes / 10) << spec << ' ' << transpose;
    EXPECT_TRUE(Must(client().DropWeights(weights)));
  };
  for (const char* spec : {"int4", "affine", "nf4", "nvfp4", "q4_k", "fp8", "w8", "int8",
                           "blockwise8", "int4:g_idx=true", "gptq:g_idx=true"})
    check(spec, true);
  for (const char* spec : {"int4", "affine", "nf4", "affine:bits=8"}) check(spec, false);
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
        EXPECT_TRUE(IsProduct(
            ys[i], x,
            GetParam() == "cpu" ? Must(client().Dequantize(layers[i])) : PackedWeights(layers[i]),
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
    // A GPU has other kernels for experts, which add in another order.
    EXPECT_LE(Distance(Must(client().RunBlock(Must(experts), x, {2, numbers, shares}))[0],
                       Must(client().RunBlock(alone, x))[0]),
              GetParam() == "cpu" ? 0 : 1e-5);
    EXPECT_TRUE(SameBytes(Must(client().DequantizeLayer({*experts, 2})).data,
                          Must(client().Dequantize(second[i])).data));
    EXPECT_TRUE(Must(client().DropBlock(alone)) && Must(client().DropBlock(*experts)));
  }
}

TEST_P(RunBlockTest, EveryActivationAgreesWithTheCpuBackend) {
  for (const DType dtype : kFloatTypes) {
    const auto layer = [&](const Shape& shape) {
      return Must(client().Quantize(Gaussian(dtype, shape, random_, 0.2F), Spec("int4:group=-1")));
    };
    const std::vector layers = {layer({203, 72}), layer({203, 72}), layer({50, 203})};
    const Tensor bias = Gaussian(dtype, {203}, random_);
    const Tensor x = Gaussian(dtype, {9, 72}, random_);
    for (int number = 1; number <= static_cast<int>(Activation::kClampedSwiglu); ++number) {
      const auto activation = static_cast<Activation>(number);
      BlockView view = BlockOf(layers, {activation});
      view.layers[1].bias = bias;
      if (activation != Activation::kClampedSwiglu && number % 2 == 0)
        view.layers.erase(view.layers.begin());
      EXPECT_LE(Distance(Must(client().RunBlock(Must(client().PutBlock(view)), x))[0],
                         Must(Reference().RunBlock(Must(Reference().PutBlock(view)), x))[0]),
                ToleranceOf(dtype))
          << Name(dtype) << ", activation " << number;
    }
  }
}

TEST_P(RunBlockTest, ExpertsAgreeWithTheCpuBackendAndRepeat) {
  constexpr int64_t kTopK = 3;
  for (const auto& [spec, dtype] : {std::pair("int4", DType::kF16),
                                    {"mxfp4", DType::kBF16},
                                    {"nvfp4", DType::kF16},
                                    {"nf4", DType::kF32}}) {
    std::vector<QuantizedTensor> layers;
    std::vector<Tensor> biases;
    for (int i = 0; i < 3 * 10; ++i) {
      const Shape shape = i % 3 == 2 ? Shape{256, 384} : Shape{384, 256};
      layers.push_back(Must(client().Quantize(Gaussian(dtype, shape, random_, 0.1F), Spec(spec))));
      biases.push_back(Gaussian(dtype, {shape[0]}, random_));
    }
    BlockView view = BlockOf(layers, {Activation::kSilu, {{1, 10, 12}}});
    for (size_t i = 0; i < biases.size(); ++i) view.layers[i].bias = biases[i];
    const ResidentBlock ours = Must(client().PutBlock(view));
    const ResidentBlock theirs = Must(Reference().PutBlock(view));
    for (const int64_t m : {1, 5, 90, 700}) {
      // One expert has a third of the choices, some rows name it twice, and two are elsewhere.
      std::vector<int32_t> numbers(m * kTopK, 4);
      for (size_t i = 0; i < numbers.size(); ++i) {
        if (i % kTopK != 0) numbers[i] = static_cast<int32_t>(random_() % 12);
      }
      const std::vector<float> shares = ValuesOf(Gaussian(DType::kF32, {m * kTopK}, random_));
      const Tensor x = Gaussian(dtype, {m, 256}, random_);
      const Tensor y = Must(client().RunBlock(ours, x, {kTopK, numbers, shares}))[0];
      EXPECT_LE(Distance(y, Must(Reference().RunBlock(theirs, x, {kTopK, numbers, shares}))[0]),
                ToleranceOf(std::string_view(spec) == "nvfp4" ? DType::kBF16 : dtype))
          << spec << ", " << m << " rows";
      EXPECT_TRUE(
          SameBytes(Must(client().RunBlock(ours, x, {kTopK, numbers, shares}))[0].data, y.data));
    }
  }
}

TEST_P(RunBlockTest, ExpertsTakeLongRowsOfAnyWidth) {
  for (const int64_t width : {2304, 1001}) {
    std::vector<QuantizedTensor> layers;
    for (int i = 0; i < 2 * 3; ++i) {
      const Shape shape = i % 2 == 0 ? Shape{32, width} : Shape{width, 32};
      layers.push_back(Must(client().Quantize(Gaussian(DType::kF16, shape, random_, 0.1F), W8{})));
    }
    const BlockView view = BlockOf(layers, {Activation::kRelu, {{1, 3, 5}}});
    const std::vector<int32_t> numbers = {3, 0, 1, 4, 2, 3, 1, 1};
    const std::vector<float> shares = ValuesOf(Gaussian(DType::kF32, {8}, random_));
    const Tensor x = Gaussian(DType::kF16, {4, width}, random_);
    const auto run = [&](const Client& own) {
      return Must(own.RunBlock(Must(own.PutBlock(view)), x, {2, numbers, shares}))[0];
    };
    EXPECT_LE(Distance(run(client()), run(Reference())), ToleranceOf(DType::kF16)) << width;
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
