// Makes, reads and compares tensors.
#pragma once

#include <gtest/gtest.h>

#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "quantd/client.h"

namespace quantd::test {

using Random = std::mt19937_64;

inline constexpr std::array kFloatTypes = {DType::kF32, DType::kF16, DType::kBF16};

// The value, or an exception that fails the test.
template <class T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}
inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

// Whether `status` has this code and its message has this text.
testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                               const std::string& text);
template <class T>
testing::AssertionResult IsInvalid(const absl::StatusOr<T>& result, const std::string& text) {
  return Fails(result.status(), absl::StatusCode::kInvalidArgument, text);
}

Scheme Spec(const std::string& spec);
// One SPEC for each kernel variant that quantizes floats. All take matrices whose K is a multiple
// of 128.
const std::vector<std::string>& FloatSpecs();
// The same for ggml's types and the microscaled formats, which only the CPU backend has. K must be
// a multiple of 256.
const std::vector<std::string>& BlockSpecs();

Tensor MakeTensor(DType dtype, const Shape& shape, const std::vector<float>& values);
Tensor Filled(DType dtype, const Shape& shape, float value);
Tensor Gaussian(DType dtype, const Shape& shape, Random& random, float deviation = 1);
// Any codes, with plausible scales and a valid g_idx: for the formats that cannot be written.
QuantizedTensor RandomQuantized(const QuantizedInfo& info, Random& random);
std::vector<float> ValuesOf(const TensorView& tensor);

template <class T>
std::vector<T> ElementsOf(ByteView bytes) {
  std::vector<T> elements(bytes.size() / sizeof(T));
  std::copy(bytes.begin(), bytes.end(), AsMutableBytes(elements).begin());
  return elements;
}

testing::AssertionResult SameBytes(ByteView got, ByteView expected);
testing::AssertionResult SameParts(const QuantizedView& got, const QuantizedView& expected);

// Holds each element of `y` to the product in f64. The bound is what f32 accumulation allows,
// 4 sqrt(K) 2^-24 times the norms of the two vectors, plus the rounding of `y` to its type. With
// `activations`, x is quantized first, and the bound is the wider one of docs/formats.md.
testing::AssertionResult IsProduct(const TensorView& y, const TensorView& x,
                                   const TensorView& weights, const MatmulOptions& options = {});

// The path of a file under tests/.
std::string DataPath(const std::string& name);

}  // namespace quantd::test
