#include "client/convert/quantize.h"

#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include "common/status.h"

namespace quantd::convert {
namespace {

// Longer than any convention's state.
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
  if (keys.state.empty()) return absl::OkStatus();
  return writer.DeclareRagged(keys.state, {DType::kU8, {kMaxStateBytes}});
}

// A job's parts in the output file, to write and then to read back. Those that have no key are kept
// here.
class StoredParts : public Sink, public Source {
 public:
  StoredParts(SafetensorsWriter& writer, const Keys& keys) : writer_(writer), keys_(keys.parts) {}

  const LooseParts& loose() const { return loose_; }

  absl::Status Write(const Part& part, int64_t at, ByteView bytes) override {
    if (keys_.contains(part.name)) return writer_.Write(keys_.at(part.name), at, bytes);
    std::ranges::copy(bytes, std::back_inserter(loose_[part.name]));
    return absl::OkStatus();
  }

  absl::Status Read(const Part& part, int64_t at, MutableByteView out) override {
    if (keys_.contains(part.name)) return writer_.Read(keys_.at(part.name), at, out);
    std::copy_n(loose_.at(part.name).begin() + at, out.size(), out.begin());
    return absl::OkStatus();
  }

 private:
  SafetensorsWriter& writer_;
  const std::map<std::string, std::string>& keys_;
  LooseParts loose_;
};

absl::Status RunJob(const Server& server, const Job& job, bool with_error,
                    SafetensorsWriter& writer, Tracker& tracker, QuantizedLayer& outcome) {
  std::vector<uint8_t> room;
  const TensorView values = job.Values(room);
  const Keys keys = KeysFor(job.name, job.op.info);
  MemorySource source({{"values", values.data}});
  StoredParts parts(writer, keys);
  const int64_t work = with_error ? outcome.bytes / 2 : outcome.bytes;
  const absl::Time start = absl::Now();
  QUANTD_ASSIGN_OR_RETURN(
      const Summary summary,
      server.client.Run(job.op, source, parts, tracker.Track(server.Call(), job.name, work)));
  outcome.time = absl::Now() - start;
  outcome.bytes = 0;
  for (const auto& [part, bytes] : summary.part_bytes) {
    outcome.bytes += bytes;
    if (part == "outlier_cols") outcome.outlier_cols = bytes / 8;
  }
  for (const auto& [key, tensor] : keys.constants) {
    QUANTD_RETURN_IF_ERROR(writer.Write(key, 0, tensor.data));
  }
  if (!keys.state.empty()) {
    const std::string state = ConventionFor(job.op.info.scheme).State(job.op.info, parts.loose());
    QUANTD_RETURN_IF_ERROR(writer.Write(keys.state, 0, AsBytes(state)));
  }
  if (with_error) {
    ErrorMeter meter(values);
    const CallOptions call = tracker.Track(server.Call(), job.name, work);
    QUANTD_RETURN_IF_ERROR(
        server.client.Run(DequantizeOp{job.op.info}, parts, meter, call).status());
    outcome.error = meter.error();
  }
  Forget(job.stored.data);
  return absl::OkStatus();
}

// All but the quantized tensors.
absl::StatusOr<Output> StartOutput(const Model& model, const Selection& selection,
                                   const Scheme& scheme) {
  Output output{.metadata = model.file.metadata};
  std::set<std::string> modules(HeadNames().begin(), HeadNames().end());
  for (const Passed& left : selection.left) {
    output.entries.push_back(Entry::Copy(model, left.name, left.name));
    if (model.file.Find(left.name)->shape.size() == 2 && absl::EndsWith(left.name, ".weight")) {
      modules.emplace(absl::StripSuffix(left.name, ".weight"));
    }
  }
  QUANTD_ASSIGN_OR_RETURN(output.record, ReadRecord(model.file));
  if (model.config) {
    const DType dtype = model.config->dtype.value_or(selection.jobs[0].stored.info.dtype);
    Json config = Json::parse(model.config->text);
    ConventionFor(scheme).WriteConfig({model.config->architecture, scheme, dtype, modules}, config);
    output.config = config.dump(2) + "\n";
    output.metadata["format"] = ConventionFor(scheme).Framework();
  }
  return output;
}

}  // namespace

absl::StatusOr<QuantizeReport> Quantize(const Server& server, const QuantizeArgs& args,
                                        Observer& observer) {
  QUANTD_ASSIGN_OR_RETURN(const Model model, Model::Open(args.in));
  if (model.config) QUANTD_RETURN_IF_ERROR(ConventionFor(args.scheme).CheckExportable(args.scheme));
  QUANTD_ASSIGN_OR_RETURN(const Selection selection, Select(model, args.scheme, args.filters));
  observer.Leaves(selection.left);
  if (selection.jobs.empty()) {
    return Invalid("no tensor of ", args.in, " can be quantized as ",
                   std::string(Name(args.scheme)));
  }

  QUANTD_ASSIGN_OR_RETURN(Output output, StartOutput(model, selection, args.scheme));
  QuantizeReport report{std::vector<QuantizedLayer>(selection.jobs.size())};
  for (size_t i = 0; i < report.layers.size(); ++i) {
    const Job& job = selection.jobs[i];
    report.layers[i] = {job.name, job.stored.info, job.transpose, job.QuantizedBytes()};
    // With the type that it had, which is the one to restore.
    const QuantizedInfo info{job.op.info.scheme, {job.stored.info.dtype, job.op.info.tensor.shape}};
    output.entries.push_back({job.name, model.shard_of.at(job.key), job.QuantizedBytes(), info,
                              [&job](SafetensorsWriter& writer) { return Declare(job, writer); },
                              [&, i](SafetensorsWriter& writer, Tracker& tracker) {
                                return RunJob(server, selection.jobs[i], !args.skip_error, writer,
                                              tracker, report.layers[i]);
                              }});
  }
  const absl::Time start = absl::Now();
  QUANTD_ASSIGN_OR_RETURN(report.written, Write(model, output, args.output, observer));
  report.time = absl::Now() - start;
  return report;
}

}  // namespace quantd::convert
