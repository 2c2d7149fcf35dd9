#include "server/runtime/weights_layout.h"

#include <algorithm>

#include "server/runtime/offsets.h"

namespace quantd::server {

WeightsLayout::WeightsLayout(WeightsInfo weights, const ops::Sizer& sizer)
    : info(std::move(weights)), tables(format::Tables(info.quantized.scheme)) {
  for (const ops::Operand& stored : ops::Describe(PutWeightsOp{info}).outputs) {
    items.push_back({stored.part.name, Append(bytes, stored.part.bytes())});
  }
  tables_offset = Append(bytes, std::ssize(tables));
  ops::Bindings nowhere;
  Bind(nullptr, nowhere);
  packed_bytes = sizer.PackedBytes(MatrixAt(nowhere), info.transpose, info.quantized.tensor.dtype);
  packed_offset = Append(bytes, packed_bytes);
  // Even empty weights count for something, so that the budget bounds their number.
  bytes = std::max<int64_t>(bytes, 4096);
}

void WeightsLayout::Bind(uint8_t* base, ops::Bindings& at) const {
  for (const Item& item : items) at.Set(item.name, format::At(base, item.offset));
  at.tables = base != nullptr ? base + tables_offset : tables.data();
  at.packed = format::At(base, packed_offset);
}

format::Matrix WeightsLayout::MatrixAt(const ops::Bindings& at) const {
  const Shape& shape = info.quantized.tensor.shape;
  return at.MatrixOf(info.quantized, format::Describe(info.quantized), shape[0], shape[1]);
}

}  // namespace quantd::server
