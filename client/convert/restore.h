// The plain model that a quantized one stands for. Nothing is computed until a value is loaded.
#pragma once

#include "client/convert/context.h"
#include "client/convert/conventions/checkpoint.h"
#include "client/convert/model.h"

namespace quantd::convert {

struct RestoredLayer {
  std::string name;
  // As the plain model has it, before any experts are regrouped.
  TensorInfo tensor;
  std::string_view scheme;
  int64_t quantized_bytes = 0;
  std::string caveat;
  // Empty unless it was done in this run.
  std::optional<absl::Duration> time = {};
  // Whether it is stored with its last two dimensions the other way round.
  bool transposed = false;
};

struct PlainModel {
  Values values;
  // The tensors that were quantized. Loading one sets its time.
  std::vector<std::shared_ptr<RestoredLayer>> layers = {};
  std::vector<Passed> dropped = {};
  std::vector<std::string> warnings = {};
  // For a directory: a config that nowhere says that the model is quantized.
  std::string config = {};
};

// `tensors` are what FindQuantized has found in the model. All three must outlive the result.
absl::StatusOr<PlainModel> Restore(const Server& server, const Model& model,
                                   const QuantizedTensors& tensors, std::optional<DType> dtype);

// A model's directory as a plain model, whether or not it is quantized; or a file's tensors as they
// are. `tensors` gets the quantized ones.
absl::StatusOr<PlainModel> ValuesToQuantize(const Server& server, const Model& model,
                                            QuantizedTensors& tensors);

}  // namespace quantd::convert
