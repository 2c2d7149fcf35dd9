#include "client/convert/measure.h"

#include <cstring>

#include "common/status.h"

namespace quantd::convert {
namespace {

// Compares a dequantized tensor with the original as it streams by.
class ErrorMeter : public Sink {
 public:
  explicit ErrorMeter(TensorView original) : original_(std::move(original)) {}

  const Error& error() const { return error_; }

  absl::Status Write(const Part& /*part*/, int64_t offset, ByteView bytes) override {
    const ByteView original = original_.data.subspan(offset, bytes.size());
    if (IsFloat(original_.info.dtype)) {
      format::VisitFloat(original_.info.dtype,
                         [&]<class T>(T /*tag*/) { Compare<T>(bytes, original); });
    } else {
      Compare<uint8_t>(bytes, original);
    }
    return absl::OkStatus();
  }

 private:
  // A file's tensors can lie at any address.
  template <class T>
  static double ValueAt(const uint8_t* address) {
    T value;
    std::memcpy(&value, address, sizeof(T));
    if constexpr (std::is_integral_v<T>) {
      return value;
    } else {
      return format::Widen(value);
    }
  }

  template <class T>
  void Compare(ByteView restored, ByteView original) {
    Error piece;
    for (size_t at = 0; at < restored.size(); at += sizeof(T)) {
      const double value = ValueAt<T>(&original[at]);
      const double difference = std::abs(ValueAt<T>(&restored[at]) - value);
      piece.Add({difference * difference, value * value, difference});
    }
    error_.Add(piece);
  }

  TensorView original_;
  Error error_;
};

// Keeps the part "error", and passes the others on.
class ErrorSplitter : public Sink {
 public:
  explicit ErrorSplitter(Sink& parts) : parts_(parts) {}

  absl::Status Open(const Part& part) override {
    if (part.name != "error") return parts_.Open(part);
    errors_.resize(Elements(part.tensor.shape));
    return absl::OkStatus();
  }
  absl::Status Write(const Part& part, int64_t offset, ByteView bytes) override {
    if (part.name != "error") return parts_.Write(part, offset, bytes);
    std::ranges::copy(bytes, AsMutableBytes(errors_).begin() + offset);
    return absl::OkStatus();
  }

  // `stretch` is how many values each entry covers.
  Error Total(int64_t stretch) const {
    Error total;
    const auto squares = [&](double root_mean) {
      return root_mean * root_mean * static_cast<double>(stretch);
    };
    for (size_t i = 0; i < errors_.size(); i += 3)
      total.Add({squares(errors_[i]), squares(errors_[i + 1]), errors_[i + 2]});
    return total;
  }

 private:
  Sink& parts_;
  std::vector<float> errors_;
};

// It has the error only if the server has measured that.
absl::StatusOr<Quantized> OnServer(const Server& server, const Job& job, ByteView values,
                                   bool measure, PartStore& parts, Tracker& tracker) {
  const TensorInfo& tensor = job.op.info.tensor;
  QuantizeOp op = job.op;
  op.measure = measure && IsFloat(tensor.dtype) && *server.measures;
  MemorySource source({{"values", values}, {"importance", job.importance}});
  ErrorSplitter sink(parts);
  const absl::Time start = absl::Now();
  const auto run = [&] {
    return server.client.Run(op, source, sink,
                             tracker.Track(server.Call(), job.name, job.quantized_bytes));
  };
  absl::StatusOr<Summary> summary = run();
  if (op.measure && absl::IsUnimplemented(summary.status())) {
    *server.measures = op.measure = false;
    summary = run();
  }
  QUANTD_RETURN_IF_ERROR(summary.status());
  Quantized result{.time = absl::Now() - start};
  for (const auto& [part, bytes] : summary->part_bytes) {
    if (part != "error") result.bytes += bytes;
    if (part == "outlier_cols") result.outlier_cols = bytes / 8;
  }
  if (op.measure) {
    QUANTD_ASSIGN_OR_RETURN(const Signature signature, Describe(op));
    result.error = sink.Total(signature.inputs[0].unit_bytes / SizeOf(tensor.dtype));
  }
  return result;
}

}  // namespace

absl::StatusOr<Quantized> RunJob(const Server& server, const Job& job, bool measure,
                                 PartStore& parts, Tracker& tracker,
                                 const Calibration* calibration) {
  QUANTD_ASSIGN_OR_RETURN(const Loaded values,
                          job.values.Load([&](int64_t /*bytes*/) { return server.Call(); }));
  const absl::Time start = absl::Now();
  std::optional<int64_t> copied;
  if (calibration != nullptr) {
    QUANTD_ASSIGN_OR_RETURN(copied, calibration->CopyParts(job.op.info, values.bytes, parts));
  }
  Quantized result{.bytes = copied.value_or(0), .time = absl::Now() - start, .calibrated = true};
  if (!copied) {
    QUANTD_ASSIGN_OR_RETURN(result, OnServer(server, job, values.bytes, measure, parts, tracker));
  }
  if (measure && !result.error) {
    ErrorMeter meter({job.op.info.tensor, values.bytes});
    QUANTD_RETURN_IF_ERROR(
        server.client.Run(DequantizeOp{job.op.info}, parts, meter, server.Call()).status());
    result.error = meter.error();
  }
  return result;
}

}  // namespace quantd::convert
