#include "server/runtime/fault.h"

namespace quantd::server {

std::string Explain(const format::Fault& fault, const ops::Operands& operands, int64_t first,
                    const std::optional<ops::Origin>& origin) {
  const Part input = ops::PartNamed(operands.signature().inputs, operands.watched);
  const int64_t element = (origin ? origin->first_element : 0) +
                          first * input.unit_bytes / SizeOf(input.tensor.dtype) + fault.position();
  Shape index = origin ? origin->shape : input.tensor.shape;
  int64_t rest = element;
  for (auto dimension = index.rbegin(); dimension != index.rend(); ++dimension) {
    const int64_t size = *dimension;
    *dimension = rest % size;
    rest /= size;
  }
  const std::string where =
      input.name + ToString(index) + " (element " + std::to_string(element) + ")";

  if (fault.kind() == format::Fault::Kind::kNotUint4) return where + " is above 15";
  if (fault.kind() == format::Fault::Kind::kScaleOverflow) {
    return "the scale or shift of the group that starts at " + where + " overflows its stored type";
  }
  return where + " " + std::string(operands.not_finite);
}

}  // namespace quantd::server
