// The quantd server.
#include <absl/flags/flag.h>
#include <absl/flags/parse.h>
#include <absl/flags/usage.h>
#include <absl/flags/usage_config.h>
#include <absl/strings/match.h>
#include <absl/time/clock.h>
#include <grpc/grpc.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "common/process.h"
#include "common/status.h"
#include "server/flag_files.h"
#include "server/rpc/log.h"
#include "server/rpc/server.h"

namespace {

quantd::server::ServerOptions Defaults() { return {}; }

}  // namespace

ABSL_FLAG(std::string, listen, Defaults().listen,
          "HOST:PORT for gRPC; port 0 takes a free one, and empty turns it off");
ABSL_FLAG(std::string, unix_socket, "", "A path at which to serve gRPC too, without TLS");
ABSL_FLAG(std::string, metrics_listen, Defaults().metrics_listen,
          "HOST:PORT for /metrics, /livez and /readyz; empty turns it off");
ABSL_FLAG(std::string, backend, "auto", "cuda, cpu, or auto: the GPUs if there are any");
ABSL_FLAG(uint32_t, pool_mib, Defaults().engine.backend.pool_bytes >> 20,
          "Host memory, pinned for CUDA, through which all payload passes");
ABSL_FLAG(uint32_t, slot_kib, Defaults().engine.backend.slot_bytes >> 10,
          "The pool's unit: one piece's input and output");
ABSL_FLAG(int, streams, Defaults().engine.backend.streams, "Pieces in flight on each device");
ABSL_FLAG(int, cpu_threads, Defaults().engine.backend.cpu_threads,
          "Threads of the CPU backend; 0 for the cores that the process may use");
ABSL_FLAG(bool, portable_kernels, Defaults().engine.backend.portable_kernels,
          "On Hopper, use the kernels that other GPUs get");
ABSL_FLAG(uint32_t, device_memory_mib, Defaults().engine.device_memory_bytes >> 20,
          "What operations may hold on each device; 0 for 90% of a GPU's free memory, or half of "
          "the host's");
ABSL_FLAG(uint32_t, reorder_mib, Defaults().engine.reorder_bytes >> 20,
          "Payload that may wait outside the pool, over all calls");
ABSL_FLAG(uint32_t, max_queue, Defaults().engine.max_queue,
          "Operations that may wait for the pool");
ABSL_FLAG(uint32_t, weights_mib, Defaults().engine.weights_bytes >> 20,
          "The share of each device's memory for resident weights; 0 for three quarters");
ABSL_FLAG(uint32_t, shared_memory_mib, Defaults().engine.shared_memory_bytes >> 20,
          "Memory that clients of --unix_socket may share with the server; 0 turns that off");
ABSL_FLAG(bool, share_device_memory, false,
          "Lets clients of --unix_socket on the same GPU share their memory there");
ABSL_FLAG(uint32_t, max_tensor_mib, Defaults().engine.max_tensor_bytes >> 20,
          "The largest part that an operation may take or give");
ABSL_FLAG(uint32_t, max_calls, Defaults().max_calls, "Calls that may be open at once");
ABSL_FLAG(uint32_t, max_connections, Defaults().max_connections,
          "gRPC connections that may be open at once, and at most half the limit on descriptors");
ABSL_FLAG(uint32_t, buffer_mib, Defaults().buffer_bytes >> 20,
          "Messages in gRPC's buffers, over all calls");
ABSL_FLAG(absl::Duration, idle_timeout, Defaults().idle_timeout,
          "How long a stream may stay open between operations, or a connection between calls");
ABSL_FLAG(absl::Duration, stall_timeout, Defaults().stall_timeout,
          "How long an operation waits for its client; less while others need what it holds");
ABSL_FLAG(absl::Duration, device_timeout, Defaults().device_timeout,
          "How long one piece may take before its GPU counts as hung");
ABSL_FLAG(absl::Duration, max_connection_age, Defaults().max_connection_age,
          "When to ask a client to connect again, so that it finds new replicas");
ABSL_FLAG(absl::Duration, shutdown_delay, Defaults().shutdown_delay,
          "How long to serve on, unready, after SIGTERM or SIGINT");
ABSL_FLAG(absl::Duration, drain_timeout, Defaults().drain_timeout,
          "How long open operations may go on after that");
ABSL_FLAG(std::string, tls_cert, "", "A PEM file with the server's certificate chain");
ABSL_FLAG(std::string, tls_key, "", "A PEM file with its private key");
ABSL_FLAG(std::string, tls_client_ca, "",
          "A PEM file of authorities; clients must show a certificate from one of them");
ABSL_FLAG(std::string, token_file, "", "A file of bearer tokens, one on each line; calls need one");
ABSL_FLAG(absl::Duration, reload_interval, Defaults().security.reload_interval,
          "How often certificates and tokens are read again");
ABSL_FLAG(std::string, log_format, "text", "text or json");
ABSL_FLAG(std::string, log_level, "info", "debug, info, warning or error");

namespace quantd::server {
namespace {

// Far more than a model has tensors.
constexpr int64_t kSharedAllocations = 16384;

int64_t Mebibytes(const absl::Flag<uint32_t>& flag) { return int64_t{absl::GetFlag(flag)} << 20; }

ServerOptions OptionsFromFlags() {
  return {.listen = absl::GetFlag(FLAGS_listen),
          .metrics_listen = absl::GetFlag(FLAGS_metrics_listen),
          .unix_socket = absl::GetFlag(FLAGS_unix_socket),
          .max_calls = absl::GetFlag(FLAGS_max_calls),
          .max_connections = absl::GetFlag(FLAGS_max_connections),
          .buffer_bytes = Mebibytes(FLAGS_buffer_mib),
          .idle_timeout = absl::GetFlag(FLAGS_idle_timeout),
          .stall_timeout = absl::GetFlag(FLAGS_stall_timeout),
          .device_timeout = absl::GetFlag(FLAGS_device_timeout),
          .max_connection_age = absl::GetFlag(FLAGS_max_connection_age),
          .shutdown_delay = absl::GetFlag(FLAGS_shutdown_delay),
          .drain_timeout = absl::GetFlag(FLAGS_drain_timeout),
          .security = {.tls_cert = absl::GetFlag(FLAGS_tls_cert),
                       .tls_key = absl::GetFlag(FLAGS_tls_key),
                       .tls_client_ca = absl::GetFlag(FLAGS_tls_client_ca),
                       .token_file = absl::GetFlag(FLAGS_token_file),
                       .reload_interval = absl::GetFlag(FLAGS_reload_interval)},
          .engine = {.backend = {.pool_bytes = Mebibytes(FLAGS_pool_mib),
                                 .slot_bytes = int64_t{absl::GetFlag(FLAGS_slot_kib)} << 10,
                                 .streams = absl::GetFlag(FLAGS_streams),
                                 .cpu_threads = absl::GetFlag(FLAGS_cpu_threads),
                                 .portable_kernels = absl::GetFlag(FLAGS_portable_kernels)},
                     .device_memory_bytes = Mebibytes(FLAGS_device_memory_mib),
                     .weights_bytes = Mebibytes(FLAGS_weights_mib),
                     .reorder_bytes = Mebibytes(FLAGS_reorder_mib),
                     .shared_memory_bytes = Mebibytes(FLAGS_shared_memory_mib),
                     .max_tensor_bytes = Mebibytes(FLAGS_max_tensor_mib),
                     .max_queue = absl::GetFlag(FLAGS_max_queue),
                     .shared_allocations =
                         absl::GetFlag(FLAGS_share_device_memory) ? kSharedAllocations : 0}};
}

absl::StatusOr<Backend> OpenBackend(const std::string& name, const BackendOptions& options) {
  if (name == "cpu") return OpenCpuBackend(options);
  if (name == "cuda") return OpenCudaBackend(options);
  if (name != "auto") return Invalid("--backend is '", name, "'; it must be auto, cuda or cpu");
  // A GPU that is there but fails is an error: to fall back would hide it behind a slow server.
  absl::StatusOr<Backend> cuda = OpenCudaBackend(options);
  if (cuda.ok()) {
    Log(Level::kInfo, "--backend=auto chose cuda");
    return cuda;
  }
  if (!absl::IsNotFound(cuda.status())) {
    return Annotate(cuda.status(), "the GPU cannot be used; mend that, or pass --backend=cpu");
  }
  Log(Level::kInfo, absl::StrCat("--backend=auto chose cpu (", cuda.status().message(), ")"));
  return OpenCpuBackend(options);
}

std::string WithPort(const std::string& address, int port) {
  return absl::EndsWith(address, ":0") ? absl::StrCat(address.substr(0, address.size() - 1), port)
                                       : address;
}

// Each connection takes a descriptor, and the usual soft limit is 1024.
void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void Announce(const Server& server, const ServerOptions& options) {
  const auto say = [](const auto&... pieces) { Log(Level::kInfo, absl::StrCat(pieces...)); };
  for (const auto& device : server.engine().devices()) {
    say("device ", device->properties().id, ": ", device->properties().description);
  }
  if (!options.security.token_file.empty() && options.security.tls_cert.empty() &&
      !options.listen.empty()) {
    Log(Level::kWarning, "--token_file without --tls_cert: tokens cross the network in plain text");
  }
  if (server.max_connections() < options.max_connections) {
    say("the limit on descriptors allows ", server.max_connections(), " connections");
  }
  if (server.metrics_port() != 0) {
    say("metrics on http://", WithPort(options.metrics_listen, server.metrics_port()), "/metrics");
  }
  if (!options.unix_socket.empty()) say("listening on unix:", options.unix_socket);
  if (!options.listen.empty()) say("listening on ", WithPort(options.listen, server.port()));
}

// Without the destructors of statics or the flush of streams, which a log that nobody reads or a
// hung GPU could block.
[[noreturn]] void Exit(const absl::Status& status) {
  if (!status.ok()) Log(Level::kError, status.message());
  FlushLog(absl::Seconds(1));
  std::_Exit(status.ok() ? 0 : 1);
}

absl::Status ParseFlags(int argc, char** argv) {
  absl::FlagsUsageConfig usage;
  usage.contains_help_flags = [](absl::string_view file) {
    return absl::EndsWith(file, "main.cc");
  };
  usage.version_string = [] { return "quantd " QUANTD_VERSION "\n"; };
  absl::SetFlagsUsageConfig(usage);
  absl::SetProgramUsageMessage("quantizes, dequantizes and multiplies tensors over gRPC");
  QUANTD_ASSIGN_OR_RETURN(std::vector<std::string> arguments, ExpandFlagFiles({argv, argv + argc}));
  std::vector<char*> pointers;
  pointers.reserve(arguments.size());
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  const std::vector<char*> rest =
      absl::ParseCommandLine(static_cast<int>(pointers.size()), pointers.data());
  return rest.size() > 1 ? Invalid("unexpected argument '", rest[1], "'") : absl::OkStatus();
}

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  return signals;
}

// Only sigwait may see them, so they are blocked before any thread starts. OpenBLAS starts its own
// as it is loaded, and this section alone runs earlier.
[[gnu::used, gnu::section(".preinit_array")]] constexpr void (*kBlockStopSignals)() = [] {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
};

absl::Status Serve(int argc, char** argv) {
  const sigset_t signals = StopSignals();
  // The log's reader may go, and its file may reach a limit.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // Every kernel is loaded, and compiled if need be, before the server says that it is ready.
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);  // NOLINT(concurrency-mt-unsafe): no thread yet

  QUANTD_RETURN_IF_ERROR(ParseFlags(argc, argv));
  const ServerOptions options = OptionsFromFlags();
  QUANTD_RETURN_IF_ERROR(
      ConfigureLog(absl::GetFlag(FLAGS_log_format), absl::GetFlag(FLAGS_log_level)));
  QUANTD_RETURN_IF_ERROR(Server::Check(options));
  RaiseDescriptorLimit();
  // Never undone: gRPC's shutdown can wait for ten seconds after a write to a frozen client.
  grpc_init();
  std::atomic<bool> serving = false;
  std::jthread signalled([&] {
    int signal = 0;
    sigwait(&signals, &signal);
    Log(Level::kInfo, "stopping");
    // To load kernels can take minutes, and there is nothing to drain yet.
    if (!serving) Exit(absl::OkStatus());
  });
  absl::StatusOr<Backend> backend =
      OpenBackend(absl::GetFlag(FLAGS_backend), options.engine.backend);
  if (!backend.ok()) Exit(backend.status());
  serving = true;
  const auto server = Server::Start(*std::move(backend), options);
  if (!server.ok()) Exit(server.status());
  Announce(**server, options);

  signalled.join();
  std::thread([limit = options.shutdown_delay + options.drain_timeout + absl::Seconds(3)] {
    absl::SleepFor(limit);
    Exit(absl::DeadlineExceededError("work that was cancelled has not ended; leaving it"));
  }).detach();
  return absl::OkStatus();
}

}  // namespace
}  // namespace quantd::server

int main(int argc, char** argv) {
  quantd::TuneProcess();
  quantd::server::Exit(quantd::server::Serve(argc, argv));
}
