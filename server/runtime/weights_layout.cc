#include "server/runtime/weights_layout.h"

#include <algorithm>

#include "server/runtime/offsets.h"

namespace quantd::server {

WeightsLayout::WeightsLayout(ResidentInfo resident, const ops::Sizer& sizer)
    : info(std::move(resident)) {
  for (const WeightsInfo& weights : info.layers) {
    const ops::Operands operands = ops::Describe(PutWeightsOp{weights});
    Layer& layer = layers.emplace_back(Layer{operands.layout});
    for (const ops::Operand& stored : operands.outputs) {
      layer.items.push_back({stored.part.name, Append(stride, stored.part.bytes())});
    }
    const std::vector<uint8_t> own = format::Tables(weights.quantized.scheme);
    layer.tables_offset = format::RoundUp(std::ssize(tables), format::kAlignment);
    tables.resize(layer.tables_offset);
    tables.insert(tables.end(), own.begin(), own.end());
  }
  const int64_t count = std::ssize(layers);
  for (int64_t number = 0; number < info.experts() * count; ++number) {
    for (const Item& item : layers[number % count].items) {
      items.push_back({info.recipe ? ops::PartOfLayer(number, item.name) : item.name,
                       item.offset + number / count * stride});
    }
  }
  bytes = info.experts() * stride;
  tables_offset = Append(bytes, std::ssize(tables));
  for (int64_t number = 0; number < count; ++number) {
    const WeightsInfo& weights = info.layers[number];
    Layer& layer = layers[number];
    layer.packed_bytes = sizer.PackedBytes(LinearAt(nullptr, number).weights, weights.transpose,
                                           weights.quantized.tensor.dtype);
    layer.packed_offset = Append(bytes, layer.packed_bytes);
  }
  // Even empty weights count for something, so that the budget bounds their number.
  bytes = std::max<int64_t>(bytes, 4096);
}

void WeightsLayout::Bind(uint8_t* base, int64_t layer, ops::Bindings& at) const {
  const Layer& own = layers[layer % layers.size()];
  uint8_t* expert = format::At(base, layer / std::ssize(layers) * stride);
  for (const Item& item : own.items) at.Set(item.name, format::At(expert, item.offset));
  at.tables = (base != nullptr ? base + tables_offset : tables.data()) + own.tables_offset;
  at.packed = format::At(base, own.packed_offset);
}

ops::Linear WeightsLayout::LinearAt(uint8_t* base, int64_t layer) const {
  ops::Bindings at;
  Bind(base, layer, at);
  const WeightsInfo& weights = info.layer(layer);
  const Shape& shape = weights.quantized.tensor.shape;
  return {at.MatrixOf(weights.quantized, layers[layer % layers.size()].layout, shape[0], shape[1]),
          at["bias"], weights.bias.value_or(DType::kF32), at.packed};
}

}  // namespace quantd::server
