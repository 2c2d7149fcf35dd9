#include "client/gpu.h"

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>
#include <dlfcn.h>

#include <array>
#include <atomic>

#include "client/wanted.h"
#include "common/status.h"

namespace quantd::client::gpu {
namespace {

// The numbers of cuda.h.
constexpr int kNotReady = 600;
constexpr unsigned kDeviceMemory = 2;
constexpr unsigned kNoTiming = 2;
enum Attribute : int {  // NOLINT(performance-enum-size): the driver reads an array of int
  kContext = 1,
  kMemoryType = 2,
  kBufferId = 7,
  kOrdinal = 9,
  kRangeStart = 11,
  kRangeSize = 12,
};

// Null in a program that has not loaded it, and so has no device memory.
void* Library() {
  static std::atomic<void*> library = nullptr;
  if (library == nullptr) library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return library;
}

// One of the driver's functions, all of which return a status.
template <class... Parameters>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name), address_(reinterpret_cast<int (*)(Parameters...)>(dlsym(Library(), name))) {}

  int operator()(Parameters... arguments) const {
    constexpr int kNotFound = 500;
    return address_ != nullptr ? address_(arguments...) : kNotFound;
  }
  absl::Status Checked(Parameters... arguments) const { return Explain((*this)(arguments...)); }

  absl::Status Explain(int result) const {
    if (result == 0) return absl::OkStatus();
    const char* error = "an unknown error";
    Function<int, const char**>("cuGetErrorName")(result, &error);
    return Permanent(absl::FailedPreconditionError(absl::StrCat(
        "the caller's GPU: ", name_, " gave ", error != nullptr ? error : "an error")));
  }

 private:
  const char* name_;
  int (*address_)(Parameters...);
};

struct Api {
  Function<unsigned, const Attribute*, void**, const void*> attributes{"cuPointerGetAttributes"};
  Function<void**, int> retain{"cuDevicePrimaryCtxRetain"};
  Function<void*> push{"cuCtxPushCurrent_v2"};
  Function<void**> pop{"cuCtxPopCurrent_v2"};
  Function<char*, int> uuid{"cuDeviceGetUuid_v2"};
  Function<char*, uintptr_t> ipc_handle{"cuIpcGetMemHandle"};
  Function<void*> query_stream{"cuStreamQuery"};
  Function<void*> synchronize{"cuStreamSynchronize"};
  Function<void**, unsigned> create_event{"cuEventCreate"};
  Function<void*, void*> record{"cuEventRecord"};
  Function<void*> query_event{"cuEventQuery"};
  Function<void*> destroy_event{"cuEventDestroy_v2"};
  Function<void*, const void*, size_t, void*> copy{"cuMemcpyAsync"};
};

// Only once the library is there.
const Api& Cuda() {
  static const Api kApi;
  return kApi;
}

// Runs `work` with the allocation's context current on this thread.
template <class Work>
absl::Status InContextOf(const Allocation& allocation, const Work& work) {
  void* context = allocation.context;
  // It is never released, since the program's own memory lives in it.
  if (context == nullptr)
    QUANTD_RETURN_IF_ERROR(Cuda().retain.Checked(&context, allocation.device));
  QUANTD_RETURN_IF_ERROR(Cuda().push.Checked(context));
  const absl::Cleanup leave = [&] { Cuda().pop(&context); };
  return work();
}

}  // namespace

std::optional<Allocation> Find(const void* address) {
  if (address == nullptr || Library() == nullptr) return std::nullopt;
  Allocation found;
  unsigned type = 0;
  constexpr std::array kWanted = {kMemoryType, kRangeStart, kRangeSize,
                                  kBufferId,   kOrdinal,    kContext};
  std::array<void*, kWanted.size()> into = {&type,         &found.base,
                                            &found.bytes,  &found.id,
                                            &found.device, static_cast<void*>(&found.context)};
  if (Cuda().attributes(kWanted.size(), kWanted.data(), into.data(), address) != 0 ||
      type != kDeviceMemory) {
    return std::nullopt;
  }
  return found;
}

absl::Status AwaitStream(const Allocation& allocation, const CallOptions& call) {
  return InContextOf(allocation, [&]() -> absl::Status {
    void* stream = call.cuda_stream.value_or(nullptr);
    int result = Cuda().query_stream(stream);
    if (result != kNotReady) return Cuda().query_stream.Explain(result);
    // An event, since other threads may keep the stream busy for ever.
    void* event = nullptr;
    QUANTD_RETURN_IF_ERROR(Cuda().create_event.Checked(&event, kNoTiming));
    const absl::Cleanup destroy = [&] { Cuda().destroy_event(event); };
    QUANTD_RETURN_IF_ERROR(Cuda().record.Checked(event, stream));
    for (const absl::Time start = absl::Now(); (result = Cuda().query_event(event)) == kNotReady;) {
      QUANTD_RETURN_IF_ERROR(CheckWanted(call));
      const absl::Duration waited = absl::Now() - start;
      if (waited > absl::Milliseconds(1)) {
        absl::SleepFor(std::min(waited / 16, absl::Milliseconds(1)));
      }
    }
    return Cuda().query_event.Explain(result);
  });
}

absl::Status Copy(void* to, const void* from, size_t bytes, const Allocation& allocation,
                  const CallOptions& call) {
  return InContextOf(allocation, [&]() -> absl::Status {
    void* stream = call.cuda_stream.value_or(nullptr);
    QUANTD_RETURN_IF_ERROR(Cuda().copy.Checked(to, from, bytes, stream));
    return Cuda().synchronize.Checked(stream);
  });
}

absl::StatusOr<Exported> Export(const Allocation& allocation) {
  Exported exported{std::string(16, '\0'), std::string(64, '\0')};
  QUANTD_RETURN_IF_ERROR(InContextOf(allocation, [&]() -> absl::Status {
    QUANTD_RETURN_IF_ERROR(Cuda().uuid.Checked(exported.gpu_uuid.data(), allocation.device));
    return Annotate(Cuda().ipc_handle.Checked(exported.ipc_handle.data(), allocation.base),
                    "only memory from cudaMalloc can be shared");
  }));
  return exported;
}

}  // namespace quantd::client::gpu
