// Decides where an operation's parts lie, and how many units go to the device at a time.
#pragma once

#include <cstdint>
#include <vector>

#include "quantd/format/operation.h"
#include "quantd/format/task.h"
#include "server/backend/driver.h"
#include "server/engine/regions.h"
#include "server/engine/weights.h"

namespace quantd::server {

// A part either *streams*, a tile at a time through a slot, or is *held* whole in the operation's
// device memory, or belongs to resident weights. Parts that every tile needs are held. So are all
// the parts if the format needs the whole tensor, or if one unit does not fit in a slot; there is
// then a single tile.
//
// A slot holds, in order: the scheme's tables, the streamed inputs, a format::Fault, and the
// streamed outputs. One copy takes the first three to the device and one brings the last two back.
// Streamed parts in shared memory come after those, and have copies of their own.
class Plan {
 public:
  enum class Home : uint8_t { kSlot, kHeld, kWeights };

  struct Place {
    Part part;
    int64_t bytes = 0;
    Home home = Home::kSlot;
    int64_t offset = 0;
    // The whole part in shared memory, or null.
    uint8_t* shared = nullptr;

    bool streams() const { return home == Home::kSlot; }
  };

  // Where each home starts on the device.
  struct Bases {
    uint8_t* mirror = nullptr;
    uint8_t* held = nullptr;
    uint8_t* weights = nullptr;

    uint8_t* Of(Home home, int64_t offset) const;
    uint8_t* Of(const Place& place) const { return Of(place.home, place.offset); }
  };

  struct Extent {
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  struct Setting {
    int64_t slot_bytes;
    const Driver& driver;
    const SharedParts& shared;
  };

  // `signature` has the parts that cross the wire. A matmul's other inputs are in `resident`.
  Plan(Operation operation, const Signature& signature, const Setting& setting,
       const WeightsLayout* resident = nullptr);
  // Fills the weights' memory. Its outputs are all that the weights store, read back.
  Plan(const PutWeightsOp& put, const Signature& signature, const Setting& setting,
       const WeightsLayout& layout);

  const Operation& operation() const { return operation_; }
  const std::vector<Place>& inputs() const { return inputs_; }
  const std::vector<Place>& outputs() const { return outputs_; }
  const std::vector<uint8_t>& tables() const { return tables_; }
  int64_t tiles() const { return tiles_; }
  int64_t held_bytes() const { return held_bytes_; }
  bool needs_prepack() const { return packed_.bytes > 0; }
  int64_t fault_offset() const { return fault_offset_; }
  int64_t slot_end() const { return slot_end_; }

  // The bytes of a part that belong to a tile; all of them unless it streams.
  Extent ExtentOf(const Place& place, int64_t tile) const;

  format::Task TileTask(int64_t tile, const Bases& bases) const;
  format::Task PrepackTask(const Bases& bases) const;
  // No two of SlotPool::kDepth consecutive tiles share scratch.
  uint8_t* Scratch(int64_t tile, const Bases& bases) const;

 private:
  Plan(Operation operation, int64_t units);
  void ChooseTiles(const Signature& signature, int64_t slot_bytes);
  std::vector<Place> PlaceParts(const std::vector<Part>& parts, const SharedParts& shared);
  void ReserveScratch(const Driver& driver);

  Operation operation_;
  std::vector<uint8_t> tables_;
  std::vector<Place> inputs_;
  std::vector<Place> outputs_;
  // What a tile's task reads and writes, in the order of the operation's own signature.
  std::vector<Place> operands_;
  std::vector<Place> results_;
  int64_t units_;
  bool whole_ = false;
  int64_t tile_units_ = 0;
  int64_t tiles_ = 0;
  int64_t fault_offset_ = 0;
  int64_t slot_end_ = 0;
  int64_t held_bytes_ = 0;
  // Its size is 0 unless this plan has to write it.
  Place packed_;
  // Of one tile.
  Extent scratch_;
};

}  // namespace quantd::server
