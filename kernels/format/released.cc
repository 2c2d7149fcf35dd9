// Members that programs written for the first release may call. Later schemes have theirs inline.
#include "kernels/format/storage.h"

namespace quantd {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and prefixes
#define QUANTD_FORWARD(prefix, Type)                             \
  prefix void Type::Check() const { format::Check(*this); }      \
  prefix Layout Type::Describe(const TensorInfo& tensor) const { \
    return format::Describe({*this, tensor});                    \
  }
// NOLINTEND(bugprone-macro-parentheses)

QUANTD_FORWARD(, Affine)
QUANTD_FORWARD(, Rowwise)
QUANTD_FORWARD(, Int8)
QUANTD_FORWARD(, Int8Product)
QUANTD_FORWARD(, Fp8)
QUANTD_FORWARD(, Int4)
QUANTD_FORWARD(, Gptq)
QUANTD_FORWARD(, Awq)
QUANTD_FORWARD(template <format::BlockwiseKind kKind>, Blockwise<kKind>)
template struct Blockwise<format::BlockwiseKind::kDynamic>;
template struct Blockwise<format::BlockwiseKind::kNf4>;
template struct Blockwise<format::BlockwiseKind::kFp4>;

void Uint4::Check() const { format::Check(*this); }
Layout Uint4::Describe(const TensorInfo& tensor) { return format::Describe({Uint4{}, tensor}); }
void Int4::CheckWritable(const TensorInfo& tensor) const { format::CheckWritable({*this, tensor}); }

}  // namespace quantd
