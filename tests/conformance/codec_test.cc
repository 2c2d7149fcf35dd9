// Quantize and Dequantize on hard input.
#include <algorithm>
#include <limits>

#include "tests/support/servers.h"

namespace quantd::test {
namespace {

using CodecTest = Conformance;
QUANTD_ON_BACKENDS(CodecTest, "cpu", "cuda");

// Runs `check(scheme, dtype)` for every format and type.
template <class Check>
void ForEachFormat(const Check& check) {
  for (const std::string& spec : FloatSpecs()) {
    for (const DType dtype : kFloatTypes) {
      SCOPED_TRACE(spec + " " + std::string(Name(dtype)));
      check(Spec(spec), dtype);
    }
  }
}

// Both ways, against the CPU backend.
void ExpectReferenceBytes(const Client& client, const TensorView& tensor, const Scheme& scheme) {
  SCOPED_TRACE(ToString(tensor.info.shape));
  const QuantizedTensor expected = Must(Reference().Quantize(tensor, scheme));
  EXPECT_TRUE(SameParts(Must(client.Quantize(tensor, scheme)), expected));
  EXPECT_TRUE(SameBytes(Must(client.Dequantize(expected)).data,
                        Must(Reference().Dequantize(expected)).data));
}

// Rows of every magnitude that the type has below 1, with ties, and zeros of both signs.
Tensor Hostile(DType dtype, const Shape& shape, Random& random) {
  std::vector<float> values = ValuesOf(Gaussian(DType::kF32, shape, random));
  const int64_t cols = Cols(shape);
  for (int64_t row = 0; row < Rows(shape); ++row) {
    const int exponent =
        row % 2 == 0 ? 0 : -static_cast<int>(random() % (dtype == DType::kF16 ? 28 : 152));
    for (float& value : std::span(values).subspan(row * cols, cols)) {
      if (row % 3 == 0) value = std::round(value * 2) / 2;
      if (row % 7 == 1) value = std::abs(value);
      value = std::ldexp(value, random() % 64 == 0 ? exponent - 140 : exponent);
    }
  }
  return MakeTensor(dtype, shape, values);
}

TEST_P(CodecTest, LargeRandomInputGivesTheReferenceBytes) {
  std::map<DType, Tensor> inputs;
  for (const DType dtype : kFloatTypes) inputs[dtype] = Hostile(dtype, {1100, 2304}, random_);
  // On the CPU itself, it is the pieces that differ from the reference's.
  const Client& other = GetParam() == "cpu" ? small_server().client() : client();
  ForEachFormat([&](const Scheme& scheme, DType dtype) {
    ExpectReferenceBytes(other, inputs[dtype], scheme);
  });
}

TEST_P(CodecTest, RandomShapesGiveTheReferenceBytes) {
  ForEachFormat([&](const Scheme& scheme, DType dtype) {
    for (int done = 0; done < 3;) {
      // Rows longer than a small slot, than a thread block's share, and than shared memory.
      const int64_t longest = done == 0 ? 50000 : 700;
      Shape shape = {static_cast<int64_t>(1 + random_() % (done == 0 ? 3 : 150)),
                     static_cast<int64_t>(1 + random_() % longest)};
      if (random_() % 4 == 0) shape.insert(shape.begin(), 2);
      if (!Describe(QuantizeOp{{scheme, {dtype, shape}}}).ok()) continue;
      ExpectReferenceBytes(small_server().client(), Hostile(dtype, shape, random_), scheme);
      ++done;
    }
  });
}

TEST_P(CodecTest, ArbitraryBytesDecodeAsOnTheReference) {
  for (const std::string spec :
       {"affine:bits=3,group=32", "rowwise:bits=4", "rowwise:bits=8,layout=trailer_f32",
        "nf4:nested=true", "fp8:scale=block", "int8", "int8_product:bias=bf16",
        "int4:group=24,symmetric=false", "gptq:group=32,version=2", "awq:group=64"}) {
    for (const DType dtype : kFloatTypes) {
      SCOPED_TRACE(spec + " " + std::string(Name(dtype)));
      // Scales too, so that some are NaN, infinite or subnormal.
      QuantizedTensor tensor = RandomQuantized({Spec(spec), {dtype, {648, 224}}}, random_);
      for (auto& part : tensor.parts)
        std::generate(part.second.begin(), part.second.end(), std::ref(random_));
      EXPECT_TRUE(SameBytes(Must(small_server().client().Dequantize(tensor)).data,
                            Must(Reference().Dequantize(tensor)).data));
    }
  }
}

TEST_P(CodecTest, MinMaxOfADequantizedTensorGivesItBack) {
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    for (const int group : {32, 64, 128}) {
      const Affine scheme{bits, group, Affine::Recipe::kMinMax};
      const auto round_trip = [&](const Tensor& tensor) {
        return Must(client().Dequantize(Must(client().Quantize(tensor, scheme))));
      };
      const Tensor once = round_trip(Gaussian(DType::kF32, {64, 512}, random_));
      const std::vector<float> first = ValuesOf(once);
      const std::vector<float> second = ValuesOf(round_trip(once));
      for (size_t i = 0; i < first.size(); ++i)
        ASSERT_NEAR(second[i], first[i], 1e-6) << ToString(scheme);
    }
  }
}

TEST_P(CodecTest, ZeroAndNearZeroBlocksStayFinite) {
  ForEachFormat([&](const Scheme& scheme, DType dtype) {
    for (const float size : {0.0F, 1e-45F, 1e-40F, 2e-38F, 1e-30F, 6e-8F}) {
      const Tensor tensor = Gaussian(dtype, {9, 256}, random_, size);
      const Tensor back = Must(client().Dequantize(Must(client().Quantize(tensor, scheme))));
      for (const float value : ValuesOf(back)) ASSERT_LE(std::abs(value), size * 16) << size;
    }
  });
}

TEST_P(CodecTest, ConstantTensorsComeBack) {
  ForEachFormat([&](const Scheme& scheme, DType dtype) {
    // Symmetric int4 has no code at its extremes, which lie half a step further out.
    const double tolerance = std::holds_alternative<Int4>(scheme) ? 0.11 : 0.016;
    for (const float constant : {1.5F, -1.5F}) {
      const Tensor back = Must(
          client().Dequantize(Must(client().Quantize(Filled(dtype, {3, 128}, constant), scheme))));
      for (const float value : ValuesOf(back)) ASSERT_NEAR(value, constant, tolerance);
    }
  });
}

TEST_P(CodecTest, EmptyTensorsGiveEmptyCodesOrAReason) {
  ForEachFormat([&](const Scheme& scheme, DType dtype) {
    const Tensor no_rows = Filled(dtype, {0, 128}, 0);
    const QuantizedTensor quantized = Must(client().Quantize(no_rows, scheme));
    EXPECT_TRUE(quantized.parts.at("codes").empty());
    EXPECT_TRUE(SameParts(quantized, Must(Reference().Quantize(no_rows, scheme))));
    EXPECT_EQ(Must(client().Dequantize(quantized)).info, no_rows.info);

    const auto no_cols = client().Quantize(Filled(dtype, {4, 0}, 0), scheme);
    if (no_cols.ok()) {
      EXPECT_TRUE(Must(client().Dequantize(*no_cols)).data.empty());
    } else {
      EXPECT_TRUE(IsInvalid(no_cols, "rows of length 0"));
    }
  });
}

TEST_P(CodecTest, ShortBlocksIgnoreWhatAnEarlierCallLeft) {
  for (const std::string spec : {"blockwise8:block=64", "nf4:block=64", "fp4:block=64"}) {
    for (const int64_t count : {1, 63, 65, 127}) {
      SCOPED_TRACE(spec + " " + std::to_string(count));
      Must(small_server().client().Quantize(Filled(DType::kF16, {1 << 19}, 60000), Spec(spec)));
      const Tensor tensor = Gaussian(DType::kF16, {count}, random_);
      const QuantizedTensor quantized = Must(small_server().client().Quantize(tensor, Spec(spec)));
      const std::vector<float> values = ValuesOf(tensor);
      const std::vector<float> back = ValuesOf(Must(small_server().client().Dequantize(quantized)));
      std::vector<float> absmax(format::CeilDiv(count, 64));
      for (int64_t i = 0; i < count; ++i)
        absmax[i / 64] = std::max(absmax[i / 64], std::abs(values[i]));
      EXPECT_EQ(ElementsOf<float>(quantized.parts.at("absmax")), absmax);
      // No table has a gap wider than a third.
      for (int64_t i = 0; i < count; ++i) ASSERT_NEAR(back[i], values[i], absmax[i / 64] * 0.17);
    }
  }
}

TEST_P(CodecTest, NotFiniteInputNamesItsFirstPosition) {
  ForEachFormat([&](const Scheme& scheme, DType dtype) {
    Tensor tensor = Gaussian(dtype, {300, 256}, random_);
    const Tensor clean = tensor;
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      for (const int64_t at : {200 * 256 + 131, 200 * 256 + 133, 201 * 256, 299 * 256 + 255}) {
        format::StoreAs(dtype, tensor.data.data(), at, bad);
      }
      EXPECT_TRUE(IsInvalid(small_server().client().Quantize(tensor, scheme),
                            "values[200, 131] (element 51331) is NaN or infinite"));
    }
    ExpectReferenceBytes(small_server().client(), clean, scheme);
  });
}

TEST_P(CodecTest, AScaleThatOverflowsIsAnError) {
  const auto quantize = [&](const std::string& spec, DType dtype, float size) {
    std::vector<float> values(3 * 64L, 1);
    values[70] = size;
    values[71] = -size;
    return client().Quantize(MakeTensor(dtype, {3, 64}, values), Spec(spec));
  };
  const std::string text = "the group that starts at values[1, 0] (element 64) overflows";
  EXPECT_TRUE(IsInvalid(quantize("affine", DType::kF32, 3e38F), text));
  EXPECT_TRUE(IsInvalid(quantize("affine:recipe=minmax", DType::kBF16, 3e38F), text));
  EXPECT_TRUE(IsInvalid(quantize("rowwise", DType::kF32, 70000), text));
  EXPECT_TRUE(IsInvalid(quantize("rowwise:bits=8,layout=trailer_f32", DType::kF32, 3e38F), text));
  EXPECT_TRUE(IsInvalid(quantize("int4:group=64,symmetric=false", DType::kF16, 60000), text));
  for (const char* spec : {"nf4", "blockwise8:nested=true", "int8", "fp8", "int4:group=64"}) {
    const std::vector<float> back =
        ValuesOf(Must(client().Dequantize(Must(quantize(spec, DType::kF32, 2e36F)))));
    EXPECT_NEAR(back[70] / 2e36, 1, 0.07) << spec;
  }
}

TEST_P(CodecTest, Uint4PacksAnyLengthAndRefusesSixteen) {
  for (const int64_t count : {2, 14, 16, 18, 200002}) {
    Tensor tensor{{DType::kU8, {count}}, std::vector<uint8_t>(count)};
    std::vector<uint8_t> expected(count / 2);
    for (int64_t i = 0; i < count; ++i) {
      tensor.data[i] = random_() % 16;
      expected[i / 2] = expected[i / 2] * 16 + tensor.data[i];
    }
    const QuantizedTensor packed = Must(small_server().client().Quantize(tensor, Uint4{}));
    EXPECT_TRUE(SameBytes(packed.parts.at("codes"), expected));
    EXPECT_TRUE(SameBytes(Must(small_server().client().Dequantize(packed)).data, tensor.data));
    tensor.data.back() = 16;
    EXPECT_TRUE(IsInvalid(small_server().client().Quantize(tensor, Uint4{}),
                          "(element " + std::to_string(count - 1) + ") is above 15"));
  }
}

TEST_P(CodecTest, ACallersCodebookGivesTheNearestEntry) {
  // Evenly spaced; crowded near 0; crowded near 1, with repeats; wider than [-1, 1].
  const std::vector<float (*)(float)> curves = {
      [](float t) { return t; }, [](float t) { return std::pow(t, 9.0F); },
      [](float t) { return 1 - std::pow((1 - t) / 2, 12.0F); }, [](float t) { return 3 * t; }};
  for (const auto& curve : curves) {
    Blockwise8 scheme{.block = 256};
    for (int i = 0; i < 256; ++i)
      scheme.codebook.push_back(curve(static_cast<float>(i) / 127.5F - 1));
    const Tensor tensor = Hostile(DType::kF32, {40, 256}, random_);
    const QuantizedTensor quantized = Must(client().Quantize(tensor, scheme));
    const std::vector<float> values = ValuesOf(tensor);
    const std::vector<float> back = ValuesOf(Must(client().Dequantize(quantized)));
    const std::vector<float> absmax = ElementsOf<float>(quantized.parts.at("absmax"));
    for (size_t i = 0; i < values.size(); ++i) {
      const float y = values[i] * (1 / std::max(absmax[i / 256], 1e-38F));
      int code = 0;
      while (code < 255 && (scheme.codebook[code] + scheme.codebook[code + 1]) / 2 < y) ++code;
      ASSERT_EQ(quantized.parts.at("codes")[i], code) << y;
      ASSERT_EQ(back[i], scheme.codebook[code] * absmax[i / 256]);
    }
  }
}

TEST_P(CodecTest, Int8ProductTakesAnyRankAndGivesAnyType) {
  for (const Shape& shape : {Shape{3, 70, 136}, Shape{500, 37}}) {
    for (const DType dtype : kFloatTypes) {
      const QuantizedTensor product =
          RandomQuantized({Int8Product{dtype}, {dtype, shape}}, random_);
      const auto sums = ElementsOf<int32_t>(product.parts.at("codes"));
      const auto row_stats = ElementsOf<float>(product.parts.at("row_stats"));
      const auto col_stats = ElementsOf<float>(product.parts.at("col_stats"));
      const int64_t n = Cols(shape);
      const auto bias = ValuesOf({{dtype, {n}}, product.parts.at("bias")});
      std::vector<float> expected(sums.size());
      for (size_t i = 0; i < sums.size(); ++i) {
        const float scaled = static_cast<float>(sums[i]) * (row_stats[i / n] * col_stats[i % n]);
        expected[i] = scaled * 6.200124e-05F + bias[i % n];
      }
      EXPECT_TRUE(SameBytes(Must(small_server().client().Dequantize(product)).data,
                            MakeTensor(dtype, shape, expected).data));
    }
  }
}

TEST_P(CodecTest, AGptqZeroPointOfZero) {
  // Eight outputs whose zero points are 0 to 7, and whose codes are all 9.
  const std::vector<uint32_t> codes(8 * 4L, 0x99999999);
  const Tensor scales = Filled(DType::kF16, {1, 8}, 0.5);
  const Tensor x = Filled(DType::kF16, {1, 32}, 1);
  for (const int version : {1, 2}) {
    const std::vector<uint32_t> zeros = {version == 1 ? 0x6543210fU : 0x76543210U};
    const QuantizedView weights{
        {Gptq{32, version}, {DType::kF16, {8, 32}}},
        {{"codes", AsBytes(codes)}, {"scales", scales.data}, {"zeros", AsBytes(zeros)}}};
    const std::vector<float> values = ValuesOf(Must(client().Dequantize(weights)));
    const std::vector<float> y = ValuesOf(Must(client().Matmul(weights, x)));
    for (size_t n = 0; n < 8; ++n) {
      EXPECT_EQ(values[n * 32], (9.0 - n) / 2) << "version " << version;
      EXPECT_EQ(y[n], (9.0 - n) * 16) << "version " << version;
    }
  }
}

TEST_P(CodecTest, AGroupIndexOutOfRangeIsRefused) {
  for (const char* spec : {"gptq:group=32,g_idx=true", "int4:group=32,g_idx=true"}) {
    QuantizedTensor tensor = RandomQuantized({Spec(spec), {DType::kF16, {16, 128}}}, random_);
    for (const int32_t bad : {4, -1}) {
      format::StoreAligned(&tensor.parts.at("g_idx")[40], bad);
      const std::string text = "g_idx[10] is " + std::to_string(bad) + "; it must be from 0 to 3";
      EXPECT_TRUE(IsInvalid(client().Dequantize(tensor), text));
      EXPECT_TRUE(IsInvalid(client().Matmul(tensor, Filled(DType::kF16, {1, 128}, 1)), text));
    }
  }
}

}  // namespace
}  // namespace quantd::test
