#include "tests/cuda/fake_runtime.h"

#include <cuda.h>

#include <cstdlib>
#include <cstring>

namespace quantd::test {

FakeMachine& TheMachine() {
  static FakeMachine machine;
  return machine;
}

std::mutex& MachineMutex() {
  static std::mutex mutex;
  return mutex;
}

namespace {

constexpr int kUnaskedSharedBytes = 48 << 10;

thread_local int current = 0;

struct Owned {
  int device;
  size_t bytes;
};

// Streams, events, pools and device memory, by their addresses.
std::map<const char*, Owned>& Objects() {
  static std::map<const char*, Owned> objects;
  return objects;
}

FakeGpu& Current() { return TheMachine().gpus.at(current); }

template <class T>
cudaError_t Create(T** out, size_t bytes = 1) {
  const std::scoped_lock lock(MachineMutex());
  void* memory = std::aligned_alloc(256, (bytes + 255) / 256 * 256);
  Objects()[static_cast<const char*>(memory)] = {current, bytes};
  *out = static_cast<T*>(memory);
  return cudaSuccess;
}

cudaError_t Destroy(void* object) {
  const std::scoped_lock lock(MachineMutex());
  Objects().erase(static_cast<const char*>(object));
  std::free(object);
  return cudaSuccess;
}

cudaError_t Misuse(const std::string& what) {
  TheMachine().misuses.push_back(what + " on cuda:" + std::to_string(current));
  return cudaErrorInvalidValue;
}

// The bytes must lie within one object of the current device.
cudaError_t Use(const char* what, const void* object, size_t bytes = 1) {
  const std::scoped_lock lock(MachineMutex());
  const auto* start = static_cast<const char*>(object);
  auto found = Objects().upper_bound(start);
  if (found != Objects().begin() && (--found)->second.device == current &&
      start + bytes <= found->first + found->second.bytes) {
    return cudaSuccess;
  }
  return Misuse(std::string("a foreign ") + what);
}

CUresult EncodeTensorMap(CUtensorMap* /*map*/, CUtensorMapDataType /*type*/, cuuint32_t /*rank*/,
                         void* values, const cuuint64_t* /*size*/, const cuuint64_t* /*pitch*/,
                         const cuuint32_t* /*box*/, const cuuint32_t* /*step*/,
                         CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle /*swizzle*/,
                         CUtensorMapL2promotion /*promotion*/, CUtensorMapFloatOOBfill /*fill*/) {
  return Use("matrix", values) == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace
}  // namespace quantd::test

using namespace quantd::test;  // NOLINT(google-build-using-namespace)

// NOLINTBEGIN: the names and parameters are NVIDIA's
extern "C" {

void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
// Only the launch syntax of CUDA C++ calls these, and quantd does not use it.
void __cudaPopCallConfiguration() { std::abort(); }
#if CUDART_VERSION >= 13000
void __cudaGetKernel() { std::abort(); }
void __cudaLaunchKernel() { std::abort(); }
#else
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  std::abort();
}
#endif

const char* cudaGetErrorName(cudaError_t) { return "fake"; }
const char* cudaGetErrorString(cudaError_t) { return "an error of the fake runtime"; }
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = TheMachine().driver_version;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(TheMachine().gpus.size());
  if (TheMachine().driver_version / 1000 < CUDART_VERSION / 1000) {
    return cudaErrorInsufficientDriver;
  }
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}
cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  current = device;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = TheMachine().gpus.at(device).capability / 10;
  return attribute == cudaDevAttrComputeCapabilityMajor ? cudaSuccess : cudaErrorNotSupported;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const FakeGpu& gpu = TheMachine().gpus.at(device);
  *properties = {};
  std::strcpy(properties->name, "Fake");
  properties->major = gpu.capability / 10;
  properties->minor = gpu.capability % 10;
  properties->multiProcessorCount = 132;
  properties->sharedMemPerBlockOptin = gpu.shared_bytes;
  properties->memoryPoolsSupported = gpu.memory_pools ? 1 : 0;
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = size_t{1} << 30;
  return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  *function = reinterpret_cast<void*>(EncodeTensorMap);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return Create(stream);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return Destroy(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (const cudaError_t error = Use("stream", stream)) return error;
  const std::scoped_lock lock(MachineMutex());
  return Current().failure;
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return Create(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return Destroy(event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (const cudaError_t error = Use("stream", stream)) return error;
  return Use("event", event);
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t) {
  *milliseconds = 0;
  return Use("event", start);
}

cudaError_t cudaMalloc(void** memory, size_t bytes) { return Create(memory, bytes); }
cudaError_t cudaFree(void* memory) { return Destroy(memory); }
cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  if (!Current().memory_pools) return cudaErrorNotSupported;
  return properties->location.id == current ? Create(pool) : Misuse("a pool for another device");
}
cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) { return Destroy(pool); }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr, void*) {
  return Use("pool", pool);
}
cudaError_t cudaMallocFromPoolAsync(void** memory, size_t bytes, cudaMemPool_t pool, cudaStream_t) {
  if (const cudaError_t error = Use("pool", pool)) return error;
  Create(memory, bytes);
  const std::scoped_lock lock(MachineMutex());
  ++Current().pool_allocations;
  return cudaSuccess;
}
cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  Use("stream", stream);
  Use("allocation", memory);
  return Destroy(memory);
}
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags) {
  *memory = std::malloc(bytes);
  return flags == cudaHostAllocPortable ? cudaSuccess : Misuse("memory pinned for one device");
}
cudaError_t cudaFreeHost(void* memory) {
  std::free(memory);
  return cudaSuccess;
}
cudaError_t cudaHostRegister(void*, size_t, unsigned flags) {
  return flags == cudaHostRegisterPortable ? cudaSuccess : Misuse("memory pinned for one device");
}
cudaError_t cudaHostUnregister(void*) { return cudaSuccess; }
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (const cudaError_t error = Use("stream", stream)) return error;
  if (const cudaError_t error =
          Use("allocation", kind == cudaMemcpyHostToDevice ? to : from, bytes)) {
    return error;
  }
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  const std::scoped_lock lock(MachineMutex());
  *attributes = {};
  attributes->ptxVersion = Current().capability == 90 && QUANTD_HAS_HOPPER ? 90 : 80;
  attributes->maxDynamicSharedSizeBytes =
      Current().dynamic_shared_limits.try_emplace(kernel, kUnaskedSharedBytes).first->second;
  return cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  const std::scoped_lock lock(MachineMutex());
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value > Current().shared_bytes) {
    return Misuse("an attribute that it cannot have");
  }
  Current().dynamic_shared_limits[kernel] = value;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void*,
                                           const cudaLaunchConfig_t* config) {
  *clusters = static_cast<int>(132 / config->gridDim.x);
  return Current().capability == 90 ? cudaSuccess : Misuse("a query of clusters");
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  if (const cudaError_t error = Use("stream", config->stream)) return error;
  const std::scoped_lock lock(MachineMutex());
  FakeGpu& gpu = Current();
  const auto shared = static_cast<int>(config->dynamicSmemBytes);
  if (shared > gpu.dynamic_shared_limits.try_emplace(kernel, kUnaskedSharedBytes).first->second) {
    return Misuse("more shared memory than the kernel was allowed");
  }
  if (config->numAttrs > 0 && gpu.capability != 90) return Misuse("a cluster");
  ++gpu.launches;
  gpu.large_launches += shared > kUnaskedSharedBytes ? 1 : 0;
  gpu.cluster_launches += static_cast<int>(config->numAttrs);
  return cudaSuccess;
}
}
// NOLINTEND
