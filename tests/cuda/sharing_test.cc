// Who may share device memory, where its work goes, and how long it stays mapped.
#include <future>

#include "common/local_socket.h"
#include "tests/cuda/device_buffer.h"
#include "tests/cuda/fake_server.h"
#include "tests/support/stock_client.h"

namespace quantd::test {
namespace {

using absl::StatusCode;

class SharingTest : public FakeServerTest {
 protected:
  static constexpr size_t kValues = size_t{1} << 20;
  // What a call's tables and its report of bad input may take: less than its smallest part.
  static constexpr size_t kOverhead = kValues / 64;

  SharingTest() {
    options_.unix_socket = NewSocketPath();
    options_.engine.shared_allocations = 4;
  }

  void Connect() {
    ASSERT_TRUE(Start({.gpus = {{}, {}}}).ok());
    local_ = std::make_unique<Client>(Must(Client::Create({server_->unix_address()})));
  }
  const Client& local() const { return *local_; }

  static FakeGpu Gpu(int device) {
    const std::scoped_lock lock(MachineMutex());
    return TheMachine().gpus[device];
  }

  // With all its parts in one buffer of 2 * kValues.
  absl::StatusOr<Summary> Quantize(const Client& client, const DeviceBuffer& buffer,
                                   const CallOptions& call = OnStream()) const {
    MemorySource source({{"values", buffer.bytes().first(kValues)}});
    MemorySink sink({{"codes", buffer.bytes().subspan(kValues, kValues / 4)},
                     {"absmax", buffer.bytes().last(kValues / 32)}});
    return client.Run(op_, source, sink, call);
  }

  absl::StatusOr<std::string> Offer(const Descriptor& owner, const void* base, char gpu = 0) const {
    v1::ShareRequest request;
    request.set_token("any");
    request.mutable_device()->set_gpu_uuid(gpu + std::string(15, '\0'));
    std::string& handle = *request.mutable_device()->mutable_ipc_handle() = std::string(64, '\0');
    std::memcpy(handle.data(), static_cast<const void*>(&base), sizeof(base));
    return AskForRegion(owner, request);
  }
  Descriptor NewOwner() const {
    return Must(ConnectLocal(options_.unix_socket + kSharedMemorySuffix, absl::Minutes(1)));
  }
  absl::Status Use(const std::vector<SharedPart>& shared) const {
    v1::QuantizeRequest request;
    EXPECT_TRUE(
        request.ParseFromString(wire::Serialize(QuantizeOp::kRpc, {Operation(op_), shared})));
    return Send(*server_, std::vector{request}).status;
  }

  const QuantizeOp op_{{Nf4{}, {DType::kF16, {512, 1024}}}};

 private:
  std::unique_ptr<Client> local_;
};

TEST_F(SharingTest, WorkGoesToTheGpuThatHasItsPartsAndNoneOfThemCrossesTheBus) {
  Connect();
  for (const int device : {0, 1}) {
    const DeviceBuffer buffer(2 * kValues, device);
    for (int i = 0; i < 3; ++i) {
      EXPECT_EQ(Must(Quantize(local(), buffer)).device, absl::StrCat("cuda:", device));
    }
    EXPECT_LT(Gpu(device).bus_bytes, 3 * kOverhead);
    EXPECT_EQ(Gpu(device).mappings, 1);
    EXPECT_GT(server_->Metric("quantd_shared_allocations"), 0);
  }
  EXPECT_TRUE(Eventually([] { return Gpu(0).mapped + Gpu(1).mapped == 0; })) << "both are freed";
}

TEST_F(SharingTest, ElsewhereThePartsTravel) {
  for (const bool offered : {true, false}) {
    options_.engine.shared_allocations = offered ? 4 : 0;
    options_.engine.shared_memory_bytes = 1 << 20;
    Connect();
    const Client& client = offered ? server_->client() : local();
    const DeviceBuffer buffer(2 * kValues);
    Must(Quantize(client, buffer));
    EXPECT_GE(Gpu(0).bus_bytes + Gpu(1).bus_bytes, 2 * kValues);
    EXPECT_EQ(Gpu(0).mappings, 0);
    EXPECT_TRUE(Fails(client.ShareDeviceMemory(buffer.bytes().data()),
                      StatusCode::kFailedPrecondition,
                      offered ? "unix:" : "--share_device_memory"));
  }
}

TEST_F(SharingTest, AllocationsPastTheLimitTravelUntilThereIsRoom) {
  Connect();
  std::vector<DeviceBuffer> buffers;
  for (int i = 0; i < 5; ++i) Must(Quantize(local(), buffers.emplace_back(2 * kValues)));
  const void* last = buffers.back().bytes().data();
  EXPECT_TRUE(Fails(local().ShareDeviceMemory(last), StatusCode::kResourceExhausted, "limit"));
  local().UnshareDeviceMemory();
  EXPECT_EQ(Gpu(0).mapped, 0);
  EXPECT_TRUE(local().ShareDeviceMemory(last).ok());
  EXPECT_TRUE(
      Fails(local().ShareDeviceMemory(&buffers), StatusCode::kInvalidArgument, "not in a GPU"));
}

TEST_F(SharingTest, PartsAreCheckedAgainstTheRealAllocation) {
  Connect();
  const DeviceBuffer buffer(kValues + 256);
  const DeviceBuffer elsewhere(kValues, 1);
  Descriptor owner = NewOwner();
  EXPECT_TRUE(Fails(Offer(owner, buffer.bytes().data(), 7).status(),
                    StatusCode::kFailedPrecondition, "that GPU"));
  EXPECT_TRUE(Fails(Offer(owner, &owner).status(), StatusCode::kFailedPrecondition, "cannot map"));
  const std::string region = Must(Offer(owner, buffer.bytes().data()));
  EXPECT_TRUE(Use({{"values", region, 256}}).ok());
  for (const uint64_t offset : {uint64_t{257}, uint64_t{1} << 63, UINT64_MAX}) {
    EXPECT_TRUE(Fails(Use({{"values", region, offset}}), StatusCode::kInvalidArgument,
                      "its region has 1048832"));
  }
  const std::string other = Must(Offer(owner, elsewhere.bytes().data(), 1));
  EXPECT_TRUE(Fails(Use({{"values", region, 0}, {"codes", other, 0}}),
                    StatusCode::kFailedPrecondition, "not on the GPU of the other parts"));
  owner = Descriptor();
  EXPECT_TRUE(absl::IsNotFound(Use({{"values", region, 0}})));
  EXPECT_TRUE(Eventually([] { return Gpu(0).mapped + Gpu(1).mapped == 0; }));
}

TEST_F(SharingTest, ACallWaitsForItsStreamWithinItsDeadline) {
  Connect();
  const DeviceBuffer buffer(2 * kValues);
  const auto set_busy = [](bool busy) {
    const std::scoped_lock lock(MachineMutex());
    TheMachine().callers_busy = busy;
  };
  set_busy(true);
  auto patient = std::async(std::launch::async, [&] { return Quantize(local(), buffer); });
  CallOptions hasty = OnStream();
  hasty.deadline = absl::Now() + absl::Milliseconds(200);
  EXPECT_TRUE(absl::IsDeadlineExceeded(Quantize(local(), buffer, hasty).status()));
  EXPECT_EQ(Gpu(0).launches, 0);
  set_busy(false);
  EXPECT_TRUE(patient.get().ok());
  EXPECT_GT(Gpu(0).launches, 0);
}

TEST_F(SharingTest, ActivationsOnAnotherGpuThanTheWeightsTravel) {
  Connect();
  const Tensor values = Gaussian(DType::kF16, {64, 1024}, random_);
  const Weights weights = Must(local().PutWeights(Must(Reference().Quantize(values, Nf4{}))));
  std::set<std::string> devices;
  for (const int device : {0, 1, 0}) {
    const DeviceBuffer buffer(4096, device);
    const TensorView x{{DType::kF16, {1, 1024}}, buffer.bytes().first(2048)};
    devices.insert(
        Must(local().MatmulInto(weights, x, buffer.bytes().last(128), {}, OnStream())).device);
  }
  EXPECT_EQ(devices.size(), 1);
}

TEST_F(SharingTest, ARestartedServerIsOfferedTheMemoryAgain) {
  Connect();
  const DeviceBuffer buffer(2 * kValues);
  Must(Quantize(local(), buffer));
  ASSERT_TRUE(Start({.gpus = {{}}}).ok());
  Must(Quantize(local(), buffer));
  EXPECT_EQ(Gpu(0).mapped, 1);
  EXPECT_LT(Gpu(0).bus_bytes, kOverhead);
}

}  // namespace
}  // namespace quantd::test
