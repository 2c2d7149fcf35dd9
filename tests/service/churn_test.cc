// Calls that end badly at every stage, on a device that delays and fails, leave nothing behind.
#include <arpa/inet.h>
#include <grpcpp/create_channel_posix.h>
#include <sys/socket.h>
#include <unistd.h>

#include <future>

#include "common/local_socket.h"
#include "tests/support/drivers.h"
#include "tests/support/stock_client.h"

namespace quantd::test {
namespace {

constexpr int kCallers = 8;
constexpr int kCalls = 10'000;

// A connection that can be cut.
class Line {
 public:
  explicit Line(const std::string& address) {
    sockaddr_in peer{AF_INET,
                     htons(std::stoi(address.substr(address.find(':') + 1))),
                     {htonl(INADDR_LOOPBACK)},
                     {}};
    EXPECT_EQ(connect(socket_.get(), reinterpret_cast<sockaddr*>(&peer), sizeof(peer)), 0);
    stub_ = v1::Quantizer::NewStub(grpc::CreateInsecureChannelFromFd(address, dup(socket_.get())));
  }

  v1::Quantizer::Stub& stub() const { return *stub_; }
  void Cut() const { shutdown(socket_.get(), SHUT_RDWR); }

 private:
  Descriptor socket_{socket(AF_INET, SOCK_STREAM, 0)};
  std::unique_ptr<v1::Quantizer::Stub> stub_;
};

template <class Request>
std::vector<Request> InThirds(Request header, const std::string& part, ByteView bytes) {
  std::vector<Request> requests = {std::move(header)};
  for (size_t at = 0; at < bytes.size(); at += bytes.size() / 3 + 1) {
    AddChunk(requests.emplace_back(), part, at, bytes.subspan(at, bytes.size() / 3 + 1));
  }
  return requests;
}

// Goes through a random number of a call's steps, and then cancels it or cuts its line.
template <class Request>
void Abandon(const std::vector<Request>& requests, std::unique_ptr<Line>& line, Random& random) {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() +
                       std::chrono::milliseconds(random() % 8 == 0 ? 2 : 60'000));
  auto stream = OpenStream<Request>(line->stub(), context);
  const size_t steps = random() % (requests.size() + 4);
  v1::Response response;
  for (size_t step = 0; step < steps; ++step) {
    if (step < requests.size()) {
      stream->Write(requests[step]);
    } else if (step == requests.size() + 1) {
      stream->WritesDone();
    } else {
      stream->Read(&response);
    }
  }
  const bool cut = random() % 4 == 0;
  cut ? line->Cut() : context.TryCancel();
  while (stream->Read(&response)) {
  }
  stream->Finish();
  stream = nullptr;
  if (cut) line.reset();
}

using ChurnTest = testing::TestWithParam<std::string>;
QUANTD_ON_BACKENDS(ChurnTest, "cpu", "cuda");

TEST_P(ChurnTest, TenThousandAbandonedCallsLeaveEveryGaugeAtRest) {
  server::ServerOptions options = SmallOptions();
  options.metrics_listen = "127.0.0.1:0";
  options.engine.backend.pool_bytes = 2 * options.engine.backend.slot_bytes;
  auto backend = OpenBackend(GetParam(), options.engine.backend);
  if (!backend.ok()) return NoGpu(backend.status());
  std::atomic<bool> hostile = false;
  std::atomic<int> turn = 0;
  backend->drivers.resize(1);
  backend->drivers[0] = std::make_unique<HookedDriver>(std::move(backend->drivers[0]), "0", [&] {
    const int mine = ++turn;
    if (mine % 7 == 0) std::this_thread::sleep_for(std::chrono::microseconds(300));
    return hostile && mine % 41 == 0 ? absl::AbortedError("on demand") : absl::OkStatus();
  });
  const TestServer server(*std::move(backend), options);

  Random seeds(6);
  // Two pieces, with as little to compute as that allows.
  const Tensor values = Gaussian(DType::kF32, {260, 64}, seeds);
  const Tensor row = Gaussian(DType::kF32, {1, 64}, seeds);
  const Weights weights = Must(server.client().PutWeights(row, Affine{}));
  const QuantizedTensor expected = Must(server.client().Quantize(values, Affine{}));
  const auto quantize = [&](const Scheme& scheme) {
    return InThirds(RequestFor(QuantizeOp{{scheme, values.info}}), "values", values.data);
  };
  const auto matmul = [&](const Tensor& x) {
    return InThirds(RequestFor(ResidentMatmulOp{weights.handle(), x.info}), "x", x.data);
  };
  const std::array quantizes = {quantize(Affine{}), quantize(Fp8{})};
  const std::array matmuls = {matmul(row), matmul(values)};
  const auto put = InThirds(RequestFor(PutWeightsOp{{{Affine{}, values.info}}, true, true}),
                            "values", values.data);
  hostile = true;
  std::vector<std::future<void>> callers(kCallers);
  for (auto& caller : callers) {
    caller = std::async(std::launch::async, [&, random = Random(seeds())]() mutable {
      std::unique_ptr<Line> line;
      for (int i = 0; i < kCalls / kCallers; ++i) {
        if (!line) line = std::make_unique<Line>(server.address());
        if (i % 5 < 2) Abandon(quantizes.at(i % 5), line, random);
        if (i % 5 == 2) Abandon(put, line, random);
        if (i % 5 > 2) Abandon(matmuls.at(i % 5 - 3), line, random);
      }
    });
  }
  for (auto& caller : callers) caller.get();
  hostile = false;

  for (const char* series :
       {R"(quantd_open_calls{rpc="Quantize"})", R"(quantd_open_calls{rpc="PutWeights"})",
        R"(quantd_open_calls{rpc="QuantizedMatmul"})", "quantd_pool_used_bytes",
        "quantd_pool_waiting", "quantd_reorder_used_bytes"}) {
    EXPECT_TRUE(Eventually([&] { return server.Metric(series) == 0; })) << series;
  }
  for (const Weights& kept : {weights, Must(server.client().PutWeights(expected))}) {
    EXPECT_TRUE(Must(server.client().DropWeights(kept)));
  }
  EXPECT_TRUE(Eventually([&] { return server.engine().devices()[0]->memory().used() == 0; }));
  EXPECT_TRUE(Eventually([&] { return server.AtRest(); }));
  for (const char* status : {"CANCELLED", "ABORTED"}) {
    EXPECT_GT(
        server.Metric(absl::StrCat(R"(quantd_calls_total{rpc="Quantize",status=")", status, "\"}")),
        0);
  }
  EXPECT_GT(server.Metric("quantd_pool_waits_total"), 0);
  EXPECT_TRUE(SameParts(Must(server.client().Quantize(values, Affine{})), expected));
}

}  // namespace
}  // namespace quantd::test
