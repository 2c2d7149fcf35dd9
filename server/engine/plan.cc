#include "server/engine/plan.h"

#include <algorithm>
#include <utility>

#include "server/backend/slot_pool.h"

namespace quantd::server {
namespace {

using format::kAlignment;

// Takes `bytes` from the end of a region, and returns where they start.
int64_t Append(int64_t& end, int64_t bytes) {
  return std::exchange(end, end + format::RoundUp(bytes, kAlignment));
}

// Tasks that are only sized have no memory.
uint8_t* At(uint8_t* base, int64_t offset) { return base == nullptr ? nullptr : base + offset; }

}  // namespace

Plan::Plan(Operation operation, const Signature& signature, int64_t slot_bytes,
           const Driver& driver)
    : operation_(std::move(operation)),
      tables_(format::Tables(Subject(operation_).scheme)),
      units_(signature.units) {
  Append(slot_end_, std::ssize(tables_));
  ChooseTiles(signature, slot_bytes);
  inputs_ = PlaceParts(signature.inputs);
  fault_offset_ = Append(slot_end_, sizeof(format::Fault));
  outputs_ = PlaceParts(signature.outputs);
  if (tiles_ > 0) ReserveWorkspace(driver);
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

std::vector<Plan::Place> Plan::PlaceParts(const std::vector<Part>& parts) {
  std::vector<Place> places;
  for (const Part& part : parts) {
    Place& place = places.emplace_back(Place{part, part.bytes(), whole_ || part.unit_bytes == 0});
    place.offset = Append(place.held ? held_bytes_ : slot_end_, ExtentOf(place, 0).bytes);
  }
  return places;
}

void Plan::ReserveWorkspace(const Driver& driver) {
  const format::Task first = TileTask(0, nullptr, nullptr);
  if (const auto* matmul = std::get_if<format::MatmulTask>(&first)) {
    packed_.bytes = driver.PackedBytes(*matmul);
    packed_.offset = Append(held_bytes_, packed_.bytes);
  }
  // A shorter tile can need more, by splitting K further.
  scratch_.bytes = std::max(driver.ScratchBytes(first),
                            driver.ScratchBytes(TileTask(tiles_ - 1, nullptr, nullptr)));
  scratch_.offset =
      Append(held_bytes_, scratch_.bytes * std::min<int64_t>(tiles_, SlotPool::kDepth));
}

Plan::Extent Plan::ExtentOf(const Place& place, int64_t tile) const {
  if (place.held) return {0, place.bytes};
  const int64_t tile_bytes = tile_units_ * place.part.unit_bytes;
  return {tile * tile_bytes, std::min(tile_bytes, place.bytes - tile * tile_bytes)};
}

format::Task Plan::TileTask(int64_t tile, uint8_t* mirror, uint8_t* held) const {
  const auto pointers = [&](const std::vector<Place>& places) {
    std::vector<void*> result;
    result.reserve(places.size());
    for (const Place& place : places)
      result.push_back(At(place.held ? held : mirror, place.offset));
    return result;
  };
  const int64_t first = tile * tile_units_;
  format::Task task =
      format::Bind(operation_, first, std::min(tile_units_, units_ - first), pointers(inputs_),
                   pointers(outputs_), mirror != nullptr ? mirror : tables_.data());
  if (auto* matmul = std::get_if<format::MatmulTask>(&task)) {
    matmul->packed = At(held, packed_.offset);
  }
  return task;
}

format::Task Plan::PrepackTask(uint8_t* mirror, uint8_t* held) const {
  return format::PrepackTask{std::get<format::MatmulTask>(TileTask(0, mirror, held)).weights,
                             held + packed_.offset};
}

uint8_t* Plan::Scratch(int64_t tile, uint8_t* held) const {
  return At(held, scratch_.offset + tile % SlotPool::kDepth * scratch_.bytes);
}

}  // namespace quantd::server
