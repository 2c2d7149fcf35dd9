// What the method `gptq` asks of a Hessian's entries, on any backend.
#pragma once

#include "kernels/format/fault.h"
#include "kernels/method/gptq_plan.h"

namespace quantd::method {

// Checks one entry of a Hessian that a caller gave.
struct CheckEntry {
  DType dtype;
  const void* hessian;
  int64_t cols;
  format::Fault* fault;

  QUANTD_HD void operator()(int64_t row, int64_t col) const {
    using Kind = format::Fault::Kind;
    const double entry = At(row, col);
    const double gap = entry - At(col, row);
    // The two halves of a product may have been summed in different orders, and rounded to bf16.
    const double most = 0x1p-12 * fabs(At(row, row) * At(col, col));
    if (!std::isfinite(entry)) {
      fault->Report(Kind::kNotFinite, row * cols + col);
    } else if (row == col ? entry < 0 : std::isfinite(gap) && gap * gap > most) {
      fault->Report(Kind::kNotHessian, row * cols + col);
    }
  }

 private:
  QUANTD_HD double At(int64_t row, int64_t col) const {
    return format::LoadAs(dtype, hessian, row * cols + col);
  }
};

// The probe's diagonal, from that of the normalized H. Dead columns have a warning of their own.
QUANTD_HD float Undamped(float power, float trust) { return power > 0x1p-100F ? power * trust : 1; }

}  // namespace quantd::method
