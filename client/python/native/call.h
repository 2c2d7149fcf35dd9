// One call from Python: the GIL, signals, and errors.
#pragma once

#include <absl/functional/function_ref.h>
#include <nanobind/nanobind.h>

#include <exception>
#include <map>
#include <optional>
#include <string>
#include <thread>

#include "quantd/client.h"

namespace quantd::python {

// Raises the QuantdError for a failure.
void Check(const absl::Status& status);

template <class T>
T Must(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// `work` must not throw.
void WithoutGil(absl::FunctionRef<void()> work);

class Call {
 public:
  // Only the main thread `takes_signals`. A call that neither does nor is `cancellable` can be
  // joined with other threads'.
  Call(std::optional<double> seconds, std::map<std::string, std::string> metadata,
       std::optional<uintptr_t> cuda_stream, bool cancellable, bool takes_signals);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // From any thread.
  void Cancel() { stop_.request_stop(); }

  // Runs `work` without the GIL. Raises its failure, or what a signal's handler raised meanwhile.
  void Run(absl::FunctionRef<absl::Status(const CallOptions&)> work);

 private:
  void LookForSignals();

  std::stop_source stop_;
  CallOptions options_;
  const std::thread::id caller_ = std::this_thread::get_id();
  absl::Time looked_;
  std::exception_ptr raised_;
};

}  // namespace quantd::python
