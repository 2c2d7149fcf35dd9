#include <absl/strings/str_format.h>

#include "client/cli/commands.h"
#include "client/cli/report.h"
#include "common/status.h"

namespace quantd::cli {
namespace {

// The name that the user gave, or the only one that there is.
template <class Tensors>
absl::StatusOr<std::string> Choose(const Tensors& tensors, const std::string& given,
                                   const std::string& path, const char* kind, const char* flag) {
  if (tensors.contains(given)) return given;
  if (tensors.empty()) return Invalid(path, " holds no ", kind);
  if (given.empty() && tensors.size() == 1) return tensors.begin()->first;
  constexpr int kShown = 8;
  std::string names;
  int count = 0;
  for (const auto& tensor : tensors) {
    if (count++ < kShown) absl::StrAppend(&names, count > 1 ? ", " : "", tensor.first);
  }
  if (count > kShown) absl::StrAppend(&names, " and ", count - kShown, " more");
  if (!given.empty()) return Invalid(path, " has no ", kind, " '", given, "'; it has ", names);
  return Invalid(path, " has more than one ", kind, "; choose with ", flag, " from ", names);
}

absl::StatusOr<convert::StoredQuantized> LoadWeights(const convert::SafetensorsFile& file,
                                                     const MatmulArgs& args) {
  QUANTD_ASSIGN_OR_RETURN(const convert::QuantizedTensors tensors,
                          convert::FindQuantized(file, {args.scheme}));
  QUANTD_ASSIGN_OR_RETURN(const std::string name,
                          Choose(tensors, args.weight, file.path, "quantized tensor", "--weight"));
  QUANTD_ASSIGN_OR_RETURN(convert::StoredQuantized weights, tensors.at(name));
  QUANTD_RETURN_IF_ERROR(convert::CheckSettings(file));
  if (args.threshold) {
    auto* int8 = std::get_if<Int8>(&weights.view.info.scheme);
    if (int8 == nullptr) return Invalid("--threshold needs int8 weights");
    int8->threshold = *args.threshold;
  }
  return weights;
}

}  // namespace

absl::Status Matmul(const Server& server, const MatmulArgs& args) {
  QUANTD_ASSIGN_OR_RETURN(const convert::SafetensorsFile weights_file,
                          convert::SafetensorsFile::Open(args.weights));
  QUANTD_ASSIGN_OR_RETURN(const convert::SafetensorsFile x_file,
                          convert::SafetensorsFile::Open(args.x));
  QUANTD_ASSIGN_OR_RETURN(const convert::StoredQuantized weights, LoadWeights(weights_file, args));
  const std::string wanted = args.input.empty() && x_file.Find("x") != nullptr ? "x" : args.input;
  QUANTD_ASSIGN_OR_RETURN(const std::string x_name,
                          Choose(x_file.tensors, wanted, args.x, "tensor", "--input"));
  QUANTD_ASSIGN_OR_RETURN(const TensorView x, x_file.View(x_name));

  MatmulOp op{weights.view.info, x.info,     args.transpose,
              std::nullopt,      args.dtype, args.activations};
  std::map<std::string, ByteView> inputs = weights.view.parts;
  inputs["x"] = x.data;
  if (!args.bias.empty()) {
    QUANTD_ASSIGN_OR_RETURN(const TensorView bias, weights_file.View(args.bias));
    op.bias = bias.info.dtype;
    inputs["bias"] = bias.data;
  }
  if ((x.info.dtype == DType::kI8) == args.input_stats.empty()) {
    return Invalid("--input-stats must be given if the input is i8, and only then");
  }
  if (!args.input_stats.empty()) {
    QUANTD_ASSIGN_OR_RETURN(const TensorView stats, x_file.View(args.input_stats));
    if (stats.info.dtype != DType::kF32) return Invalid("'", args.input_stats, "' must be f32");
    inputs["x_stats"] = stats.data;
  }
  QUANTD_ASSIGN_OR_RETURN(const Signature signature, Describe(op));
  const TensorInfo& y = signature.outputs[0].tensor;

  convert::SafetensorsWriter writer(args.out, weights_file.permissions() & x_file.permissions());
  QUANTD_RETURN_IF_ERROR(writer.Declare("y", convert::StoredTensor::Of(y)));
  QUANTD_RETURN_IF_ERROR(writer.Begin({}));
  MemorySource source(inputs);
  convert::FileSink sink(writer, {{"y", "y"}});
  QUANTD_ASSIGN_OR_RETURN(
      const Summary summary,
      server.client.Run(op, source, sink, ProgressBar(1).Track(server.Call(), "y", 1)));
  QUANTD_RETURN_IF_ERROR(weights_file.CheckUnchanged());
  QUANTD_RETURN_IF_ERROR(x_file.CheckUnchanged());
  QUANTD_RETURN_IF_ERROR(writer.Commit());
  const auto milliseconds = [](absl::Duration time) {
    return absl::StrFormat("%.3f ms", absl::ToDoubleMilliseconds(time));
  };
  PrintTable("llllrrl", {{"x", "weights", "y", "device", "kernel", "total"},
                         {FormatTensor(x.info), FormatTensor(op.weights.tensor), FormatTensor(y),
                          summary.device, milliseconds(summary.kernel), milliseconds(summary.total),
                          weights.caveat}});
  return absl::OkStatus();
}

}  // namespace quantd::cli
