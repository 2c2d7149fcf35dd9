#include "server/engine/fault.h"

#include "common/status.h"

namespace quantd::server {

absl::Status Explain(const format::Fault& fault, const Plan& plan, int64_t tile) {
  // Kernels check "values" or "x", which is the last input.
  const Plan::Place& input = plan.inputs().back();
  const TensorInfo& tensor = input.part.tensor;
  const int64_t element =
      plan.ExtentOf(input, tile).offset / SizeOf(tensor.dtype) + fault.position();
  Shape index = tensor.shape;
  int64_t rest = element;
  for (auto dimension = index.rbegin(); dimension != index.rend(); ++dimension) {
    const int64_t size = *dimension;
    *dimension = rest % size;
    rest /= size;
  }
  const std::string where =
      absl::StrCat(input.part.name, ToString(index), " (element ", element, ")");

  if (fault.kind() == format::Fault::Kind::kNotUint4) return Invalid(where, " is above 15");
  if (fault.kind() == format::Fault::Kind::kScaleOverflow) {
    return Invalid("the scale or shift of the group that starts at ", where,
                   " overflows its stored type");
  }
  const bool narrowed = std::holds_alternative<MatmulOp>(plan.operation());
  return Invalid(where,
                 narrowed ? " is NaN, infinite or too large for f16" : " is NaN or infinite");
}

}  // namespace quantd::server
