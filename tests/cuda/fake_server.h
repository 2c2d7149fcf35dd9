#pragma once

#include "tests/cuda/fake_runtime.h"
#include "tests/support/servers.h"

namespace quantd::test {

// A server on the fake runtime, which it must not misuse.
class FakeServerTest : public testing::Test {
 protected:
  FakeServerTest() {
    options_.engine.backend.slot_bytes = 4 << 20;
    options_.engine.backend.pool_bytes = 32 << 20;
    options_.metrics_listen = "127.0.0.1:0";
  }
  void TearDown() override {
    server_ = nullptr;
    EXPECT_EQ(TheMachine().misuses, std::vector<std::string>());
  }

  absl::Status Start(FakeMachine machine) {
    server_ = nullptr;
    TheMachine() = std::move(machine);
    auto backend = server::OpenCudaBackend(options_.engine.backend);
    if (!backend.ok()) return backend.status();
    server_ = std::make_unique<TestServer>(*std::move(backend), options_);
    return absl::OkStatus();
  }

  server::ServerOptions options_ = SmallOptions();
  std::unique_ptr<TestServer> server_;
  Random random_{2};
};

}  // namespace quantd::test
