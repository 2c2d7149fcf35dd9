// Restores a quantized file or model.
#pragma once

#include "client/convert/output.h"
#include "client/convert/restore.h"

namespace quantd::convert {

struct DequantizeArgs {
  std::string in;
  OutputOptions output;
  ReadHints hints;
};

struct DequantizeReport {
  std::vector<RestoredLayer> layers;
  absl::Duration time = {};
  Written written = {};
  std::vector<std::string> warnings = {};
};

absl::StatusOr<DequantizeReport> Dequantize(const Server& server, const DequantizeArgs& args,
                                            Observer& observer);

}  // namespace quantd::convert
