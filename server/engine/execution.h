// One operation under way, as its call sees it.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/backend/driver.h"
#include "server/backend/waker.h"
#include "server/engine/inbox.h"
#include "server/engine/regions.h"
#include "server/runtime/program.h"

namespace quantd::server {

using Clock = std::chrono::steady_clock;

// What an operation's work needs of its caller, and may keep after the call has ended.
struct Caller {
  std::shared_ptr<Waker> waker;
  Clock::time_point deadline = Clock::time_point::max();
  SharedParts shared = {};
  std::optional<ops::Origin> origin = {};

  // Why work must not start now, if it must not.
  absl::Status CheckWanted(bool abandoned) const {
    if (abandoned) return absl::CancelledError("the call has ended");
    if (Clock::now() < deadline) return shared.CheckOwners();
    return absl::DeadlineExceededError("the operation's deadline has passed");
  }
};

// Some bytes of an output part.
struct Output {
  std::string part;
  int64_t offset = 0;
  std::span<const uint8_t> bytes;
  std::shared_ptr<uint8_t> owner;
  // Whether `owner` is a slot of the pool.
  bool pooled = true;
};

// For the reply's header and summary, and for the metrics.
struct Report {
  std::string device;
  std::string_view scheme;
  std::vector<Part> outputs;
  int64_t elements = 0;
  // Empty for `nearest`, and where no codes are chosen.
  std::string_view method = {};
  // What a matmul was asked to quantize x to.
  std::optional<DType> activations = {};
  // The kind of the block that is run, or empty.
  std::string_view block = {};
  // Of x, in a matmul or a block.
  int64_t rows = 0;
  int64_t input_bytes = 0;
  int64_t output_bytes = 0;
  Clock::time_point start = Clock::now();
  // The rest is complete when the operation is done.
  Phases phases = {};
  double seconds = 0;
  int batch_size = 1;
  std::string handle = {};
  std::vector<std::string> warnings = {};
};

// `signature` has the parts that cross the wire.
Report ReportFor(const Program& program, const Signature& signature, const std::string& device);

// Nothing here waits for the client or for other calls. The owner calls Advance after it adds input
// and whenever its waker fires. To cancel, destroy it: work under way keeps its own memory.
class Execution {
 public:
  enum class State : uint8_t {
    // The next step lacks input. In any other state, more input would only pile up.
    kNeedsInput,
    kWorking,
    kDone,
  };

  Execution(Report report, Inbox inbox) : report_(std::move(report)), inbox_(std::move(inbox)) {}
  virtual ~Execution() = default;
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;

  Inbox& inbox() { return inbox_; }
  Report& report() { return report_; }

  // Starts what can start, and appends what has finished, in order. A failure is final.
  virtual absl::StatusOr<State> Advance(std::vector<Output>& outputs) = 0;
  // Whether it keeps device memory, its own or that of resident weights, from others.
  virtual bool holds_memory() const = 0;

 private:
  Report report_;
  Inbox inbox_;
};

// No later than a century on, which the clock can still count.
inline Clock::time_point After(Clock::time_point start, absl::Duration time) {
  return start + absl::ToChronoNanoseconds(std::min(time, absl::Hours(24 * 365 * 100)));
}

inline double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace quantd::server
