// QuantizedMatmul over weights that are decoded, against float64.
#include "tests/support/servers.h"

namespace quantd::test {
namespace {

class MatmulTest : public Conformance {
 protected:
  struct Weights {
    QuantizedTensor quantized;
    Tensor dense;
  };

  Weights MakeWeights(const std::string& spec, DType dtype, const Shape& shape) {
    const QuantizedInfo info{Spec(spec), {dtype, shape}};
    QuantizedTensor quantized =
        Describe(QuantizeOp{info}).ok()
            ? Must(Reference().Quantize(Gaussian(dtype, shape, random_, 0.1F), info.scheme))
            : RandomQuantized(info, random_);
    Tensor dense = Must(Reference().Dequantize(quantized));
    return {std::move(quantized), std::move(dense)};
  }

  // `rows` is the shape of x without K.
  testing::AssertionResult Multiplies(const Weights& weights, Shape rows,
                                      const MatmulOptions& options = {},
                                      std::optional<DType> x_dtype = {}) {
    rows.push_back(weights.dense.info.shape[options.transpose ? 1 : 0]);
    const Tensor x = Gaussian(x_dtype.value_or(weights.dense.info.dtype), rows, random_);
    return IsProduct(Must(client().Matmul(weights.quantized, x, options)), x, weights.dense,
                     options)
           << " for " << ToString(weights.quantized.info.scheme) << " " << Name(x.info.dtype);
  }

  void CheckAffineGrid(int bits) {
    for (const int group : {64, 128}) {
      for (const Shape& shape : {Shape{512, 512}, {512, 1024}, {1024, 512}, {1024, 1024}}) {
        for (const DType dtype : kFloatTypes) {
          const Weights weights = MakeWeights(ToString(Affine{bits, group}), dtype, shape);
          for (const int64_t m : {1, 8, 32, 33, 64}) EXPECT_TRUE(Multiplies(weights, {m}));
          EXPECT_TRUE(Multiplies(weights, {33}, {.transpose = false}));
        }
      }
    }
  }

  // All the formats that a matmul decodes.
  static std::vector<std::string> WeightSpecs() {
    std::vector<std::string> specs = {"gptq:group=64", "gptq:group=32,version=2,g_idx=true",
                                      "awq:group=128", "int4:group=64,g_idx=true", "int4:group=48"};
    for (const std::string& spec : FloatSpecs()) {
      if (!spec.starts_with("int8")) specs.push_back(spec);
    }
    return specs;
  }
};
QUANTD_ON_BACKENDS(MatmulTest, "cpu", "cuda", "cuda_portable");

TEST_P(MatmulTest, AffineGridOfTwoBits) { CheckAffineGrid(2); }
TEST_P(MatmulTest, AffineGridOfFourBits) { CheckAffineGrid(4); }
TEST_P(MatmulTest, AffineGridOfEightBits) { CheckAffineGrid(8); }

TEST_P(MatmulTest, XHasAnyRank) {
  for (const DType dtype : kFloatTypes) {
    const Weights weights = MakeWeights("affine", dtype, {128, 128});
    for (const bool transpose : {true, false}) {
      EXPECT_TRUE(Multiplies(weights, {2, 1, 7}, {transpose}));
      EXPECT_TRUE(Multiplies(weights, {}, {transpose}));
    }
  }
}

TEST_P(MatmulTest, EveryFormatBothWaysWithBias) {
  for (const std::string& spec : WeightSpecs()) {
    for (const DType dtype : kFloatTypes) {
      const Weights weights = MakeWeights(spec, dtype, {200, 384});
      for (const bool transpose : {true, false}) {
        const Tensor bias = Gaussian(dtype, {transpose ? 200 : 384}, random_);
        for (const int64_t m : {3, 12, 70})
          EXPECT_TRUE(Multiplies(weights, {m}, {transpose, bias}));
      }
    }
  }
}

TEST_P(MatmulTest, EveryFormatTakesXOfEveryType) {
  for (const std::string& spec : WeightSpecs()) {
    for (const DType dtype : kFloatTypes) {
      const Weights weights = MakeWeights(spec, dtype, {72, 384});
      for (const DType x : kFloatTypes) {
        for (const int64_t m : {2, 90})
          EXPECT_TRUE(Multiplies(weights, {m}, {.output = DType::kF32}, x));
      }
    }
  }
}

TEST_P(MatmulTest, RowsAndWeightsMayLieOutsideTheOtherTypesRange) {
  for (const DType x_dtype : kFloatTypes) {
    for (const DType dtype : kFloatTypes) {
      for (const float size : {0x1p-30F, 0x1p30F}) {
        const auto deviation = [&](DType type) { return type == DType::kF16 ? 1 : size; };
        const QuantizedTensor weights = Must(client().Quantize(
            Gaussian(dtype, {264, 256}, random_, deviation(dtype)), Spec("int4")));
        const Tensor x = Gaussian(x_dtype, {300, 256}, random_, deviation(x_dtype));
        EXPECT_TRUE(IsProduct(Must(client().Matmul(weights, x, {.output = DType::kF32})), x,
                              Must(client().Dequantize(weights))))
            << Name(x_dtype) << " by " << Name(dtype) << " at " << size;
      }
    }
  }
}

// Checkpoints with activation order have groups of one size, but the format allows any.
TEST_P(MatmulTest, GroupsOfOneSizeInAnyOrder) {
  for (const char* spec : {"int4:g_idx=true", "gptq:group=32,g_idx=true"}) {
    for (const int64_t k : {384, 416}) {
      for (const DType dtype : kFloatTypes) {
        Weights weights = MakeWeights(spec, dtype, {136, k});
        std::vector<int32_t> groups(k);
        for (int32_t i = 0; i < k; ++i) groups[i] = i / (spec[0] == 'g' ? 32 : 128);
        std::ranges::shuffle(groups, random_);
        std::ranges::copy(AsBytes(groups), weights.quantized.parts.at("g_idx").begin());
        weights.dense = Must(Reference().Dequantize(weights.quantized));
        for (const int64_t m : {1, 70}) EXPECT_TRUE(Multiplies(weights, {m}));
      }
    }
  }
}

TEST_P(MatmulTest, EveryFormatTakesActivationsInFp8) {
  for (const std::string& spec : WeightSpecs()) {
    for (const DType dtype : kFloatTypes) {
      const Weights weights = MakeWeights(spec, dtype, {136, 384});
      for (const bool transpose : {true, false}) {
        for (const int64_t m : {1, 300})
          EXPECT_TRUE(
              Multiplies(weights, {m}, {.transpose = transpose, .activations = DType::kF8E4M3}));
      }
    }
  }
}

// With weights of 0 and 1, y shows the quantized x itself.
TEST_P(MatmulTest, EachRowOfFp8HasItsOwnScale) {
  constexpr int64_t kSide = 128;
  std::vector<float> identity(kSide * kSide);
  for (int64_t i = 0; i < kSide; ++i) identity[i * (kSide + 1)] = 448;
  const auto weights = Must(client().PutWeights(MakeTensor(DType::kF16, {kSide, kSide}, identity),
                                                Spec("fp8:scale=channel")));
  const std::vector<std::array<float, 3>> rows = {
      {448, 17, -19}, {3.5, 0.1328125, 0}, {0, 0, 0}, {1, NAN, 1}};
  const std::vector<std::array<float, 3>> rounded = {{448, 16, -20}, {3.5, 0.125, 0}, {0, 0, 0}};
  for (const int64_t m : {4, 400}) {
    std::vector<float> x(m * kSide);
    for (int64_t row = 0; row < m; ++row) std::ranges::copy(rows[row % 4], &x[row * kSide]);
    const std::vector<float> y =
        ValuesOf(Must(client().Matmul(weights, MakeTensor(DType::kF16, {m, kSide}, x),
                                      {.output = DType::kF32, .activations = DType::kF8E4M3})));
    for (int64_t row = 0; row < m; ++row) {
      for (int64_t col = 0; col < 3; ++col) {
        const float got = y[row * kSide + col];
        ASSERT_TRUE(row % 4 == 3 ? std::isnan(got) : got == 448 * rounded[row % 4][col])
            << row << ", " << col << " is " << got;
      }
    }
  }
}

TEST_P(MatmulTest, ActivationsAreFp8AndNotForInt8) {
  const Tensor x = Gaussian(DType::kF16, {1, 128}, random_);
  const auto multiply = [&](const char* spec, DType activations) {
    return client().Matmul(MakeWeights(spec, DType::kF16, {8, 128}).quantized, x,
                           {.activations = activations});
  };
  EXPECT_TRUE(IsInvalid(multiply("int4", DType::kI8), "must be f8_e4m3"));
  EXPECT_TRUE(IsInvalid(multiply("int8", DType::kF8E4M3), "their own rule"));
}

TEST_P(MatmulTest, TheIdentityGivesExactlyWhatDequantizeDoes) {
  std::vector<float> identity(384 * 384L);
  for (size_t i = 0; i < 384; ++i) identity[i * 385] = 1;
  for (const std::string& spec : WeightSpecs()) {
    for (const DType dtype : kFloatTypes) {
      const Weights weights = MakeWeights(spec, dtype, {136, 384});
      const std::vector<float> dense = ValuesOf(weights.dense);
      const std::vector<float> y = ValuesOf(
          Must(client().Matmul(weights.quantized, MakeTensor(dtype, {384, 384}, identity))));
      for (size_t i = 0; i < y.size(); ++i) {
        ASSERT_EQ(y[i], dense[i % 136 * 384 + i / 136]) << spec << " " << Name(dtype) << " " << i;
      }
      // One row takes other kernels.
      const Tensor row =
          MakeTensor(dtype, {384}, {identity.begin() + 384 * 77, identity.begin() + 384 * 78});
      EXPECT_EQ(ValuesOf(Must(client().Matmul(weights.quantized, row))),
                std::vector<float>(y.begin() + 136 * 77, y.begin() + 136 * 78))
          << spec;
    }
  }
}

TEST_P(MatmulTest, RowsThatDoNotFillBlocksOrVectors) {
  for (const char* spec :
       {"nf4:block=64", "fp4:block=32,nested=true", "blockwise8:block=64", "fp8:scale=block",
        "fp8:scale=channel", "rowwise:bits=8", "int4:group=-1", "int4:group=16"}) {
    for (const int64_t k : {1, 7, 40, 96, 131, 522}) {
      for (const DType dtype : kFloatTypes) {
        const Weights weights = MakeWeights(spec, dtype, {35, k});
        for (const bool transpose : {true, false})
          EXPECT_TRUE(Multiplies(weights, {5}, {transpose}));
      }
    }
  }
}

TEST_P(MatmulTest, ShapesThatHaveBrokenOtherLibraries) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    EXPECT_TRUE(Multiplies(MakeWeights("affine", dtype, {32840, 128}), {16}));
    EXPECT_TRUE(Multiplies(MakeWeights("nf4", dtype, {64, 128}), {33000}));
    for (const int64_t m : {1, 40}) {
      for (const char* spec : {"affine:group=32", "int4:group=32", "nf4:block=32"}) {
        EXPECT_TRUE(Multiplies(MakeWeights(spec, dtype, {72, 544}), {m}));
      }
      for (const char* spec : {"affine:group=64", "awq:group=64", "gptq:group=64"}) {
        EXPECT_TRUE(Multiplies(MakeWeights(spec, dtype, {72, 10944}), {m}));
      }
      EXPECT_TRUE(Multiplies(MakeWeights("affine:group=32", dtype, {131, 96}), {m}, {false}));
    }
  }
}

TEST_P(MatmulTest, CrossesEveryTileSize) {
  const Weights weights = MakeWeights("affine:group=128", DType::kF16, {261, 1152});
  for (const int64_t m : {1,  2,  3,  4,   8,   9,   15,  16,  17,  31,  32, 33,
                          63, 64, 65, 100, 127, 128, 129, 255, 256, 257, 700}) {
    EXPECT_TRUE(Multiplies(weights, {m}));
  }
}

TEST_P(MatmulTest, PartialSumsAboveTheLargestHalfCancel) {
  // The first half of each row adds up to 2^19, and the second takes all but 512 of it away.
  constexpr int64_t kDepth = 4096;
  std::vector<float> row(kDepth, 128);
  std::fill(row.begin() + kDepth / 2, row.end(), -127.75F);
  for (const char* spec : {"affine:recipe=minmax", "nf4", "rowwise"}) {
    for (const bool transpose : {true, false}) {
      const Shape shape = transpose ? Shape{64, kDepth} : Shape{kDepth, 64};
      const QuantizedTensor weights =
          Must(client().Quantize(Filled(DType::kF16, shape, 2), Spec(spec)));
      const Tensor y =
          Must(client().Matmul(weights, MakeTensor(DType::kF16, {1, kDepth}, row), {transpose}));
      EXPECT_EQ(ValuesOf(y), std::vector<float>(64, 1024)) << spec;
    }
  }
}

TEST_P(MatmulTest, TheResultTypeFollowsTheFormatsLibrary) {
  const Tensor x = Gaussian(DType::kBF16, {9, 128}, random_);
  const Tensor bias = Gaussian(DType::kF32, {50}, random_);
  const auto type_of = [&](const char* spec, DType dtype, std::optional<DType> output) {
    const Weights weights = MakeWeights(spec, dtype, {50, 128});
    const MatmulOptions options{true, bias, output};
    const Tensor y = Must(client().Matmul(weights.quantized, x, options));
    EXPECT_TRUE(IsProduct(y, x, weights.dense, options)) << spec;
    return y.info.dtype;
  };
  EXPECT_EQ(type_of("affine", DType::kF16, {}), DType::kF32);
  EXPECT_EQ(type_of("affine", DType::kBF16, {}), DType::kBF16);
  EXPECT_EQ(type_of("nf4", DType::kF16, {}), DType::kBF16);
  EXPECT_EQ(type_of("affine", DType::kBF16, DType::kF32), DType::kF32);
  EXPECT_EQ(type_of("nf4", DType::kBF16, DType::kF16), DType::kF16);
}

TEST_P(MatmulTest, EmptyDimensions) {
  const Tensor bias = Gaussian(DType::kF16, {64}, random_);
  EXPECT_TRUE(Multiplies(MakeWeights("affine", DType::kF16, {64, 64}), {0}));
  EXPECT_TRUE(Multiplies(MakeWeights("affine", DType::kF16, {0, 64}), {3}));
  EXPECT_TRUE(Multiplies(MakeWeights("affine", DType::kF16, {64, 0}), {3}, {true, bias}));
  EXPECT_TRUE(Multiplies(MakeWeights("affine", DType::kF32, {0, 64}), {3}, {false}));
}

TEST_P(MatmulTest, SmallSlotsAndRepeatsChangeNothing) {
  // The second has rows of y that are longer than a small slot.
  for (const Shape& shape : {Shape{300, 2048}, Shape{40000, 64}}) {
    const Weights weights = MakeWeights("affine", DType::kF16, shape);
    const Tensor x = Gaussian(DType::kF16, {50, shape[1]}, random_);
    const Tensor y = Must(small_server().client().Matmul(weights.quantized, x));
    EXPECT_TRUE(IsProduct(y, x, weights.dense));
    for (int i = 0; i < 3; ++i) {
      EXPECT_TRUE(
          SameBytes(Must(small_server().client().Matmul(weights.quantized, x)).data, y.data));
    }
  }
}

TEST_P(MatmulTest, ANanInXSpoilsOnlyItsRow) {
  const Weights weights = MakeWeights("affine:group=32", DType::kF16, {40, 96});
  Tensor x = Gaussian(DType::kF16, {3, 96}, random_);
  format::StoreAs(DType::kF16, x.data.data(), 96, NAN);
  const std::vector<float> y = ValuesOf(Must(client().Matmul(weights.quantized, x)));
  for (size_t i = 0; i < y.size(); ++i) EXPECT_EQ(std::isnan(y[i]), i / 40 == 1) << i;
}

TEST_P(MatmulTest, Int8WeightsStoredAcrossAreDecoded) {
  for (const DType dtype : kFloatTypes) {
    EXPECT_TRUE(Multiplies(MakeWeights("int8", dtype, {77, 45}), {6}, {false}));
  }
}

}  // namespace
}  // namespace quantd::test
