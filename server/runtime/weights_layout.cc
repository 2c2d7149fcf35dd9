#include "server/runtime/weights_layout.h"

#include <algorithm>

#include "server/runtime/offsets.h"

namespace quantd::server {

WeightsLayout::WeightsLayout(ResidentInfo resident, const ops::Sizer& sizer)
    : info(std::move(resident)) {
  for (const WeightsInfo& weights : info.layers) {
    const ops::Operands operands = ops::Describe(PutWeightsOp{weights});
    Layer& layer = layers.emplace_back(Layer{operands.layout});
    const std::vector<uint8_t> own = format::Tables(weights.quantized.scheme);
    layer.tables_offset = format::RoundUp(std::ssize(tables), format::kAlignment);
    tables.resize(layer.tables_offset);
    tables.insert(tables.end(), own.begin(), own.end());

    const format::Matrix matrix = LinearAt(nullptr, std::ssize(layers) - 1).weights;
    layer.only_packed = sizer.PacksWhole(matrix, weights.transpose);
    for (const ops::Operand& stored : operands.outputs) {
      const bool kept = !layer.only_packed || stored.part.name == "bias";
      layer.items.push_back(
          {stored.part.name, Append(kept ? stride : workspace_stride, stored.part.bytes()), kept});
    }
    layer.packed_bytes = sizer.PackedBytes(matrix, weights.transpose);
    layer.packed_offset = Append(stride, layer.packed_bytes);
  }
  const int64_t count = std::ssize(layers);
  for (int64_t number = 0; number < info.experts() * count; ++number) {
    for (const Item& item : LayerOf(number).items) {
      items.push_back({info.recipe ? ops::PartOfLayer(number, item.name) : item.name,
                       item.offset + number / count * (item.kept ? stride : workspace_stride),
                       item.kept});
    }
  }
  bytes = info.experts() * stride;
  tables_offset = Append(bytes, std::ssize(tables));
  // Even empty weights count for something, so that the budget bounds their number.
  bytes = std::max<int64_t>(bytes, 4096);
}

void WeightsLayout::Bind(uint8_t* base, int64_t layer, ops::Bindings& at,
                         uint8_t* workspace) const {
  const Layer& own = LayerOf(layer);
  const int64_t expert = layer / std::ssize(layers);
  uint8_t* kept = format::At(base, expert * stride);
  workspace = format::At(workspace, expert * workspace_stride);
  for (const Item& item : own.items)
    at.Set(item.name, format::At(item.kept ? kept : workspace, item.offset));
  at.tables = (base != nullptr ? base + tables_offset : tables.data()) + own.tables_offset;
  at.packed = format::At(kept, own.packed_offset);
}

ops::Linear WeightsLayout::LinearAt(uint8_t* base, int64_t layer, uint8_t* workspace) const {
  ops::Bindings at;
  Bind(base, layer, at, workspace);
  const WeightsInfo& weights = info.layer(layer);
  const Shape& shape = weights.quantized.tensor.shape;
  return {at.MatrixOf(weights.quantized, LayerOf(layer).layout, shape[0], shape[1]), at["bias"],
          weights.bias.value_or(DType::kF32), at.packed};
}

}  // namespace quantd::server
