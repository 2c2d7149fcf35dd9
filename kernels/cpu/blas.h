// The matrix products of the CPU backend's solver, by OpenBLAS. Each runs on its caller's thread
// alone, so that no result depends on the number of threads.
#pragma once

#include <cstdint>

namespace quantd::cpu {

// The corner of a row-major matrix, which may be read transposed.
struct Panel {
  float* at;
  int64_t pitch;
  bool transposed = false;

  float& operator()(int64_t row, int64_t col) const { return at[row * pitch + col]; }
  Panel From(int64_t row, int64_t col) const { return {&(*this)(row, col), pitch}; }
  Panel T() const { return {at, pitch, !transposed}; }
};

// c[m, n] = keep * c + gain * a[m, k] b[k, n], where `keep` is 0 or 1. With 0, c is not read.
void Multiply(int64_t m, int64_t n, int64_t k, float gain, Panel a, Panel b, float keep, Panel c);

// b[m, n] = b (lower^T)^-1, where `lower` is triangular and [n, n].
void DivideByTransposed(int64_t m, int64_t n, Panel lower, Panel b);

}  // namespace quantd::cpu
