#include "client/convert/quantize.h"

#include "client/convert/global_scales.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

// Longer than any convention's state.
constexpr int64_t kMaxStateBytes = 1024;

absl::Status Declare(const Job& job, SafetensorsWriter& writer) {
  const Keys keys = KeysFor(job.name, job.op.info);
  QUANTD_ASSIGN_OR_RETURN(const Signature signature, Describe(job.op));
  for (const Part& part : signature.outputs) {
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
class StoredParts : public PartStore {
 public:
  StoredParts(SafetensorsWriter& writer, const Keys& keys) : writer_(writer), keys_(keys.parts) {}

  const LooseParts& loose() const { return loose_; }

  absl::Status Write(const Part& part, int64_t at, ByteView bytes) override {
    if (keys_.contains(part.name)) return writer_.Write(keys_.at(part.name), at, bytes);
    loose_[part.name].resize(part.bytes());
    std::ranges::copy(bytes, loose_[part.name].begin() + at);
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

absl::Status WriteJob(const Server& server, const Job& job, bool measure,
                      const Calibration* calibration, SafetensorsWriter& writer, Tracker& tracker,
                      QuantizedLayer& layer) {
  const Keys keys = KeysFor(job.name, job.op.info);
  StoredParts parts(writer, keys);
  QUANTD_ASSIGN_OR_RETURN(const Quantized done,
                          RunJob(server, job, measure, parts, tracker, calibration));
  layer = {job.name,          job.original, job.transposed, done.bytes,
           done.outlier_cols, done.error,   done.time,      done.calibrated};
  for (const auto& [key, tensor] : keys.constants)
    QUANTD_RETURN_IF_ERROR(writer.Write(key, 0, tensor.data));
  if (keys.state.empty()) return absl::OkStatus();
  const std::string state = ConventionFor(job.op.info.scheme).State(job.op.info, parts.loose());
  return writer.Write(keys.state, 0, AsBytes(state));
}

// Its entries for the jobs come first, and produce nothing yet.
Output PlanOutput(const Server& server, const Model& model, const PlainModel& plain,
                  const Selection& selection) {
  Output output{.metadata = model.file.metadata};
  for (const Job& job : selection.jobs) {
    // With the type that it had, which is the one to restore.
    const QuantizedInfo info{job.op.info.scheme, {job.original.dtype, job.op.info.tensor.shape}};
    output.entries.push_back(
        {job.name, job.values.shard, job.values.sources, job.quantized_bytes, info,
         [&job](SafetensorsWriter& writer) { return Declare(job, writer); }, nullptr});
  }
  for (const auto& [name, value] : selection.copies)
    output.entries.push_back(Entry::Of(server, name, value));
  if (const std::optional<Export>& exported = selection.exported) {
    const Convention& convention = ConventionFor(exported->scheme);
    OrderedJson config = ParseConfig(plain.config);
    convention.WriteConfig(*exported, config);
    output.config = ConfigText(config);
    output.metadata["format"] = convention.Framework();
  }
  return output;
}

absl::Status CheckExportable(const Recipe& recipe) {
  for (const Rule& rule : recipe.rules)
    QUANTD_RETURN_IF_ERROR(ConventionFor(rule.scheme).CheckExportable(rule.scheme));
  return ConventionFor(recipe.scheme).CheckExportable(recipe.scheme);
}

// Empty for the format's own rule, so that directories that were begun before there were methods go
// on.
std::string VariantOf(const Method& method, const Calibration* calibration) {
  std::string variant;
  if (const auto* search = std::get_if<SearchMethod>(&method)) {
    variant = search->signed_scales.value_or(true) ? "search, signed\n" : "search\n";
  }
  return calibration != nullptr ? absl::StrCat(variant, "calibrated\n", calibration->recipe())
                                : variant;
}

}  // namespace

absl::StatusOr<QuantizeReport> Quantize(const Server& server, const QuantizeArgs& args,
                                        Observer& observer) {
  QUANTD_ASSIGN_OR_RETURN(const Model model, Model::Open(args.in));
  if (model.config) QUANTD_RETURN_IF_ERROR(CheckExportable(args.recipe));
  QuantizedTensors quantized;
  QUANTD_ASSIGN_OR_RETURN(const PlainModel plain, ValuesToQuantize(server, model, quantized));
  const Input input{model, plain.values, quantized};
  QUANTD_ASSIGN_OR_RETURN(Selection selection, Select(input, args.recipe));
  observer.Drops(plain.dropped);
  observer.Leaves(selection.left);
  QuantizeReport report;
  QUANTD_ASSIGN_OR_RETURN(report.advice, Advise(input, args.recipe, selection, args.force));
  std::ranges::copy(plain.warnings, std::back_inserter(report.advice.warnings));

  Output output = PlanOutput(server, model, plain, selection);
  QUANTD_ASSIGN_OR_RETURN(const std::unique_ptr<Calibration> calibration,
                          Calibration::Open(args.calibration));
  if (!args.output.dry_run || calibration != nullptr) {
    QUANTD_RETURN_IF_ERROR(ShareGlobalScales(server, selection.jobs, args.output.jobs));
  }
  output.variant = VariantOf(args.recipe.method, calibration.get());
  if (!model.config) {
    QUANTD_ASSIGN_OR_RETURN(output.record, ReadRecord(model.file));
  }
  for (const Job& job : selection.jobs) {
    const size_t i = report.layers.size();
    report.layers.push_back({job.name, job.original, job.transposed, job.quantized_bytes});
    output.entries[i].produce = [&, i](SafetensorsWriter& writer, Tracker& tracker) {
      return WriteJob(server, job, !args.skip_error, calibration.get(), writer, tracker,
                      report.layers[i]);
    };
  }
  absl::StatusOr<Selection> released;
  output.released = [&]() -> std::optional<Output> {
    if (!args.recipe.rules.empty() || args.recipe.dynamic_activations || !quantized.empty() ||
        !output.variant.empty())
      return std::nullopt;
    released = Select({model, plain.values, quantized, true}, args.recipe);
    return released.ok() ? std::optional(PlanOutput(server, model, plain, *released))
                         : std::nullopt;
  };
  const absl::Time start = absl::Now();
  QUANTD_ASSIGN_OR_RETURN(report.written, Write(model, output, args.output, observer));
  report.time = absl::Now() - start;
  if (calibration != nullptr && args.output.dry_run) {
    std::error_code ignored;
    const bool finished =
        report.written.resumed == report.written.shards &&
        std::filesystem::exists(std::filesystem::path(args.output.path) / kConfigName, ignored);
    QUANTD_RETURN_IF_ERROR(calibration->WritePlan(server, model.permissions(), selection.jobs,
                                                  finished, args.output.jobs));
  }
  return report;
}

}  // namespace quantd::convert
