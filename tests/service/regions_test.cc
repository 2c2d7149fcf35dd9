// What the server accepts as shared memory, and how long it keeps it.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/local_socket.h"
#include "tests/support/gated.h"

namespace quantd::test {
namespace {

using absl::StatusCode;

class RegionsTest : public GatedTest {
 protected:
  RegionsTest() {
    options_.unix_socket = NewSocketPath();
    options_.engine.shared_memory_bytes = 8 << 20;
  }

  static Descriptor Memory(int64_t bytes, int seals = F_SEAL_SHRINK) {
    Descriptor memory(memfd_create("test", MFD_ALLOW_SEALING));
    EXPECT_EQ(ftruncate(memory.get(), bytes), 0);
    EXPECT_EQ(fcntl(memory.get(), F_ADD_SEALS, seals), 0);
    return memory;
  }

  // The region lasts until the next offer.
  absl::StatusOr<std::string> Offer(const Descriptor& memory) {
    owner_ = Must(ConnectLocal(options_.unix_socket + kSharedMemorySuffix, absl::Minutes(1)));
    v1::ShareRequest request;
    request.set_token("any");
    return AskForRegion(owner_, request, memory.get());
  }

  absl::Status Use(const std::vector<SharedPart>& shared) const {
    v1::QuantizeRequest request;
    EXPECT_TRUE(request.ParseFromString(
        wire::Serialize(QuantizeOp::kRpc, {Operation(QuantizeOp{{Nf4{}, small_.info}}), shared})));
    return Send(*server_, std::vector{request}).status;
  }

  bool Holds(int64_t bytes) const {
    return Eventually([&] { return server_->engine().regions().budget().used() == bytes; });
  }

  Descriptor owner_;
};

TEST_F(RegionsTest, OnlyASealedMemfdWithinTheBudgetIsTaken) {
  Start();
  EXPECT_TRUE(IsInvalid(Offer(Memory(4096, F_SEAL_GROW)), "F_SEAL_SHRINK"));
  EXPECT_TRUE(IsInvalid(Offer(Descriptor(open("/dev/zero", O_RDWR))), "not a memfd"));
  EXPECT_TRUE(IsInvalid(Offer(Memory(0)), "empty"));
  EXPECT_TRUE(IsInvalid(Offer(Memory(4096, F_SEAL_SHRINK | F_SEAL_WRITE)), "for writing"));
  EXPECT_TRUE(IsInvalid(Offer(Descriptor()), "no descriptor"));
  EXPECT_TRUE(Fails(Offer(Memory(9 << 20)).status(), StatusCode::kResourceExhausted,
                    "--shared_memory_mib"));
  EXPECT_TRUE(Holds(0));
}

TEST_F(RegionsTest, AClientStagesThroughAsMuchAsIsOfferedAndElseUsesTheSocket) {
  Random random(1);
  const Tensor values = Gaussian(DType::kF16, {2048, 4096}, random);
  const QuantizedTensor expected = Must(Reference().Quantize(values, Nf4{}));
  for (const int64_t offered : {0, 1 << 20, 20 << 20}) {
    server::ServerOptions options = options_;
    options.unix_socket = NewSocketPath();
    options.engine.shared_memory_bytes = offered;
    const TestServer server(options);
    const Client client =
        Must(Client::Create({.address = server.unix_address(), .staging_bytes = 256 << 20}));
    const QuantizedTensor got = Must(client.Quantize(values, Nf4{}));
    EXPECT_EQ(got.parts, expected.parts);
    EXPECT_EQ(server.engine().regions().budget().used() > 0, offered == 20 << 20);
  }
}

TEST_F(RegionsTest, APartMustLieWithinItsRegion) {
  Start();
  Open();
  const std::string region = Must(Offer(Memory(8192 + 10)));
  EXPECT_TRUE(Use({{"values", region, 10}}).ok());
  for (const uint64_t offset : {uint64_t{11}, uint64_t{1} << 63, UINT64_MAX - 100, UINT64_MAX}) {
    EXPECT_TRUE(Fails(Use({{"values", region, offset}}), StatusCode::kInvalidArgument,
                      "its region has 8202"));
  }
  EXPECT_TRUE(Fails(Use({{"values", "/etc/passwd", 0}}), StatusCode::kNotFound, "unknown region"));
  EXPECT_TRUE(Fails(Use({{"x", region, 0}}), StatusCode::kInvalidArgument, "part 'x' is not"));
  EXPECT_TRUE(Fails(Use({{"values", region, 0}, {"values", region, 1}}),
                    StatusCode::kInvalidArgument, "twice"));
}

TEST_F(RegionsTest, ARegionOutlivesItsOwnerOnlyWhileWorkUsesIt) {
  Start();
  const std::string region = Must(Offer(Memory(16384)));
  auto call = std::async(std::launch::async,
                         [&] { return Use({{"values", region, 0}, {"codes", region, 8192}}); });
  EXPECT_TRUE(Entered(1));
  owner_ = Descriptor();
  EXPECT_TRUE(Eventually([&] { return absl::IsNotFound(Use({{"values", region, 1 << 20}})); }));
  EXPECT_TRUE(Holds(16384));
  Open();
  EXPECT_TRUE(call.get().ok());
  EXPECT_TRUE(Holds(0));
}

TEST_F(RegionsTest, TheClientSendsNoBytesAndOffersItsBufferAgainAfterARestart) {
  Start();
  Open();
  const Client client = Must(Client::Create({server_->unix_address()}));
  std::optional<SharedBuffer> buffer = Must(client.AllocateShared(std::ssize(large_.data)));
  std::ranges::copy(large_.data, buffer->bytes().begin());
  const QuantizedTensor expected = Must(client.Quantize(large_, Nf4{}));
  server_ = nullptr;
  Start();
  EXPECT_TRUE(Holds(0));
  // Shared input is counted at the end, and input in chunks as it goes.
  std::set<int64_t> sent;
  const CallOptions call{.progress = [&](const Progress& now) { sent.insert(now.bytes_sent); }};
  EXPECT_TRUE(
      SameParts(Must(client.Quantize({large_.info, buffer->bytes()}, Nf4{}, call)), expected));
  EXPECT_EQ(sent, (std::set<int64_t>{0, std::ssize(large_.data)}));
  EXPECT_TRUE(Holds(std::ssize(large_.data)));
  buffer.reset();
  EXPECT_TRUE(Holds(0));
}

TEST_F(RegionsTest, SharingIsOptInAndLocal) {
  options_.engine.shared_memory_bytes = 0;
  Start();
  const Client local =
      Must(Client::Create({.address = server_->unix_address(), .retry_timeout = {}}));
  EXPECT_TRUE(local.GetInfo().ok());
  EXPECT_TRUE(
      Fails(local.AllocateShared(1).status(), StatusCode::kUnavailable, "--shared_memory_mib"));
  EXPECT_TRUE(Fails(server_->client().AllocateShared(1).status(), StatusCode::kFailedPrecondition,
                    "unix:"));
  EXPECT_THROW(TestServer{options_}, std::runtime_error) << "the socket is in use";
  EXPECT_TRUE(Must(Client::Create({server_->unix_address()})).GetInfo().ok());
}

}  // namespace
}  // namespace quantd::test
