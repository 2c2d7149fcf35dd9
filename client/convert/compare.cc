#include "client/convert/compare.h"

#include "common/parallel.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

// In memory, for a server that has to be asked to dequantize them.
class KeptParts : public PartStore {
 public:
  absl::Status Write(const Part& part, int64_t offset, ByteView bytes) override {
    std::vector<uint8_t>& kept = parts_[part.name];
    kept.resize(part.bytes());
    std::ranges::copy(bytes, kept.begin() + offset);
    return absl::OkStatus();
  }
  absl::Status Read(const Part& part, int64_t offset, MutableByteView out) override {
    std::copy_n(parts_.at(part.name).begin() + offset, out.size(), out.begin());
    return absl::OkStatus();
  }

 private:
  LooseParts parts_;
};

}  // namespace

absl::StatusOr<Trial> Try(const Server& server, const Model& model, const Recipe& recipe, int jobs,
                          Observer& observer) {
  QuantizedTensors quantized;
  QUANTD_ASSIGN_OR_RETURN(const PlainModel plain, ValuesToQuantize(server, model, quantized));
  QUANTD_ASSIGN_OR_RETURN(const Selection selection,
                          Select({model, plain.values, quantized}, recipe));
  Trial trial{ToString(recipe.scheme), std::vector<TrialLayer>(selection.jobs.size()),
              selection.left, selection.warnings, std::string(Name(recipe.method))};
  if (selection.jobs.empty()) {
    return Invalid("no tensor of ", model.path, " can be quantized as ", trial.scheme,
                   "; `quantize --dry-run` says why");
  }
  int64_t work = 0;
  for (const Job& job : selection.jobs) work += job.quantized_bytes;
  const std::unique_ptr<Tracker> tracker = observer.Starts(work);
  const auto measure = [&](size_t i) {
    const Job& job = selection.jobs[i];
    KeptParts parts;
    const absl::StatusOr<Quantized> done = RunJob(server, job, true, parts, *tracker);
    if (done.ok())
      trial.layers[i] = {job.key, Elements(job.original.shape), done->bytes,
                         done->error.value_or(Error())};
    Forget(job.values.tensor.bytes);
    return Annotate(done.status(), job.key);
  };
  const absl::Status measured = InParallel(selection.jobs.size(), jobs, measure);
  QUANTD_RETURN_IF_ERROR(model.CheckUnchanged());
  QUANTD_RETURN_IF_ERROR(measured);
  for (const TrialLayer& layer : trial.layers) {
    trial.total.elements += layer.elements;
    trial.total.bytes += layer.bytes;
    trial.total.error.Add(layer.error);
  }
  trial.model_bytes = trial.total.bytes;
  for (const auto& copy : selection.copies) trial.model_bytes += copy.second.tensor.size();
  std::ranges::stable_sort(trial.layers, std::greater(),
                           [](const TrialLayer& layer) { return layer.error.relative(); });
  return trial;
}

}  // namespace quantd::convert
