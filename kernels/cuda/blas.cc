#include "kernels/cuda/blas.h"

#include <cublas_v2.h>
#include <dlfcn.h>

namespace quantd::cuda {
namespace {

struct Library {
  const std::string name = "libcublas.so." + std::to_string(CUBLAS_VER_MAJOR);
  void* const file = dlopen(name.c_str(), RTLD_NOW);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps one for each thread
  const std::string error = file == nullptr ? dlerror() : "";

  template <class F>
  F* Find(const char* symbol) const {
    return file == nullptr ? nullptr : reinterpret_cast<F*>(dlsym(file, symbol));
  }

#define QUANTD_FUNCTION(member, symbol) \
  decltype(symbol)* const member = Find<decltype(symbol)>(#symbol)
  QUANTD_FUNCTION(create, cublasCreate_v2);
  QUANTD_FUNCTION(destroy, cublasDestroy_v2);
  QUANTD_FUNCTION(set_stream, cublasSetStream_v2);
  QUANTD_FUNCTION(set_scratch, cublasSetWorkspace_v2);
  QUANTD_FUNCTION(multiply, cublasGemmStridedBatchedEx_64);
#undef QUANTD_FUNCTION
};

const Library& TheLibrary() {
  static const Library kLibrary;
  return kLibrary;
}

// A fault of the device itself shows when its stream is awaited.
cudaError_t ErrorOf(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return cudaSuccess;
  return status == CUBLAS_STATUS_ALLOC_FAILED ? cudaErrorMemoryAllocation : cudaErrorNotSupported;
}

}  // namespace

std::string Blas::Lack() {
  const Library& library = TheLibrary();
  return library.file != nullptr ? "" : "cuBLAS, which the server cannot load: " + library.error;
}

Blas::~Blas() {
  if (handle_ != nullptr) TheLibrary().destroy(handle_);
}

cudaError_t Blas::Bind(cudaStream_t stream, void* scratch) {
  const Library& library = TheLibrary();
  if (library.file == nullptr) return cudaErrorSharedObjectInitFailed;
  cublasStatus_t status = handle_ == nullptr ? library.create(&handle_) : CUBLAS_STATUS_SUCCESS;
  if (status == CUBLAS_STATUS_SUCCESS) status = library.set_stream(handle_, stream);
  if (status == CUBLAS_STATUS_SUCCESS)
    status = library.set_scratch(handle_, scratch, kScratchBytes);
  return ErrorOf(status);
}

cudaError_t Blas::Multiply(const Product& product) const {
  const bool wide = product.dtype == DType::kF32;
  const cudaDataType type =
      wide ? CUDA_R_32F : (product.dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_16BF);
  const float one = 1;
  const float kept = product.adds ? 1 : 0;
  const auto& [a, b] = std::pair(product.a, product.b);
  return ErrorOf(TheLibrary().multiply(
      handle_, CUBLAS_OP_N, CUBLAS_OP_T, a.width, b.width, product.depth, &one, a.values, type,
      a.pitch, product.stride, b.values, type, b.pitch, product.stride, &kept, product.out,
      CUDA_R_32F, product.out_pitch, product.out_pitch * b.width, product.count,
      wide ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

}  // namespace quantd::cuda
