// Parts that stay on a real GPU, with the server in a process of its own.
#include <absl/time/clock.h>

#include <deque>
#include <thread>

#include "tests/cuda/device_buffer.h"
#include "tests/support/process.h"

namespace quantd::test {
namespace {

class DeviceMemoryTest : public testing::Test {
 protected:
  using Parts = std::map<std::string, std::vector<uint8_t>>;
  static constexpr uint8_t kCanary = 0xa5;

  void SetUp() override {
    if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess) {
      NoGpu(absl::NotFoundError("there is no GPU"));
      return;
    }
    Start();
  }

  void Start() {
    server_ = nullptr;
    server_ = std::make_unique<ServerProcess>(std::vector<std::string>{
        "--backend=cuda", "--unix_socket=" + socket_, "--share_device_memory"});
  }

  static void Copy(MutableByteView to, ByteView from) {
    MustCuda(cudaMemcpy(to.data(), from.data(), from.size(), cudaMemcpyDefault));
  }
  static std::vector<uint8_t> Fetch(ByteView on_gpu) {
    std::vector<uint8_t> bytes(on_gpu.size());
    Copy(AsMutableBytes(bytes), on_gpu);
    return bytes;
  }

  // Runs an operation with each part `skew` bytes past a multiple of 256 in one allocation, and
  // checks that nothing but its outputs has changed there.
  static Parts Run(const Client& client, const Operation& operation,
                   std::map<std::string, ByteView> inputs, size_t skew = 0) {
    const Signature signature = Must(Describe(operation));
    std::vector<uint8_t> image;
    std::map<std::string, size_t> offsets;
    for (const auto* parts : {&signature.inputs, &signature.outputs}) {
      for (const Part& part : *parts) {
        const size_t at = offsets[part.name] = (image.size() / 256 + 1) * 256 + skew;
        image.resize(at + part.bytes(), kCanary);
        if (parts == &signature.inputs) std::ranges::copy(inputs.at(part.name), &image[at]);
      }
    }
    image.resize(image.size() + 512, kCanary);
    const DeviceBuffer buffer(image.size());
    Copy(buffer.bytes(), image);
    const auto place = [&](const Part& part) {
      return buffer.bytes().subspan(offsets.at(part.name), part.bytes());
    };
    std::map<std::string, MutableByteView> outputs;
    for (const Part& part : signature.inputs) inputs[part.name] = place(part);
    for (const Part& part : signature.outputs) outputs[part.name] = place(part);
    MemorySource source(inputs);
    MemorySink sink(outputs);
    Parts result;
    for (const auto& [name, bytes] :
         Must(client.Run(operation, source, sink, OnStream())).part_bytes) {
      result[name] = Fetch(outputs.at(name).first(bytes));
      std::ranges::copy(result[name], &image[offsets.at(name)]);
    }
    EXPECT_TRUE(SameBytes(Fetch(buffer.bytes()), image));
    return result;
  }

  const std::string socket_ = NewSocketPath();
  const Client local_ =
      Must(Client::Create({.address = "unix:" + socket_, .retry_timeout = absl::Minutes(1)}));
  std::unique_ptr<ServerProcess> server_;
  Random random_{14};
};

TEST_F(DeviceMemoryTest, EveryFormatGivesTheSameBytesAtAnyAlignmentAndOverTcp) {
  const Client remote = Must(Client::Create({server_->address()}));
  for (const DType dtype : kFloatTypes) {
    const Tensor values = Gaussian(dtype, {dtype == DType::kF16 ? 2501 : 37, 1152}, random_);
    for (const std::string& spec : FloatSpecs()) {
      const QuantizedTensor expected = Must(Reference().Quantize(values, Spec(spec)));
      const Tensor restored = Must(Reference().Dequantize(expected));
      const QuantizedView view = expected;
      for (const auto& [client, skew] : {std::pair(&local_, 0), {&local_, 3}, {&remote, 0}}) {
        SCOPED_TRACE(absl::StrCat(spec, ", skew ", skew));
        const QuantizedTensor got{
            view.info, Run(*client, QuantizeOp{view.info}, {{"values", values.data}}, skew)};
        EXPECT_TRUE(SameParts(got, expected));
        EXPECT_TRUE(SameBytes(Run(*client, DequantizeOp{view.info}, view.parts, skew).at("values"),
                              restored.data));
      }
    }
  }
}

TEST_F(DeviceMemoryTest, FlatFormatsOfAnyLengthStayWithinTheirParts) {
  for (const int64_t length : {1, 63, 257, 4099, 70001}) {
    const Tensor values = Gaussian(DType::kF16, {length}, random_);
    for (const char* spec : {"nf4", "nf4:nested=true", "blockwise8", "fp4"}) {
      const QuantizedTensor expected = Must(Reference().Quantize(values, Spec(spec)));
      const QuantizedView view = expected;
      EXPECT_EQ(Run(local_, QuantizeOp{view.info}, {{"values", values.data}}), expected.parts);
      EXPECT_EQ(Run(local_, DequantizeOp{view.info}, view.parts).at("values"),
                Must(Reference().Dequantize(expected)).data);
    }
  }
}

TEST_F(DeviceMemoryTest, MatmulsGiveTheSameBytes) {
  for (const char* spec : {"gptq:group=32,g_idx=true", "affine", "nf4", "int8"}) {
    const QuantizedTensor weights =
        RandomQuantized({Spec(spec), {DType::kF16, {384, 1024}}}, random_);
    const Weights resident = Must(local_.PutWeights(weights));
    for (const int64_t rows : {1, 33, 3000}) {
      SCOPED_TRACE(absl::StrCat(spec, ", ", rows, " rows"));
      const Tensor x = Gaussian(DType::kF16, {rows, 1024}, random_);
      std::map<std::string, ByteView> inputs = QuantizedView(weights).parts;
      inputs["x"] = x.data;
      EXPECT_TRUE(SameBytes(Run(local_, MatmulOp{weights.info, x.info}, inputs).at("y"),
                            Must(local_.Matmul(weights, x)).data));
      const Tensor y = Must(local_.Matmul(resident, x));
      const DeviceBuffer in(x.data.size());
      const DeviceBuffer out(y.data.size());
      Copy(in.bytes(), x.data);
      Must(local_.MatmulInto(resident, {x.info, in.bytes()}, out.bytes(), {}, OnStream()));
      EXPECT_TRUE(SameBytes(Fetch(out.bytes()), y.data));
    }
  }
}

TEST_F(DeviceMemoryTest, WeightsArePutFromTheGpuAndBadValuesAreNamed) {
  Tensor values = Gaussian(DType::kF32, {256, 1024}, random_);
  const DeviceBuffer buffer(values.data.size());
  const TensorView on_gpu{values.info, buffer.bytes()};
  Copy(buffer.bytes(), values.data);
  const Weights weights = Must(local_.PutWeights(on_gpu, Affine{}, {}, OnStream()));
  EXPECT_EQ(server_->Total("quantd_shared_allocations"), 1);
  EXPECT_TRUE(SameParts(weights.tensor(), Must(Reference().Quantize(values, Affine{}))));
  EXPECT_EQ(weights.handle(), Must(local_.PutWeights(values, Affine{})).handle());
  format::StoreAs(DType::kF32, values.data.data(), 200 * 1024 + 5, NAN);
  Copy(buffer.bytes(), values.data);
  EXPECT_TRUE(IsInvalid(local_.Quantize(on_gpu, Nf4{}, OnStream()), "values[200, 5]"));
}

TEST_F(DeviceMemoryTest, WorkFollowsTheCallersStream) {
  const Tensor values = Gaussian(DType::kF16, {256, 1024}, random_);
  const DeviceBuffer ready(values.data.size());
  const DeviceBuffer late(values.data.size());
  Copy(ready.bytes(), values.data);
  cudaStream_t stream = nullptr;
  MustCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  for (const Client& client : {local_, Must(Client::Create({server_->address()}))}) {
    MustCuda(cudaMemsetAsync(late.bytes().data(), 0, values.data.size(), stream));
    MustCuda(cudaLaunchHostFunc(
        stream, [](void*) { absl::SleepFor(absl::Milliseconds(300)); }, nullptr));
    MustCuda(cudaMemcpyAsync(late.bytes().data(), ready.bytes().data(), values.data.size(),
                             cudaMemcpyDefault, stream));
    EXPECT_TRUE(
        SameParts(Must(client.Quantize({values.info, late.bytes()}, Nf4{}, OnStream(stream))),
                  Must(Reference().Quantize(values, Nf4{}))));
  }
  MustCuda(cudaStreamDestroy(stream));
}

TEST_F(DeviceMemoryTest, AnAddressThatIsFreedAndAllocatedAgainIsMappedAgain) {
  for (int turn = 0; turn < 8; ++turn) {
    const Tensor values = Gaussian(DType::kF16, {2048, 1024}, random_);
    EXPECT_EQ(Run(local_, QuantizeOp{{Nf4{}, values.info}}, {{"values", values.data}}),
              Must(Reference().Quantize(values, Nf4{})).parts);
  }
  EXPECT_TRUE(Eventually([&] { return server_->Total("quantd_shared_allocations") == 0; }));
}

TEST_F(DeviceMemoryTest, AnAllocationOverTwoFreedOnesIsShared) {
  const DeviceBuffer neighbour(100);
  for (int round = 0; round < 20; ++round) {
    for (const size_t count : {2, 1}) {
      std::deque<DeviceBuffer> buffers;
      while (buffers.size() < count) {
        const DeviceBuffer& buffer = buffers.emplace_back(8192 / count);
        EXPECT_EQ(local_.ShareDeviceMemory(buffer.bytes().data()), absl::OkStatus());
      }
    }
  }
}

TEST_F(DeviceMemoryTest, CallsGoOnWhileTheServerIsKilledAndStartedAgain) {
  const Tensor values = Gaussian(DType::kF16, {2048, 1024}, random_);
  const QuantizedTensor expected = Must(Reference().Quantize(values, Nf4{}));
  const DeviceBuffer buffer(values.data.size());
  Copy(buffer.bytes(), values.data);
  const std::jthread caller([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const auto got = local_.Quantize({values.info, buffer.bytes()}, Nf4{}, OnStream());
      ASSERT_TRUE(got.ok()) << got.status();
      ASSERT_TRUE(SameParts(*got, expected));
    }
  });
  for (int life = 0; life < 3; ++life) {
    if (life > 0) Start();
    EXPECT_TRUE(Eventually([&] { return server_->Total("quantd_operations_total") > 20; }));
    EXPECT_EQ(server_->Total("quantd_shared_allocations"), 1);
  }
}

}  // namespace
}  // namespace quantd::test
