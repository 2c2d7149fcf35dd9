#include <absl/strings/str_format.h>

#include <algorithm>
#include <future>
#include <random>

#include "client/cli/commands.h"
#include "client/cli/report.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

constexpr int64_t kCols = 4096;
// The rows of the sample: a whole number of every format's units.
constexpr int64_t kSampleRows = 4096;

// Repeats a sample's parts for as long as asked, so that no size needs memory.
class RepeatingSource : public Source {
 public:
  explicit RepeatingSource(const std::map<std::string, ByteView>& parts) : parts_(parts) {}

  const uint8_t* Lend(const Part& part, int64_t offset, int64_t bytes) override {
    const ByteView sample = parts_.at(part.name);
    const int64_t start = offset % std::ssize(sample);
    return start + bytes <= std::ssize(sample) ? sample.data() + start : nullptr;
  }

  absl::Status Read(const Part& part, int64_t offset, MutableByteView out) override {
    const ByteView sample = parts_.at(part.name);
    while (!out.empty()) {
      const ByteView piece = sample.subspan(offset % sample.size(), out.size());
      std::copy(piece.begin(), piece.end(), out.begin());
      out.remove_prefix(piece.size());
      offset += std::ssize(piece);
    }
    return absl::OkStatus();
  }

 private:
  const std::map<std::string, ByteView>& parts_;
};

class DiscardingSink : public Sink {
 public:
  absl::Status Write(const Part& /*part*/, int64_t /*offset*/, ByteView /*bytes*/) override {
    return absl::OkStatus();
  }
};

Tensor Sample(const Scheme& scheme) {
  const bool nibbles = std::holds_alternative<Uint4>(scheme);
  Tensor tensor{{nibbles ? DType::kU8 : DType::kF16, {kSampleRows, kCols}}, {}};
  tensor.data.resize(Bytes(tensor.info));
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every run times the same data
  std::normal_distribution<float> normal(0, 0.02F);
  for (int64_t i = 0; i < kSampleRows * kCols; ++i) {
    if (nibbles) {
      tensor.data[i] = random() % 16;
    } else {
      format::StoreAs(DType::kF16, tensor.data.data(), i, normal(random));
    }
  }
  return tensor;
}

using Latencies = std::vector<absl::Duration>;

absl::StatusOr<Row> Measure(const Server& server, const Operation& operation,
                            const std::map<std::string, ByteView>& sample, int callers,
                            int repeat) {
  const auto caller = [&]() -> absl::StatusOr<Latencies> {
    Latencies latencies;
    RepeatingSource source(sample);
    DiscardingSink sink;
    for (int i = 0; i < repeat; ++i) {
      const absl::Time start = absl::Now();
      QUANTD_RETURN_IF_ERROR(server.client.Run(operation, source, sink, server.Call()).status());
      latencies.push_back(absl::Now() - start);
    }
    return latencies;
  };
  const absl::Time start = absl::Now();
  std::vector<std::future<absl::StatusOr<Latencies>>> running(callers);
  for (auto& result : running) result = std::async(std::launch::async, caller);
  Latencies all;
  for (auto& result : running) {
    QUANTD_ASSIGN_OR_RETURN(const Latencies latencies, result.get());
    all.insert(all.end(), latencies.begin(), latencies.end());
  }
  const absl::Duration elapsed = absl::Now() - start;
  std::sort(all.begin(), all.end());
  const auto percentile = [&](int64_t percent) {
    const absl::Duration latency = all[format::CeilDiv(std::ssize(all) * percent, 100) - 1];
    return absl::StrFormat("%.2f ms", absl::ToDoubleMilliseconds(latency));
  };
  const int64_t bytes = Bytes(Subject(operation).tensor);
  return Row{std::holds_alternative<QuantizeOp>(operation) ? "quantize" : "dequantize",
             FormatBytes(bytes),
             absl::StrCat(callers),
             FormatRate(bytes * std::ssize(all), elapsed),
             percentile(50),
             percentile(99)};
}

}  // namespace

absl::Status Bench(const Server& server, const BenchArgs& args) {
  const Tensor sample = Sample(args.scheme);
  QUANTD_ASSIGN_OR_RETURN(const QuantizedTensor quantized,
                          server.client.Quantize(sample, args.scheme, server.Call()));
  const std::map<std::string, ByteView> values = {{"values", sample.data}};
  const QuantizedView parts = quantized;

  std::vector<Row> table = {{"operation", "size", "callers", "throughput", "p50", "p99"}};
  for (const int64_t mib : args.sizes_mib) {
    const DType dtype = sample.info.dtype;
    const QuantizedInfo info{args.scheme, {dtype, {(mib << 20) / SizeOf(dtype) / kCols, kCols}}};
    for (const int callers : args.concurrency) {
      QUANTD_ASSIGN_OR_RETURN(table.emplace_back(),
                              Measure(server, QuantizeOp{info}, values, callers, args.repeat));
      QUANTD_ASSIGN_OR_RETURN(table.emplace_back(), Measure(server, DequantizeOp{info}, parts.parts,
                                                            callers, args.repeat));
    }
  }
  PrintTable("lrrrrr", table);
  return absl::OkStatus();
}

}  // namespace quantd::cli
