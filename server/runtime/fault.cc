#include "server/runtime/fault.h"

namespace quantd::server {

std::string Explain(const format::Fault& fault, const ops::Operands& operands,
                    const ops::Watched& watched, const std::optional<ops::Origin>& origin) {
  const Part input = ops::PartNamed(operands.signature().inputs, watched.input);
  const bool was_cut = origin && watched.input == operands.watched;
  const int64_t element = (was_cut ? origin->first_element : 0) + watched.first + fault.position();
  Shape index = was_cut ? origin->shape : input.tensor.shape;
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
  if (fault.kind() == format::Fault::Kind::kNotHessian) {
    return where + (index[0] == index[1] ? " is negative, but it is a sum of squares"
                                         : " differs from its mirror image; give both triangles");
  }
  return where + " " + std::string(watched.not_finite);
}

}  // namespace quantd::server
