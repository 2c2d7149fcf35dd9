// Runs a method, on any backend. A method sees all the values of its piece of the tensor, and
// writes the codes and parameters that the format stores.
#pragma once

#include "kernels/format/visit.h"
#include "quantd/format/method.h"

namespace quantd::method {

template <class Format, class T, class Passes>
void Choose(NearestMethod /*method*/, const Format& format, const T* values,
            const format::Storage& out, Passes& passes) {
  if constexpr (format::Writable<Format>) format.Quantize(values, out, passes);
}

template <class Passes>
void Run(const Method& method, const void* values, const format::Matrix& out, Passes& passes) {
  format::VisitMatrix(out, [&]<class T>(const auto& format, T /*tag*/) {
    std::visit(
        [&](const auto& chosen) {
          Choose(chosen, format, static_cast<const T*>(values), out.storage, passes);
        },
        method);
  });
}

}  // namespace quantd::method
