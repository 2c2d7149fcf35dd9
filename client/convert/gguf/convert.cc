#include "client/convert/gguf/convert.h"

#include <absl/strings/match.h>

#include "client/convert/containers/gguf_writer.h"
#include "common/parallel.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

using MetadataKind = GgufMetadata::Kind;

// A stretch of one tensor of the output.
class GgufPart : public PartStore {
 public:
  GgufPart(GgufWriter& writer, size_t tensor, int64_t start = 0)
      : writer_(writer), tensor_(tensor), start_(start) {}

  absl::Status Write(const Part& /*part*/, int64_t at, ByteView bytes) override {
    return writer_.Write(tensor_, start_ + at, bytes);
  }
  absl::Status Read(const Part& /*part*/, int64_t at, MutableByteView out) override {
    return writer_.Read(tensor_, start_ + at, out);
  }

 private:
  GgufWriter& writer_;
  size_t tensor_;
  int64_t start_;
};

// Writes a tensor that keeps its type, or takes a float type.
absl::Status WriteUnquantized(const Server& server, const GgufTensor& from, const GgufType& to,
                              GgufPart part, Tracker& tracker) {
  const Calls calls = [&](int64_t bytes) { return tracker.Track(server.Call(), from.name, bytes); };
  Value value{{from.type.name, from.shape, from.bytes}};
  if (const std::optional<DType> dtype = to.floats())
    value = Rearranged(ValuesOf(server, from, *dtype), false, *dtype);
  if (value.stream) return value.stream(calls, part);
  QUANTD_ASSIGN_OR_RETURN(const Loaded loaded, value.Load(calls));
  QUANTD_RETURN_IF_ERROR(part.Write({}, 0, loaded.bytes));
  Forget(from.bytes);
  return absl::OkStatus();
}

// As llama-quantize sets them. The importance of an earlier quantization no longer applies.
GgufMetadata MetadataFor(const Gguf& model, const Mix& mix) {
  GgufMetadata metadata = model.metadata;
  metadata.Erase("quantize.imatrix.");
  metadata.SetInteger("general.quantization_version", MetadataKind::kU32, 2);
  metadata.SetInteger("general.file_type", MetadataKind::kU32, mix.number);
  return metadata;
}

void NoteImatrix(const std::string& path, const Imatrix& imatrix, GgufMetadata& metadata) {
  metadata.SetText("quantize.imatrix.file", path);
  if (!imatrix.dataset.empty()) metadata.SetText("quantize.imatrix.dataset", imatrix.dataset);
  metadata.SetInteger("quantize.imatrix.entries_count", MetadataKind::kU32,
                      imatrix.importance.size());
  if (imatrix.chunks > 0)
    metadata.SetInteger("quantize.imatrix.chunks_count", MetadataKind::kU32, imatrix.chunks);
}

// Runs the tasks, and commits if they succeed and the input has stayed as it was.
template <class Writer>
absl::Status Fill(const Gguf& model, size_t count, int at_once, Writer& writer,
                  const std::function<absl::Status(size_t)>& task) {
  const absl::Status produced = InParallel(count, at_once, task);
  // First, since a file that has changed can fail a call in any way.
  QUANTD_RETURN_IF_ERROR(model.CheckUnchanged());
  QUANTD_RETURN_IF_ERROR(produced);
  return writer.Commit();
}

std::vector<QuantizedLayer> LayersOf(const GgufPlan& plan,
                                     const std::vector<std::optional<Quantized>>& results) {
  std::vector<QuantizedLayer> layers;
  for (size_t i = 0; i < plan.jobs.size(); ++i) {
    const GgufTensor& tensor = plan.to[plan.tensor_of[i]];
    if (i == 0 || plan.tensor_of[i] != plan.tensor_of[i - 1]) {
      layers.push_back({.name = tensor.name,
                        .tensor = {plan.jobs[i].original.dtype, tensor.shape},
                        .bytes = tensor.size(),
                        .type = tensor.type.name});
    }
    const std::optional<Quantized>& result = results[i];
    if (!result) continue;
    QuantizedLayer& layer = layers.back();
    layer.time = layer.time.value_or(absl::ZeroDuration()) + result->time;
    layer.calibrated |= result->calibrated;
    if (result->error) (layer.error ? *layer.error : layer.error.emplace()).Add(*result->error);
  }
  return layers;
}

absl::Status WriteQuantized(const Server& server, const QuantizeArgs& args, const Gguf& model,
                            const GgufPlan& plan, const Calibration* calibration,
                            GgufWriter& writer, Observer& observer,
                            std::vector<std::optional<Quantized>>& results) {
  QUANTD_RETURN_IF_ERROR(writer.Create(model.permissions()));
  int64_t work = 0;
  for (const Job& job : plan.jobs) work += job.quantized_bytes;
  const std::unique_ptr<Tracker> tracker = observer.Starts(work);
  return Fill(model, plan.jobs.size() + plan.to.size(), args.output.jobs, writer, [&](size_t i) {
    if (i >= plan.jobs.size()) {
      i -= plan.jobs.size();
      if (std::ranges::binary_search(plan.tensor_of, i)) return absl::OkStatus();
      return Annotate(
          WriteUnquantized(server, plan.from[i], plan.to[i].type, {writer, i}, *tracker),
          plan.to[i].name);
    }
    const Job& job = plan.jobs[i];
    const auto mine = plan.tensor_of.begin() + static_cast<int64_t>(i);
    GgufPart part(writer, *mine,
                  (mine - std::ranges::lower_bound(plan.tensor_of, *mine)) * job.quantized_bytes);
    const absl::StatusOr<Quantized> done =
        RunJob(server, job, !args.skip_error, part, *tracker, calibration);
    if (done.ok()) results[i] = *done;
    Forget(job.values.tensor.bytes);
    return Annotate(done.status(), job.key);
  });
}

absl::Status WriteSafetensors(const Server& server, const Gguf& model, DType dtype,
                              const OutputOptions& options, Tracker& tracker) {
  SafetensorsWriter writer(options.path, model.permissions());
  for (const GgufTensor& tensor : model.tensors) {
    QUANTD_RETURN_IF_ERROR(writer.Declare(tensor.name, ValuesOf(server, tensor, dtype).tensor));
  }
  QUANTD_RETURN_IF_ERROR(writer.Begin({}));
  return Fill(model, model.tensors.size(), options.jobs, writer, [&](size_t i) {
    const std::string& name = model.tensors[i].name;
    const Calls calls = [&](int64_t bytes) { return tracker.Track(server.Call(), name, bytes); };
    return Annotate(ValuesOf(server, model.tensors[i], dtype).WriteTo(calls, writer, name), name);
  });
}

}  // namespace

absl::StatusOr<QuantizeReport> QuantizeGguf(const Server& server, const QuantizeArgs& args,
                                            const GgufRecipe& recipe, Observer& observer) {
  if (absl::EndsWithIgnoreCase(args.output.path, ".safetensors")) {
    return Invalid("a GGUF file is quantized to a GGUF file, but the output is named '",
                   args.output.path, "'");
  }
  QUANTD_ASSIGN_OR_RETURN(const Gguf model, Gguf::Open(args.in));
  QUANTD_ASSIGN_OR_RETURN(const GgufPlan plan, PlanGguf(server, model, recipe));
  observer.Leaves(plan.left);
  GgufMetadata metadata = MetadataFor(model, recipe.mix);
  if (plan.imatrix != nullptr) NoteImatrix(recipe.imatrix, *plan.imatrix, metadata);
  GgufWriter writer(args.output.path, metadata, plan.to,
                    args.output.keep_split ? model.files.size() : 1);
  QUANTD_ASSIGN_OR_RETURN(const std::unique_ptr<Calibration> calibration,
                          Calibration::Open(args.calibration));
  std::vector<std::optional<Quantized>> results(plan.jobs.size());
  const absl::Time start = absl::Now();
  if (!args.output.dry_run) {
    QUANTD_RETURN_IF_ERROR(
        WriteQuantized(server, args, model, plan, calibration.get(), writer, observer, results));
  } else if (calibration != nullptr) {
    QUANTD_RETURN_IF_ERROR(
        calibration->WritePlan(server, model.permissions(), plan.jobs, false, args.output.jobs));
  }
  return QuantizeReport{
      LayersOf(plan, results), absl::Now() - start, {.bytes = writer.bytes()}, {{}, plan.warnings}};
}

absl::StatusOr<DequantizeReport> DequantizeGguf(const Server& server, const DequantizeArgs& args,
                                                Observer& observer) {
  QUANTD_ASSIGN_OR_RETURN(const Gguf model, Gguf::Open(args.in));
  const DType dtype = args.hints.dtype.value_or(DType::kF32);
  QUANTD_RETURN_IF_ERROR(Checked([&] { format::RequireFloat("--dtype", {dtype, {}}); }));
  const Mix plain = Mix::Named(Name(dtype));
  std::vector<GgufTensor> tensors = model.tensors;
  DequantizeReport report;
  int64_t work = 0;
  for (GgufTensor& tensor : tensors) {
    const std::optional<GgmlType> type = tensor.type.quantized;
    if (!type) continue;
    report.layers.push_back({tensor.name, {dtype, tensor.shape}, Name(*type), tensor.size(), ""});
    tensor.type = plain.type;
    work += tensor.size();
  }
  if (report.layers.empty()) return Invalid(args.in, " holds no quantized tensor");
  GgufWriter writer(args.output.path, MetadataFor(model, plain), tensors,
                    args.output.keep_split ? model.files.size() : 1);
  report.written.bytes = writer.bytes();
  if (args.output.dry_run) return report;
  const std::unique_ptr<Tracker> tracker = observer.Starts(work);
  if (absl::EndsWithIgnoreCase(args.output.path, ".safetensors")) {
    QUANTD_RETURN_IF_ERROR(WriteSafetensors(server, model, dtype, args.output, *tracker));
    return report;
  }
  QUANTD_RETURN_IF_ERROR(writer.Create(model.permissions()));
  QUANTD_RETURN_IF_ERROR(Fill(model, tensors.size(), args.output.jobs, writer, [&](size_t i) {
    return Annotate(
        WriteUnquantized(server, model.tensors[i], tensors[i].type, {writer, i}, *tracker),
        tensors[i].name);
  }));
  return report;
}

absl::StatusOr<Trial> TryGguf(const Server& server, const Gguf& model, const GgufRecipe& recipe,
                              int jobs, Observer& observer) {
  QUANTD_ASSIGN_OR_RETURN(const GgufPlan plan, PlanGguf(server, model, recipe));
  if (plan.jobs.empty())
    return Invalid(recipe.mix.name, " quantizes no tensor of ", model.files[0].path);
  Trial trial{recipe.mix.name, {}, plan.left, plan.warnings, std::string(Name(recipe.method))};
  for (size_t i = 0; i < plan.to.size(); ++i) {
    if (!std::ranges::binary_search(plan.tensor_of, i)) trial.model_bytes += plan.to[i].size();
  }
  const absl::Status measured = Measure(server, plan.jobs, jobs, observer, trial);
  QUANTD_RETURN_IF_ERROR(model.CheckUnchanged());
  QUANTD_RETURN_IF_ERROR(measured);
  return trial;
}

}  // namespace quantd::convert
