// One piece of an operation, bound to a device's memory, and its dispatch to the formats.
#pragma once

#include <cstdint>
#include <span>
#include <variant>
#include <vector>

#include "quantd/format/codec.h"
#include "quantd/format/operation.h"
#include "quantd/format/scheme.h"

namespace quantd::format {

struct Matrix {
  Scheme scheme;
  DType dtype = DType::kF32;
  Storage storage;
};

struct QuantizeTask {
  Matrix out;
  const void* values = nullptr;
};

struct DequantizeTask {
  Matrix in;
  void* values = nullptr;
};

// The dense side of a matmul: y[m, n] = sum over k of x[m, k] * w(n, k), plus bias[n].
struct Dense {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  const void* x = nullptr;
  // Only when `x` is i8.
  const float* x_stats = nullptr;
  const void* bias = nullptr;
  void* y = nullptr;
  DType x_dtype = DType::kF32;
  DType bias_dtype = DType::kF32;
  DType y_dtype = DType::kF32;

  QUANTD_HD float Biased(int64_t col, float sum) const {
    return bias == nullptr ? sum : sum + LoadAs(bias_dtype, bias, col);
  }
  QUANTD_HD void operator()(int64_t row, int64_t col, float sum) const {
    StoreAs(y_dtype, y, row * n + col, Biased(col, sum));
  }
};

struct MatmulTask {
  Matrix weights;
  bool transpose = true;
  Dense dense;
  // What a PrepackTask made of the weights, if the backend asked for one.
  const void* packed = nullptr;
};

// Rewrites weights, once, into the layout that a backend's matmul prefers.
struct PrepackTask {
  Matrix weights;
  void* packed = nullptr;
};

using Task = std::variant<QuantizeTask, DequantizeTask, MatmulTask, PrepackTask>;

// The task for units [first, first + count) of an operation that Describe accepted. The pointers
// follow the order of its Signature, and each points at the first of those units.
Task Bind(const Operation& operation, int64_t first, int64_t count, std::span<void* const> inputs,
          std::span<void* const> outputs, const void* tables);

// The bytes to which Storage::tables must point; none for most schemes.
std::vector<uint8_t> Tables(const Scheme& scheme);

template <class S>
concept Writable = requires(const S scheme, const Storage storage, DryPasses passes) {
  scheme.Quantize(static_cast<const float*>(nullptr), storage, passes);
} || requires { typename S::Element; };

template <class S>
concept Decodable =
    requires(const S scheme, const Storage storage) { scheme.template Decoder<float>(storage); };

// Calls `f(scheme, T{})` with the matrix's format and the C++ type of its values.
template <class F>
void VisitMatrix(const Matrix& matrix, const F& f) {
  std::visit(
      [&]<class S>(const S& scheme) {
        if constexpr (requires { typename S::Element; }) {
          f(scheme, typename S::Element{});
        } else {
          VisitFloat(matrix.dtype, [&](auto tag) { f(scheme, tag); });
        }
      },
      matrix.scheme);
}

// Calls `f(decoder, T{})`, if the matrix's format has a decoder.
template <class F>
void VisitDecoder(const Matrix& matrix, const F& f) {
  VisitMatrix(matrix, [&]<class S, class T>(const S& scheme, T tag) {
    if constexpr (Decodable<S>) f(scheme.template Decoder<T>(matrix.storage), tag);
  });
}

template <class Passes>
void RunQuantize(const QuantizeTask& task, Passes& passes) {
  VisitMatrix(task.out, [&]<class S, class T>(const S& scheme, T /*tag*/) {
    if constexpr (Writable<S>) {
      scheme.Quantize(static_cast<const T*>(task.values), task.out.storage, passes);
    }
  });
}

template <class Passes>
void RunDequantize(const DequantizeTask& task, Passes& passes) {
  const Storage& in = task.in.storage;
  VisitMatrix(task.in, [&]<class S, class T>(const S& scheme, T /*tag*/) {
    if constexpr (Decodable<S>) {
      passes.Decode(scheme.template Decoder<T>(in), in.rows, in.cols, static_cast<T*>(task.values));
    } else {
      scheme.Dequantize(in, static_cast<T*>(task.values), passes);
    }
  });
}

}  // namespace quantd::format
