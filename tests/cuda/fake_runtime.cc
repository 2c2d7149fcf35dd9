#include "tests/cuda/fake_runtime.h"

#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <optional>
#include <utility>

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
thread_local int pushed = 0;

struct Owned {
  int device;
  size_t bytes;
  uint64_t id;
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
  static uint64_t count = 0;
  Objects()[static_cast<const char*>(memory)] = {current, bytes, ++count};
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

// The object that has this address, if one does.
std::optional<std::pair<const char*, Owned>> Around(const void* address) {
  const std::scoped_lock lock(MachineMutex());
  auto found = Objects().upper_bound(static_cast<const char*>(address));
  if (found == Objects().begin()) return std::nullopt;
  --found;
  return address < found->first + found->second.bytes ? std::optional(*found) : std::nullopt;
}

// The bytes must lie within one object of the current device.
cudaError_t Use(const char* what, const void* object, size_t bytes = 1) {
  const auto found = Around(object);
  if (found && found->second.device == current &&
      static_cast<const char*>(object) + bytes <= found->first + found->second.bytes) {
    return cudaSuccess;
  }
  const std::scoped_lock lock(MachineMutex());
  return Misuse(std::string("a foreign ") + what);
}

cudaError_t Copy(void* to, const void* from, size_t bytes) {
  int on_device = 0;
  for (const void* side : {static_cast<const void*>(to), from}) {
    if (!Around(side)) continue;
    if (const cudaError_t error = Use("allocation", side, bytes)) return error;
    ++on_device;
  }
  std::memcpy(to, from, bytes);
  const std::scoped_lock lock(MachineMutex());
  if (on_device == 1) Current().bus_bytes += bytes;
  return on_device > 0 ? cudaSuccess : Misuse("a copy within the host");
}

CUresult RangeOf(const char** base, size_t* bytes, const void* address) {
  const auto found = Around(address);
  if (!found) return CUDA_ERROR_NOT_FOUND;
  *base = found->first;
  *bytes = found->second.bytes;
  return CUDA_SUCCESS;
}

CUresult QueryCaller() {
  const std::scoped_lock lock(MachineMutex());
  return TheMachine().callers_busy ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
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
  if (attribute == cudaDevAttrClockRate || attribute == cudaDevAttrMemoryClockRate) {
    *value = 0;
    return cudaSuccess;
  }
  *value = TheMachine().gpus.at(device).capability / 10;
  return attribute == cudaDevAttrComputeCapabilityMajor ? cudaSuccess : cudaErrorNotSupported;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const FakeGpu& gpu = TheMachine().gpus.at(device);
  *properties = {};
  std::strcpy(properties->name, "Fake");
  properties->uuid.bytes[0] = static_cast<char>(device);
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
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  *function = std::strcmp(name, "cuMemGetAddressRange") == 0
                  ? reinterpret_cast<void*>(RangeOf)
                  : reinterpret_cast<void*>(EncodeTensorMap);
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
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (const cudaError_t error = Use("stream", stream)) return error;
  return Copy(to, from, bytes);
}
cudaError_t cudaMemsetAsync(void* memory, int, size_t bytes, cudaStream_t stream) {
  if (const cudaError_t error = Use("stream", stream)) return error;
  return Use("memory", memory, bytes);
}
cudaError_t cudaIpcOpenMemHandle(void** memory, cudaIpcMemHandle_t handle, unsigned) {
  std::memcpy(memory, &handle, sizeof(*memory));
  if (!Around(*memory)) return cudaErrorInvalidValue;
  if (const cudaError_t error = Use("handle", *memory)) return error;
  const std::scoped_lock lock(MachineMutex());
  ++Current().mapped;
  ++Current().mappings;
  return cudaSuccess;
}
cudaError_t cudaIpcCloseMemHandle(void*) {
  const std::scoped_lock lock(MachineMutex());
  return --Current().mapped >= 0 ? cudaSuccess : Misuse("an unmapping of nothing");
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

// The driver's interface, which the client looks up. A context is its device's number, plus one.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* wanted, void** into,
                                CUdeviceptr address) {
  const auto found = Around(reinterpret_cast<const void*>(address));
  for (unsigned i = 0; found && i < count; ++i) {
    const auto& [base, owned] = *found;
    const auto give = [&](CUpointer_attribute attribute, auto value) {
      if (wanted[i] == attribute) std::memcpy(into[i], &value, sizeof(value));
    };
    give(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_MEMORYTYPE_DEVICE);
    give(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, base);
    give(CU_POINTER_ATTRIBUTE_RANGE_SIZE, owned.bytes);
    give(CU_POINTER_ATTRIBUTE_BUFFER_ID, owned.id);
    give(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, owned.device);
    give(CU_POINTER_ATTRIBUTE_CONTEXT, intptr_t{owned.device + 1});
  }
  return CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  pushed = std::exchange(current, static_cast<int>(reinterpret_cast<intptr_t>(context) - 1));
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext*) {
  current = pushed;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  *uuid = {{static_cast<char>(device)}};
  return CUDA_SUCCESS;
}
CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr base) {
  std::memcpy(handle, &base, sizeof(base));
  return CUDA_SUCCESS;
}
CUresult cuStreamQuery(CUstream) { return QueryCaller(); }
CUresult cuStreamSynchronize(CUstream) { return CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent*, unsigned) { return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent, CUstream) { return CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent) { return QueryCaller(); }
CUresult cuEventDestroy(CUevent) { return CUDA_SUCCESS; }
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  return static_cast<CUresult>(
      Copy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes));
}
}
// NOLINTEND
