// ggml's types and the microscaled formats: hard input, products and methods.
#include <numeric>

#include "tests/support/servers.h"

namespace quantd::test {
namespace {

class BlocksTest : public Conformance {
 protected:
  // Runs `check(scheme, dtype)` for every format and type.
  template <class Check>
  static void ForEach(const Check& check) {
    for (const std::string& spec : BlockSpecs()) {
      for (const DType dtype : kFloatTypes) {
        SCOPED_TRACE(spec + " " + std::string(Name(dtype)));
        check(Spec(spec), dtype);
      }
    }
  }

  std::vector<float> Restored(const Tensor& values, const Scheme& scheme,
                              const MethodView& method = {}) const {
    return ValuesOf(Must(client().Dequantize(Must(client().QuantizeWith(values, scheme, method)))));
  }

  // The squared error of x W^T.
  double OutputLoss(const Tensor& values, const Tensor& x, const Scheme& scheme,
                    const MethodView& method = {}) const {
    std::vector<float> misses = Restored(values, scheme, method);
    std::ranges::transform(misses, ValuesOf(values), misses.begin(), std::minus());
    const std::vector<float> inputs = ValuesOf(x);
    const size_t cols = Cols(x.info.shape);
    double loss = 0;
    for (size_t row = 0; row < misses.size(); row += cols) {
      for (size_t token = 0; token < inputs.size(); token += cols) {
        const float* miss = &misses[row];
        loss += std::pow(std::inner_product(miss, miss + cols, &inputs[token], 0.0), 2);
      }
    }
    return loss;
  }
};
QUANTD_ON_BACKENDS(BlocksTest, "cpu", "cuda", "cuda_portable");

TEST_P(BlocksTest, BytesAreTheSameHoweverTheTensorIsCut) {
  ForEach([&](const Scheme& scheme, DType dtype) {
    // The second has rows that are longer than a small slot.
    for (const Shape& shape : {Shape{3, 37, 768}, Shape{2, 151 * 256L}, Shape{256}}) {
      const Tensor values = Gaussian(dtype, shape, random_, 0.05F);
      const QuantizedTensor expected = Must(client().Quantize(values, scheme));
      EXPECT_TRUE(SameParts(Must(small_server().client().Quantize(values, scheme)), expected));
      EXPECT_TRUE(SameBytes(Must(small_server().client().Dequantize(expected)).data,
                            Must(client().Dequantize(expected)).data));
    }
  });
}

TEST_P(BlocksTest, HardValuesGiveTheReferencesBytes) {
  // Rows of every size that a scale can hold, with ties, zeros of both signs, and lone values.
  std::vector<float> values = ValuesOf(Gaussian(DType::kF32, {640, 512}, random_));
  for (size_t i = 0; i < values.size(); ++i) {
    const auto row = static_cast<int>(i / 512);
    float& x = values[i];
    const std::array kinds = {x, std::round(x * 4) / 4, std::round(x) * 0.75F,
                              std::abs(std::round(x)), x > 2 ? x : x * 0};
    const int exponent = row < 320 ? row / 5 - 56 : row / 5 * 2 - 276;
    x = std::ldexp(kinds.at(row % 5), exponent);
  }
  const Tensor importance = MakeTensor(DType::kF32, {512}, [&] {
    std::vector<float> weights(512);
    for (float& weight : weights) weight = std::lognormal_distribution<float>()(random_);
    return weights;
  }());
  const Client& other = GetParam() == "cpu" ? small_server().client() : client();
  ForEach([&](const Scheme& scheme, DType dtype) {
    const Tensor tensor = MakeTensor(dtype, {640, 512}, values);
    std::vector<MethodView> methods = {{}, {SearchMethod{importance.info}, importance.data}};
    if (GgmlTypeOf(scheme)) methods.push_back({NearestMethod{importance.info}, importance.data});
    for (const MethodView& method : methods) {
      const QuantizedTensor expected = Must(Reference().QuantizeWith(tensor, scheme, method));
      EXPECT_TRUE(SameParts(Must(other.QuantizeWith(tensor, scheme, method)), expected))
          << Name(method.method) << " " << method.data.size();
      EXPECT_TRUE(SameBytes(Must(other.Dequantize(expected)).data,
                            Must(Reference().Dequantize(expected)).data));
    }
  });
}

TEST_P(BlocksTest, EveryScaleOfFourBitFloatsIsMultipliedExactly) {
  // Each group has every code. A row has one scale, and x picks one column.
  std::vector<float> identity(size_t{16} * 32);
  for (size_t i = 0; i < 16; ++i) identity[i * 33 + i % 2 * 16] = 1;
  for (const char* spec : {"mxfp4", "mxfp4:recipe=mlx", "nvfp4:recipe=mlx"}) {
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      QuantizedTensor weights = Must(client().Quantize(Filled(dtype, {256, 32}, 1), Spec(spec)));
      std::vector<uint8_t>& codes = weights.parts.at("codes");
      std::vector<uint8_t>& scales = weights.parts.at("scales");
      for (size_t i = 0; i < codes.size(); ++i) codes[i] = 0x10 + i % 8 * 0x22;
      for (size_t i = 0; i < scales.size(); ++i) scales[i] = i * 256 / scales.size();
      const std::vector<float> dense = ValuesOf(Must(client().Dequantize(weights)));
      const std::vector<float> y =
          ValuesOf(Must(client().Matmul(weights, MakeTensor(dtype, {16, 32}, identity))));
      for (size_t row = 0; row < 256; ++row) {
        if (!std::isfinite(dense[row * 32 + 7])) continue;
        for (size_t i = 0; i < 16; ++i)
          ASSERT_EQ(y[i * 256 + row], dense[row * 32 + i])
              << spec << " " << Name(dtype) << " " << row << " " << i;
      }
    }
  }
}

TEST_P(BlocksTest, ProductsAreThoseOfTheDecodedWeights) {
  ForEach([&](const Scheme& scheme, DType dtype) {
    const QuantizedTensor weights =
        Must(client().Quantize(Gaussian(dtype, {45, 768}, random_, 0.1F), scheme));
    const Tensor dense = Must(client().Dequantize(weights));
    const Tensor used = GetParam() == "cpu" ? dense : PackedWeights(weights);
    const Weights resident = Must(client().PutWeights(weights));
    for (const int64_t rows : {1, 3, 19}) {
      const Tensor x = Gaussian(dtype, {rows, 768}, random_);
      EXPECT_TRUE(IsProduct(Must(client().Matmul(weights, x)), x, used));
      EXPECT_TRUE(IsProduct(Must(client().Matmul(resident, x)), x, used));
      const Tensor across = Gaussian(dtype, {rows, 45}, random_);
      EXPECT_TRUE(
          IsProduct(Must(client().Matmul(weights, across, {false})), across, dense, {false}));
    }
    Must(client().DropWeights(resident));
  });
}

TEST_P(BlocksTest, ZeroAndNearZeroBlocksStayFiniteInEachMethod) {
  const Tensor x = Gaussian(DType::kF32, {64, 256}, random_);
  ForEach([&](const Scheme& scheme, DType dtype) {
    for (const float size : {0.0F, 1e-45F, 2e-38F, 1e-30F, 6e-8F}) {
      const Tensor values = Gaussian(dtype, {3, 256}, random_, size);
      for (const MethodView& method :
           {MethodView(), {SearchMethod()}, {GptqMethod{x.info}, x.data}}) {
        for (const float value : Restored(values, scheme, method))
          ASSERT_LE(std::abs(value), size * 16) << size << " " << Name(method.method);
      }
    }
  });
}

TEST_P(BlocksTest, NoRowsGiveNoCodes) {
  ForEach([&](const Scheme& scheme, DType dtype) {
    EXPECT_TRUE(Restored(Filled(dtype, {0, 256}, 0), scheme).empty());
    EXPECT_TRUE(Restored(Filled(dtype, {0, 256}, 0), scheme, {SearchMethod()}).empty());
  });
}

TEST_P(BlocksTest, BadInputIsNamed) {
  ForEach([&](const Scheme& scheme, DType dtype) {
    Tensor values = Gaussian(dtype, {300, 256}, random_);
    for (const float bad : {NAN, -INFINITY}) {
      for (const int64_t at : {200 * 256 + 131, 200 * 256 + 133, 299 * 256 + 255})
        format::StoreAs(dtype, values.data.data(), at, bad);
      for (const MethodView& method : {MethodView(), {SearchMethod()}}) {
        EXPECT_TRUE(IsInvalid(small_server().client().QuantizeWith(values, scheme, method),
                              "values[200, 131] (element 51331) is NaN or infinite"));
      }
    }
    EXPECT_TRUE(IsInvalid(client().Quantize(Filled(dtype, {2, 264}, 1), scheme), "264"));
  });
}

TEST_P(BlocksTest, AScaleBeyondF16IsAnError) {
  for (const GgmlTypeInfo& type : kGgmlTypes) {
    if (type.type == GgmlType::kMxfp4) continue;
    for (const float size : {4e8F, 1e20F, 3e38F}) {
      Tensor values = Filled(DType::kF32, {3, 256}, 1);
      format::StoreAs(DType::kF32, values.data.data(), 260, size);
      EXPECT_TRUE(IsInvalid(client().Quantize(values, SchemeOf(type.type)),
                            "values[1, 0] (element 256) overflows"))
          << type.name << " " << size;
    }
  }
}

TEST_P(BlocksTest, EachMethodLosesLessThanTheOneBefore) {
  // Neighbouring columns are alike.
  std::vector<float> inputs = ValuesOf(Gaussian(DType::kF32, {600, 256}, random_));
  for (size_t i = 1; i < inputs.size(); ++i) inputs[i] += 0.8F * inputs[i - 1];
  const Tensor x = MakeTensor(DType::kF32, {600, 256}, inputs);
  const MethodView gptq{GptqMethod{x.info}, x.data};
  size_t turn = 0;
  for (const std::string& spec : BlockSpecs()) {
    SCOPED_TRACE(spec);
    const Scheme scheme = Spec(spec);
    // In f32, since rounding to a shorter type would hide Q8_0's error.
    const Tensor values = Gaussian(DType::kF32, {96, 256}, random_, 0.05F);
    const double searched = OutputLoss(values, x, scheme, {SearchMethod()});
    EXPECT_LE(searched, OutputLoss(values, x, scheme) * 1.01);
    EXPECT_LT(OutputLoss(values, x, scheme, gptq), searched * 0.7);

    const Tensor typed = Gaussian(kFloatTypes[turn++ % 3], {141, 256}, random_);
    for (const MethodView& method : {gptq, {SearchMethod()}}) {
      EXPECT_TRUE(SameParts(Must(small_server().client().QuantizeWith(typed, scheme, method)),
                            Must(client().QuantizeWith(typed, scheme, method))));
    }
  }
}

TEST_P(BlocksTest, AGivenMagnitudeSetsTheGlobalScale) {
  const Tensor values = Gaussian(DType::kF32, {8, 64}, random_);
  const Tensor x = Gaussian(DType::kF32, {80, 64}, random_);
  for (const MethodView& method : {MethodView(), {SearchMethod()}, {GptqMethod{x.info}, x.data}}) {
    const QuantizedTensor quantized = Must(client().QuantizeWith(values, Nvfp4{.amax = 8}, method));
    EXPECT_EQ(ElementsOf<float>(quantized.parts.at("global_scale")),
              std::vector<float>{448 * 6 / 8.0F});
  }
}

}  // namespace
}  // namespace quantd::test
