#include <set>

#include "client/cli/commands.h"
#include "client/cli/report.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

// Returns the closing table.
absl::StatusOr<std::vector<Row>> RunAll(const Server& server, const QuantizedTensors& tensors,
                                        SafetensorsWriter& writer) {
  int64_t total_after = 0;
  for (const auto& tensor : tensors) total_after += Bytes(tensor.second->view.info.tensor);
  ProgressBar bar(total_after);
  std::vector<Row> table = {{"tensor", "shape", "scheme", "before", "after", "throughput"}};
  int64_t total_before = 0;
  const absl::Time first_start = absl::Now();
  for (const auto& [name, stored] : tensors) {
    const QuantizedView& view = stored->view;
    const int64_t after = Bytes(view.info.tensor);
    int64_t before = 0;
    for (const auto& part : view.parts) before += std::ssize(part.second);
    total_before += before;
    MemorySource source(view.parts);
    FileSink sink(writer, {{"values", name}});
    const absl::Time start = absl::Now();
    const CallOptions call = bar.Track(server.Call(), name, after);
    QUANTD_RETURN_IF_ERROR(
        Annotate(server.client.Run(DequantizeOp{view.info}, source, sink, call).status(), name));
    table.push_back({name, FormatTensor(view.info.tensor), std::string(Name(view.info.scheme)),
                     FormatBytes(before), FormatBytes(after),
                     FormatRate(after, absl::Now() - start), stored->caveat});
  }
  table.push_back({"total", absl::StrCat(tensors.size(), " dequantized"), "",
                   FormatBytes(total_before), FormatBytes(total_after),
                   FormatRate(total_after, absl::Now() - first_start)});
  return table;
}

}  // namespace

absl::Status Dequantize(const Server& server, const DequantizeArgs& args) {
  QUANTD_ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(args.in));
  QUANTD_ASSIGN_OR_RETURN(const QuantizedTensors tensors, FindQuantized(file, args.hints));
  if (tensors.empty()) return Invalid(args.in, " holds no quantized tensor");

  SafetensorsWriter writer(args.out);
  std::set<std::string> consumed;
  for (const auto& [name, stored] : tensors) {
    QUANTD_RETURN_IF_ERROR(stored.status());
    QUANTD_RETURN_IF_ERROR(writer.Declare(name, StoredTensor::Of(stored->view.info.tensor)));
    consumed.insert(stored->keys.begin(), stored->keys.end());
  }
  for (const auto& [key, tensor] : file.tensors) {
    if (!consumed.contains(key)) QUANTD_RETURN_IF_ERROR(writer.Declare(key, tensor));
  }
  QUANTD_RETURN_IF_ERROR(writer.Begin(WithRecord(file.metadata, {})));
  QUANTD_ASSIGN_OR_RETURN(const auto table, RunAll(server, tensors, writer));
  QUANTD_RETURN_IF_ERROR(writer.Commit());
  PrintTable("lllrrrl", table);
  return absl::OkStatus();
}

}  // namespace quantd::cli
