// quantize, dequantize and compare, for a GGUF file.
#pragma once

#include "client/convert/compare.h"
#include "client/convert/dequantize.h"
#include "client/convert/gguf/plan.h"
#include "client/convert/quantize.h"

namespace quantd::convert {

// `recipe` takes the place of that in `args`.
absl::StatusOr<QuantizeReport> QuantizeGguf(const Server& server, const QuantizeArgs& args,
                                            const GgufRecipe& recipe, Observer& observer);

// Writes a safetensors file if the output is named as one, and otherwise a GGUF file.
absl::StatusOr<DequantizeReport> DequantizeGguf(const Server& server, const DequantizeArgs& args,
                                                Observer& observer);

absl::StatusOr<Trial> TryGguf(const Server& server, const Gguf& model, const GgufRecipe& recipe,
                              int jobs, Observer& observer);

}  // namespace quantd::convert
