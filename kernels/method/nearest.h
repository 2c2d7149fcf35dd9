// The method `nearest`, on any backend: each format's own rule.
#pragma once

#include "kernels/format/visit.h"

namespace quantd::method {

template <class Passes>
void Nearest(const void* values, const format::Matrix& out, Passes& passes) {
  format::VisitMatrix(out, [&]<class F, class T>(const F& format, T /*tag*/) {
    if constexpr (format::Writable<F>) {
      format.Quantize(static_cast<const T*>(values), out.storage, passes);
    }
  });
}

}  // namespace quantd::method
