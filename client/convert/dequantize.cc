#include "client/convert/dequantize.h"

#include <set>

#include "client/convert/rearrange.h"
#include "common/status.h"

namespace quantd::convert {
namespace {

absl::Status Restore(const Server& server, const QuantizedView& view, RestoredLayer& job,
                     SafetensorsWriter& writer, Tracker& tracker) {
  const CallOptions call = tracker.Track(server.Call(), job.name, Bytes(view.info.tensor));
  const absl::Time start = absl::Now();
  if (job.transposed) {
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
absl::StatusOr<std::vector<Passed>> AddCopies(const Model& model, const Convention& convention,
                                              const std::set<std::string>& consumed,
                                              Output& output) {
  std::vector<Passed> dropped;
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
      const std::string name =
          model.config ? convention.PlainName(model.config->architecture, key) : key;
      output.entries.push_back(Entry::Copy(model, key, name));
    }
  }
  return dropped;
}

std::string PlainConfig(const ModelConfig& config) {
  Json object = Json::parse(config.text);
  for (const char* key : {"quantization_config", "quantization", "compression_config"})
    object.erase(key);
  return object.dump(2) + "\n";
}

}  // namespace

absl::StatusOr<DequantizeReport> Dequantize(const Server& server, const DequantizeArgs& args,
                                            Observer& observer) {
  QUANTD_ASSIGN_OR_RETURN(const Model model, Model::Open(args.in));
  QUANTD_ASSIGN_OR_RETURN(const QuantizedTensors tensors, FindQuantized(model.file, args.hints));
  if (tensors.empty()) return Invalid(args.in, " holds no quantized tensor that quantd can read");

  Output output{.metadata = model.file.metadata};
  std::set<std::string> consumed;
  DequantizeReport report;
  report.layers.reserve(tensors.size());
  const Convention* convention = nullptr;
  for (const auto& [name, stored] : tensors) {
    QUANTD_RETURN_IF_ERROR(stored.status());
    consumed.insert(stored->keys.begin(), stored->keys.end());
    const QuantizedInfo& info = stored->view.info;
    convention = &ConventionFor(info.scheme);
    RestoredLayer& job = report.layers.emplace_back(
        RestoredLayer{name, info.tensor, false, Name(info.scheme), 0, stored->caveat});
    for (const auto& part : stored->view.parts) job.quantized_bytes += std::ssize(part.second);
    if (model.config) {
      job.name = convention->PlainName(model.config->architecture, name);
      job.transposed = info.tensor.shape.size() == 2 && IsFloat(info.tensor.dtype) &&
                       convention->TransposesConv1d() && model.config->architecture.IsConv1d(name);
      if (job.transposed) std::ranges::reverse(job.tensor.shape);
    }
    absl::StrAppend(&output.variant, ToString(info.scheme), std::string(Name(info.tensor.dtype)),
                    " ", ToString(info.tensor.shape));
    const auto present = std::ranges::find_if(
        stored->keys, [&](const auto& key) { return model.shard_of.contains(key); });
    output.entries.push_back(
        {job.name, model.shard_of.at(*present), Bytes(info.tensor), std::nullopt,
         [&job](SafetensorsWriter& writer) {
           return writer.Declare(job.name, StoredTensor::Of(job.tensor));
         },
         [&, &view = stored->view](SafetensorsWriter& writer, Tracker& tracker) {
           return Restore(server, view, job, writer, tracker);
         }});
  }
  QUANTD_ASSIGN_OR_RETURN(const auto dropped, AddCopies(model, *convention, consumed, output));
  observer.Drops(dropped);
  if (model.config) {
    output.config = PlainConfig(*model.config);
    output.metadata["format"] = "pt";
  }
  const absl::Time start = absl::Now();
  QUANTD_ASSIGN_OR_RETURN(report.written, Write(model, output, args.output, observer));
  report.time = absl::Now() - start;
  return report;
}

}  // namespace quantd::convert
