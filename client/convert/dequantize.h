// Restores a quantized file or model.
#pragma once

#include "client/convert/output.h"

namespace quantd::convert {

struct DequantizeArgs {
  std::string in;
  OutputOptions output;
  ReadHints hints;
};

struct RestoredLayer {
  std::string name;
  // As the output has it.
  TensorInfo tensor;
  bool transposed = false;
  std::string_view scheme;
  int64_t quantized_bytes = 0;
  std::string caveat;
  // Empty unless it was done in this run.
  std::optional<absl::Duration> time = {};
};

struct DequantizeReport {
  std::vector<RestoredLayer> layers;
  absl::Duration time = {};
  Written written = {};
};

absl::StatusOr<DequantizeReport> Dequantize(const Server& server, const DequantizeArgs& args,
                                            Observer& observer);

}  // namespace quantd::convert
