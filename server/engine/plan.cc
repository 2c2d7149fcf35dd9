#include "server/engine/plan.h"

#include <algorithm>
#include <utility>

#include "server/backend/slot_pool.h"
#include "server/runtime/offsets.h"

namespace quantd::server {

uint8_t* Plan::Bases::Of(const Place& place) const {
  if (place.home == Home::kInPlace) return place.shared;
  if (place.home == Home::kSlot) return format::At(mirror, place.offset);
  return format::At(place.home == Home::kHeld ? held : weights, place.offset);
}

Plan::Plan(Program program, int64_t slot_bytes, const ops::Sizer& sizer, const SharedParts& shared)
    : program_(std::move(program)),
      // A matmul keeps its pieces, on which the last bits of its result depend.
      whole_(shared.device && program_.operands().rows == 0) {
  program_.PlanTurns(sizer);
  Append(slot_end_, std::ssize(slot_constants()));
  ChoosePieces(slot_bytes);
  if (pieces_ > 0) workspace_ = Append(held_bytes_, program_.WorkspaceBytes(sizer));
  inputs_ = PlaceAll(program_.operands().inputs, shared);
  fault_offset_ = Append(slot_end_, sizeof(format::Fault));
  note_offset_ = Append(slot_end_, program_.NoteBytes());
  outputs_ = PlaceAll(program_.operands().outputs, shared);
  int64_t mirror_end = slot_end_;
  for (auto* places : {&inputs_, &outputs_}) {
    for (Place& place : *places) {
      if (!place.streams() || place.shared == nullptr) continue;
      place.offset = Append(mirror_end, ExtentOf(place, 0).bytes);
    }
  }
  // The caller's memory under that name is the input's. What is read back is the server's to use.
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (program_.operands().outputs[i].role == ops::Role::kResident) outputs_[i].shared = nullptr;
  }
  if (pieces_ == 0) return;
  turns_ = program_.Turns(sizer);
  // A shorter piece can need more, by splitting K further.
  scratch_.bytes = std::max(program_.ScratchBytes(sizer, UnitsOf(0)),
                            program_.ScratchBytes(sizer, UnitsOf(pieces_ - 1)));
  scratch_.offset =
      Append(held_bytes_, scratch_.bytes * std::min<int64_t>(pieces_, SlotPool::kDepth));
}

std::span<const uint8_t> Plan::slot_constants() const {
  if (program_.constants_offset()) return {};
  return program_.constants();
}

void Plan::ChoosePieces(int64_t slot_bytes) {
  const ops::Operands& operands = program_.operands();
  int64_t room = slot_bytes - slot_end_ - format::kAlignment;
  int64_t unit_bytes = 0;
  for (const auto* list : {&operands.inputs, &operands.outputs}) {
    for (const ops::Operand& operand : *list) {
      unit_bytes += operand.role == ops::Role::kStreamed ? operand.part.unit_bytes : 0;
      room -= format::kAlignment;
    }
  }
  whole_ |= operands.whole || unit_bytes > room || unit_bytes == 0;
  if (whole_) {
    piece_units_ = operands.units;
    pieces_ = program_.computes() ? 1 : 0;
  } else if (operands.units > 0) {
    // Pieces of equal size, in round numbers of units where there are many: a matmul's kernels work
    // on multiples of 64 rows.
    const int64_t most = room / unit_bytes;
    const int64_t step = most >= 64 ? 64 : 1;
    const int64_t even =
        format::CeilDiv(operands.units, format::CeilDiv(operands.units, most / step * step));
    piece_units_ = std::min(format::RoundUp(even, step), operands.units);
    pieces_ = format::CeilDiv(operands.units, piece_units_);
  }
}

std::vector<Plan::Place> Plan::PlaceAll(const std::vector<ops::Operand>& operands,
                                        const SharedParts& shared) {
  std::vector<Place> places;
  for (const ops::Operand& operand : operands) {
    Place& place = places.emplace_back(Place{operand.part, operand.part.bytes(), operand.checked});
    const SharedParts::Place found = shared.Find(operand.part.name);
    place.shared = found.start.get();
    if (operand.role == ops::Role::kResident) {
      const WeightsLayout::Item& item = program_.ItemOf(operand);
      place.home = item.kept ? Home::kWeights : Home::kHeld;
      place.offset = item.offset + (item.kept ? 0 : workspace_);
    } else if (operand.role != ops::Role::kStreamed || whole_) {
      int64_t bytes = place.bytes;
      if (operand.role == ops::Role::kAccumulated) {
        bytes = place.batch_bytes =
            std::min(bytes, operand.part.unit_bytes * program_.BatchUnits());
      }
      place.home = found.usable_in_place ? Home::kInPlace : Home::kHeld;
      if (place.home == Home::kHeld) place.offset = Append(held_bytes_, bytes);
    } else if (place.shared == nullptr) {
      place.offset = Append(slot_end_, ExtentOf(place, 0).bytes);
    }
  }
  return places;
}

ops::Piece Plan::UnitsOf(int64_t piece) const {
  const int64_t first = piece * piece_units_;
  return {first, std::min(piece_units_, program_.operands().units - first)};
}

Plan::Extent Plan::ExtentOf(const Place& place, int64_t piece) const {
  if (!place.streams()) return {0, place.bytes};
  const int64_t piece_bytes = piece_units_ * place.part.unit_bytes;
  return {piece * piece_bytes, std::min(piece_bytes, place.bytes - piece * piece_bytes)};
}

Plan::Extent Plan::LoadedFor(const Place& input, int64_t turn) const {
  const std::optional<int64_t> batch = program_.BatchOf(turn);
  if (input.batch_bytes == 0) return {0, input.bytes};
  if (!batch) return {input.bytes, 0};
  const int64_t offset = *batch * input.batch_bytes;
  return {offset, std::min(input.batch_bytes, input.bytes - offset)};
}

Memory Plan::MemoryOf(int64_t piece, const Bases& bases) const {
  Memory memory{.weights = bases.weights,
                .constants = bases.mirror,
                .workspace = format::At(bases.held, workspace_),
                .scratch = format::At(bases.held,
                                      scratch_.offset + piece % SlotPool::kDepth * scratch_.bytes),
                .note = format::At(bases.mirror, note_offset_)};
  for (const auto* places : {&inputs_, &outputs_}) {
    for (const Place& place : *places) memory.operands.Set(place.part.name, bases.Of(place));
  }
  return memory;
}

Memory Plan::MemoryOfTurn(int64_t turn, const Bases& bases) const {
  Memory memory = MemoryOf(0, bases);
  for (const Place& input : inputs_) {
    if (input.home != Home::kInPlace) continue;
    memory.operands.Set(input.part.name, bases.Of(input) + LoadedFor(input, turn).offset);
  }
  return memory;
}

}  // namespace quantd::server
