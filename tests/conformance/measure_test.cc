// The error that Quantize measures in the same pass.
#include "client/vector_sink.h"
#include "tests/support/servers.h"

namespace quantd::test {
namespace {

class MeasureTest : public Conformance {
 protected:
  static QuantizedTensor Measured(const Client& client, const Tensor& values, const Scheme& scheme,
                                  int stripes = 1) {
    const QuantizeOp op{.info = {scheme, values.info}, .measure = true};
    MemorySource source({{"values", values.data}});
    client::VectorSink sink;
    EXPECT_EQ(Must(client.Run(op, source, sink, {.stripes = stripes})).stripes > 1, stripes > 1);
    return {op.info, std::move(sink.parts)};
  }

  void ExpectMeasures(const Tensor& values, const Scheme& scheme) {
    QuantizedTensor measured = Measured(client(), values, scheme);
    EXPECT_TRUE(SameParts(Measured(small_server().client(), values, scheme), measured));
    EXPECT_TRUE(SameParts(Measured(Reference(), values, scheme), measured));
    const auto errors = ElementsOf<float>(measured.parts.extract("error").mapped());
    EXPECT_TRUE(SameParts(measured, Must(client().Quantize(values, scheme))));

    const Signature signature = Must(Describe(QuantizeOp{.info = measured.info, .measure = true}));
    const int64_t stretch = signature.inputs[0].unit_bytes / SizeOf(values.info.dtype);
    const std::vector<float> original = ValuesOf(values);
    const std::vector<float> restored = ValuesOf(Must(client().Dequantize(measured)));
    std::vector<double> sums(3 * format::CeilDiv(std::ssize(original), stretch));
    for (size_t i = 0; i < original.size(); ++i) {
      const double difference = std::abs(static_cast<double>(restored[i]) - original[i]);
      double* sum = &sums[i / stretch * 3];
      sum[0] += difference * difference / static_cast<double>(stretch);
      sum[1] += std::pow(original[i], 2) / static_cast<double>(stretch);
      sum[2] = std::max(sum[2], difference * difference);
    }
    ASSERT_EQ(errors.size(), sums.size());
    for (size_t i = 0; i < sums.size(); ++i) {
      ASSERT_NEAR(errors[i], std::sqrt(sums[i]), 1e-6 * errors[i]) << i;
    }
  }
};
QUANTD_ON_BACKENDS(MeasureTest, "cpu", "cuda");

TEST_P(MeasureTest, IsThatOfADequantizeInEverySchemeHoweverTheTensorIsCut) {
  size_t turn = 0;
  for (const std::string& spec : FloatSpecs()) {
    SCOPED_TRACE(spec);
    ExpectMeasures(Gaussian(kFloatTypes[turn++ % 3], {141, 384}, random_), Spec(spec));
  }
}

TEST_P(MeasureTest, TakesOddEmptyAndHugeValues) {
  ExpectMeasures(Gaussian(DType::kF16, {7, 1001}, random_), Int8{});
  ExpectMeasures(Gaussian(DType::kBF16, {4099}, random_), Nf4{});
  ExpectMeasures(Gaussian(DType::kF32, {0, 64}, random_), Affine{});
  ExpectMeasures(Gaussian(DType::kF32, {3, 64}, random_, 1e36F), Nf4{});
  EXPECT_TRUE(IsInvalid(Describe(QuantizeOp{.info = {Uint4{}, {DType::kU8, {2}}}, .measure = true}),
                        "measure: dtype is u8"));
}

TEST_P(MeasureTest, StripesGiveTheSameBytes) {
  const Tensor values = Gaussian(DType::kF32, {4403, 960}, random_);
  for (const Scheme& scheme : {Scheme(Affine{}), Scheme(Int4{64})}) {
    EXPECT_TRUE(
        SameParts(Measured(client(), values, scheme, 2), Measured(client(), values, scheme)));
  }
}

}  // namespace
}  // namespace quantd::test
