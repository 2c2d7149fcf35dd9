// Quantizes a file or a model.
#pragma once

#include "client/convert/advice.h"
#include "client/convert/measure.h"
#include "client/convert/output.h"

namespace quantd::convert {

struct QuantizeArgs {
  std::string in;
  OutputOptions output;
  Recipe recipe;
  bool skip_error = false;
  // Writes a model that no engine is known to load.
  bool force = false;
  // A folder as calibration.h describes, or empty. A dry run writes its plan there.
  std::string calibration = {};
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
  bool calibrated = false;
  // In a GGUF file.
  std::string type = {};
};

struct QuantizeReport {
  std::vector<QuantizedLayer> layers;
  absl::Duration time = {};
  Written written = {};
  Advice advice = {};
};

absl::StatusOr<QuantizeReport> Quantize(const Server& server, const QuantizeArgs& args,
                                        Observer& observer);

}  // namespace quantd::convert
