// The methods `search` and `gptq`: their bytes, whatever the type, the shape and the transport.
// tests/python/test_methods.py holds their quality to references.
#include "tests/support/servers.h"

namespace quantd::test {
namespace {

double SquaredDistance(const Tensor& a, const Tensor& b) {
  const std::vector<float> first = ValuesOf(a);
  const std::vector<float> second = ValuesOf(b);
  double sum = 0;
  for (size_t i = 0; i < first.size(); ++i) sum += std::pow(double{first[i]} - second[i], 2);
  return sum;
}

class MethodTest : public Conformance {
 protected:
  double Loss(const Tensor& values, const Scheme& scheme, const MethodView& method = {}) const {
    const QuantizedTensor quantized = Must(client().QuantizeWith(values, scheme, method));
    return SquaredDistance(Must(client().Dequantize(quantized)), values);
  }

  Tensor Importance(DType dtype, int64_t cols) {
    std::vector<float> weights(cols);
    for (float& weight : weights) weight = std::lognormal_distribution<float>(0, 1.5)(random_);
    return MakeTensor(dtype, {cols}, weights);
  }

  void ExpectSameEverywhere(const Tensor& values, const Scheme& scheme,
                            const MethodView& method) const {
    // A solve's sums have each backend's own order. A search gives the same bytes on all.
    const bool solves = std::holds_alternative<GptqMethod>(method.method);
    const QuantizedTensor expected = Must((solves && GetParam() != "cpu" ? client() : Reference())
                                              .QuantizeWith(values, scheme, method));
    for (const TestServer* one : {&server(), &small_server()}) {
      EXPECT_TRUE(SameParts(Must(one->client().QuantizeWith(values, scheme, method)), expected));
      const Weights put = Must(one->client().PutWeights(values, scheme, {.method = method}));
      EXPECT_TRUE(SameParts(put.tensor(), expected));
      EXPECT_EQ(put.handle(), Must(one->client().PutWeights(expected)).handle());
      Must(one->client().DropWeights(put));
    }
  }

  static constexpr std::array kSolved = {"int4:group=32",
                                         "int4:group=-1,symmetric=false",
                                         "int4:group=8,symmetric=false",
                                         "affine:bits=2,group=32",
                                         "affine:bits=3",
                                         "affine:bits=4",
                                         "affine:bits=5",
                                         "affine:bits=6",
                                         "affine:bits=8"};
  static constexpr std::array kOnlySearched = {"nf4",
                                               "nf4:nested=true",
                                               "fp4:block=4096",
                                               "fp8:scale=tensor",
                                               "fp8:scale=channel",
                                               "fp8:scale=block"};

  static std::vector<std::string> Searched() {
    std::vector<std::string> specs(kSolved.begin(), kSolved.end());
    specs.insert(specs.end(), kOnlySearched.begin(), kOnlySearched.end());
    return specs;
  }
};
QUANTD_ON_BACKENDS(MethodTest, "cpu", "cuda");

TEST_P(MethodTest, SearchLosesLessThanRoundingInEverySchemeAndType) {
  for (const std::string& spec : Searched()) {
    for (const DType dtype : kFloatTypes) {
      SCOPED_TRACE(spec + " " + std::string(Name(dtype)));
      const Tensor values = Gaussian(dtype, {133, 320}, random_, 0.02F);
      EXPECT_LT(Loss(values, Spec(spec), {SearchMethod()}), Loss(values, Spec(spec)));
    }
  }
}

TEST_P(MethodTest, SearchTakesOddAndEmptyShapes) {
  const std::vector<std::pair<std::string, Shape>> cases = {
      {"int4:group=-1", {3, 1001}},
      {"int4:group=-1,symmetric=false", {11, 13}},
      {"nf4", {4099}},
      {"nf4:nested=true", {7, 33}},
      {"affine", {2, 3, 64}},
      {"fp8:scale=tensor", {5, 77}},
      {"fp8:scale=block", {130, 129}},
      {"fp8:scale=channel", {2, 3, 5}}};
  for (const auto& [spec, shape] : cases) {
    SCOPED_TRACE(spec);
    const Tensor values = Gaussian(DType::kF32, shape, random_);
    EXPECT_LE(Loss(values, Spec(spec), {SearchMethod()}), Loss(values, Spec(spec)));
  }
  for (const std::string& spec : Searched()) {
    const Tensor empty = Filled(DType::kF16, {0, 128}, 0);
    EXPECT_TRUE(SameParts(Must(client().QuantizeWith(empty, Spec(spec), {SearchMethod()})),
                          Must(client().Quantize(empty, Spec(spec)))))
        << spec;
  }
}

TEST_P(MethodTest, ZerosStayZerosAndNoMagnitudeOverflows) {
  const Tensor x = Gaussian(DType::kF32, {300, 64}, random_);
  for (const std::string& spec : Searched()) {
    std::vector<MethodView> methods = {{SearchMethod()}};
    if (std::ranges::count(kSolved, spec) > 0) methods.push_back({GptqMethod{x.info}, x.data});
    for (const MethodView& method : methods) {
      SCOPED_TRACE(spec + " " + std::string(Name(method.method)));
      EXPECT_EQ(Loss(Filled(DType::kBF16, {8, 64}, 0), Spec(spec), method), 0);
      for (const auto& [dtype, deviation] : {std::pair{DType::kF16, 1e-3F},
                                             {DType::kF16, 7e3F},
                                             {DType::kBF16, 1e-25F},
                                             {DType::kF32, 1e25F}}) {
        const Tensor values = Gaussian(dtype, {8, 64}, random_, deviation);
        EXPECT_LT(Loss(values, Spec(spec), method), 0.2 * 512 * deviation * deviation) << deviation;
      }
    }
  }
  EXPECT_TRUE(IsInvalid(
      client().QuantizeWith(Filled(DType::kF32, {1, 64}, 1e38F), Int4{64}, {SearchMethod()}),
      "values[0, 0] (element 0) overflows"));
}

TEST_P(MethodTest, SearchGivesTheSameBytesHoweverTheTensorIsCut) {
  size_t turn = 0;
  for (const std::string& spec : Searched()) {
    SCOPED_TRACE(spec);
    const Tensor values = Gaussian(kFloatTypes[turn++ % 3], {261, 192}, random_);
    const Tensor importance = Importance(kFloatTypes[turn / 3 % 3], 192);
    ExpectSameEverywhere(values, Spec(spec), {SearchMethod{importance.info}, importance.data});
  }
}

TEST_P(MethodTest, GptqGivesTheSameBytesHoweverItsInputsArrive) {
  size_t turn = 0;
  for (const char* spec : kSolved) {
    SCOPED_TRACE(spec);
    const Tensor values = Gaussian(kFloatTypes[turn++ % 3], {141, 320}, random_);
    // More than any backend sums in one turn.
    const Tensor x = Gaussian(kFloatTypes[turn / 3 % 3], {3, 2800, 320}, random_);
    ExpectSameEverywhere(values, Spec(spec), {GptqMethod{x.info}, x.data});
  }
}

TEST_P(MethodTest, GptqWithADiagonalHessianIsASearch) {
  const Tensor values = Gaussian(DType::kBF16, {19, 203}, random_);
  std::vector<float> identity(size_t{203} * 203);
  for (size_t i = 0; i < identity.size(); i += 204) identity[i] = 3;
  const Tensor hessian = MakeTensor(DType::kF32, {203, 203}, identity);
  const Int4 scheme{.group = -1, .symmetric = false};
  const MethodView gptq{GptqMethod{.hessian = hessian.info}, hessian.data};
  EXPECT_TRUE(SameParts(Must(client().QuantizeWith(values, scheme, gptq)),
                        Must(client().QuantizeWith(values, scheme, {SearchMethod()}))));
  ExpectSameEverywhere(values, scheme, gptq);
}

TEST_P(MethodTest, InputsMayLieInSharedMemory) {
  const Client local = Must(Client::Create({small_server().unix_address()}));
  const Tensor values = Gaussian(DType::kF16, {16, 128}, random_);
  const Tensor x = Gaussian(DType::kF16, {4200, 128}, random_);
  const SharedBuffer buffer = Must(local.AllocateShared(std::ssize(x.data)));
  std::ranges::copy(x.data, buffer.bytes().begin());
  EXPECT_TRUE(SameParts(
      Must(local.QuantizeWith(values, Int4{}, {GptqMethod{x.info}, ByteView(buffer.bytes())})),
      Must(client().QuantizeWith(values, Int4{}, {GptqMethod{x.info}, x.data}))));
}

}  // namespace
}  // namespace quantd::test
