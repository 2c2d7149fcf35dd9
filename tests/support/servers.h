// Real servers on loopback, in this process.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <string>

#include "server/rpc/server.h"
#include "tests/support/tensors.h"

namespace quantd::test {

// A free port, a small pool, and the smallest slots, so that modest tensors take many pieces. There
// is no metrics endpoint.
server::ServerOptions SmallOptions();

// A path for a socket, short enough for one, that no other test has.
std::string NewSocketPath();

// "cpu", "cuda" or "cuda_portable".
absl::StatusOr<server::Backend> OpenBackend(const std::string& name,
                                            server::BackendOptions options);

class TestServer {
 public:
  TestServer(server::Backend backend, const server::ServerOptions& options);
  // On the CPU.
  explicit TestServer(const server::ServerOptions& options = SmallOptions());

  // It does not retry.
  const Client& client() const { return client_; }
  const server::Engine& engine() const { return server_->engine(); }
  std::string address() const;
  std::string unix_address() const { return "unix:" + socket_; }
  int metrics_port() const { return server_->metrics_port(); }
  // The value of one series, such as `quantd_pool_waiting`, or NaN.
  double Metric(const std::string& series) const;
  // Whether every call has ended and given its memory back. Resident weights may stay.
  bool AtRest() const;

 private:
  std::string socket_;
  std::unique_ptr<server::Server> server_;
  Client client_;
};

// The status and the body of a page on loopback; status 0 if nothing answers.
std::pair<int64_t, std::string> HttpGet(int port, const std::string& path);

// Waits for a condition that another thread will bring about, and gives up after a long while.
bool Eventually(const std::function<bool()>& condition);

// The CPU backend with whole tensors in few pieces, to compare others with.
const Client& Reference();

// What a GPU multiplies by, once it has packed them. See "QuantizedMatmul" in docs/formats.md.
Tensor PackedWeights(QuantizedTensor weights);

// Skips the test, or fails it if QUANTD_REQUIRE_GPU is set.
void NoGpu(const absl::Status& reason);

// For tests that every backend must pass. The parameter is "cpu", "cuda" or "cuda_portable". Their
// servers poison memory, take shared memory, and are shared by all tests, so each test follows
// others' leftovers.
class Conformance : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  // With slots of the default size.
  const TestServer& server() const { return *server_; }
  const Client& client() const { return server_->client(); }
  // With the smallest slots.
  const TestServer& small_server() const { return *small_server_; }

  Random random_{20240229};

 private:
  const TestServer* server_ = nullptr;
  const TestServer* small_server_ = nullptr;
};

#define QUANTD_ON_BACKENDS(suite, ...)                            \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(__VA_ARGS__), \
                           [](const auto& backend) { return backend.param; })

}  // namespace quantd::test
