#include "server/engine/fault.h"

#include "common/status.h"

namespace quantd::server {

absl::Status Explain(const format::Fault& fault, const Part& input, int64_t offset,
                     const std::optional<Origin>& origin) {
  const int64_t element =
      (origin ? origin->first_element : 0) + offset / SizeOf(input.tensor.dtype) + fault.position();
  Shape index = origin ? origin->shape : input.tensor.shape;
  int64_t rest = element;
  for (auto dimension = index.rbegin(); dimension != index.rend(); ++dimension) {
    const int64_t size = *dimension;
    *dimension = rest % size;
    rest /= size;
  }
  const std::string where = absl::StrCat(input.name, ToString(index), " (element ", element, ")");

  if (fault.kind() == format::Fault::Kind::kNotUint4) return Invalid(where, " is above 15");
  if (fault.kind() == format::Fault::Kind::kScaleOverflow) {
    return Invalid("the scale or shift of the group that starts at ", where,
                   " overflows its stored type");
  }
  const bool narrowed = input.name == "x";
  return Invalid(where,
                 narrowed ? " is NaN, infinite or too large for f16" : " is NaN or infinite");
}

}  // namespace quantd::server
