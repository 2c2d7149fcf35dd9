#include "quantd/format/layout.h"

#include <algorithm>

namespace quantd::format {

void RequireFloat(std::string_view scheme, const TensorInfo& tensor) {
  Require(IsFloat(tensor.dtype), scheme, ": dtype is ", Name(tensor.dtype),
          "; it must be f32, f16 or bf16");
}

void RequireRank(std::string_view scheme, const TensorInfo& tensor, size_t least, size_t most) {
  if (tensor.shape.size() >= least && tensor.shape.size() <= most) return;
  Reject(scheme, ": shape ", ToString(tensor.shape), " must have ",
         least == most ? "exactly " : "at least ", least,
         least == 1 ? " dimension" : " dimensions");
}

void RequireFilledRows(std::string_view scheme, const TensorInfo& tensor) {
  RequireRank(scheme, tensor, 1, kMaxRank);
  if (Cols(tensor.shape) > 0) return;
  Reject(scheme, ": shape ", ToString(tensor.shape), " has rows of length 0, which have no scale");
}

void RequireColsMultiple(std::string_view scheme, const TensorInfo& tensor, int64_t multiple,
                         std::string_view reason) {
  if (Cols(tensor.shape) % multiple == 0) return;
  Reject(scheme, ": the last dimension of shape ", ToString(tensor.shape),
         " must be a multiple of ", multiple, ", ", reason);
}

void RequireOneOf(std::string_view scheme, std::string_view field, int64_t value,
                  std::initializer_list<int64_t> allowed) {
  if (std::find(allowed.begin(), allowed.end(), value) != allowed.end()) return;
  Reject(scheme, ": ", field, "=", value, " must be one of ", ToString(Shape(allowed)));
}

}  // namespace quantd::format
