// What differs between kinds of device. Everything above this interface is the same for all.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/ops/task.h"

namespace quantd::server {

// Seconds spent in each phase.
struct Phases {
  double queue = 0;
  double upload = 0;
  double kernel = 0;
  double download = 0;

  Phases& operator+=(const Phases& other) {
    queue += other.queue;
    upload += other.upload;
    kernel += other.kernel;
    download += other.download;
    return *this;
  }
};

// Bytes that go straight between memory outside the slot and a place in the mirror.
struct DirectCopy {
  // From Driver::Pin or Driver::Import.
  uint8_t* outside = nullptr;
  int64_t offset = 0;
  int64_t bytes = 0;
};

// One trip of a pool slot to a device and back. The device sees the slot as a *mirror* with the
// same offsets: bytes [0, upload_end) go there, the tasks run, and bytes [download_begin,
// download_end) come back.
struct Work {
  // For a plain transfer, this may be any memory from Driver::Pin or Driver::Import.
  uint8_t* slot = nullptr;
  // Memory from Driver::Allocate to use as the mirror, or null for the lane's own.
  uint8_t* mirror = nullptr;
  int64_t upload_end = 0;
  int64_t download_begin = 0;
  int64_t download_end = 0;
  // Empty for a plain transfer. Tasks report bad input at `download_begin`, as a format::Fault.
  std::function<ops::TaskList(uint8_t* mirror)> bind;
  std::vector<DirectCopy> uploads = {};
  std::vector<DirectCopy> downloads = {};
  // Microseconds matter. The slot is from Driver::AllocateHost, and its copies may count as kernel
  // time.
  bool express = false;
};

// Thread-safe, except that each lane has one caller at a time.
class Driver {
 public:
  struct Properties {
    // "cpu" or "cuda:N".
    std::string id;
    std::string description;
    // There is one more, with this number: the express lane, whose work goes first.
    int lanes = 1;
    // What Allocate may be asked for in all, unless the operator sets another limit.
    int64_t memory_bytes = 0;
    // Whether work that takes minutes means a fault. On a CPU it may only be large.
    bool can_hang = false;
    // By which other processes know a GPU.
    std::string uuid = {};
  };

  struct Imported {
    std::shared_ptr<uint8_t> memory;
    int64_t bytes = 0;
  };

  virtual ~Driver() = default;

  virtual Properties properties() const = 0;
  virtual const ops::Sizer& sizer() const = 0;

  // Device memory, aligned to format::kAlignment. Its last owner must outlive all work that uses
  // it.
  virtual absl::StatusOr<std::shared_ptr<uint8_t>> Allocate(int64_t bytes) = 0;

  // Host memory that can serve as a slot.
  virtual absl::StatusOr<std::shared_ptr<uint8_t>> AllocateHost(int64_t bytes) = 0;
  // Lets all the backend's devices reach this host memory, for as long as the result lives.
  virtual absl::StatusOr<std::shared_ptr<void>> Pin(uint8_t* host, int64_t bytes) = 0;
  // Maps an allocation that another process has on this device. It outlasts that process.
  virtual absl::StatusOr<Imported> Import(const std::string& /*ipc_handle*/) {
    return absl::FailedPreconditionError("this device shares no memory");
  }

  // Returns, even with an error, only when the device no longer touches the slot. Lanes overlap.
  // UNAVAILABLE, here and from Allocate, means that the device will never work again.
  virtual absl::StatusOr<Phases> Execute(int lane, const Work& work) = 0;
};

struct BackendOptions {
  int64_t pool_bytes = int64_t{256} << 20;
  int64_t slot_bytes = int64_t{4} << 20;
  // Lanes for each device: CUDA streams, or threads that start CPU kernels.
  int streams = 4;
  // 0 for all the cores that the process may use.
  int cpu_threads = 0;
  // Keeps to the CUDA kernels that every supported GPU has.
  bool portable_kernels = false;
};

// The devices of one kind, and host memory that all of them can reach.
struct Backend {
  std::shared_ptr<uint8_t> pool_memory;
  std::vector<std::unique_ptr<Driver>> drivers;
};

absl::StatusOr<Backend> OpenCpuBackend(const BackendOptions& options);
// NOT_FOUND, with the reason, if there is no GPU. One that cannot be used is another error.
absl::StatusOr<Backend> OpenCudaBackend(const BackendOptions& options);

}  // namespace quantd::server
