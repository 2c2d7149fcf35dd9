// The quantd server.
#include <absl/flags/flag.h>
#include <absl/flags/parse.h>
#include <absl/flags/usage.h>
#include <absl/flags/usage_config.h>
#include <absl/strings/match.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <csignal>

#include "common/process.h"
#include "common/status.h"
#include "server/rpc/server.h"

namespace {

quantd::server::ServerOptions Defaults() { return {}; }

}  // namespace

ABSL_FLAG(std::string, listen, Defaults().listen, "HOST:PORT for gRPC; port 0 takes a free one");
ABSL_FLAG(std::string, metrics_listen, Defaults().metrics_listen,
          "HOST:PORT for Prometheus' /metrics; empty turns it off");
ABSL_FLAG(std::string, backend, "auto", "cuda, cpu, or auto: the GPUs if there are any");
ABSL_FLAG(uint32_t, pool_mib, Defaults().engine.backend.pool_bytes >> 20,
          "Host memory, pinned for CUDA, through which all payload passes");
ABSL_FLAG(uint32_t, slot_kib, Defaults().engine.backend.slot_bytes >> 10,
          "The pool's unit: one tile's input and output");
ABSL_FLAG(int, streams, Defaults().engine.backend.streams, "Tiles in flight on each device");
ABSL_FLAG(int, cpu_threads, Defaults().engine.backend.cpu_threads,
          "Threads of the CPU backend; 0 for the cores that the process may use");
ABSL_FLAG(bool, portable_kernels, Defaults().engine.backend.portable_kernels,
          "On Hopper, use the kernels that other GPUs get");
ABSL_FLAG(uint32_t, device_memory_mib, Defaults().engine.device_memory_bytes >> 20,
          "What operations may hold on each device; 0 for 90% of a GPU's free memory, or half of "
          "the host's");
ABSL_FLAG(
    uint32_t, reorder_mib, Defaults().engine.reorder_bytes >> 20,
    "Input that may wait, over all calls, because it came ahead of its operation's other parts");
ABSL_FLAG(uint32_t, max_queue, Defaults().engine.max_queue,
          "Operations that may wait for the pool");
ABSL_FLAG(absl::Duration, drain_timeout, Defaults().drain_timeout,
          "How long open calls may go on after SIGTERM or SIGINT");

namespace quantd::server {
namespace {

ServerOptions OptionsFromFlags() {
  return {.listen = absl::GetFlag(FLAGS_listen),
          .metrics_listen = absl::GetFlag(FLAGS_metrics_listen),
          .drain_timeout = absl::GetFlag(FLAGS_drain_timeout),
          .engine = {.backend = {.pool_bytes = int64_t{absl::GetFlag(FLAGS_pool_mib)} << 20,
                                 .slot_bytes = int64_t{absl::GetFlag(FLAGS_slot_kib)} << 10,
                                 .streams = absl::GetFlag(FLAGS_streams),
                                 .cpu_threads = absl::GetFlag(FLAGS_cpu_threads),
                                 .portable_kernels = absl::GetFlag(FLAGS_portable_kernels)},
                     .device_memory_bytes = int64_t{absl::GetFlag(FLAGS_device_memory_mib)} << 20,
                     .reorder_bytes = int64_t{absl::GetFlag(FLAGS_reorder_mib)} << 20,
                     .max_queue = absl::GetFlag(FLAGS_max_queue)}};
}

absl::StatusOr<Backend> OpenBackend(const std::string& name, const BackendOptions& options) {
  if (name == "cpu") return OpenCpuBackend(options);
  if (name == "cuda") return OpenCudaBackend(options);
  if (name != "auto") return Invalid("--backend is '", name, "'; it must be auto, cuda or cpu");
  // A GPU that is there but fails is an error: to fall back would hide it behind a slow server.
  absl::StatusOr<Backend> cuda = OpenCudaBackend(options);
  if (cuda.ok()) spdlog::info("--backend=auto chose cuda");
  if (!absl::IsNotFound(cuda.status())) return cuda;
  spdlog::info("--backend=auto chose cpu ({})", std::string(cuda.status().message()));
  return OpenCpuBackend(options);
}

std::string WithPort(const std::string& address, int port) {
  return absl::EndsWith(address, ":0") ? absl::StrCat(address.substr(0, address.size() - 1), port)
                                       : address;
}

absl::Status Serve() {
  // Blocked before any thread starts, so that only sigwait sees them.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  const ServerOptions options = OptionsFromFlags();
  QUANTD_RETURN_IF_ERROR(Engine::Check(options.engine));
  QUANTD_ASSIGN_OR_RETURN(Backend backend,
                          OpenBackend(absl::GetFlag(FLAGS_backend), options.engine.backend));
  QUANTD_ASSIGN_OR_RETURN(const auto server, Server::Start(std::move(backend), options));
  for (const auto& device : server->engine().devices()) {
    spdlog::info("device {}: {}", device->properties().id, device->properties().description);
  }
  if (server->metrics_port() != 0) {
    spdlog::info("metrics on http://{}/metrics",
                 WithPort(options.metrics_listen, server->metrics_port()));
  }
  spdlog::info("listening on {}", WithPort(options.listen, server->port()));

  int signal = 0;
  sigwait(&signals, &signal);
  spdlog::info("stopping");
  return absl::OkStatus();
}

}  // namespace
}  // namespace quantd::server

int main(int argc, char** argv) {
  quantd::TuneProcess();
  absl::FlagsUsageConfig usage;
  usage.contains_help_flags = [](absl::string_view file) {
    return absl::EndsWith(file, "main.cc");
  };
  usage.version_string = [] { return "quantd " QUANTD_VERSION "\n"; };
  absl::SetFlagsUsageConfig(usage);
  absl::SetProgramUsageMessage("quantizes, dequantizes and multiplies tensors over gRPC");
  const std::vector<char*> rest = absl::ParseCommandLine(argc, argv);
  spdlog::set_default_logger(spdlog::stderr_color_mt("quantd"));

  const absl::Status status = rest.size() > 1
                                  ? quantd::Invalid("unexpected argument '", rest[1], "'")
                                  : quantd::server::Serve();
  if (!status.ok()) spdlog::error("{}", std::string(status.message()));
  return status.ok() ? 0 : 1;
}
