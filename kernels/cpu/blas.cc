#include "kernels/cpu/blas.h"

#include <cblas.h>

#include <algorithm>
#include <mutex>

namespace quantd::cpu {
namespace {

void KeepToOneThread() {
  static std::once_flag once;
  std::call_once(once, openblas_set_num_threads, 1);
}

blasint Size(int64_t size) { return static_cast<blasint>(size); }
CBLAS_TRANSPOSE Way(Panel panel) { return panel.transposed ? CblasTrans : CblasNoTrans; }

}  // namespace

void Multiply(int64_t m, int64_t n, int64_t k, float gain, Panel a, Panel b, float keep, Panel c) {
  KeepToOneThread();
  if (k > 0) {
    cblas_sgemm(CblasRowMajor, Way(a), Way(b), Size(m), Size(n), Size(k), gain, a.at, Size(a.pitch),
                b.at, Size(b.pitch), keep, c.at, Size(c.pitch));
  } else if (keep == 0) {
    for (int64_t row = 0; row < m; ++row) std::fill_n(&c(row, 0), n, 0.0F);
  }
}

void DivideByTransposed(int64_t m, int64_t n, Panel lower, Panel b) {
  KeepToOneThread();
  cblas_strsm(CblasRowMajor, CblasRight, CblasLower, CblasTrans, CblasNonUnit, Size(m), Size(n), 1,
              lower.at, Size(lower.pitch), b.at, Size(b.pitch));
}

}  // namespace quantd::cpu
