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

absl::Status Measure(const Server& server, const std::vector<Job>& jobs, int at_once,
                     Observer& observer, Trial& trial) {
  int64_t work = 0;
  for (const Job& job : jobs) work += job.quantized_bytes;
  const std::unique_ptr<Tracker> tracker = observer.Starts(work);
  std::vector<Quantized> results(jobs.size());
  QUANTD_RETURN_IF_ERROR(InParallel(jobs.size(), at_once, [&](size_t i) {
    KeptParts parts;
    const absl::StatusOr<Quantized> done = RunJob(server, jobs[i], true, parts, *tracker);
    if (done.ok()) results[i] = *done;
    Forget(jobs[i].values.tensor.bytes);
    return Annotate(done.status(), jobs[i].key);
  }));
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (i == 0 || jobs[i].key != jobs[i - 1].key) trial.layers.push_back({jobs[i].key});
    for (TrialLayer* sum : {&trial.layers.back(), &trial.total}) {
      sum->elements += Elements(jobs[i].original.shape);
      sum->bytes += results[i].bytes;
      sum->error.Add(results[i].error.value_or(Error()));
    }
  }
  trial.model_bytes += trial.total.bytes;
  std::ranges::stable_sort(trial.layers, std::greater(),
                           [](const TrialLayer& layer) { return layer.error.relative(); });
  return absl::OkStatus();
}

absl::StatusOr<Trial> Try(const Server& server, const Model& model, const Recipe& recipe, int jobs,
                          Observer& observer) {
  QuantizedTensors quantized;
  QUANTD_ASSIGN_OR_RETURN(const PlainModel plain, ValuesToQuantize(server, model, quantized));
  QUANTD_ASSIGN_OR_RETURN(const Selection selection,
                          Select({model, plain.values, quantized}, recipe));
  Trial trial{ToString(recipe.scheme),
              {},
              selection.left,
              selection.warnings,
              std::string(Name(recipe.method))};
  if (selection.jobs.empty()) {
    return Invalid("no tensor of ", model.path, " can be quantized as ", trial.scheme,
                   "; `quantize --dry-run` says why");
  }
  for (const auto& copy : selection.copies) trial.model_bytes += copy.second.tensor.size();
  const absl::Status measured = Measure(server, selection.jobs, jobs, observer, trial);
  QUANTD_RETURN_IF_ERROR(model.CheckUnchanged());
  QUANTD_RETURN_IF_ERROR(measured);
  return trial;
}

}  // namespace quantd::convert
