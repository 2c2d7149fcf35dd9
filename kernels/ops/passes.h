// Turns the codec tasks into calls of a backend's passes.
#pragma once

#include "kernels/method/nearest.h"
#include "kernels/ops/compare.h"
#include "kernels/ops/task.h"

namespace quantd::ops {

template <class Passes>
void RunQuantize(const QuantizeTask& task, Passes& passes) {
  method::Nearest(task.values, task.out, passes);
}

template <class Passes>
void RunDequantize(const DequantizeTask& task, Passes& passes) {
  const format::Storage& in = task.in.storage;
  format::VisitMatrix(task.in, [&]<class F, class T>(const F& format, T /*tag*/) {
    if constexpr (format::Decodable<F>) {
      passes.Decode(format.template Decoder<T>(in), in.rows, in.cols, static_cast<T*>(task.values));
    } else {
      format.Dequantize(in, static_cast<T*>(task.values), passes);
    }
  });
}

}  // namespace quantd::ops
