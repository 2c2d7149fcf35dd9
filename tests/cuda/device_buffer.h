#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>

#include "quantd/client.h"

namespace quantd::test {

// For calls whose views may be on a GPU.
inline CallOptions OnStream(cudaStream_t stream = nullptr) { return {.cuda_stream = stream}; }

inline void MustCuda(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// One allocation on a GPU.
class DeviceBuffer {
 public:
  explicit DeviceBuffer(size_t bytes, int device = 0) : size_(bytes) {
    void* memory = nullptr;
    MustCuda(cudaSetDevice(device));
    MustCuda(cudaMalloc(&memory, bytes));
    memory_.reset(static_cast<uint8_t*>(memory), cudaFree);
  }

  MutableByteView bytes() const { return {memory_.get(), size_}; }

 private:
  size_t size_;
  std::shared_ptr<uint8_t> memory_;
};

}  // namespace quantd::test
