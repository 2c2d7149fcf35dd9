// The client against several quantd processes.
#include <future>

#include "tests/support/process.h"

namespace quantd::test {
namespace {

TEST(Replicas, NoCallFailsWhenOneDiesAndANewOneGetsTraffic) {
  Random random(8);
  const Tensor values = Gaussian(DType::kF16, {8192, 4096}, random);
  const Tensor x = Gaussian(DType::kF16, {2, 256}, random);
  const QuantizedTensor expected = Must(Reference().Quantize(values, Affine{}, {.stripes = 1}));
  std::array<ServerProcess, 2> early;
  std::optional<ServerProcess> late;
  const std::string late_address = ServerProcess().address();
  const Client client = Must(Client::Create(
      {.address = absl::StrCat(early[0].address(), ",", early[1].address(), ",", late_address),
       .connections = 4}));
  const Weights weights = Must(client.PutWeights(Gaussian(DType::kF16, {64, 256}, random), Nf4{}));
  const Tensor y = Must(client.Matmul(weights, x));
  const std::jthread small_calls([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const auto again = client.Matmul(weights, x);
      ASSERT_TRUE(again.ok() && again->data == y.data) << again.status();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  const auto serves = [&](const ServerProcess& server) {
    return Eventually([&] {
      EXPECT_TRUE(SameParts(Must(client.Quantize(values, Affine{})), expected));
      return server.Total(R"(quantd_operations_total{device="cpu",rpc="Quantize")") > 0;
    });
  };
  // It dies with a stripe under way, part of whose reply has come.
  const auto kill_in_transfer = [&](ServerProcess& server) {
    bool killed = false;
    const auto kill = [&](const Progress& now) {
      if (killed || now.bytes_received == 0 || server.Total("quantd_pool_used_bytes") == 0) return;
      server.Kill();
      killed = true;
    };
    while (!killed) {
      EXPECT_TRUE(SameParts(Must(client.Quantize(values, Affine{}, {.progress = kill})), expected));
    }
  };
  EXPECT_TRUE(serves(early[0]) && serves(early[1]));
  kill_in_transfer(early[0]);
  late.emplace(std::vector{"--listen=" + late_address});
  EXPECT_TRUE(serves(*late));
  kill_in_transfer(early[1]);
  EXPECT_TRUE(Eventually([&] { return late->Total("quantd_weights_resident") == 1; }));
}

TEST(Replicas, AnUnhealthyOneIsPassedOver) {
  server::ServerOptions options = SmallOptions();
  const TestServer staying(options);
  options.shutdown_delay = absl::Seconds(3);
  options.engine.max_queue = 7;
  auto leaving = std::make_unique<TestServer>(options);
  const Client client = Must(Client::Create({staying.address() + "," + leaving->address()}));
  const auto reaches_it = [&] { return Must(client.GetInfo()).limits.at("max_queue") == 7; };
  EXPECT_TRUE(Eventually(reaches_it));
  const Client direct = leaving->client();
  const std::jthread stopper([&] { leaving = nullptr; });
  EXPECT_TRUE(Eventually([&] { return !reaches_it() && !reaches_it() && !reaches_it(); }));
  EXPECT_TRUE(Eventually([&] { return direct.GetInfo().ok(); })) << "it should still be serving";
}

TEST(Replicas, ADeadlineOrACancelEndsAnyCallToAFrozenOne) {
  const std::string socket = NewSocketPath();
  const ServerProcess server({"--unix_socket=" + socket, "--shared_memory_mib=64"});
  const Tensor values = Filled(DType::kF16, {8192, 4096}, 1);
  const Tensor row = Filled(DType::kF16, {1, 4096}, 1);
  const std::array clients = {
      Must(Client::Create({server.address()})),
      Must(Client::Create({.address = "unix:" + socket, .staging_bytes = 20 << 20}))};
  const Weights weights = Must(clients[0].PutWeights(row, Nf4{}));
  for (const Client& client : clients) {
    Must(client.Quantize(values, Nf4{}));
    Must(client.Matmul(weights, row));
  }
  server.Signal(SIGSTOP);
  using Kind = std::function<absl::Status(const Client&, const CallOptions&)>;
  const std::vector<Kind> kinds = {
      [&](auto& client, auto& call) { return client.Quantize(values, Nf4{}, call).status(); },
      [&](auto& client, auto& call) { return client.PutWeights(values, Nf4{}, {}, call).status(); },
      [&](auto& client, auto& call) { return client.Matmul(weights, row, {}, call).status(); },
      [&](auto& client, auto& call) { return client.Matmul(weights, values, {}, call).status(); },
      [&](auto& client, auto& call) { return client.GetInfo(call).status(); },
      [&](auto& /*any*/, auto& call) { return clients[1].AllocateShared(1, call).status(); }};
  std::stop_source stop;
  std::vector<std::future<absl::Status>> timed;
  std::vector<std::future<absl::Status>> cancelled;
  for (const Client& client : clients) {
    for (const Kind& kind : kinds) {
      const auto start = [&](const CallOptions& call) {
        return std::async(std::launch::async, [&, call] { return kind(client, call); });
      };
      cancelled.push_back(start({.stop = stop.get_token()}));
      timed.push_back(start({.deadline = absl::Now() + absl::Milliseconds(700)}));
    }
  }
  // Well before the client would give the server up.
  const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  const auto ends_with = [&](std::future<absl::Status>& call, absl::StatusCode code) {
    ASSERT_EQ(call.wait_until(limit), std::future_status::ready);
    EXPECT_TRUE(Fails(call.get(), code, ""));
  };
  for (auto& call : timed) ends_with(call, absl::StatusCode::kDeadlineExceeded);
  stop.request_stop();
  for (auto& call : cancelled) ends_with(call, absl::StatusCode::kCancelled);
  server.Signal(SIGCONT);
  for (const Client& client : clients) EXPECT_TRUE(client.Quantize(values, Nf4{}).ok());
  unlink(socket.c_str());
  unlink((socket + kSharedMemorySuffix).c_str());
}

TEST(Replicas, AFrozenOneGetsNoNewCallsAfterFiveSeconds) {
  const std::array<ServerProcess, 2> servers;
  const Client client = Must(Client::Create(
      {.address = servers[0].address() + "," + servers[1].address(), .retry_timeout = {}}));
  const Tensor row = Filled(DType::kF16, {1, 64}, 1);
  const Weights weights = Must(client.PutWeights(row, Nf4{}));
  EXPECT_TRUE(Eventually([&] {
    return client.Quantize(row, Nf4{}).ok() && servers[1].Total("quantd_operations_total") > 1;
  }));
  Must(client.Matmul(weights, row));
  servers[1].Signal(SIGSTOP);
  absl::SleepFor(absl::Seconds(5));
  for (int i = 0; i < 8; ++i) {
    const CallOptions call{.deadline = absl::Now() + absl::Seconds(10)};
    EXPECT_TRUE(client.Quantize(row, Nf4{}, call).ok() &&
                client.Matmul(weights, row, {}, call).ok());
  }
}

using SoakTest = testing::TestWithParam<std::string>;
QUANTD_ON_BACKENDS(SoakTest, "cpu", "cuda");

TEST_P(SoakTest, MemoryStaysLevelUnderAHundredReconnectingClients) {
  const absl::Status usable = OpenBackend(GetParam(), SmallOptions().engine.backend).status();
  if (!usable.ok()) return NoGpu(usable);
  const char* longer = std::getenv("QUANTD_SOAK_ROUNDS");
  const int rounds = longer != nullptr ? std::stoi(longer) : 9;
  const ServerProcess server({"--backend=" + GetParam(), "--pool_mib=64", "--weights_mib=4"});
  Random random(9);
  const Tensor values = Gaussian(DType::kF16, {256, 512}, random);
  const Tensor x = Gaussian(DType::kF16, {1, 512}, random);
  const QuantizedTensor quantized = Must(Reference().Quantize(values, Affine{}));
  std::atomic<uint32_t> serial = 0;
  const auto visit = [&] {
    for (int i = 0; i < 4; ++i) {
      const Client client =
          Must(Client::Create({.address = server.address(), .retry_timeout = absl::Minutes(1)}));
      EXPECT_TRUE(SameParts(Must(client.Quantize(values, Affine{})), quantized));
      QuantizedTensor novel = quantized;
      format::StoreAligned(novel.parts.at("codes").data(), serial++);
      Must(client.Matmul(Must(client.PutWeights(std::move(novel))), x));
    }
  };
  std::vector<int64_t> resident;
  for (int round = 0; round < rounds; ++round) {
    std::vector<std::future<void>> clients(100);
    for (auto& client : clients) client = std::async(std::launch::async, visit);
    for (auto& client : clients) client.get();
    EXPECT_TRUE(Eventually([&] { return server.Total("quantd_open_calls") == 0; }));
    resident.push_back(server.ResidentBytes() >> 20);
  }
  // The allocator keeps up to 32 MiB spare in each arena, so the floor is what tells.
  const auto third = std::ssize(resident) / 3;
  const int64_t before = *std::max_element(resident.begin(), resident.end() - third);
  const int64_t after = *std::min_element(resident.end() - third, resident.end());
  std::cout << serial << " connections; resident MiB: " << testing::PrintToString(resident) << '\n';
  EXPECT_LE(after, before + 8);
  EXPECT_GT(server.Total("quantd_weights_evictions_total"), 0);
}

}  // namespace
}  // namespace quantd::test
