#include <absl/strings/str_format.h>

#include "client/cli/commands.h"
#include "client/cli/report.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

using convert::Error;

struct Figures {
  int64_t elements = 0;
  int64_t before = 0;
  int64_t after = 0;
  int64_t outlier_cols = 0;
  std::optional<Error> error = {};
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

void PrintLayers(const convert::QuantizeReport& report) {
  std::vector<Row> table = {
      {"tensor", "shape", "before", "after", "bits", "rel. error", "max error", "throughput"}};
  Figures total{.error = Error(), .time = report.time};
  for (const convert::QuantizedLayer& layer : report.layers) {
    const Figures outcome{Elements(layer.tensor.shape), Bytes(layer.tensor), layer.bytes,
                          layer.outlier_cols,           layer.error,         layer.time};
    table.push_back(outcome.ToRow(layer.name, FormatTensor(layer.tensor)));
    std::string& remark = table.back().back();
    if (layer.transposed) remark = "transposed";
    remark += layer.type;
    if (layer.calibrated) remark += remark.empty() ? "calibrated" : ", calibrated";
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
  table.push_back(total.ToRow("total", absl::StrCat(report.layers.size(), " quantized")));
  PrintTable("llrrrrrrl", table);
}

}  // namespace

absl::Status Quantize(const Server& server, const QuantizeArgs& args) {
  Terminal terminal;
  convert::GgufRecipe gguf = args.gguf;
  gguf.filters = args.recipe.filters;
  gguf.method = args.recipe.method;
  QUANTD_ASSIGN_OR_RETURN(const convert::QuantizeReport report,
                          gguf.mix.name.empty()
                              ? convert::Quantize(server, args, terminal)
                              : convert::QuantizeGguf(server, args, gguf, terminal));
  PrintLayers(report);
  PrintWritten(report.written, args.output);
  PrintVerdicts(report.advice.verdicts);
  PrintWarnings(report.advice.warnings);
  return absl::OkStatus();
}

}  // namespace quantd::cli
