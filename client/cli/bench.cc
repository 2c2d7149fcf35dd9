#include <absl/strings/str_format.h>

#include <algorithm>
#include <random>

#include "client/cli/commands.h"
#include "client/cli/report.h"
#include "client/cli/timing.h"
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

// `rate` words the calls that were made in a time.
absl::StatusOr<Row> Measure(Row row, const Load& load, const std::function<absl::Status(int)>& call,
                            const std::function<std::string(const Timing&)>& rate) {
  QUANTD_ASSIGN_OR_RETURN(const Timing timing, Time(load, call));
  row.insert(row.end(), {absl::StrCat(load.callers), rate(timing)});
  for (const int percent : {50, 90, 99}) {
    row.push_back(
        absl::StrFormat("%.3f ms", absl::ToDoubleMilliseconds(timing.Percentile(percent))));
  }
  return row;
}

absl::StatusOr<Row> MeasureBulk(const Server& server, const Operation& operation,
                                const std::map<std::string, ByteView>& sample, const Load& load) {
  const int64_t bytes = Bytes(Subject(operation).tensor);
  const auto call = [&](int /*caller*/) {
    RepeatingSource source(sample);
    DiscardingSink sink;
    return server.client.Run(operation, source, sink, server.Call()).status();
  };
  const bool quantize = std::holds_alternative<QuantizeOp>(operation);
  return Measure(
      {quantize ? "quantize" : "dequantize", FormatBytes(bytes)}, load, call,
      [&](const Timing& timing) { return FormatRate(bytes * timing.calls(), timing.elapsed); });
}

absl::Status MeasureMatmuls(const Server& server, const BenchArgs& args, const Tensor& sample,
                            QuantizedTensor quantized, std::vector<Row>& table) {
  QUANTD_ASSIGN_OR_RETURN(const Weights weights,
                          server.client.PutWeights(std::move(quantized), {}, server.Call()));
  const auto rate = [](const Timing& timing) {
    return absl::StrFormat("%.0f calls/s", timing.PerSecond());
  };
  for (const int64_t rows : args.rows) {
    const TensorInfo info{DType::kF16, {rows, kCols}};
    const ByteView data = ByteView(sample.data).first(Bytes(info));
    const TensorView x{info, data};
    const auto call = [&](int /*caller*/) {
      return server.client.Matmul(weights, x, {}, server.Call()).status();
    };
    for (const int callers : args.concurrency) {
      QUANTD_ASSIGN_OR_RETURN(table.emplace_back(),
                              Measure({"matmul", absl::StrCat("M=", rows)},
                                      {callers, 1, absl::Seconds(args.seconds)}, call, rate));
    }
  }
  return server.client.DropWeights(weights, server.Call()).status();
}

}  // namespace

absl::Status Bench(const Server& server, const BenchArgs& args) {
  const Tensor sample = Sample(args.scheme);
  QUANTD_ASSIGN_OR_RETURN(const QuantizedTensor quantized,
                          server.client.Quantize(sample, args.scheme, server.Call()));
  const std::map<std::string, ByteView> values = {{"values", sample.data}};
  const QuantizedView parts = quantized;

  std::vector<Row> table = {{"operation", "size", "callers", "throughput", "p50", "p90", "p99"}};
  for (const int64_t mib : args.sizes_mib) {
    const DType dtype = sample.info.dtype;
    const QuantizedInfo info{args.scheme, {dtype, {(mib << 20) / SizeOf(dtype) / kCols, kCols}}};
    for (const int callers : args.concurrency) {
      QUANTD_ASSIGN_OR_RETURN(table.emplace_back(), MeasureBulk(server, QuantizeOp{info}, values,
                                                                {callers, args.repeat}));
      QUANTD_ASSIGN_OR_RETURN(
          table.emplace_back(),
          MeasureBulk(server, DequantizeOp{info}, parts.parts, {callers, args.repeat}));
    }
  }
  if (args.seconds > 0 && Describe(MatmulOp{quantized.info, sample.info}).ok()) {
    QUANTD_RETURN_IF_ERROR(MeasureMatmuls(server, args, sample, quantized, table));
  }
  PrintTable("lrrrrrr", table);
  return absl::OkStatus();
}

}  // namespace quantd::cli
