#include "tests/support/tensors.h"

#include <absl/strings/str_split.h>

#include <absl/strings/match.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace quantd::test {

testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                               const std::string& text) {
  if (status.code() == code && absl::StrContains(status.message(), text)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "got " << status << ", not " << code << " with '" << text << "'";
}

Scheme Spec(const std::string& spec) { return Must(ParseScheme(spec)); }

const std::vector<std::string>& BlockSpecs() {
  static const std::vector<std::string> kSpecs = absl::StrSplit(
      "q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs mxfp4 mxfp4:recipe=mlx "
      "mxfp4:recipe=ggml mxfp8 mxfp8:recipe=mlx nvfp4 nvfp4:recipe=mlx",
      ' ');
  return kSpecs;
}

const std::vector<std::string>& FloatSpecs() {
  static const std::vector<std::string> kSpecs = {"affine:bits=2,group=32",
                                                  "affine:bits=3,group=64,recipe=minmax",
                                                  "affine:bits=4,group=64",
                                                  "affine:bits=4,group=128,recipe=minmax",
                                                  "affine:bits=5,group=32",
                                                  "affine:bits=6,group=128",
                                                  "affine:bits=8,group=128",
                                                  "rowwise:bits=2,layout=trailer",
                                                  "rowwise:bits=4,layout=inline",
                                                  "rowwise:bits=8,layout=separate",
                                                  "rowwise:bits=8,layout=trailer_f32",
                                                  "blockwise8:block=4096",
                                                  "blockwise8:block=64,nested=true",
                                                  "nf4:block=64",
                                                  "nf4:block=2048,nested=true",
                                                  "fp4:block=32,nested=true",
                                                  "int8",
                                                  "int8:threshold=3.5",
                                                  "fp8:scale=tensor",
                                                  "fp8:scale=channel",
                                                  "fp8:scale=block",
                                                  "w8",
                                                  "int4:group=128",
                                                  "int4:group=32,symmetric=false",
                                                  "int4:group=-1,symmetric=false"};
  return kSpecs;
}

Tensor MakeTensor(DType dtype, const Shape& shape, const std::vector<float>& values) {
  Tensor tensor{{dtype, shape}, std::vector<uint8_t>(values.size() * SizeOf(dtype))};
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    format::StoreAs(dtype, tensor.data.data(), i, values[i]);
  }
  return tensor;
}

Tensor Filled(DType dtype, const Shape& shape, float value) {
  return MakeTensor(dtype, shape, std::vector<float>(Elements(shape), value));
}

Tensor Gaussian(DType dtype, const Shape& shape, Random& random, float deviation) {
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(Elements(shape));
  for (float& value : values) value = normal(random);
  return MakeTensor(dtype, shape, values);
}

QuantizedTensor RandomQuantized(const QuantizedInfo& info, Random& random) {
  QuantizedTensor tensor{info, {}};
  int64_t groups = 0;
  for (const Part& part : Must(Describe(DequantizeOp{info})).inputs) {
    std::vector<uint8_t>& bytes = tensor.parts[part.name];
    bytes.resize(part.bytes());
    if (IsFloat(part.tensor.dtype)) {
      bytes = Gaussian(part.tensor.dtype, part.tensor.shape, random, 0.05F).data;
      groups = Elements(part.tensor.shape) / info.tensor.shape[0];
    } else if (part.name == "g_idx") {
      for (size_t at = 0; at < bytes.size(); at += 4) {
        format::StoreAligned(&bytes[at],
                             static_cast<int32_t>(random() % std::max<int64_t>(groups, 1)));
      }
    } else {
      for (uint8_t& byte : bytes) byte = random();
    }
  }
  return tensor;
}

std::vector<float> ValuesOf(const TensorView& tensor) {
  const std::vector<uint8_t> aligned(tensor.data.begin(), tensor.data.end());
  std::vector<float> values(Elements(tensor.info.shape));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = format::LoadAs(tensor.info.dtype, aligned.data(), i);
  }
  return values;
}

testing::AssertionResult SameBytes(ByteView got, ByteView expected) {
  if (got.size() != expected.size()) {
    return testing::AssertionFailure() << got.size() << " bytes, not " << expected.size();
  }
  const auto differ = std::mismatch(got.begin(), got.end(), expected.begin());
  if (differ.first == got.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "byte " << differ.first - got.begin() << " of " << got.size() << " is "
         << +*differ.first << ", not " << +*differ.second;
}

testing::AssertionResult SameParts(const QuantizedView& got, const QuantizedView& expected) {
  if (got.parts.size() != expected.parts.size()) {
    return testing::AssertionFailure()
           << got.parts.size() << " parts, not " << expected.parts.size();
  }
  for (const auto& [name, bytes] : expected.parts) {
    if (auto same = SameBytes(got.parts.at(name), bytes); !same) return same << " in part " << name;
  }
  return testing::AssertionSuccess();
}

namespace {

// Half a unit in the last place, relative and for subnormals.
double RoundingOf(DType dtype, double value) {
  if (dtype == DType::kF16) return std::abs(value) * 0x1p-11 + 0x1p-25;
  return std::abs(value) * (dtype == DType::kBF16 ? 0x1p-8 : 0x1p-24);
}

// With independent partial sums, so that the large cases do not take long.
double Dot(const float* a, const float* b, int64_t count) {
  std::array<double, 8> sums{};
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    for (int j = 0; j < 8; ++j) sums[j] += static_cast<double>(a[i + j]) * b[i + j];
  }
  for (; i < count; ++i) sums[0] += static_cast<double>(a[i]) * b[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void RoundToFp8(std::span<float> row) {
  float amax = 0;
  for (const float x : row) amax = std::max(amax, std::abs(x));
  const float scale = std::max(amax / 448, 0x1p-126F);
  for (float& x : row) x = format::DecodeE4M3(format::EncodeE4M3(x * (1 / scale))) * scale;
}

}  // namespace

testing::AssertionResult IsProduct(const TensorView& y, const TensorView& x,
                                   const TensorView& weights, const MatmulOptions& options) {
  const int64_t m = Rows(x.info.shape);
  const int64_t k = Cols(x.info.shape);
  const int64_t n = weights.info.shape[options.transpose ? 0 : 1];
  if (y.info.shape != WithCols(x.info.shape, n)) {
    return testing::AssertionFailure() << "y has shape " << ToString(y.info.shape);
  }
  std::vector<float> xs = ValuesOf(x);
  double share = 4 * std::sqrt(k) * 0x1p-24;
  if (options.activations) {
    for (int64_t row = 0; row < m; ++row) RoundToFp8(std::span(xs).subspan(row * k, k));
    share += 0x1p-12 + RoundingOf(weights.info.dtype, 1);
  }
  const std::vector<float> ws = ValuesOf(weights);
  const std::vector<float> ys = ValuesOf(y);
  const std::vector<float> bias = options.bias ? ValuesOf(*options.bias) : std::vector<float>(n);
  const auto norm = [k](const float* v) { return std::sqrt(Dot(v, v, k)); };
  std::vector<double> x_norms(m);
  for (int64_t row = 0; row < m; ++row) x_norms[row] = norm(xs.data() + row * k);

  std::vector<float> w(k);
  for (int64_t col = 0; col < n; ++col) {
    for (int64_t i = 0; i < k; ++i) w[i] = ws[options.transpose ? col * k + i : i * n + col];
    const double summing = share * norm(w.data());
    for (int64_t row = 0; row < m; ++row) {
      const double exact = Dot(xs.data() + row * k, w.data(), k) + bias[col];
      const double before = summing * x_norms[row] + RoundingOf(DType::kF32, exact);
      const double bound = before + RoundingOf(y.info.dtype, std::abs(exact) + before);
      if (std::abs(ys[row * n + col] - exact) <= bound) continue;
      return testing::AssertionFailure()
             << "y[" << row << ", " << col << "] is " << ys[row * n + col] << ", not " << exact
             << " within " << bound << "; M, N, K = " << m << ", " << n << ", " << k;
    }
  }
  return testing::AssertionSuccess();
}

std::string DataPath(const std::string& name) {
  const char* moved = std::getenv("QUANTD_TESTS_DIR");
  return std::string(moved != nullptr ? moved : QUANTD_TESTS_DIR) + "/" + name;
}

}  // namespace quantd::test
