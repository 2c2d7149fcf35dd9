#include "client/convert/dequantize.h"

#include "common/status.h"

namespace quantd::convert {
namespace {

std::string VariantOf(const QuantizedInfo& info, DType dtype) {
  return absl::StrCat(ToString(info.scheme), std::string(Name(dtype)), " ",
                      ToString(info.tensor.shape));
}

// The first release restored each tensor by itself, and copied all but five kinds of scale.
Output AsReleased(const Model& model, const ModelConfig& config, const QuantizedTensors& tensors,
                  std::optional<DType> dtype) {
  Output output;
  const Convention& convention = ConventionFor(tensors.rbegin()->second->view.info.scheme);
  const auto add = [&](const std::string& name, const std::string& key, int64_t bytes) {
    output.entries.push_back({convention.PlainName(config.architecture, name),
                              model.shard_of.at(key),
                              {},
                              bytes,
                              {},
                              {},
                              {}});
  };
  Values rest = model.Tensors();
  for (const auto& [name, stored] : tensors) {
    const TensorInfo tensor{dtype.value_or(stored->view.info.tensor.dtype),
                            stored->view.info.tensor.shape};
    output.variant += VariantOf(stored->view.info, tensor.dtype);
    add(name,
        *std::ranges::find_if(stored->keys,
                              [&](const auto& key) { return model.shard_of.contains(key); }),
        Bytes(tensor));
    for (const std::string& key : stored->keys) rest.erase(key);
  }
  constexpr std::array kDropped = {"input_scale", "input_zero_point", "output_scale", "k_scale",
                                   "v_scale"};
  for (const auto& [key, value] : rest) {
    if (std::ranges::count(kDropped, key.substr(key.rfind('.') + 1)) == 0)
      add(key, key, value.tensor.size());
  }
  OrderedJson object = ParseConfig(config.text);
  for (const char* key : kSectionKeys) object.erase(key);
  output.config = ConfigText(object);
  return output;
}

}  // namespace

absl::StatusOr<DequantizeReport> Dequantize(const Server& server, const DequantizeArgs& args,
                                            Observer& observer) {
  QUANTD_ASSIGN_OR_RETURN(const Model model, Model::Open(args.in));
  QUANTD_ASSIGN_OR_RETURN(const QuantizedTensors tensors, FindQuantized(model.file, args.hints));
  QUANTD_ASSIGN_OR_RETURN(const PlainModel plain,
                          Restore(server, model, tensors, args.hints.dtype));
  if (tensors.empty()) return Invalid(args.in, " holds no quantized tensor that quantd can read");
  observer.Drops(plain.dropped);

  Output output{.metadata = model.file.metadata, .config = plain.config};
  for (const auto& [name, value] : plain.values)
    output.entries.push_back(Entry::Of(server, name, value));
  auto layer = plain.layers.begin();
  for (const auto& tensor : tensors)
    output.variant += VariantOf(tensor.second->view.info, (*layer++)->tensor.dtype);
  if (const std::optional<ModelConfig>& config = model.config) {
    output.metadata["format"] = "pt";
    output.released = [&, &config = *config] {
      return AsReleased(model, config, tensors, args.hints.dtype);
    };
  }
  DequantizeReport report{.layers = {}, .warnings = plain.warnings};
  const absl::Time start = absl::Now();
  QUANTD_ASSIGN_OR_RETURN(report.written, Write(model, output, args.output, observer));
  report.time = absl::Now() - start;
  for (const auto& done : plain.layers) report.layers.push_back(*done);
  return report;
}

}  // namespace quantd::convert
