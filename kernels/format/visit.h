// From a scheme at run time to its format at compile time.
#pragma once

#include <variant>

// The build writes this one. It includes every file in schemes/.
#include "kernels/format/schemes.h"

namespace quantd::format {

template <class F>
concept Writable = requires(const F format, const Storage storage, DryPasses passes) {
  format.Quantize(static_cast<const float*>(nullptr), storage, passes);
} || requires { typename F::Element; };

template <class F>
concept Decodable =
    requires(const F format, const Storage storage) { format.template Decoder<float>(storage); };

// Calls `f(format)`.
template <class F>
auto VisitFormat(const Scheme& scheme, const F& f) {
  const auto visit = [&]<class S>(const S& chosen) {
    if constexpr (std::is_same_v<S, Mxfp4>) {
      if (chosen.recipe == MicroRecipe::kGgml) return f(Format<Ggml<GgmlType::kMxfp4>>{});
    }
    Format<S> format;
    static_cast<S&>(format) = chosen;
    return f(format);
  };
  return std::visit(visit, scheme);
}

// Calls `f(format, T{})` with the C++ type of the matrix's values.
template <class F>
void VisitMatrix(const Matrix& matrix, const F& f) {
  VisitFormat(matrix.scheme, [&]<class S>(const S& format) {
    if constexpr (requires { typename S::Element; }) {
      f(format, typename S::Element{});
    } else {
      VisitFloat(matrix.dtype, [&](auto tag) { f(format, tag); });
    }
  });
}

// Calls `f(decoder, T{})`, if the matrix's format has a decoder.
template <class F>
void VisitDecoder(const Matrix& matrix, const F& f) {
  VisitMatrix(matrix, [&]<class S, class T>(const S& format, T tag) {
    if constexpr (Decodable<S>) f(format.template Decoder<T>(matrix.storage), tag);
  });
}

}  // namespace quantd::format
