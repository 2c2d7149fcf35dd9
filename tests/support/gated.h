// A server whose devices stall and fail on demand.
#pragma once

#include <grpcpp/generic/generic_stub.h>

#include <atomic>
#include <future>

#include "tests/support/drivers.h"
#include "tests/support/stock_client.h"

namespace quantd::test {

class GatedTest : public testing::Test {
 protected:
  ~GatedTest() override { Open(); }

  // Devices named "0", "1", ... whose work waits for Open.
  void Start(int devices = 1) {
    server::Backend backend;
    for (int i = 0; i < devices; ++i) {
      server::Backend cpu = Must(server::OpenCpuBackend(options_.engine.backend));
      backend.pool_memory = cpu.pool_memory;
      backend.drivers.push_back(
          std::make_unique<HookedDriver>(std::move(cpu.drivers[0]), std::to_string(i), [this, i] {
            ++entered_;
            open_.wait(false);
            const absl::StatusCode code = failure_;
            return i == 0 ? absl::Status(code, "the device broke") : absl::OkStatus();
          }));
    }
    server_ = std::make_unique<TestServer>(std::move(backend), options_);
  }

  void Open() {
    open_ = true;
    open_.notify_all();
  }
  void Close() {
    open_ = false;
    entered_ = 0;
  }

  void StartWithMetrics(int devices = 1) {
    options_.metrics_listen = "127.0.0.1:0";
    Start(devices);
  }

  // Gives the device that served it.
  std::future<absl::StatusOr<std::string>> Call(const Tensor& tensor,
                                                const CallOptions& call = {}) {
    return std::async(
        std::launch::async,
        [&tensor, call, client = server_->client()]() -> absl::StatusOr<std::string> {
          std::vector<uint8_t> codes(Elements(tensor.info.shape) / 2);
          std::vector<uint8_t> absmax(codes.size() / 8);
          MemorySource source({{"values", tensor.data}});
          MemorySink sink({{"codes", AsMutableBytes(codes)}, {"absmax", AsMutableBytes(absmax)}});
          const auto summary = client.Run(QuantizeOp{{Nf4{}, tensor.info}}, source, sink, call);
          if (!summary.ok()) return summary.status();
          return summary->device;
        });
  }

  bool Entered(int count) const {
    return Eventually([&] { return entered_ == count; });
  }
  bool Reads(const std::string& series, double value) const {
    return Eventually([&] { return server_->Metric(series) == value; });
  }
  bool AtRest() const {
    return Eventually([&] { return server_->AtRest(); });
  }

  // The reply to a method whose generated classes are not at hand.
  std::string RawCall(const std::string& method, const std::string& request) const {
    grpc::ClientContext context;
    grpc::CompletionQueue queue;
    const auto stream =
        grpc::GenericStub(ChannelTo(*server_)).PrepareCall(&context, method, &queue);
    void* tag = nullptr;
    bool ok = false;
    grpc::Slice bytes(request);
    grpc::ByteBuffer reply;
    grpc::Status status;
    stream->StartCall(&ok);
    queue.Next(&tag, &ok);
    stream->WriteLast(grpc::ByteBuffer(&bytes, 1), {}, &ok);
    queue.Next(&tag, &ok);
    stream->Read(&reply, &ok);
    queue.Next(&tag, &ok);
    stream->Finish(&status, &ok);
    queue.Next(&tag, &ok);
    EXPECT_TRUE(status.ok() && reply.DumpToSingleSlice(&bytes).ok()) << status.error_message();
    return {bytes.begin(), bytes.end()};
  }

  const Tensor small_ = Filled(DType::kF16, {64, 64}, 1);
  const Tensor large_ = Filled(DType::kF16, {1024, 1024}, 1);
  server::ServerOptions options_ = SmallOptions();
  std::atomic<bool> open_ = false;
  std::atomic<int> entered_ = 0;
  // What the first device answers.
  std::atomic<absl::StatusCode> failure_ = absl::StatusCode::kOk;
  std::unique_ptr<TestServer> server_;
};

}  // namespace quantd::test
