#include "server/runtime/program.h"

#include <algorithm>

#include "kernels/ops/block_tasks.h"

namespace quantd::server {
namespace {

const WeightsInfo& OnlyLayerOf(const WeightsLayout& weights) {
  Require(!weights.info.recipe, "the handle names a block, which is for the RPC Apply");
  return weights.info.layers[0];
}

}  // namespace

Program::Program(Operation operation)
    : operation_(std::move(operation)),
      operands_(ops::Describe(operation_)),
      constants_(format::Tables(subject().scheme)) {}

Program::Program(const ResidentMatmulOp& op, const WeightsLayout& weights)
    : operation_(ops::FullMatmul(OnlyLayerOf(weights), op)),
      operands_(ops::Describe(OnlyLayerOf(weights), op)),
      weights_(&weights),
      // Where the matmul is whole, as with outliers, each row depends on the others.
      joinable_(!op.reproducible && !op.bias && !operands_.whole) {}

Program::Program(const ApplyOp& op, const WeightsLayout& weights)
    : operation_(ops::OperationOf(weights.info, op)),
      operands_(ops::Describe(weights.info, op)),
      weights_(&weights),
      applied_(op),
      joinable_(op.action == ApplyOp::Action::kRun && !op.reproducible) {}

Program::Program(const PutWeightsOp& op, const WeightsLayout& weights)
    : operation_(ops::QuantizeFor(op)),
      operands_(ops::Describe(op)),
      weights_(&weights),
      constants_(weights.tables),
      puts_(true),
      runs_operation_(op.quantize) {}

Program::Program(const PutBlockOp& op, const WeightsLayout& weights)
    : operation_(DequantizeOp{op.block.layers.at(0).quantized}),
      operands_(ops::Describe(op)),
      weights_(&weights),
      constants_(weights.tables),
      puts_(true),
      runs_operation_(false) {}

const BlockRecipe* Program::recipe() const {
  const bool runs = applied_ && applied_->action == ApplyOp::Action::kRun;
  return runs && weights_->info.recipe ? &*weights_->info.recipe : nullptr;
}

int64_t Program::elements() const {
  if (applied_ && recipe() != nullptr) return ops::WeightsForRow(weights_->info, applied_->top_k);
  if (!puts_) return Elements(subject().tensor.shape);
  int64_t sum = 0;
  for (const WeightsInfo& layer : weights_->info.layers)
    sum += weights_->info.experts() * Elements(layer.quantized.tensor.shape);
  return sum;
}

std::string_view Program::block_kind() const {
  return recipe() != nullptr ? ops::KindOf(*recipe()) : "";
}

void Program::Check(const Part& part, int64_t offset, std::span<const uint8_t> bytes) const {
  if (weights_ == nullptr || !weights_->info.recipe)
    return ops::CheckContent(operation_, offset, bytes);
  format::CheckContent(weights_->info.layer(ops::LayerOfPart(part.name)).quantized, offset, bytes);
}

const WeightsLayout::Item& Program::ItemOf(const ops::Operand& operand) const {
  return *std::ranges::find(weights_->items, operand.part.name, &WeightsLayout::Item::name);
}

std::optional<int64_t> Program::constants_offset() const {
  return puts_ ? std::optional(weights_->tables_offset) : std::nullopt;
}

bool Program::JoinsWith(const Program& other) const {
  const auto unit = [](const ops::Operand& operand) {
    return std::pair(operand.part.tensor.dtype, operand.part.unit_bytes);
  };
  return joinable_ && other.joinable_ && weights_ == other.weights_ &&
         activations() == other.activations() &&
         std::ranges::equal(operands_.inputs, other.operands_.inputs, {}, unit, unit) &&
         std::ranges::equal(operands_.outputs, other.operands_.outputs, {}, unit, unit);
}

bool Program::computes() const {
  return runs_operation_ || std::ranges::any_of(weights_->layers, [](const auto& layer) {
           return layer.packed_bytes > 0;
         });
}

int64_t Program::PartsBytes() const {
  return puts_ ? weights_->info.experts() * weights_->workspace_stride : 0;
}

ops::Bindings Program::BindingsIn(const Memory& memory) const {
  ops::Bindings at;
  at.tables = memory.constants != nullptr ? memory.constants : constants_.data();
  at.workspace = format::At(static_cast<uint8_t*>(memory.workspace), PartsBytes());
  if (weights_ != nullptr) weights_->Bind(memory.weights, applied_ ? applied_->layer : 0, at);
  if (PacksForItself()) at.packed = memory.workspace;
  // Last, since a caller's operand takes the place of a resident one of the same name.
  at.Add(memory.operands);
  return at;
}

void Program::Narrow(ops::Piece piece, ops::Bindings& at) const {
  if (const auto* matmul = std::get_if<MatmulOp>(&operation_)) {
    if (!matmul->bias) at.Set("bias", nullptr);
    return;
  }
  for (const Part& part : operands_.layout.parts) {
    at.Set(part.name, format::At(static_cast<uint8_t*>(at[part.name]),
                                 piece.first * operands_.grain * part.unit_bytes));
  }
}

std::vector<ops::Task> Program::Bind(ops::Piece piece, const Memory& memory,
                                     format::ScratchArena& intermediates) const {
  if (applied_ && recipe() != nullptr) {
    std::vector<ops::Linear> layers;
    layers.reserve(weights_->layers.size());
    for (int64_t i = 0; i < std::ssize(weights_->layers); ++i)
      layers.push_back(weights_->LinearAt(memory.weights, i));
    return ops::BlockTasks(*recipe(), std::move(layers), weights_->stride, *applied_, operands_,
                           piece, memory.operands, intermediates);
  }
  ops::Bindings at = BindingsIn(memory);
  if (applied_) Narrow(piece, at);
  std::vector<ops::Task> tasks;
  if (runs_operation_) tasks = ops::Tasks(operation_, operands_, piece, at, intermediates);
  if (applied_ && weights_->LayerOf(applied_->layer).only_packed)
    ReadPacked(piece, memory, tasks.at(0));
  for (int64_t i = 0; puts_ && i < weights_->info.experts() * std::ssize(weights_->layers); ++i) {
    if (weights_->LayerOf(i).packed_bytes == 0) continue;
    const ops::Linear layer =
        weights_->LinearAt(memory.weights, i, static_cast<uint8_t*>(memory.workspace));
    tasks.emplace_back(
        ops::PrepackTask{layer.weights, weights_->info.layer(i).transpose, layer.packed});
  }
  return tasks;
}

void Program::ReadPacked(ops::Piece piece, const Memory& memory, ops::Task& task) const {
  const int64_t number = applied_ ? applied_->layer : 0;
  const bool transpose = weights_->info.layer(number).transpose;
  if (auto* matmul = std::get_if<ops::MatmulTask>(&task)) {
    matmul->backward = matmul->transpose != transpose;
    return;
  }
  const ops::Linear layer = weights_->LinearAt(memory.weights, number);
  const Part& values = operands_.outputs[0].part;
  std::get<ops::DequantizeTask>(task).packed = {
      layer.weights, transpose, layer.packed,
      piece.first * values.unit_bytes / SizeOf(values.tensor.dtype)};
}

bool Program::PacksForItself() const {
  return weights_ == nullptr || (applied_ && applied_->action == ApplyOp::Action::kMultiplyBack &&
                                 !weights_->LayerOf(applied_->layer).only_packed);
}

std::optional<ops::MatmulTask> Program::OwnMatmul(const Memory& memory) const {
  if (!PacksForItself()) return std::nullopt;
  format::ScratchArena unused;
  for (const ops::Task& task : Bind({0, operands_.units}, memory, unused)) {
    if (const auto* matmul = std::get_if<ops::MatmulTask>(&task)) return *matmul;
  }
  return std::nullopt;
}

int64_t Program::WorkspaceBytes(const ops::Sizer& sizer) const {
  if (turns_.count() > 0 || puts_) return PartsBytes() + turns_.WorkspaceBytes();
  const std::optional<ops::MatmulTask> matmul = OwnMatmul({});
  return matmul ? sizer.PackedBytes(matmul->weights, matmul->transpose) : 0;
}

// A matmul's one turn packs the weights that came with it.
int64_t Program::Turns(const ops::Sizer& sizer) const {
  return std::max<int64_t>(turns_.count(), !puts_ && WorkspaceBytes(sizer) > 0 ? 1 : 0);
}

std::optional<int64_t> Program::BatchOf(int64_t turn) const {
  return turn < turns_.count() ? turns_.BatchOf(turn) : std::nullopt;
}

ops::Watched Program::WatchedBy(int64_t turn) const {
  return turn < turns_.count() ? turns_.WatchedBy(turn) : WatchedBy(ops::Piece());
}

ops::Watched Program::WatchedBy(ops::Piece piece) const {
  const Part input = ops::PartNamed(operands_.signature().inputs, operands_.watched);
  return {operands_.watched, piece.first * input.unit_bytes / SizeOf(input.tensor.dtype),
          operands_.not_finite};
}

ops::TaskList Program::Setup(const Memory& memory, int64_t turn) const {
  if (turn < turns_.count()) return {{turns_.TaskOf(turn, BindingsIn(memory), memory.note)}};
  const std::optional<ops::MatmulTask> matmul = OwnMatmul(memory);
  if (!matmul) return {};
  return {{ops::PrepackTask{matmul->weights, matmul->transpose, memory.workspace}}};
}

// Scratch holds the intermediates, and then what the kernels need for themselves.
int64_t Program::ScratchBytes(const ops::Sizer& sizer, ops::Piece piece) const {
  format::ScratchArena intermediates;
  int64_t most = 0;
  for (const ops::Task& task : Bind(piece, {}, intermediates)) {
    most = std::max(most, sizer.ScratchBytes(task));
  }
  return intermediates.used() + most;
}

ops::TaskList Program::Tasks(ops::Piece piece, const Memory& memory) const {
  format::ScratchArena intermediates(memory.scratch);
  return {Bind(piece, memory, intermediates), intermediates.Scratch<uint8_t>(0)};
}

std::span<const uint8_t> Trimmed(const Part& part, std::span<const uint8_t> bytes) {
  if (!part.ragged) return bytes;
  size_t end = 0;
  while (end < bytes.size() && format::LoadAligned<int64_t>(&bytes[end]) >= 0) end += 8;
  return bytes.first(end);
}

}  // namespace quantd::server
