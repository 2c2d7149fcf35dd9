#include "tests/support/servers.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <absl/time/clock.h>
#include <curl/curl.h>
#include <unistd.h>

#include <cstdlib>
#include <map>

#include "tests/support/drivers.h"

namespace quantd::test {
namespace {

using Shared = absl::StatusOr<std::unique_ptr<TestServer>>;

Shared StartPoisoned(const std::string& name, bool small) {
  server::ServerOptions options = SmallOptions();
  server::BackendOptions& backend_options = options.engine.backend;
  if (!small) {
    backend_options.slot_bytes = server::BackendOptions().slot_bytes;
    backend_options.pool_bytes = 16 * backend_options.slot_bytes;
  }
  options.unix_socket = NewSocketPath();
  options.engine.shared_memory_bytes = 256 << 20;
  auto backend = OpenBackend(name, backend_options);
  if (!backend.ok()) return backend.status();
  for (auto& driver : backend->drivers) {
    driver = std::make_unique<PoisoningDriver>(std::move(driver), backend_options.slot_bytes);
  }
  return std::make_unique<TestServer>(*std::move(backend), options);
}

// Stops the shared servers while gRPC and CUDA are still up.
class SharedServers : public testing::Environment {
 public:
  const Shared& Get(const std::string& name, bool small) {
    const std::pair key(name, small);
    if (!servers_.contains(key)) servers_.emplace(key, StartPoisoned(name, small));
    return servers_.at(key);
  }
  void TearDown() override { servers_.clear(); }

 private:
  std::map<std::pair<std::string, bool>, Shared> servers_;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it must register before main
auto* const kShared =
    static_cast<SharedServers*>(testing::AddGlobalTestEnvironment(new SharedServers));

}  // namespace

server::ServerOptions SmallOptions() {
  server::ServerOptions options;
  options.listen = "127.0.0.1:0";
  options.metrics_listen = "";
  options.engine.backend.slot_bytes = 64 << 10;
  options.engine.backend.pool_bytes = 1 << 20;
  options.engine.backend.cpu_threads = 4;
  return options;
}

std::string NewSocketPath() {
  static std::atomic<int> count = 0;
  return absl::StrCat("/tmp/quantd-test-", getpid(), "-", count++);
}

absl::StatusOr<server::Backend> OpenBackend(const std::string& name,
                                            server::BackendOptions options) {
  options.portable_kernels = name == "cuda_portable";
  return name == "cpu" ? server::OpenCpuBackend(options) : server::OpenCudaBackend(options);
}

TestServer::TestServer(server::Backend backend, const server::ServerOptions& options)
    : socket_(options.unix_socket),
      server_(Must(server::Server::Start(std::move(backend), options))),
      client_(Must(Client::Create({.address = address(), .retry_timeout = absl::ZeroDuration()}))) {
}

TestServer::TestServer(const server::ServerOptions& options)
    : TestServer(Must(server::OpenCpuBackend(options.engine.backend)), options) {}

std::string TestServer::address() const { return absl::StrCat("127.0.0.1:", server_->port()); }

std::pair<int64_t, std::string> HttpGet(int port, const std::string& path) {
  CURL* curl = curl_easy_init();
  const absl::Cleanup cleanup = [curl] { curl_easy_cleanup(curl); };
  const std::string url = absl::StrCat("http://127.0.0.1:", port, path);
  std::string body;
  const curl_write_callback append = [](char* data, size_t /*one*/, size_t size, void* out) {
    static_cast<std::string*>(out)->append(data, size);
    return size;
  };
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, append);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &body);
  long status = 0;
  if (curl_easy_perform(curl) == CURLE_OK) curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return {status, body};
}

double TestServer::Metric(const std::string& series) const {
  const std::string page = HttpGet(metrics_port(), "/metrics").second;
  for (absl::string_view line : absl::StrSplit(page, '\n')) {
    double value = 0;
    if (absl::ConsumePrefix(&line, series + " ") && absl::SimpleAtod(line, &value)) return value;
  }
  return NAN;
}

bool TestServer::AtRest() const {
  for (size_t i = 0; i < engine().devices().size(); ++i) {
    const server::Device& device = *engine().devices()[i];
    const int64_t held = device.memory().used() - engine().weights().budget(i).used();
    if (held != 0 || device.load().used() != 0 || engine().express(i).waiting() != 0) return false;
  }
  const server::SlotPool::Stats pool = engine().pool().stats();
  return pool.slots_in_use == 0 && pool.waiting == 0 && engine().reorder().used() == 0;
}

bool Eventually(const std::function<bool()>& condition) {
  const absl::Time give_up = absl::Now() + absl::Seconds(60);
  while (!condition()) {
    if (absl::Now() > give_up) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

const Client& Reference() { return kShared->Get("cpu", false).value()->client(); }

Tensor PackedWeights(QuantizedTensor weights) {
  if (weights.parts.contains("global_scale")) weights.info.tensor.dtype = DType::kF32;
  return Must(Reference().Dequantize(weights));
}

void NoGpu(const absl::Status& reason) {
  ASSERT_TRUE(absl::IsNotFound(reason) && std::getenv("QUANTD_REQUIRE_GPU") == nullptr) << reason;
  GTEST_SKIP() << "GPU test skipped: " << reason.message();
}

void Conformance::SetUp() {
  for (const bool small : {false, true}) {
    const Shared& shared = kShared->Get(GetParam(), small);
    if (!shared.ok()) {
      NoGpu(shared.status());
      return;
    }
    (small ? small_server_ : server_) = shared->get();
  }
}

}  // namespace quantd::test
