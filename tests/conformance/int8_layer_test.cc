// QuantizedMatmul as the LLM.int8 layer.
#include "tests/support/servers.h"

namespace quantd::test {
namespace {

using Int8LayerTest = Conformance;
QUANTD_ON_BACKENDS(Int8LayerTest, "cpu", "cuda", "cuda_portable");

std::vector<int64_t> IntegerProduct(ByteView a, ByteView b, int64_t k) {
  std::vector<int64_t> sums;
  for (size_t row = 0; row < a.size(); row += k) {
    for (size_t col = 0; col < b.size(); col += k) {
      int64_t sum = 0;
      for (int64_t i = 0; i < k; ++i)
        sum += int64_t{static_cast<int8_t>(a[row + i])} * static_cast<int8_t>(b[col + i]);
      sums.push_back(sum);
    }
  }
  return sums;
}

TEST_P(Int8LayerTest, EqualsItsStepsForAnyMAndK) {
  for (const int64_t m : {1, 16, 17, 130, 300}) {
    for (const int64_t k : {1, 66, 127, 256, 1040, 2051}) {
      SCOPED_TRACE(ToString(Shape{m, k}));
      const int64_t n = k % 2 == 0 ? 264 : 75;
      const QuantizedTensor weights = RandomQuantized({Int8{}, {DType::kF16, {n, k}}}, random_);
      const Tensor x = Gaussian(DType::kF16, {m, k}, random_);
      const Tensor bias = Gaussian(DType::kF16, {n}, random_);
      const QuantizedTensor codes = Must(Reference().Quantize(x, Int8{}));
      const TensorView x_codes{{DType::kI8, {m, k}}, codes.parts.at("codes")};
      const ByteView x_stats = codes.parts.at("stats");

      const Tensor sums =
          Must(client().Matmul(weights, x_codes, {.output = DType::kI32, .x_stats = x_stats}));
      const std::vector<int32_t> got = ElementsOf<int32_t>(sums.data);
      EXPECT_EQ(std::vector<int64_t>(got.begin(), got.end()),
                IntegerProduct(x_codes.data, weights.parts.at("codes"), k));

      const QuantizedView product{{Int8Product{DType::kF16}, {DType::kF16, {m, n}}},
                                  {{"codes", sums.data},
                                   {"row_stats", x_stats},
                                   {"col_stats", weights.parts.at("stats")},
                                   {"bias", bias.data}}};
      const Tensor expected = Must(Reference().Dequantize(product));
      EXPECT_TRUE(SameBytes(Must(client().Matmul(weights, x, {true, bias})).data, expected.data));
      EXPECT_TRUE(SameBytes(
          Must(small_server().client().Matmul(weights, x_codes, {true, bias, {}, x_stats})).data,
          expected.data));
    }
  }
}

TEST_P(Int8LayerTest, SumsBeyondInt32DoNotWrap) {
  constexpr int64_t kDepth = 300000;
  const QuantizedTensor weights =
      Must(client().Quantize(Filled(DType::kF32, {2, kDepth}, 1), Int8{}));
  const Tensor y = Must(client().Matmul(weights, Filled(DType::kF32, {1, kDepth}, 1)));
  for (const float value : ValuesOf(y)) EXPECT_NEAR(value, kDepth, kDepth * 3e-5);
}

TEST_P(Int8LayerTest, OutliersAreMultipliedInFloatWhateverTheTiles) {
  for (const DType dtype : kFloatTypes) {
    QuantizedTensor weights = Must(client().Quantize(Gaussian(dtype, {48, 528}, random_), Int8{}));
    const Tensor dense = Must(client().Dequantize(weights));
    weights.info.scheme = Int8{6};
    // Only outlier columns hold anything, so the integer part adds nothing. The last row alone
    // makes column 500 an outlier, many small slots after the first.
    std::vector<float> values(400 * 528L);
    for (size_t row = 0; row < 400; ++row) {
      values[row * 528 + 3] = 1000;
      values[row * 528 + 500] = row == 399 ? -7 : 0.25;
    }
    if (dtype != DType::kF16) values[3] = 1e6;
    const Tensor x = MakeTensor(dtype, {400, 528}, values);
    const Tensor y = Must(small_server().client().Matmul(weights, x));
    EXPECT_TRUE(IsProduct(y, x, dense));

    const Tensor noisy = Gaussian(dtype, {70, 528}, random_, 1.7F);
    EXPECT_TRUE(SameBytes(Must(small_server().client().Matmul(weights, noisy)).data,
                          Must(Reference().Matmul(weights, noisy)).data));
  }
}

TEST_P(Int8LayerTest, ActivationsThatHalvesCannotHoldAreRefused) {
  const QuantizedTensor weights = RandomQuantized({Int8{}, {DType::kF16, {8, 16}}}, random_);
  for (const float bad : {1e6F, NAN}) {
    Tensor x = Gaussian(DType::kF32, {4, 16}, random_);
    format::StoreAs(DType::kF32, x.data.data(), 37, bad);
    EXPECT_TRUE(IsInvalid(client().Matmul(weights, x),
                          "x[2, 5] (element 37) is NaN, infinite or too large"));
  }
}

}  // namespace
}  // namespace quantd::test
