#include <absl/strings/match.h>
#include <absl/strings/str_format.h>

#include <iostream>

#include "client/cli/commands.h"
#include "client/cli/error_meter.h"
#include "client/cli/loaders.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

// Longer than any quant_state.
constexpr int64_t kMaxStateBytes = 1024;

absl::Status Declare(const Job& job, SafetensorsWriter& writer) {
  const Keys keys = KeysFor(job.name, job.op.info);
  for (const Part& part : job.signature.outputs) {
    const auto key = keys.parts.find(part.name);
    if (key == keys.parts.end()) continue;
    QUANTD_RETURN_IF_ERROR(part.ragged
                               ? writer.DeclareRagged(key->second, part.tensor)
                               : writer.Declare(key->second, StoredTensor::Of(part.tensor)));
  }
  for (const auto& [key, tensor] : keys.constants) {
    QUANTD_RETURN_IF_ERROR(writer.Declare(key, StoredTensor::Of(tensor.info)));
  }
  if (keys.quant_state.empty()) return absl::OkStatus();
  return writer.DeclareRagged(keys.quant_state, {DType::kU8, {kMaxStateBytes}});
}

// A job's parts in the output file, to write and then to read back. The one part that can lack a
// key, `offset`, is kept here.
class StoredParts : public Sink, public Source {
 public:
  StoredParts(SafetensorsWriter& writer, const Keys& keys) : writer_(writer), keys_(keys.parts) {}

  std::optional<float> offset() const {
    return offset_.empty() ? std::nullopt
                           : std::optional(format::LoadAligned<float>(offset_.data()));
  }

  absl::Status Write(const Part& part, int64_t at, ByteView bytes) override {
    if (keys_.contains(part.name)) return writer_.Write(keys_.at(part.name), at, bytes);
    offset_.insert(offset_.end(), bytes.begin(), bytes.end());
    return absl::OkStatus();
  }

  absl::Status Read(const Part& part, int64_t at, MutableByteView out) override {
    if (keys_.contains(part.name)) return writer_.Read(keys_.at(part.name), at, out);
    std::copy_n(offset_.begin() + at, out.size(), out.begin());
    return absl::OkStatus();
  }

 private:
  SafetensorsWriter& writer_;
  const std::map<std::string, std::string>& keys_;
  std::vector<uint8_t> offset_;
};

struct Outcome {
  int64_t elements = 0;
  int64_t before = 0;
  int64_t after = 0;
  int64_t outlier_cols = 0;
  std::optional<Error> error = {};
  // Empty unless it was done in this run.
  std::optional<absl::Duration> time = {};

  Row ToRow(const std::string& name, const std::string& shape) const {
    const auto figure = [](double x) { return absl::StrFormat("%.3g", x); };
    return {name,
            shape,
            FormatBytes(before),
            FormatBytes(after),
            absl::StrFormat("%.2f", BitsEach(after, elements)),
            error ? figure(error->relative()) : "-",
            error ? figure(error->largest) : "-",
            time ? FormatRate(before, *time) : "-",
            outlier_cols > 0 ? absl::StrCat(outlier_cols, " outlier columns are zero") : ""};
  }
};

absl::Status RunJob(const Server& server, const Job& job, bool with_error,
                    SafetensorsWriter& writer, ProgressBar& bar, Outcome& outcome) {
  std::vector<uint8_t> room;
  const TensorView values = job.Values(room);
  const Keys keys = KeysFor(job.name, job.op.info);
  MemorySource source({{"values", values.data}});
  StoredParts parts(writer, keys);
  const int64_t work = with_error ? outcome.after / 2 : outcome.after;
  const absl::Time start = absl::Now();
  QUANTD_ASSIGN_OR_RETURN(
      const Summary summary,
      server.client.Run(job.op, source, parts, bar.Track(server.Call(), job.name, work)));
  outcome.time = absl::Now() - start;
  outcome.after = 0;
  for (const auto& [part, bytes] : summary.part_bytes) {
    outcome.after += bytes;
    if (part == "outlier_cols") outcome.outlier_cols = bytes / 8;
  }
  for (const auto& [key, tensor] : keys.constants) {
    QUANTD_RETURN_IF_ERROR(writer.Write(key, 0, tensor.data));
  }
  if (!keys.quant_state.empty()) {
    const std::string state = QuantState(job.op.info, parts.offset());
    QUANTD_RETURN_IF_ERROR(writer.Write(keys.quant_state, 0, AsBytes(state)));
  }
  if (with_error) {
    ErrorMeter meter(values);
    const CallOptions call = bar.Track(server.Call(), job.name, work);
    QUANTD_RETURN_IF_ERROR(
        server.client.Run(DequantizeOp{job.op.info}, parts, meter, call).status());
    outcome.error = meter.error();
  }
  Forget(job.stored.data);
  return absl::OkStatus();
}

void PrintOutcomes(const std::vector<Job>& jobs, const std::vector<Outcome>& outcomes,
                   absl::Duration time) {
  std::vector<Row> table = {
      {"tensor", "shape", "before", "after", "bits", "rel. error", "max error", "throughput"}};
  Outcome total{.error = Error(), .time = time};
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Outcome& outcome = outcomes[i];
    table.push_back(outcome.ToRow(jobs[i].name, FormatTensor(jobs[i].stored.info)));
    if (jobs[i].transpose) table.back().back() = "transposed";
    total.elements += outcome.elements;
    total.before += outcome.before;
    total.after += outcome.after;
    if (!outcome.time) total.time.reset();
    if (outcome.error && total.error) {
      total.error->Add(*outcome.error);
    } else {
      total.error.reset();
    }
  }
  table.push_back(total.ToRow("total", absl::StrCat(jobs.size(), " quantized")));
  PrintTable("llrrrrrrl", table);
}

// All but the quantized tensors.
absl::StatusOr<Output> StartOutput(const Model& model, const Selection& selection,
                                   const Scheme& scheme) {
  Output output{.metadata = model.file.metadata};
  std::vector<std::string> matrices;
  for (const Row& left : selection.left) {
    output.entries.push_back(Entry::Copy(model, left[0], left[0]));
    if (model.file.Find(left[0])->shape.size() == 2 && absl::EndsWith(left[0], ".weight")) {
      matrices.push_back(left[0]);
    }
  }
  QUANTD_ASSIGN_OR_RETURN(output.record, ReadRecord(model.file));
  if (model.config) {
    output.config =
        QuantizedConfig(*model.config, scheme, selection.jobs[0].stored.info.dtype, matrices);
    output.metadata["format"] = LoaderFor(scheme) == Loader::kMlx ? "mlx" : "pt";
  }
  return output;
}

}  // namespace

absl::Status Quantize(const Server& server, const QuantizeArgs& args) {
  QUANTD_ASSIGN_OR_RETURN(const Model model, Model::Open(args.in));
  if (model.config) QUANTD_RETURN_IF_ERROR(CheckExportable(args.scheme));
  QUANTD_ASSIGN_OR_RETURN(const Selection selection, Select(model, args.scheme, args.filters));
  PrintList({"left as it is", "why"}, selection.left);
  if (selection.jobs.empty()) {
    return Invalid("no tensor of ", args.in, " can be quantized as ",
                   std::string(Name(args.scheme)));
  }

  QUANTD_ASSIGN_OR_RETURN(Output output, StartOutput(model, selection, args.scheme));
  std::vector<Outcome> outcomes(selection.jobs.size());
  for (size_t i = 0; i < outcomes.size(); ++i) {
    const Job& job = selection.jobs[i];
    outcomes[i] = {Elements(job.stored.info.shape), Bytes(job.stored.info), job.QuantizedBytes()};
    // With the type that it had, which is the one to restore.
    const QuantizedInfo info{job.op.info.scheme, {job.stored.info.dtype, job.op.info.tensor.shape}};
    output.entries.push_back({job.name, model.shard_of.at(job.key), job.QuantizedBytes(), info,
                              [&job](SafetensorsWriter& writer) { return Declare(job, writer); },
                              [&, i](SafetensorsWriter& writer, ProgressBar& bar) {
                                return RunJob(server, selection.jobs[i], !args.skip_error, writer,
                                              bar, outcomes[i]);
                              }});
  }
  const absl::Time start = absl::Now();
  QUANTD_ASSIGN_OR_RETURN(const std::string closing, Write(model, output, args.output));
  PrintOutcomes(selection.jobs, outcomes, absl::Now() - start);
  std::cout << closing;
  return absl::OkStatus();
}

}  // namespace quantd::cli
