#include <absl/strings/str_format.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "client/cli/commands.h"
#include "client/cli/error_meter.h"
#include "common/parallel.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

struct Layer {
  std::string name;
  int64_t elements = 0;
  int64_t bytes = 0;
  Error error = {};

  double bits() const { return BitsEach(bytes, elements); }
};

struct Trial {
  std::string scheme;
  // The worst first.
  std::vector<Layer> layers;
  std::vector<Row> left;
  Layer total = {};
  // With the tensors that are left.
  int64_t model_bytes = 0;
};

absl::Status Measure(const Server& server, const Job& job, ProgressBar& bar, Layer& layer) {
  std::vector<uint8_t> room;
  const TensorView values = job.Values(room);
  const auto call = [&] { return bar.Track(server.Call(), job.key, 1); };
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

absl::StatusOr<Trial> Try(const Server& server, const Model& model, const Scheme& scheme,
                          const CompareArgs& args) {
  QUANTD_ASSIGN_OR_RETURN(const Selection selection, Select(model, scheme, args.filters));
  Trial trial{ToString(scheme), std::vector<Layer>(selection.jobs.size()), selection.left};
  if (selection.jobs.empty()) {
    return Invalid("no tensor of ", args.in, " can be quantized as ", trial.scheme,
                   "; `quantize --dry-run` says why");
  }
  ProgressBar bar(2 * std::ssize(selection.jobs));
  const auto measure = [&](size_t i) {
    return Annotate(Measure(server, selection.jobs[i], bar, trial.layers[i]),
                    selection.jobs[i].key);
  };
  QUANTD_RETURN_IF_ERROR(InParallel(selection.jobs.size(), args.jobs, measure));
  for (const Layer& layer : trial.layers) {
    trial.total.elements += layer.elements;
    trial.total.bytes += layer.bytes;
    trial.total.error.Add(layer.error);
  }
  trial.model_bytes = trial.total.bytes;
  for (const Row& left : trial.left)
    trial.model_bytes += std::ssize(model.file.Find(left[0])->bytes);
  std::ranges::stable_sort(trial.layers, std::greater(),
                           [](const Layer& layer) { return layer.error.relative(); });
  return trial;
}

void PrintJson(const std::vector<Trial>& trials) {
  using Json = nlohmann::ordered_json;
  const auto figures = [](Json head, const Layer& layer) {
    head.update({{"bits_per_weight", layer.bits()},
                 {"relative_error", layer.error.relative()},
                 {"max_error", layer.error.largest}});
    return head;
  };
  Json list = Json::array();
  for (const Trial& trial : trials) {
    Json entry =
        figures({{"scheme", trial.scheme}, {"total_bytes", trial.model_bytes}}, trial.total);
    for (const Layer& layer : trial.layers)
      entry["layers"].push_back(figures({{"name", layer.name}}, layer));
    entry["left"] = Json::object();
    for (const Row& left : trial.left) entry["left"][left[0]] = left[1];
    list.push_back(std::move(entry));
  }
  std::cout << Json{{"schemes", list}}.dump(2) << '\n';
}

void PrintTables(const std::vector<Trial>& trials, int64_t worst) {
  const auto figure = [](double x) { return absl::StrFormat("%.3g", x); };
  std::vector<Row> totals = {
      {"scheme", "quantized", "left", "bits", "total size", "rel. error", "max error"}};
  std::vector<Row> layers = {{"scheme", "worst layers", "rel. error", "max error"}};
  for (const Trial& trial : trials) {
    totals.push_back({trial.scheme, absl::StrCat(trial.layers.size()),
                      absl::StrCat(trial.left.size()), absl::StrFormat("%.2f", trial.total.bits()),
                      FormatBytes(trial.model_bytes), figure(trial.total.error.relative()),
                      figure(trial.total.error.largest)});
    for (int64_t i = 0; i < std::min(worst, std::ssize(trial.layers)); ++i) {
      const Layer& layer = trial.layers[i];
      layers.push_back({i == 0 ? trial.scheme : "", layer.name, figure(layer.error.relative()),
                        figure(layer.error.largest)});
    }
  }
  PrintTable("lrrrrrr", totals);
  if (worst == 0) return;
  std::cout << '\n';
  PrintTable("llrr", layers);
}

}  // namespace

absl::Status Compare(const Server& server, const CompareArgs& args) {
  QUANTD_ASSIGN_OR_RETURN(const Model model, Model::Open(args.in));
  std::vector<Trial> trials;
  for (const Scheme& scheme : args.schemes) {
    QUANTD_ASSIGN_OR_RETURN(trials.emplace_back(), Try(server, model, scheme, args));
  }
  args.json ? PrintJson(trials) : PrintTables(trials, args.worst);
  return absl::OkStatus();
}

}  // namespace quantd::cli
