#include "client/python/native/call.h"

#include <absl/time/clock.h>
#include <unistd.h>

#include "client/connection.h"

namespace quantd::python {

namespace nb = nanobind;

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object error =
      nb::module_::import_("quantd._errors")
          .attr("from_status")(absl::StatusCodeToString(status.code()).c_str(),
                               nb::bytes(status.message().data(), status.message().size())
                                   .attr("decode")("utf-8", "replace"),
                               client::Retryable(status));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  nb::raise_python_error();
}

void WithoutGil(absl::FunctionRef<void()> work) {
  PyThreadState* state = PyEval_SaveThread();
  work();
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    // The interpreter is exiting, and ends this daemon thread. To unwind would abort the process.
    while (true) pause();
  }
}

Call::Call(std::optional<double> seconds, std::map<std::string, std::string> metadata,
           std::optional<uintptr_t> cuda_stream, bool cancellable, bool takes_signals)
    : options_{.metadata = std::move(metadata)}, looked_(absl::Now()) {
  if (seconds) options_.deadline = looked_ + absl::Seconds(*seconds);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives a stream as an integer
  if (cuda_stream) options_.cuda_stream = reinterpret_cast<void*>(*cuda_stream);
  if (cancellable || takes_signals) options_.stop = stop_.get_token();
  if (takes_signals) options_.tick = [this] { LookForSignals(); };
}

void Call::Run(absl::FunctionRef<absl::Status(const CallOptions&)> work) {
  absl::Status status;
  WithoutGil([&] {
    try {
      status = work(options_);
    } catch (...) {
      raised_ = std::current_exception();
    }
  });
  if (raised_) std::rethrow_exception(std::exchange(raised_, nullptr));
  Check(status);
}

void Call::LookForSignals() {
  if (std::this_thread::get_id() != caller_ || raised_) return;
  if (absl::Now() - looked_ < absl::Milliseconds(50)) return;
  {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) raised_ = std::make_exception_ptr(nb::python_error());
  }
  looked_ = absl::Now();
  if (raised_) Cancel();
}

}  // namespace quantd::python
