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
QUANTD_ON_BACKENDS(BlocksTest, "cpu");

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

TEST_P(BlocksTest, ProductsAreThoseOfTheDecodedWeights) {
  ForEach([&](const Scheme& scheme, DType dtype) {
    const QuantizedTensor weights =
        Must(client().Quantize(Gaussian(dtype, {45, 768}, random_, 0.1F), scheme));
    const Tensor dense = Must(client().Dequantize(weights));
    const Weights resident = Must(client().PutWeights(weights));
    for (const int64_t rows : {1, 3, 19}) {
      const Tensor x = Gaussian(dtype, {rows, 768}, random_);
      EXPECT_TRUE(IsProduct(Must(client().Matmul(weights, x)), x, dense));
      EXPECT_TRUE(IsProduct(Must(client().Matmul(resident, x)), x, dense));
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
