// cuBLAS, which only the method `gptq` needs. It is loaded on first use, so a server starts, and
// does all else, without it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <string>

#include "quantd/format/tensor.h"

struct cublasContext;

namespace quantd::cuda {

// out[j, i] = the sum over t of a[t, i] * b[t, j], in f32. The tensor cores round f32 to 11 bits.
struct Product {
  struct Side {
    const void* values;
    int64_t width;
    int64_t pitch;
  };

  DType dtype;
  int64_t depth;
  Side a;
  Side b;
  float* out;
  int64_t out_pitch;
  // Whether it is added to what `out` holds.
  bool adds = false;
  // So many products at once. Their sides lie `stride` values apart, and their outputs adjoin.
  int count = 1;
  int64_t stride = 0;
};

// For one device, and one caller at a time.
class Blas {
 public:
  static constexpr int64_t kScratchBytes = 32 << 20;

  // Why the library cannot be loaded, or nothing.
  static std::string Lack();

  Blas() = default;
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  // For the products that follow. With scratch of their own, they give the same bits every time.
  cudaError_t Bind(cudaStream_t stream, void* scratch);
  cudaError_t Multiply(const Product& product) const;

 private:
  cublasContext* handle_ = nullptr;
};

}  // namespace quantd::cuda
