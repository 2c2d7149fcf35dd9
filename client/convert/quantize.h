// Quantizes a file or a model.
#pragma once

#include "client/convert/error_meter.h"
#include "client/convert/output.h"
#include "client/convert/selection.h"

namespace quantd::convert {

struct QuantizeArgs {
  std::string in;
  OutputOptions output;
  Scheme scheme;
  Filters filters;
  bool skip_error = false;
};

struct QuantizedLayer {
  std::string name;
  // As the input has it.
  TensorInfo tensor;
  bool transposed = false;
  int64_t bytes = 0;
  int64_t outlier_cols = 0;
  std::optional<Error> error = {};
  // Empty unless it was done in this run.
  std::optional<absl::Duration> time = {};
};

struct QuantizeReport {
  std::vector<QuantizedLayer> layers;
  absl::Duration time = {};
  Written written = {};
};

absl::StatusOr<QuantizeReport> Quantize(const Server& server, const QuantizeArgs& args,
                                        Observer& observer);

}  // namespace quantd::convert
