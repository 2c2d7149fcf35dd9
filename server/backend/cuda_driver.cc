#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <array>
#include <chrono>
#include <cstring>
#include <filesystem>

#include "common/status.h"
#include "kernels/cuda/copy.h"
#include "kernels/cuda/kernels.h"
#include "server/backend/driver.h"

namespace quantd::server {
namespace {

// Freed memory up to this much stays with the process, so most operations allocate at no cost.
constexpr uint64_t kCachedBytes = uint64_t{1} << 30;

// The oldest drivers that run this toolkit's machine code, and that can compile its PTX.
constexpr const char* kLeastDriver = CUDART_VERSION >= 13000 ? "R580" : "R525";
constexpr const char* kPtxDriver = CUDART_VERSION >= 13000   ? "R580"
                                   : CUDART_VERSION >= 12090 ? "R575"
                                                             : "R570";

absl::StatusCode CodeOf(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return absl::StatusCode::kResourceExhausted;
    // The sticky errors: every later call in this process would fail too.
    case cudaErrorAssert:
    case cudaErrorContained:
    case cudaErrorContextIsDestroyed:
    case cudaErrorDevicesUnavailable:
    case cudaErrorECCUncorrectable:
    case cudaErrorExternalDevice:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchTimeout:
    case cudaErrorMisalignedAddress:
    case cudaErrorMpsClientTerminated:
    case cudaErrorMpsConnectionFailed:
    case cudaErrorMpsRpcFailure:
    case cudaErrorNvlinkUncorrectable:
    case cudaErrorUnknown:
      return absl::StatusCode::kUnavailable;
    default:
      return absl::StatusCode::kInternal;
  }
}

absl::Status Check(cudaError_t error, absl::string_view what) {
  if (error == cudaSuccess) return absl::OkStatus();
  // Clears the thread's last error, which would otherwise be blamed on a later call.
  cudaGetLastError();
  return {CodeOf(error),
          absl::StrCat(what, ": ", cudaGetErrorString(error), " (", cudaGetErrorName(error), ")")};
}

// Owns a CUDA handle.
template <class Handle, auto kDestroy>
class Owned {
 public:
  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (handle_ != nullptr) kDestroy(handle_);
  }

  Handle get() const { return handle_; }
  Handle* out() { return &handle_; }

 private:
  Handle handle_ = nullptr;
};

absl::StatusOr<std::shared_ptr<uint8_t>> AllocatePinned(int64_t bytes) {
  void* memory = nullptr;
  QUANTD_RETURN_IF_ERROR(Check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable),
                               absl::StrCat("pinning ", bytes, " bytes")));
  return std::shared_ptr<uint8_t>(static_cast<uint8_t*>(memory), cudaFreeHost);
}

// What is mapped from this address on. The runtime has no call for it.
int64_t BytesFrom(void* address) {
  static const auto kRangeOf = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuMemGetAddressRange", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuMemGetAddressRange_v3020>(function);
  }();
  const auto start = reinterpret_cast<CUdeviceptr>(address);
  CUdeviceptr base = 0;
  size_t bytes = 0;
  if (kRangeOf == nullptr || kRangeOf(&base, &bytes, start) != CUDA_SUCCESS) return 0;
  return static_cast<int64_t>(base + bytes - start);
}

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;

// A stream with its own mirror of a slot. While one lane uploads, another computes and a third
// downloads.
struct Lane {
  Stream stream;
  Owned<void*, cudaFree> mirror;
  // Before, between and after the three phases.
  std::array<Owned<cudaEvent_t, cudaEventDestroy>, 4> marks;
  cuda::Blas blas;
};

class CudaDriver : public Driver {
 public:
  CudaDriver(int ordinal, int lanes) : ordinal_(ordinal), lanes_(lanes + 1) {}

  absl::Status Open(const BackendOptions& options) {
    cudaDeviceProp device{};
    QUANTD_RETURN_IF_ERROR(Select());
    QUANTD_RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&device, ordinal_), "querying it"));
    QUANTD_RETURN_IF_ERROR(
        Check(cuda::QueryGpu(gpu_),
              absl::StrCat("loading kernels for sm_", device.major, device.minor,
                           ", which takes a build for it (QUANTD_CUDA_ARCHITECTURES) or driver ",
                           kPtxDriver, " or later")));
    if (options.portable_kernels) gpu_ = gpu_.Portable();
    sizer_ = cuda::Sizer(gpu_);
    for (Lane& lane : lanes_) {
      QUANTD_RETURN_IF_ERROR(CreateStream(lane.stream, &lane == &lanes_.back()));
      QUANTD_RETURN_IF_ERROR(
          Check(cudaMalloc(lane.mirror.out(), options.slot_bytes), "allocating a stream's buffer"));
      for (auto& mark : lane.marks) {
        QUANTD_RETURN_IF_ERROR(Check(cudaEventCreate(mark.out()), "creating an event"));
      }
    }
    if (device.memoryPoolsSupported != 0) QUANTD_RETURN_IF_ERROR(CreateAllocator());
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    QUANTD_RETURN_IF_ERROR(Check(cudaMemGetInfo(&free_bytes, &total_bytes), "querying memory"));
    properties_ = {absl::StrCat("cuda:", ordinal_),
                   absl::StrCat(device.name, ", sm_", device.major, device.minor,
                                gpu_.hopper ? "" : ", portable kernels"),
                   static_cast<int>(lanes_.size()) - 1,
                   static_cast<int64_t>(free_bytes / 10 * 9),
                   true,
                   std::string(device.uuid.bytes, sizeof(device.uuid.bytes))};
    return absl::OkStatus();
  }

  Properties properties() const override { return properties_; }

  // The stream-ordered allocator, because cudaFree waits for the whole device. Some vGPUs lack it.
  absl::StatusOr<std::shared_ptr<uint8_t>> Allocate(int64_t bytes) override {
    void* memory = nullptr;
    QUANTD_RETURN_IF_ERROR(Select());
    const std::string what = absl::StrCat("allocating ", bytes, " bytes on ", properties_.id);
    if (allocator_.get() == nullptr) {
      QUANTD_RETURN_IF_ERROR(Check(cudaMalloc(&memory, bytes), what));
      return std::shared_ptr<uint8_t>(static_cast<uint8_t*>(memory), [this](uint8_t* held) {
        if (Select().ok()) Check(cudaFree(held), "freeing").IgnoreError();
      });
    }
    QUANTD_RETURN_IF_ERROR(Check(
        cudaMallocFromPoolAsync(&memory, bytes, allocator_.get(), allocator_stream_.get()), what));
    std::shared_ptr<uint8_t> owner(static_cast<uint8_t*>(memory), [this](uint8_t* held) {
      // The wait is what lets the allocator give memory beyond kCachedBytes back.
      if (!Select().ok() || cudaFreeAsync(held, allocator_stream_.get()) != cudaSuccess) return;
      cudaStreamSynchronize(allocator_stream_.get());
    });
    QUANTD_RETURN_IF_ERROR(Check(cudaStreamSynchronize(allocator_stream_.get()), "allocating"));
    return owner;
  }

  absl::StatusOr<std::shared_ptr<uint8_t>> AllocateHost(int64_t bytes) override {
    QUANTD_RETURN_IF_ERROR(Select());
    return AllocatePinned(bytes);
  }

  absl::StatusOr<std::shared_ptr<void>> Pin(uint8_t* host, int64_t bytes) override {
    QUANTD_RETURN_IF_ERROR(Select());
    QUANTD_RETURN_IF_ERROR(Check(cudaHostRegister(host, bytes, cudaHostRegisterPortable),
                                 absl::StrCat("pinning ", bytes, " bytes")));
    return std::shared_ptr<void>(host, [this](void* pinned) {
      if (Select().ok()) Check(cudaHostUnregister(pinned), "unpinning").IgnoreError();
    });
  }

  absl::StatusOr<Imported> Import(const std::string& ipc_handle) override {
    cudaIpcMemHandle_t handle{};
    if (ipc_handle.size() != sizeof(handle)) {
      return Invalid("device.ipc_handle has ", ipc_handle.size(), " bytes, not ", sizeof(handle));
    }
    std::memcpy(&handle, ipc_handle.data(), sizeof(handle));
    QUANTD_RETURN_IF_ERROR(Select());
    void* address = nullptr;
    const cudaError_t error =
        cudaIpcOpenMemHandle(&address, handle, cudaIpcMemLazyEnablePeerAccess);
    const absl::Status opened = Check(error, "the server cannot map the allocation");
    // Until a freed allocation in the same place has been given up.
    if (error == cudaErrorAlreadyMapped) return absl::ResourceExhaustedError(opened.message());
    if (!opened.ok()) return absl::FailedPreconditionError(opened.message());
    const auto unmap = [this](uint8_t* mapped) {
      if (Select().ok()) Check(cudaIpcCloseMemHandle(mapped), "unmapping").IgnoreError();
    };
    return Imported{{static_cast<uint8_t*>(address), unmap}, BytesFrom(address)};
  }

  const ops::Sizer& sizer() const override { return sizer_; }

  absl::StatusOr<Phases> Execute(int lane_index, const Work& work) override {
    Lane& lane = lanes_[lane_index];
    QUANTD_RETURN_IF_ERROR(Select());
    const auto start = std::chrono::steady_clock::now();
    const absl::Status enqueued = Enqueue(lane, work);
    const absl::Status ran = Check(cudaStreamSynchronize(lane.stream.get()), "running a task");
    QUANTD_RETURN_IF_ERROR(ran);
    QUANTD_RETURN_IF_ERROR(enqueued);
    const std::chrono::duration<double> whole = std::chrono::steady_clock::now() - start;
    if (work.express) return Phases{.kernel = whole.count()};
    std::array<float, 3> milliseconds{};
    for (size_t i = 0; i < milliseconds.size(); ++i) {
      QUANTD_RETURN_IF_ERROR(Check(
          cudaEventElapsedTime(&milliseconds[i], lane.marks[i].get(), lane.marks[i + 1].get()),
          "timing a task"));
    }
    return Phases{0, milliseconds[0] / 1e3, milliseconds[1] / 1e3, milliseconds[2] / 1e3};
  }

 private:
  // The current device belongs to the calling thread, and call threads serve every device.
  absl::Status Select() const { return Check(cudaSetDevice(ordinal_), "selecting the device"); }

  static absl::Status CreateStream(Stream& stream, bool urgent) {
    return Check(cudaStreamCreateWithPriority(stream.out(), cudaStreamNonBlocking, urgent ? -1 : 0),
                 "creating a stream");
  }

  absl::Status CreateAllocator() {
    cudaMemPoolProps pool{};
    pool.allocType = cudaMemAllocationTypePinned;
    pool.location = {cudaMemLocationTypeDevice, ordinal_};
    uint64_t threshold = kCachedBytes;
    QUANTD_RETURN_IF_ERROR(CreateStream(allocator_stream_, false));
    QUANTD_RETURN_IF_ERROR(Check(cudaMemPoolCreate(allocator_.out(), &pool), "creating a pool"));
    return Check(
        cudaMemPoolSetAttribute(allocator_.get(), cudaMemPoolAttrReleaseThreshold, &threshold),
        "setting up a pool");
  }

  absl::Status Enqueue(Lane& lane, const Work& work) const {
    cudaStream_t stream = lane.stream.get();
    auto* mirror = work.mirror != nullptr ? work.mirror : static_cast<uint8_t*>(lane.mirror.get());
    const auto mark = [&](int i) {
      if (work.express) return absl::OkStatus();
      return Check(cudaEventRecord(lane.marks[i].get(), stream), "recording an event");
    };
    cuda::Context context{gpu_, stream, nullptr,
                          reinterpret_cast<format::Fault*>(mirror + work.download_begin),
                          &lane.blas};
    const auto copy = [&](uint8_t* to, const uint8_t* from, int64_t bytes, const char* what) {
      if (bytes == 0) return absl::OkStatus();
      return Check(work.express ? cuda::Copy(to, from, bytes, context)
                                : cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream),
                   what);
    };
    const auto upload = [&](const DirectCopy& in) {
      return copy(mirror + in.offset, in.outside, in.bytes, "uploading");
    };
    const auto download = [&](const DirectCopy& out) {
      return copy(out.outside, mirror + out.offset, out.bytes, "downloading");
    };
    QUANTD_RETURN_IF_ERROR(mark(0));
    QUANTD_RETURN_IF_ERROR(upload({work.slot, 0, work.upload_end}));
    for (const DirectCopy& in : work.uploads) QUANTD_RETURN_IF_ERROR(upload(in));
    QUANTD_RETURN_IF_ERROR(mark(1));
    if (work.bind) {
      const ops::TaskList list = work.bind(mirror);
      context.scratch = list.scratch;
      QUANTD_RETURN_IF_ERROR(Check(cuda::Run(list.tasks, context), "launching a kernel"));
    }
    QUANTD_RETURN_IF_ERROR(mark(2));
    for (const DirectCopy& out : work.downloads) QUANTD_RETURN_IF_ERROR(download(out));
    QUANTD_RETURN_IF_ERROR(download({work.slot + work.download_begin, work.download_begin,
                                     work.download_end - work.download_begin}));
    return mark(3);
  }

  int ordinal_;
  cuda::Gpu gpu_;
  cuda::Sizer sizer_{gpu_};
  Properties properties_;
  std::vector<Lane> lanes_;
  Stream allocator_stream_;
  Owned<cudaMemPool_t, cudaMemPoolDestroy> allocator_;
};

// As in a container that was given the device and not the driver's libraries.
bool HasDeviceFile() {
  std::error_code unreadable;
  return std::ranges::any_of(std::filesystem::directory_iterator("/dev", unreadable),
                             [](const auto& file) {
                               const std::string name = file.path().filename();
                               return name.starts_with("nvidia") && absl::ascii_isdigit(name[6]);
                             });
}

// The runtime refuses an old driver before it asks for devices, so this asks the driver itself.
bool DriverSeesNoGpu() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* init = driver != nullptr ? dlsym(driver, "cuInit") : nullptr;
  return init != nullptr && reinterpret_cast<int (*)(unsigned)>(init)(0) == cudaErrorNoDevice;
}

absl::StatusOr<int> CountGpus() {
  const auto name = [](int version) {
    return absl::StrCat(version / 1000, ".", version % 1000 / 10);
  };
  const std::string need = absl::StrCat("this quantd, built with CUDA ", name(CUDART_VERSION),
                                        ", needs NVIDIA's driver ", kLeastDriver, " or later");
  int driver_version = 0;
  if (cudaDriverGetVersion(&driver_version) == cudaSuccess && driver_version == 0) {
    if (!HasDeviceFile()) {
      return absl::NotFoundError("no usable GPU: no NVIDIA driver is installed");
    }
    return absl::FailedPreconditionError(
        absl::StrCat("no usable GPU: there is one, but no libcuda.so.1; ", need));
  }
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  const absl::Status found = Check(error, "no usable GPU");
  if (found.ok()) return count;
  if (error == cudaErrorNoDevice || error == cudaErrorStubLibrary || DriverSeesNoGpu()) {
    return absl::NotFoundError(found.message());
  }
  return absl::FailedPreconditionError(absl::StrCat(found.message(), "; the driver is for CUDA ",
                                                    name(driver_version), ", and ", need));
}

}  // namespace

absl::StatusOr<Backend> OpenCudaBackend(const BackendOptions& options) {
  QUANTD_ASSIGN_OR_RETURN(const int count, CountGpus());
  Backend backend;
  std::vector<std::string> too_old;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int major = 0;
    if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal) == cudaSuccess &&
        major < 8) {
      too_old.push_back(absl::StrCat("cuda:", ordinal, " is older than sm_80"));
      continue;
    }
    auto driver = std::make_unique<CudaDriver>(ordinal, options.streams);
    QUANTD_RETURN_IF_ERROR(Annotate(driver->Open(options), absl::StrCat("cuda:", ordinal)));
    backend.drivers.push_back(std::move(driver));
  }
  if (backend.drivers.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("no usable GPU: ", absl::StrJoin(too_old, ", ")));
  }

  QUANTD_ASSIGN_OR_RETURN(backend.pool_memory, AllocatePinned(options.pool_bytes));
  return backend;
}

}  // namespace quantd::server
