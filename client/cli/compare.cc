#include "client/convert/compare.h"

#include <absl/strings/str_format.h>

#include <iostream>

#include "client/cli/commands.h"
#include "client/cli/report.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

using Json = convert::OrderedJson;
using convert::Trial;
using Layer = convert::TrialLayer;

double BitsOf(const Layer& layer) { return BitsEach(layer.bytes, layer.elements); }

void PrintJson(const std::vector<Trial>& trials) {
  const auto figures = [](Json head, const Layer& layer) {
    head.update({{"bits_per_weight", BitsOf(layer)},
                 {"relative_error", layer.error.relative()},
                 {"max_error", layer.error.largest}});
    return head;
  };
  Json list = Json::array();
  for (const Trial& trial : trials) {
    Json entry = figures(
        {{"scheme", trial.scheme}, {"method", trial.method}, {"total_bytes", trial.model_bytes}},
        trial.total);
    for (const Layer& layer : trial.layers)
      entry["layers"].push_back(figures({{"name", layer.name}}, layer));
    entry["left"] = Json::object();
    for (const auto& [name, reason] : trial.left) entry["left"][name] = reason;
    list.push_back(std::move(entry));
  }
  std::cout << Json{{"schemes", list}}.dump(2, ' ', true) << '\n';
}

void PrintTables(const std::vector<Trial>& trials, int64_t worst) {
  const auto figure = [](double x) { return absl::StrFormat("%.3g", x); };
  std::vector<Row> totals = {
      {"scheme", "quantized", "left", "bits", "total size", "rel. error", "max error"}};
  std::vector<Row> layers = {{"scheme", "worst layers", "rel. error", "max error"}};
  for (const Trial& trial : trials) {
    const std::string label =
        trial.scheme + (trial.method == "nearest" ? "" : " by " + trial.method);
    totals.push_back({label, absl::StrCat(trial.layers.size()), absl::StrCat(trial.left.size()),
                      absl::StrFormat("%.2f", BitsOf(trial.total)), FormatBytes(trial.model_bytes),
                      figure(trial.total.error.relative()), figure(trial.total.error.largest)});
    for (int64_t i = 0; i < std::min(worst, std::ssize(trial.layers)); ++i) {
      const Layer& layer = trial.layers[i];
      layers.push_back({i == 0 ? label : "", layer.name, figure(layer.error.relative()),
                        figure(layer.error.largest)});
    }
  }
  PrintTable("lrrrrrr", totals);
  if (worst == 0) return;
  std::cout << '\n';
  PrintTable("llrr", layers);
}

// Calls `attempt(scheme, method)` for each pair.
template <class S, class F>
absl::StatusOr<std::vector<Trial>> TryEach(const std::vector<S>& schemes,
                                           const std::vector<Method>& methods, const F& attempt) {
  std::vector<Trial> trials;
  for (const S& scheme : schemes) {
    for (const Method& method : methods.empty() ? std::vector<Method>(1) : methods) {
      QUANTD_ASSIGN_OR_RETURN(trials.emplace_back(), attempt(scheme, method));
    }
  }
  return trials;
}

absl::StatusOr<std::vector<Trial>> TryAll(const Server& server, const CompareArgs& args) {
  Terminal terminal;
  if (!args.mixes.empty()) {
    QUANTD_ASSIGN_OR_RETURN(const auto model, convert::Gguf::Open(args.in));
    return TryEach(args.mixes, args.methods, [&](const convert::Mix& mix, const Method& method) {
      return TryGguf(
          server, model,
          {.mix = mix, .filters = args.filters, .method = method, .imatrix = args.imatrix},
          args.jobs, terminal);
    });
  }
  QUANTD_ASSIGN_OR_RETURN(const auto model, convert::Model::Open(args.in));
  return TryEach(args.schemes, args.methods, [&](const Scheme& scheme, const Method& method) {
    return Try(server, model, {.scheme = scheme, .filters = args.filters, .method = method},
               args.jobs, terminal);
  });
}

}  // namespace

absl::Status Compare(const Server& server, const CompareArgs& args) {
  QUANTD_ASSIGN_OR_RETURN(const std::vector<Trial> trials, TryAll(server, args));
  args.json ? PrintJson(trials) : PrintTables(trials, args.worst);
  PrintWarnings(trials[0].warnings, args.json ? std::cerr : std::cout);
  return absl::OkStatus();
}

}  // namespace quantd::cli
