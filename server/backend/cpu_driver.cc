#include <absl/strings/str_cat.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "common/huge_pages.h"
#include "common/status.h"
#include "kernels/cpu/kernels.h"
#include "server/backend/driver.h"
#include "server/backend/host_memory.h"

namespace quantd::server {
namespace {

absl::StatusOr<std::shared_ptr<uint8_t>> AllocateAligned(int64_t bytes) {
  void* memory = std::aligned_alloc(format::kAlignment, format::RoundUp(bytes, format::kAlignment));
  if (memory == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", bytes, " bytes"));
  }
  AdviseHugePages(memory, bytes);
  return std::shared_ptr<uint8_t>(static_cast<uint8_t*>(memory), std::free);
}

template <class F>
double Seconds(const F& f) {
  const auto start = std::chrono::steady_clock::now();
  f();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Kernels work in the slot itself, so only held and shared memory cost a copy.
class CpuDriver : public Driver {
 public:
  explicit CpuDriver(const BackendOptions& options)
      : thread_count_(options.cpu_threads > 0 ? options.cpu_threads : cpu::AvailableCores()),
        lanes_(std::min(options.streams, thread_count_)),
        threads_(thread_count_) {}

  Properties properties() const override {
    return {"cpu", absl::StrCat(thread_count_, " threads, ", cpu::SimdName()), lanes_,
            HostMemoryBytes() / 2};
  }

  absl::StatusOr<std::shared_ptr<uint8_t>> Allocate(int64_t bytes) override {
    return AllocateAligned(bytes);
  }
  absl::StatusOr<std::shared_ptr<uint8_t>> AllocateHost(int64_t bytes) override {
    return AllocateAligned(bytes);
  }
  absl::StatusOr<std::shared_ptr<void>> Pin(uint8_t* /*host*/, int64_t /*bytes*/) override {
    return std::shared_ptr<void>();
  }

  const ops::Sizer& sizer() const override { return sizer_; }

  absl::StatusOr<Phases> Execute(int /*lane*/, const Work& work) override {
    Phases phases;
    uint8_t* mirror = work.mirror != nullptr ? work.mirror : work.slot;
    phases.upload = Seconds([&] {
      if (mirror != work.slot) std::memcpy(mirror, work.slot, work.upload_end);
      for (const DirectCopy& in : work.uploads)
        std::memcpy(mirror + in.offset, in.outside, in.bytes);
    });
    if (work.bind) {
      const ops::TaskList list = work.bind(mirror);
      const cpu::Context context{&threads_, list.scratch,
                                 reinterpret_cast<format::Fault*>(mirror + work.download_begin)};
      phases.kernel = Seconds([&] { cpu::Run(list.tasks, context); });
    }
    phases.download = Seconds([&] {
      if (mirror != work.slot) {
        std::memcpy(work.slot + work.download_begin, mirror + work.download_begin,
                    work.download_end - work.download_begin);
      }
      for (const DirectCopy& out : work.downloads) {
        std::memcpy(out.outside, mirror + out.offset, out.bytes);
      }
    });
    return phases;
  }

 private:
  int thread_count_;
  int lanes_;
  cpu::Sizer sizer_;
  cpu::ThreadPool threads_;
};

}  // namespace

absl::StatusOr<Backend> OpenCpuBackend(const BackendOptions& options) {
  Backend backend;
  QUANTD_ASSIGN_OR_RETURN(backend.pool_memory, AllocateAligned(options.pool_bytes));
  // Touched now, so that a pool that does not fit shows at start-up and not under load.
  std::memset(backend.pool_memory.get(), 0, options.pool_bytes);
  backend.drivers.push_back(std::make_unique<CpuDriver>(options));
  return backend;
}

}  // namespace quantd::server
