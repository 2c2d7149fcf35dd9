// Holds every scheme to truths from outside this project: a library's vectors, and the error that
// theory gives for Gaussian data.
#include <numbers>
#include <numeric>

#include "tests/support/golden.h"
#include "tests/support/servers.h"

namespace quantd::test {
namespace {

// A scheme that is missing here fails the first test. golden_test.cc runs the vectors.
struct Truth {
  // Its cases' "scheme" in tests/golden/manifest.json.
  const char* vectors;
  // For a scheme that has no Quantize of floats: why the test of Gaussian data is another.
  const char* other_test = nullptr;
};

std::map<std::string_view, Truth> Truths() {
  std::map<std::string_view, Truth> truths = {
      {"affine", {"mlx_affine"}},
      {"rowwise", {"rowwise"}},
      {"uint4", {"uint4", "Uint4LosesNothing"}},
      {"blockwise8", {"bnb_blockwise8"}},
      {"nf4", {"bnb_4bit"}},
      {"fp4", {"bnb_4bit"}},
      {"int8", {"int8_quant"}},
      {"int8_product", {"int8_mm_dequant", "Int8ProductOfGaussianData"}},
      {"fp8", {"fp8"}},
      {"int4", {"ct_pack"}},
      {"gptq", {"gptq", "ReadOnlyPackingsOfGaussianData"}},
      {"w8", {"ct_int8"}},
      {"gptq8", {"gptq8", "ReadOnlyPackingsOfGaussianData"}},
      {"awq", {"awq", "ReadOnlyPackingsOfGaussianData"}},
      {"mxfp8", {"ct_microscaled"}},
      {"nvfp4", {"ct_microscaled"}}};
  for (const GgmlTypeInfo& info : kGgmlTypes) truths[info.name] = {"gguf"};
  return truths;
}

constexpr int64_t kTruthRows = 256;
constexpr int64_t kTruthCols = 1024;

double Density(double x) { return std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi); }

// The mean of f(a), where a is the largest magnitude of `count` standard Gaussian values.
template <class F>
double OverLargest(int64_t count, const F& f) {
  constexpr double kStep = 0.02;
  const auto below = [&](double a) { return std::pow(std::erf(a / std::numbers::sqrt2), count); };
  double mean = 0;
  for (int i = 1; i < 400; ++i) {
    mean += (below((i + 0.5) * kStep) - below((i - 0.5) * kStep)) * f(i * kStep);
  }
  return mean;
}

// Rounding to a step s errs by s / sqrt(12). Here `steps` of them span [-a, a].
double UniformError(int64_t count, double steps) {
  return std::sqrt(OverLargest(count, [&](double a) { return std::pow(2 * a / steps, 2) / 12; }));
}

// The same for steps from the least value to the greatest, whose distance is tabulated as d2.
double RangeError(int64_t count, int bits) {
  const std::map<int64_t, double> ranges = {{32, 4.139}, {64, 4.687}, {128, 5.189}, {1024, 6.496}};
  return ranges.at(count) / ((1 << bits) - 1) / std::sqrt(12);
}

// Each value goes to the nearest entry of the table, scaled by `scale_for(a)`.
template <class F>
double TableError(int64_t count, std::vector<float> table, const F& scale_for) {
  std::ranges::sort(table);
  return std::sqrt(OverLargest(count, [&](double a) {
    const double scale = scale_for(a);
    const auto squared_miss = [&](double x) {
      const double y = x / scale;
      const auto above = std::lower_bound(table.begin() + 1, table.end() - 1, y);
      return std::pow(std::min(std::abs(*above - y), std::abs(y - above[-1])) * scale, 2);
    };
    constexpr int kPoints = 2000;
    // One of the values is the largest itself.
    double sum = squared_miss(-a) / static_cast<double>(count);
    for (int i = 0; i < kPoints; ++i) {
      const double x = ((i + 0.5) / kPoints * 2 - 1) * a;
      sum += squared_miss(x) * Density(x) * 2 * a / kPoints;
    }
    return sum;
  }));
}

// With one of bitsandbytes' tables.
double TableError(int64_t count, const char* name) {
  std::vector<float> table;
  Golden::ForEach("bnb_tables", 1, [&](const Golden& golden) { table = ValuesOf(golden[name]); });
  return TableError(count, table, std::identity());
}

std::vector<float> E2M1() { return {-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6}; }

double Predicted(const Affine& scheme) { return RangeError(scheme.group, scheme.bits); }
double Predicted(const Rowwise& scheme) { return RangeError(kTruthCols, scheme.bits); }
double Predicted(const Blockwise8& scheme) { return TableError(scheme.block, "dynamic"); }
double Predicted(const Nf4& scheme) { return TableError(scheme.block, "nf4"); }
double Predicted(const Fp4& scheme) { return TableError(scheme.block, "fp4"); }
double Predicted(const Int8& /*scheme*/) { return UniformError(kTruthCols, 254); }
double Predicted(const W8& /*scheme*/) { return UniformError(kTruthCols, 255); }
// Three bits of mantissa: a step of 1/8 of a power of two, over values spread evenly in their log.
double Predicted(const Fp8& /*scheme*/) { return std::sqrt(3 / (8 * std::numbers::ln2) / 12) / 8; }
double Predicted(const Int4& scheme) {
  const int64_t count = scheme.group == -1 ? kTruthCols : scheme.group;
  return scheme.symmetric ? UniformError(count, 15) : RangeError(count, 4);
}
// The scale is the greatest power of two that brings a to at least `least`.
double Predicted(const Mxfp4& scheme) {
  const double least = scheme.recipe == MicroRecipe::kGgml  ? 4
                       : scheme.recipe == MicroRecipe::kMlx ? 3 * std::numbers::sqrt2
                                                            : 3.5;
  return TableError(32, E2M1(),
                    [&](double a) { return std::exp2(std::floor(std::log2(a / least))); });
}
double Predicted(const Mxfp8& scheme) {
  if (scheme.recipe != MicroRecipe::kMlx) return Predicted(Fp8{});
  // MLX takes the nearest power of two, and so often cuts the largest values short.
  const double cut = OverLargest(32, [](double a) {
    const double top = 448 * std::exp2(std::round(std::log2(a / 448)));
    double sum = std::pow(std::max(a - top, 0.0), 2) / 32;
    for (int i = 0; top + i * 0.01 < a; ++i)
      sum += 2 * std::pow(i * 0.01, 2) * Density(top + i * 0.01) * 0.01;
    return sum;
  });
  return std::hypot(Predicted(Fp8{}), std::sqrt(cut));
}
double Predicted(const Nvfp4& /*scheme*/) {
  return TableError(16, E2M1(), [](double a) { return a / 6; });
}
template <GgmlType kType>
double Predicted(const Ggml<kType>& /*scheme*/) {
  using enum GgmlType;
  if (kType == kIq4_Nl || kType == kIq4_Xs) {
    return TableError(32,
                      {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
                      [](double a) { return a / 127; });
  }
  // Q2_K searches, and comes to the best four even steps for a Gaussian (Max, 1960). Its scale and
  // offset take 2 of the 16 degrees of freedom.
  const std::map<GgmlType, double> errors = {
      {kQ4_0, UniformError(32, 16)},  {kQ4_1, RangeError(32, 4)},
      {kQ5_0, UniformError(32, 32)},  {kQ5_1, RangeError(32, 5)},
      {kQ8_0, UniformError(32, 254)}, {kQ2_K, std::sqrt(0.1188 * 14 / 16)},
      {kQ3_K, UniformError(16, 8)},   {kQ4_K, RangeError(32, 4)},
      {kQ5_K, RangeError(32, 5)},     {kQ6_K, UniformError(16, 64)}};
  return errors.at(kType);
}
double Predicted(const auto& /*scheme*/) { return NAN; }

// Within an eighth, either way: too small an error would mean that the test measures nothing.
testing::AssertionResult HasError(const std::vector<float>& got, const std::vector<float>& exact,
                                  double predicted) {
  double difference = 0;
  double norm = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    difference += std::pow(static_cast<double>(got.at(i)) - exact[i], 2);
    norm += std::pow(exact[i], 2);
  }
  const double error = std::sqrt(difference / norm);
  if (std::abs(error / predicted - 1) <= 0.125) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "the error is " << error << ", and theory gives " << predicted;
}

TEST(Truth, EverySchemeHasVectorsAndABoundOnItsError) {
  const auto cases =
      nlohmann::json::parse(std::ifstream(DataPath("golden/manifest.json")))["cases"];
  for (const Scheme& scheme : format::AllSchemes()) {
    ASSERT_TRUE(Truths().contains(Name(scheme))) << Name(scheme);
    const Truth truth = Truths().at(Name(scheme));
    EXPECT_TRUE(std::any_of(cases.begin(), cases.end(),
                            [&](const auto& one) { return one["scheme"] == truth.vectors; }));
    const auto same = [&](const std::string& spec) { return Spec(spec).index() == scheme.index(); };
    EXPECT_NE(std::ranges::any_of(FloatSpecs(), same) || std::ranges::any_of(BlockSpecs(), same),
              truth.other_test != nullptr)
        << Name(scheme);
  }
}

class TruthTest : public Conformance {
 protected:
  Tensor Sample(DType dtype = DType::kF32) {
    return Gaussian(dtype, {kTruthRows, kTruthCols}, random_);
  }
};
QUANTD_ON_BACKENDS(TruthTest, "cpu", "cuda");

TEST_P(TruthTest, GaussianDataErrsAsTheoryPredicts) {
  const Tensor values = Sample();
  std::vector<std::string> specs = FloatSpecs();
  std::ranges::copy(BlockSpecs(), std::back_inserter(specs));
  for (const std::string& spec : specs) {
    const Scheme scheme = Spec(spec);
    const QuantizedTensor quantized = Must(client().Quantize(values, scheme));
    std::vector<float> got = ValuesOf(Must(client().Dequantize(quantized)));
    std::vector<float> exact = ValuesOf(values);
    if (quantized.parts.contains("outlier_cols")) {
      // Those columns are the caller's to keep.
      for (const int64_t col : ElementsOf<int64_t>(quantized.parts.at("outlier_cols"))) {
        for (int64_t row = 0; row < kTruthRows; ++row) exact[row * kTruthCols + col] = 0;
      }
    }
    const double predicted = std::visit([](const auto& one) { return Predicted(one); }, scheme);
    EXPECT_TRUE(HasError(got, exact, predicted)) << spec;
  }
}

TEST_P(TruthTest, Uint4LosesNothing) {
  Tensor codes{{DType::kU8, {kTruthRows, kTruthCols}}, {}};
  for (const float x : ValuesOf(Sample()))
    codes.data.push_back(std::lround(std::clamp(2 * x + 8, 0.0F, 15.0F)));
  EXPECT_TRUE(SameBytes(Must(client().Dequantize(Must(client().Quantize(codes, Uint4{})))).data,
                        codes.data));
}

// Both sides are rounded to int8, and their errors are independent.
TEST_P(TruthTest, Int8ProductOfGaussianData) {
  const std::array sides = {Sample(), Sample()};
  const QuantizedTensor x = Must(client().Quantize(sides[0], Int8{}));
  const QuantizedTensor w = Must(client().Quantize(sides[1], Int8{}));
  const Tensor codes{{DType::kI8, x.info.tensor.shape}, x.parts.at("codes")};
  const Tensor sums =
      Must(client().Matmul(w, codes, {.output = DType::kI32, .x_stats = x.parts.at("stats")}));
  const QuantizedView product{{Int8Product{}, {DType::kF32, sums.info.shape}},
                              {{"codes", sums.data},
                               {"row_stats", x.parts.at("stats")},
                               {"col_stats", w.parts.at("stats")}}};
  const std::vector<float> a = ValuesOf(sides[0]);
  const std::vector<float> b = ValuesOf(sides[1]);
  std::vector<float> exact(kTruthRows * kTruthRows);
  for (int64_t i = 0; i < std::ssize(exact); ++i) {
    const float* row = &a[i / kTruthRows * kTruthCols];
    exact[i] = static_cast<float>(
        std::inner_product(row, row + kTruthCols, &b[i % kTruthRows * kTruthCols], 0.0));
  }
  EXPECT_TRUE(HasError(ValuesOf(Must(client().Dequantize(product))), exact,
                       std::numbers::sqrt2 * Predicted(Int8{})));
}

// The test rounds to one fixed grid, and packs as each library documents.
TEST_P(TruthTest, ReadOnlyPackingsOfGaussianData) {
  constexpr float kStep = 0.5F;
  constexpr std::array kAwqNibble = {0, 4, 1, 5, 2, 6, 3, 7};
  const Tensor values = Sample();
  const std::vector<float> exact = ValuesOf(values);
  std::vector<uint32_t> gptq(exact.size() / 8);
  std::vector<uint32_t> awq(exact.size() / 8);
  for (int64_t n = 0; n < kTruthRows; ++n) {
    for (int64_t k = 0; k < kTruthCols; ++k) {
      const uint32_t code = std::clamp(std::lround(exact[n * kTruthCols + k] / kStep) + 8, 0L, 15L);
      gptq[k / 8 * kTruthRows + n] |= code << (k % 8 * 4);
      awq[k * kTruthRows / 8 + n / 8] |= code << (kAwqNibble[n % 8] * 4);
    }
  }
  const Tensor scales = Filled(DType::kF32, {kTruthCols / 128, kTruthRows}, kStep);
  const auto expect = [&](const Scheme& scheme, const std::vector<uint32_t>& codes, uint8_t zero) {
    const std::vector<uint8_t> zeros(kTruthCols / 128 * kTruthRows / 2, zero * 0x11);
    const QuantizedView view{
        {scheme, values.info},
        {{"codes", AsBytes(codes)}, {"scales", scales.data}, {"zeros", zeros}}};
    EXPECT_TRUE(HasError(ValuesOf(Must(client().Dequantize(view))), exact, kStep / std::sqrt(12)))
        << ToString(scheme);
  };
  expect(Gptq{128, 1}, gptq, 7);
  expect(Gptq{128, 2}, gptq, 8);
  expect(Awq{128}, awq, 8);

  constexpr float kFineStep = kStep / 8;
  std::vector<uint8_t> bytes(exact.size());
  for (int64_t i = 0; i < std::ssize(exact); ++i) {
    const int64_t k = i % kTruthCols;
    bytes[(k / 4 * kTruthRows + i / kTruthCols) * 4 + k % 4] =
        std::lround(exact[i] / kFineStep) + 128;
  }
  const Tensor fine = Filled(DType::kF32, {1, kTruthRows}, kFineStep);
  const std::vector<uint8_t> zeros(kTruthRows, 128);
  const QuantizedView view{{Gptq8{-1, 2}, values.info},
                           {{"codes", bytes}, {"scales", fine.data}, {"zeros", zeros}}};
  EXPECT_TRUE(
      HasError(ValuesOf(Must(client().Dequantize(view))), exact, kFineStep / std::sqrt(12)));
}

}  // namespace
}  // namespace quantd::test
