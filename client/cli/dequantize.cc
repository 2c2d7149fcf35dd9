#include "client/cli/commands.h"
#include "client/cli/report.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

std::string RateOf(int64_t bytes, std::optional<absl::Duration> time) {
  return time.has_value() ? FormatRate(bytes, *time) : "-";
}

void PrintRestorations(const std::vector<convert::RestoredLayer>& jobs,
                       std::optional<absl::Duration> time) {
  std::vector<Row> table = {{"tensor", "shape", "scheme", "before", "after", "throughput"}};
  int64_t total_before = 0;
  int64_t total_after = 0;
  for (const convert::RestoredLayer& job : jobs) {
    const int64_t after = Bytes(job.tensor);
    const int64_t before = job.quantized_bytes;
    total_before += before;
    total_after += after;
    if (!job.time) time.reset();
    table.push_back({job.name, FormatTensor(job.tensor), std::string(job.scheme),
                     FormatBytes(before), FormatBytes(after), RateOf(after, job.time), job.caveat});
  }
  table.push_back({"total", absl::StrCat(jobs.size(), " dequantized"), "",
                   FormatBytes(total_before), FormatBytes(total_after), RateOf(total_after, time)});
  PrintTable("lllrrrl", table);
}

}  // namespace

absl::Status Dequantize(const Server& server, const DequantizeArgs& args) {
  Terminal terminal;
  QUANTD_ASSIGN_OR_RETURN(const convert::DequantizeReport report,
                          (convert::IsGguf(args.in) ? convert::DequantizeGguf
                                                    : convert::Dequantize)(server, args, terminal));
  PrintRestorations(report.layers, report.time);
  PrintWritten(report.written, args.output);
  PrintWarnings(report.warnings);
  return absl::OkStatus();
}

}  // namespace quantd::cli
