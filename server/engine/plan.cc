#include "server/engine/plan.h"

#include <algorithm>
#include <utility>

#include "server/backend/slot_pool.h"
#include "server/engine/offsets.h"

namespace quantd::server {
namespace {

using format::kAlignment;

std::vector<Plan::Place> PlacesIn(const WeightsLayout& layout) {
  std::vector<Plan::Place> places;
  places.reserve(layout.items.size());
  for (const WeightsLayout::Item& item : layout.items) {
    places.push_back({item.part, item.part.bytes(), Plan::Home::kWeights, item.offset});
  }
  return places;
}

std::vector<void*> Pointers(const std::vector<Plan::Place>& places, const Plan::Bases& bases) {
  std::vector<void*> pointers;
  pointers.reserve(places.size());
  for (const Plan::Place& place : places) pointers.push_back(bases.Of(place));
  return pointers;
}

}  // namespace

uint8_t* Plan::Bases::Of(Home home, int64_t offset) const {
  if (home == Home::kSlot) return format::At(mirror, offset);
  return format::At(home == Home::kHeld ? held : weights, offset);
}

Plan::Plan(Operation operation, int64_t units)
    : operation_(std::move(operation)),
      tables_(format::Tables(Subject(operation_).scheme)),
      units_(units) {
  Append(slot_end_, std::ssize(tables_));
}

Plan::Plan(Operation operation, const Signature& signature, const Setting& setting,
           const WeightsLayout* resident)
    : Plan(std::move(operation), signature.units) {
  ChooseTiles(signature, setting.slot_bytes);
  inputs_ = PlaceParts(signature.inputs, setting.shared);
  fault_offset_ = Append(slot_end_, sizeof(format::Fault));
  outputs_ = PlaceParts(signature.outputs, setting.shared);
  int64_t mirror_end = slot_end_;
  for (auto* places : {&inputs_, &outputs_}) {
    for (Place& place : *places) {
      if (!place.streams() || place.shared == nullptr) continue;
      place.offset = Append(mirror_end, ExtentOf(place, 0).bytes);
    }
  }
  if (resident != nullptr) {
    operands_ = PlacesIn(*resident);
    if (resident->info.bias && inputs_[0].part.name == "bias") operands_.pop_back();
    packed_ = {{}, 0, Home::kWeights, resident->packed_offset};
  }
  operands_.insert(operands_.end(), inputs_.begin(), inputs_.end());
  results_ = outputs_;
  if (tiles_ == 0) return;
  const format::Task first = TileTask(0, {});
  if (const auto* matmul = std::get_if<format::MatmulTask>(&first); matmul && resident == nullptr) {
    const int64_t bytes = setting.driver.PackedBytes(*matmul);
    packed_ = {{}, bytes, Home::kHeld, Append(held_bytes_, bytes)};
  }
  ReserveScratch(setting.driver);
}

Plan::Plan(const PutWeightsOp& put, const Signature& signature, const Setting& setting,
           const WeightsLayout& layout)
    : Plan(QuantizeFor(put.weights), 0) {
  whole_ = true;
  fault_offset_ = Append(slot_end_, sizeof(format::Fault));
  outputs_ = PlacesIn(layout);
  results_.assign(outputs_.begin(), outputs_.end() - (put.weights.bias ? 1 : 0));
  packed_ = {{}, layout.packed_bytes, Home::kWeights, layout.packed_offset};
  for (const Part& part : signature.inputs) {
    const auto stored = std::find_if(outputs_.begin(), outputs_.end(), [&](const Place& place) {
      return place.part.name == part.name;
    });
    inputs_.push_back(stored != outputs_.end() ? *stored : PlaceParts({part}, setting.shared)[0]);
    inputs_.back().shared = setting.shared.Find(part.name);
  }
  if (!put.quantize) return;
  operands_ = {inputs_.back()};
  units_ = tile_units_ = format::Describe(operation_).units;
  tiles_ = 1;
  ReserveScratch(setting.driver);
}

void Plan::ChooseTiles(const Signature& signature, int64_t slot_bytes) {
  int64_t room = slot_bytes - slot_end_ - kAlignment;
  int64_t unit_bytes = 0;
  for (const auto* parts : {&signature.inputs, &signature.outputs}) {
    for (const Part& part : *parts) {
      unit_bytes += part.unit_bytes;
      room -= kAlignment;
    }
  }
  whole_ = signature.whole || unit_bytes > room || unit_bytes == 0;
  if (whole_) {
    tile_units_ = units_;
    tiles_ = 1;
  } else if (units_ > 0) {
    // Tiles of equal size, in round numbers of units where there are many: a matmul's kernels work
    // on multiples of 64 rows.
    const int64_t most = room / unit_bytes;
    const int64_t step = most >= 64 ? 64 : 1;
    const int64_t even = format::CeilDiv(units_, format::CeilDiv(units_, most / step * step));
    tile_units_ = std::min(format::RoundUp(even, step), units_);
    tiles_ = format::CeilDiv(units_, tile_units_);
  }
}

std::vector<Plan::Place> Plan::PlaceParts(const std::vector<Part>& parts,
                                          const SharedParts& shared) {
  std::vector<Place> places;
  for (const Part& part : parts) {
    const Home home = whole_ || part.unit_bytes == 0 ? Home::kHeld : Home::kSlot;
    Place& place = places.emplace_back(Place{part, part.bytes(), home, 0, shared.Find(part.name)});
    if (place.streams() && place.shared != nullptr) continue;
    place.offset = Append(place.streams() ? slot_end_ : held_bytes_, ExtentOf(place, 0).bytes);
  }
  return places;
}

void Plan::ReserveScratch(const Driver& driver) {
  // A shorter tile can need more, by splitting K further.
  scratch_.bytes =
      std::max(driver.ScratchBytes(TileTask(0, {})), driver.ScratchBytes(TileTask(tiles_ - 1, {})));
  scratch_.offset =
      Append(held_bytes_, scratch_.bytes * std::min<int64_t>(tiles_, SlotPool::kDepth));
}

Plan::Extent Plan::ExtentOf(const Place& place, int64_t tile) const {
  if (!place.streams()) return {0, place.bytes};
  const int64_t tile_bytes = tile_units_ * place.part.unit_bytes;
  return {tile * tile_bytes, std::min(tile_bytes, place.bytes - tile * tile_bytes)};
}

format::Task Plan::TileTask(int64_t tile, const Bases& bases) const {
  const int64_t first = tile * tile_units_;
  format::Task task = format::Bind(operation_, first, std::min(tile_units_, units_ - first),
                                   Pointers(operands_, bases), Pointers(results_, bases),
                                   bases.mirror != nullptr ? bases.mirror : tables_.data());
  if (auto* matmul = std::get_if<format::MatmulTask>(&task)) matmul->packed = bases.Of(packed_);
  return task;
}

format::Task Plan::PrepackTask(const Bases& bases) const {
  if (std::holds_alternative<MatmulOp>(operation_)) {
    return format::PrepackTask{std::get<format::MatmulTask>(TileTask(0, bases)).weights,
                               bases.Of(packed_)};
  }
  std::vector<void*> parts = Pointers(results_, bases);
  // The place of x, which a prepack does not read.
  parts.push_back(nullptr);
  const format::Task matmul =
      format::Bind(OneRowMatmul({Subject(operation_)}), 0, 1, parts, parts, bases.mirror);
  return format::PrepackTask{std::get<format::MatmulTask>(matmul).weights, bases.Of(packed_)};
}

uint8_t* Plan::Scratch(int64_t tile, const Bases& bases) const {
  return bases.Of(Home::kHeld, scratch_.offset + tile % SlotPool::kDepth * scratch_.bytes);
}

}  // namespace quantd::server
