#include <iostream>
#include <set>

#include "client/cli/commands.h"
#include "client/cli/loaders.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

struct Restoration {
  std::string name;
  const StoredQuantized* stored;
  bool transpose = false;
  // Empty unless it was done in this run.
  std::optional<absl::Duration> time = {};

  TensorInfo Result() const {
    TensorInfo info = stored->view.info.tensor;
    if (transpose) std::ranges::reverse(info.shape);
    return info;
  }
};

absl::Status Restore(const Server& server, Restoration& job, SafetensorsWriter& writer,
                     ProgressBar& bar) {
  const QuantizedView& view = job.stored->view;
  const CallOptions call = bar.Track(server.Call(), job.name, Bytes(view.info.tensor));
  const absl::Time start = absl::Now();
  if (job.transpose) {
    QUANTD_ASSIGN_OR_RETURN(const Tensor values, server.client.Dequantize(view, call));
    QUANTD_RETURN_IF_ERROR(writer.Write(job.name, 0, Rearranged(values, true, values.info.dtype)));
  } else {
    MemorySource source(view.parts);
    FileSink sink(writer, {{"values", job.name}});
    QUANTD_RETURN_IF_ERROR(server.client.Run(DequantizeOp{view.info}, source, sink, call).status());
  }
  job.time = absl::Now() - start;
  return absl::OkStatus();
}

// The input's other tensors. A plain model has no place for the scales of activations, and a scale
// of weights that is left over means a format that was not recognized.
absl::Status AddCopies(const Model& model, Loader loader, const std::set<std::string>& consumed,
                       Output& output) {
  std::vector<Row> dropped;
  for (const auto& tensor : model.file.tensors) {
    const std::string& key = tensor.first;
    const std::string leaf = key.substr(key.rfind('.') + 1);
    const auto is = [&](std::initializer_list<const char*> leaves) {
      return model.config && std::ranges::count(leaves, leaf) > 0;
    };
    if (consumed.contains(key)) continue;
    if (is({"weight_scale", "weight_scale_inv", "weight_packed", "qweight", "scales", "SCB",
            "absmax"})) {
      return Invalid("'", key, "' belongs to a format that quantd cannot read");
    }
    if (is({"input_scale", "input_zero_point", "output_scale", "k_scale", "v_scale"})) {
      dropped.push_back({key, "a scale of activations"});
    } else {
      const std::string name = PlainName(model.config.value_or(ModelConfig()), loader, key);
      output.entries.push_back(Entry::Copy(model, key, name));
    }
  }
  PrintList({"dropped", "why"}, dropped);
  return absl::OkStatus();
}

std::string RateOf(int64_t bytes, std::optional<absl::Duration> time) {
  return time.has_value() ? FormatRate(bytes, *time) : "-";
}

void PrintRestorations(const std::vector<Restoration>& jobs, std::optional<absl::Duration> time) {
  std::vector<Row> table = {{"tensor", "shape", "scheme", "before", "after", "throughput"}};
  int64_t total_before = 0;
  int64_t total_after = 0;
  for (const Restoration& job : jobs) {
    const QuantizedView& view = job.stored->view;
    const int64_t after = Bytes(view.info.tensor);
    int64_t before = 0;
    for (const auto& part : view.parts) before += std::ssize(part.second);
    total_before += before;
    total_after += after;
    if (!job.time) time.reset();
    table.push_back({job.name, FormatTensor(job.Result()), std::string(Name(view.info.scheme)),
                     FormatBytes(before), FormatBytes(after), RateOf(after, job.time),
                     job.stored->caveat});
  }
  table.push_back({"total", absl::StrCat(jobs.size(), " dequantized"), "",
                   FormatBytes(total_before), FormatBytes(total_after), RateOf(total_after, time)});
  PrintTable("lllrrrl", table);
}

}  // namespace

absl::Status Dequantize(const Server& server, const DequantizeArgs& args) {
  QUANTD_ASSIGN_OR_RETURN(const Model model, Model::Open(args.in));
  QUANTD_ASSIGN_OR_RETURN(const QuantizedTensors tensors, FindQuantized(model.file, args.hints));
  if (tensors.empty()) return Invalid(args.in, " holds no quantized tensor that quantd can read");

  Output output{.metadata = model.file.metadata};
  std::set<std::string> consumed;
  std::vector<Restoration> jobs;
  jobs.reserve(tensors.size());
  Loader loader = Loader::kNone;
  for (const auto& [name, stored] : tensors) {
    QUANTD_RETURN_IF_ERROR(stored.status());
    consumed.insert(stored->keys.begin(), stored->keys.end());
    const QuantizedInfo& info = stored->view.info;
    loader = LoaderFor(info.scheme);
    Restoration& job = jobs.emplace_back(Restoration{name, &*stored});
    if (model.config) {
      job.name = PlainName(*model.config, loader, name);
      job.transpose = info.tensor.shape.size() == 2 && IsFloat(info.tensor.dtype) &&
                      Transposes(*model.config, loader, name);
    }
    absl::StrAppend(&output.variant, ToString(info.scheme), FormatTensor(info.tensor));
    const auto present = std::ranges::find_if(
        stored->keys, [&](const auto& key) { return model.shard_of.contains(key); });
    output.entries.push_back({job.name, model.shard_of.at(*present), Bytes(info.tensor),
                              std::nullopt,
                              [&job](SafetensorsWriter& writer) {
                                return writer.Declare(job.name, StoredTensor::Of(job.Result()));
                              },
                              [&](SafetensorsWriter& writer, ProgressBar& bar) {
                                return Restore(server, job, writer, bar);
                              }});
  }
  QUANTD_RETURN_IF_ERROR(AddCopies(model, loader, consumed, output));
  if (model.config) {
    output.config = PlainConfig(*model.config);
    output.metadata["format"] = "pt";
  }
  const absl::Time start = absl::Now();
  QUANTD_ASSIGN_OR_RETURN(const std::string closing, Write(model, output, args.output));
  PrintRestorations(jobs, absl::Now() - start);
  std::cout << closing;
  return absl::OkStatus();
}

}  // namespace quantd::cli
