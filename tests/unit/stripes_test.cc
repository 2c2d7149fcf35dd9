// A tensor cut into stripes gives what a single call gives.
#include "client/payload.h"
#include "client/vector_sink.h"
#include "tests/support/gated.h"

namespace quantd::test {
namespace {

class StripesTest : public GatedTest {
 protected:
  // Takes pieces as a file would, and counts how often each byte came.
  struct Pieces : Sink {
    absl::Status Write(const Part& part, int64_t offset, ByteView bytes) override {
      EXPECT_EQ(offset % SizeOf(part.tensor.dtype), 0);
      EXPECT_EQ(bytes.size() % SizeOf(part.tensor.dtype), 0);
      written += std::ssize(bytes);
      on_write();
      return kept.Write(part, offset, bytes);
    }
    absl::Status Open(const Part& part) override { return kept.Open(part); }

    client::VectorSink kept;
    int64_t written = 0;
    std::function<void()> on_write = [] {};
  };

  StripesTest() {
    options_.engine.backend = {};
    options_.engine.backend.pool_bytes = 64 << 20;
    Start();
    Open();
  }

  // Returns the number of stripes.
  int Compare(const Operation& operation, const std::map<std::string, ByteView>& inputs) {
    MemorySource source(inputs);
    client::VectorSink single;
    Pieces striped;
    Progress last;
    const Client& client = server_->client();
    EXPECT_EQ(Must(client.Run(operation, source, single, {.stripes = 1})).stripes, 1);
    const Summary summary =
        Must(client.Run(operation, source, striped,
                        {.progress = [&](const Progress& now) { last = now; }, .stripes = 3}));
    EXPECT_TRUE(striped.kept.parts == single.parts);
    EXPECT_EQ(last.bytes_sent, last.bytes_to_send);
    EXPECT_EQ(last.bytes_received, striped.written);
    for (const auto& [name, bytes] : single.parts)
      EXPECT_EQ(summary.part_bytes.at(name), bytes.size());
    return summary.stripes;
  }

  Random random_{7};
};

TEST_F(StripesTest, EveryFormatGivesTheBytesOfASingleCall) {
  // Rows that end inside a block of 128, and elements that end inside one of 4096.
  const Tensor values = Gaussian(DType::kF32, {3849, 1152}, random_);
  for (const std::string& spec : FloatSpecs()) {
    SCOPED_TRACE(spec);
    const QuantizedTensor quantized = Must(server_->client().Quantize(values, Spec(spec)));
    const auto check = [&](const Operation& operation,
                           const std::map<std::string, ByteView>& inputs) {
      EXPECT_EQ(Compare(operation, inputs) > 1, !Must(Describe(operation)).whole);
    };
    check(QuantizeOp{quantized.info}, {{"values", values.data}});
    check(DequantizeOp{quantized.info}, QuantizedView(quantized).parts);
  }
}

TEST_F(StripesTest, PartsThatAllStripesNeedGoWithEach) {
  for (const char* spec : {"int8_product:bias=f32", "int4:group=32,g_idx=true"}) {
    const QuantizedTensor tensor =
        RandomQuantized({Spec(spec), {DType::kF32, {4400, 1024}}}, random_);
    EXPECT_GT(Compare(DequantizeOp{tensor.info}, QuantizedView(tensor).parts), 1) << spec;
  }
}

TEST_F(StripesTest, AnErrorNamesTheFirstBadPlaceInTheWholeTensor) {
  Tensor values = Filled(DType::kF32, {2, 4000, 1024}, 1);
  for (const int64_t row : {5000, 7999})
    format::StoreAs(DType::kF32, values.data.data(), row * 1024 + 3, NAN);
  for (const char* spec : {"nf4", "rowwise"}) {
    EXPECT_TRUE(IsInvalid(server_->client().Quantize(values, Spec(spec), {.stripes = 4}),
                          "values[1, 1000, 3] (element 5120003)"));
  }
}

TEST_F(StripesTest, ARetryDeliversNothingTwice) {
  const Tensor values = Gaussian(DType::kF16, {1024, 1024}, random_);
  const QuantizedTensor expected = Must(server_->client().Quantize(values, Affine{}));
  // It refuses one piece, once the sink has had the start of the reply.
  std::atomic<bool> begun = false;
  std::atomic<int> pieces = 0;
  server::Backend backend = Must(OpenBackend("cpu", SmallOptions().engine.backend));
  backend.drivers[0] = std::make_unique<HookedDriver>(std::move(backend.drivers[0]), "0", [&] {
    if (++pieces != 20) return absl::OkStatus();
    begun.wait(false);
    return absl::ResourceExhaustedError("once");
  });
  const TestServer flaky(std::move(backend), SmallOptions());
  MemorySource source({{"values", values.data}});
  Pieces sink;
  sink.on_write = [&] {
    begun = true;
    begun.notify_all();
  };
  Must(Must(Client::Create({flaky.address()})).Run(QuantizeOp{expected.info}, source, sink));
  EXPECT_TRUE(sink.kept.parts == expected.parts);
  EXPECT_EQ(sink.written, 576 << 10);
}

TEST(Payload, NoStripeCallsASinkThatHasFailed) {
  struct Full : Source, Sink {
    absl::Status Read(const Part& /*part*/, int64_t /*offset*/, MutableByteView /*out*/) override {
      return absl::OkStatus();
    }
    uint8_t* Receive(const Part& /*part*/, int64_t /*offset*/, int64_t /*bytes*/) override {
      EXPECT_FALSE(failed);
      return nullptr;
    }
    absl::Status Write(const Part& /*part*/, int64_t /*offset*/, ByteView /*bytes*/) override {
      EXPECT_FALSE(std::exchange(failed, true));
      return absl::DataLossError("the disk is full");
    }
    bool failed = false;
  } ends;
  const Operation operation = DequantizeOp{{Spec("affine"), {DType::kF16, {1, 64}}}};
  const Signature signature = format::Describe(operation);
  const CallOptions call;
  client::Payload payload(signature, ends, ends, call);
  client::Stretch values = payload.Whole({operation}).outputs[0];
  for (int stripe = 0; stripe < 2; ++stripe) {
    EXPECT_EQ(payload.Locate(values, false), nullptr);
    EXPECT_TRUE(
        Fails(payload.Deliver(values, absl::Cord("ab")), absl::StatusCode::kDataLoss, "disk"));
  }
}

}  // namespace
}  // namespace quantd::test
