#pragma once

#include <absl/strings/cord.h>

#include <atomic>
#include <vector>

#include "client/gpu.h"
#include "common/mutex.h"
#include "common/request.h"
#include "quantd/client.h"

namespace quantd::client {

// The stretch of one of the caller's parts that an operation on the wire has as a whole part.
struct Stretch {
  const Part* part;
  int64_t offset;
  int64_t bytes;
  // How far the best attempt has come. Nothing before it is counted or delivered again.
  int64_t reached = 0;
};

// One operation on the wire: all of the caller's, or a stripe of it.
struct Segment {
  Request request;
  std::vector<Stretch> inputs = {};
  std::vector<Stretch> outputs = {};
};

// The parts that Quantize takes.
std::map<std::string, ByteView> InputsFor(const TensorView& values, const MethodView& method);

// The caller's source, sink and callbacks, used by one thread at a time. Their errors are
// marked as permanent, and after one they are not called again. Thread-safe.
class Payload {
 public:
  Payload(const Signature& signature, Source& source, Sink& sink, const CallOptions& call)
      : signature_(signature), source_(source), sink_(sink), call_(call) {}

  const Signature& signature() const { return signature_; }
  absl::Status Open();
  // With every part in full.
  Segment Whole(Request request) const;

  // Whether some part is in a GPU's memory, and a server may be asked to use it there.
  bool may_share_gpu() const { return may_share_gpu_; }
  void ShareNoGpu() { may_share_gpu_ = false; }

  // Where a whole part lies, if it is in the host's memory or a GPU's.
  const uint8_t* Locate(const Stretch& stretch, bool input);

  // `at` counts from the start of the stretch. This lends only the host's memory.
  const uint8_t* Lend(const Stretch& stretch, int64_t at, int64_t bytes);
  absl::Status Read(const Stretch& stretch, int64_t at, MutableByteView out);
  // Delivers whole elements at `stretch.reached`, and moves that on.
  absl::Status Deliver(Stretch& stretch, const absl::Cord& elements);

  void Count(int64_t sent, int64_t received);
  void Report();
  absl::Status Warn(const std::string& warning);

 private:
  template <class F>
  absl::Status Guarded(const F& call);
  const uint8_t* Borrow(const Stretch& stretch, int64_t at, int64_t bytes);
  std::optional<gpu::Allocation> OnGpu(const void* address) const;
  absl::Status AwaitGpu();

  const Signature& signature_;
  Source& source_;
  Sink& sink_;
  const CallOptions& call_;
  std::atomic<bool> may_share_gpu_ = false;
  Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  Progress progress_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd::client
