#include "client/convert/compare.h"

#include "common/parallel.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

absl::Status Measure(const Server& server, const Job& job, Tracker& tracker, TrialLayer& layer) {
  std::vector<uint8_t> room;
  const TensorView values = job.Values(room);
  const auto call = [&] { return tracker.Track(server.Call(), job.key, 1); };
  QUANTD_ASSIGN_OR_RETURN(const QuantizedTensor quantized,
                          server.client.Quantize(values, job.op.info.scheme, call()));
  MemorySource source(QuantizedView(quantized).parts);
  ErrorMeter meter(values);
  QUANTD_RETURN_IF_ERROR(
      server.client.Run(DequantizeOp{quantized.info}, source, meter, call()).status());
  layer = {job.key, Elements(values.info.shape), 0, meter.error()};
  for (const auto& part : quantized.parts) layer.bytes += std::ssize(part.second);
  Forget(job.stored.data);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Trial> Try(const Server& server, const Model& model, const Scheme& scheme,
                          const Filters& filters, int jobs, Observer& observer) {
  QUANTD_ASSIGN_OR_RETURN(const Selection selection, Select(model, scheme, filters));
  Trial trial{ToString(scheme), std::vector<TrialLayer>(selection.jobs.size()), selection.left};
  if (selection.jobs.empty()) {
    return Invalid("no tensor of ", model.path, " can be quantized as ", trial.scheme,
                   "; `quantize --dry-run` says why");
  }
  const std::unique_ptr<Tracker> tracker = observer.Starts(2 * std::ssize(selection.jobs));
  const auto measure = [&](size_t i) {
    return Annotate(Measure(server, selection.jobs[i], *tracker, trial.layers[i]),
                    selection.jobs[i].key);
  };
  QUANTD_RETURN_IF_ERROR(InParallel(selection.jobs.size(), jobs, measure));
  for (const TrialLayer& layer : trial.layers) {
    trial.total.elements += layer.elements;
    trial.total.bytes += layer.bytes;
    trial.total.error.Add(layer.error);
  }
  trial.model_bytes = trial.total.bytes;
  for (const Passed& left : trial.left)
    trial.model_bytes += std::ssize(model.file.Find(left.name)->bytes);
  std::ranges::stable_sort(trial.layers, std::greater(),
                           [](const TrialLayer& layer) { return layer.error.relative(); });
  return trial;
}

}  // namespace quantd::convert
