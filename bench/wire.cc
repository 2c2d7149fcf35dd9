// Times the client against a server, from client memory to client memory, beside bare gRPC.
// service.py and offload_suite.py run it, and read its lines of NAME VALUE.
#include <deque>
#include <iostream>
#include <random>
#include <thread>

#include "bench/bare.h"
#include "client/cli/timing.h"
#include "common/process.h"
#include "quantd/client.h"

namespace quantd::bench {
namespace {

using cli::Timing;

constexpr int64_t kSide = 4096;
constexpr int kRepeats = 5;
constexpr absl::Duration kSpan = absl::Seconds(2);

template <class T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

void Print(const std::string& name, double value) {
  std::cout << name << ' ' << value << '\n' << std::flush;
}

void PrintLatency(const std::string& name, const Timing& timing) {
  Print(name + "_p50_us", absl::ToDoubleMicroseconds(timing.Percentile(50)));
  Print(name + "_p99_us", absl::ToDoubleMicroseconds(timing.Percentile(99)));
  Print(name + "_per_second", timing.PerSecond());
}

// The median, after one call that is not timed.
void PrintRate(const std::string& name, int64_t bytes,
               const std::function<absl::Status(int)>& call) {
  Must(cli::Time({}, call));
  const absl::Duration median = Must(cli::Time({1, kRepeats}, call)).Percentile(50);
  Print(name + "_gbps", static_cast<double>(bytes) / absl::ToDoubleNanoseconds(median));
}

Tensor Sample() {
  Tensor tensor{{DType::kF16, {kSide, kSide}}, std::vector<uint8_t>(2 * kSide * kSide)};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every run times the same data
  std::normal_distribution<float> normal(0, 0.02F);
  for (int64_t i = 0; i < kSide * kSide; ++i) {
    format::StoreAs(DType::kF16, tensor.data.data(), i, normal(random));
  }
  return tensor;
}

void RequireRepeats(ByteView all, ByteView sample) {
  for (; !all.empty(); all.remove_prefix(sample.size())) {
    if (all.first(sample.size()) != sample) throw std::runtime_error("the result is wrong");
  }
}

// Copies of a sample, their quantized parts and their restored values, in memory that it is given.
class Bulk {
 public:
  static int64_t BytesFor(int64_t copies) { return copies * kSide * kSide * 5; }

  Bulk(const Tensor& sample, int64_t copies, MutableByteView memory)
      : sample_(sample), info_{Affine{}, {DType::kF16, {copies * kSide, kSide}}} {
    const auto take = [&](int64_t bytes) {
      return std::exchange(memory, memory.subspan(bytes)).first(bytes);
    };
    for (int64_t i = 0; i < copies; ++i) {
      std::ranges::copy(sample.data, memory.begin() + i * std::ssize(sample.data));
    }
    values_ = take(Bytes(info_.tensor));
    restored_ = take(Bytes(info_.tensor));
    const Signature signature = Must(Describe(QuantizeOp{info_}));
    for (const Part& part : signature.outputs) parts_[part.name] = take(part.bytes());
  }

  ByteView values() const { return values_; }

  absl::Status Quantize(const Client& client) const {
    MemorySource source({{"values", values_}});
    MemorySink sink(parts_);
    return client.Run(QuantizeOp{info_}, source, sink).status();
  }

  void Measure(const std::string& name, const Client& client) const {
    PrintRate(name + "_quantize", std::ssize(values_), [&](int) { return Quantize(client); });
    PrintRate(name + "_dequantize", std::ssize(values_), [&](int) {
      MemorySource source({parts_.begin(), parts_.end()});
      MemorySink sink({{"values", restored_}});
      return client.Run(DequantizeOp{info_}, source, sink).status();
    });
    const QuantizedTensor expected = Must(client.Quantize(sample_, Affine{}, {.stripes = 1}));
    for (const auto& [part, bytes] : parts_) RequireRepeats(bytes, expected.parts.at(part));
    RequireRepeats(restored_, Must(client.Dequantize(expected, {.stripes = 1})).data);
  }

 private:
  const Tensor& sample_;
  QuantizedInfo info_;
  MutableByteView values_;
  MutableByteView restored_;
  std::map<std::string, MutableByteView> parts_;
};

using Channels = std::vector<std::shared_ptr<grpc::Channel>>;

Channels Connect(const std::string& address, int connections) {
  Channels channels(connections);
  for (auto& channel : channels) channel = BareChannel(address);
  return channels;
}

void MeasureSink(const Channels& channels, ByteView values) {
  const auto connections = static_cast<int>(channels.size());
  const auto send = [&](int i) {
    BareStream stream(channels[i], "/bare/Sink");
    const size_t share = values.size() / connections;
    stream.Send({values.data() + i * share, share});
    stream.Finish();
    return absl::OkStatus();
  };
  PrintRate("bare_sink", std::ssize(values),
            [&](int) { return cli::Time({connections}, send).status(); });
}

void MeasureEcho(const Channels& channels) {
  for (const int callers : {1, 64}) {
    std::deque<BareStream> streams;
    std::vector<std::vector<uint8_t>> rows(callers, std::vector<uint8_t>(2 * kSide));
    for (int i = 0; i < callers; ++i)
      streams.emplace_back(channels[i % channels.size()], "/bare/Echo");
    const auto echo = [&](int i) {
      streams[i].Echo(rows[i]);
      return absl::OkStatus();
    };
    PrintLatency(absl::StrCat("bare_echo_", callers), Must(cli::Time({callers, 1, kSpan}, echo)));
    for (BareStream& stream : streams) stream.Finish();
  }
}

void MeasureMatmul(const Client& client, const Tensor& sample, const Bulk& bulk) {
  std::vector<Weights> weights = {Must(client.PutWeights(sample, Affine{}))};
  const ByteView row(sample.data.data(), 2 * kSide);
  const TensorView x{{DType::kF16, {1, kSide}}, row};
  std::vector<std::vector<uint8_t>> ys(64, std::vector<uint8_t>(2 * kSide));
  std::atomic<int64_t> batched = 0;
  std::atomic<int64_t> server_ns = 0;
  const auto call = [&](int i) -> absl::Status {
    QUANTD_ASSIGN_OR_RETURN(const Summary summary, client.MatmulInto(weights[i % weights.size()], x,
                                                                     AsMutableBytes(ys[i])));
    batched += summary.batch_size;
    server_ns += absl::ToInt64Nanoseconds(summary.total);
    return absl::OkStatus();
  };
  const auto measure = [&](const std::string& name, int callers) {
    Must(cli::Time({callers, 10}, call));
    batched = server_ns = 0;
    const Timing timing = Must(cli::Time({callers, 1, kSpan}, call));
    PrintLatency(name, timing);
    Print(name + "_batch", static_cast<double>(batched) / static_cast<double>(timing.calls()));
    Print(name + "_server_us",
          static_cast<double>(server_ns) / static_cast<double>(timing.calls()) / 1e3);
  };
  measure("matmul_1", 1);
  measure("matmul_64", 64);
  // With an object each, as separate programs would have, only the server can join their calls.
  while (weights.size() < ys.size())
    weights.push_back(Must(client.PutWeights(weights[0].tensor())));
  measure("matmul_64_apart", 64);
  const std::jthread background([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) Must(cli::Time({}, [&](int) { return bulk.Quantize(client); }));
  });
  PrintLatency("matmul_beside_bulk", Must(cli::Time({1, 1, kSpan}, call)));
  RequireRepeats(ys[0], Must(client.Matmul(weights[0].tensor(), x)).data);
}

// One token through the feed-forward network of a layer of Llama-8B.
void MeasureBlock(const std::string& bare, const std::string& address) {
  constexpr int64_t kInner = 14336;
  const Client client = Must(Client::Create({.address = address}));
  const Tensor sample = Sample();
  std::vector<uint8_t> values(2 * kInner * kSide);
  for (size_t i = 0; i < values.size(); ++i) values[i] = sample.data[i % sample.data.size()];
  const auto up = Must(client.Quantize({{DType::kF16, {kInner, kSide}}, values}, Int4{}));
  const auto down = Must(client.Quantize({{DType::kF16, {kSide, kInner}}, values}, Int4{}));
  const ResidentBlock block = Must(client.PutBlock({{{up}, {up}, {down}}, {Activation::kSilu}}));
  const TensorView x{{DType::kF16, {1, kSide}}, {sample.data.data(), 2 * kSide}};
  MeasureEcho(Connect(bare, 4));
  for (const int callers : {1, 64}) {
    const auto call = [&](int /*caller*/) { return client.RunBlock(block, x).status(); };
    Must(cli::Time({callers, 10}, call));
    PrintLatency(absl::StrCat("block_", callers), Must(cli::Time({callers, 1, kSpan}, call)));
  }
}

void Measure(const std::vector<std::string>& arguments) {
  const int64_t copies = std::stoll(arguments.at(3)) / 32;
  const int connections = std::stoi(arguments.at(4));
  const Tensor sample = Sample();
  std::vector<uint8_t> memory(Bulk::BytesFor(copies));
  const Bulk bulk(sample, copies, AsMutableBytes(memory));
  const Client client =
      Must(Client::Create({.address = arguments.at(1), .connections = connections}));
  const Channels bare = Connect(arguments.at(0), connections);
  MeasureSink(bare, bulk.values());
  MeasureEcho(bare);
  bulk.Measure("tcp", client);
  MeasureMatmul(client, sample, bulk);
  if (arguments.at(2).empty()) return;

  const Client local =
      Must(Client::Create({.address = arguments.at(2), .connections = connections}));
  bulk.Measure("unix", local);
  const SharedBuffer shared = Must(local.AllocateShared(Bulk::BytesFor(copies)));
  Bulk(sample, copies, shared.bytes()).Measure("shared", local);
}

}  // namespace
}  // namespace quantd::bench

int main(int argc, char** argv) try {
  quantd::TuneProcess();
  if (argc == 1) quantd::bench::ServeBare();
  if (argc == 3) {
    quantd::bench::MeasureBlock(argv[1], argv[2]);
  } else if (argc == 6) {
    quantd::bench::Measure({argv + 1, argv + argc});
  } else {
    throw std::runtime_error("usage: quantd_wire [BARE TCP [UNIX MIB CONNECTIONS]]");
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "quantd_wire: " << error.what() << '\n';
  return 1;
}
