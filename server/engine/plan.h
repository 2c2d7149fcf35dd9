// Decides where an operation's parts lie, and how many units go to the device at a time.
#pragma once

#include <cstdint>
#include <vector>

#include "quantd/format/operation.h"
#include "quantd/format/task.h"
#include "server/backend/driver.h"

namespace quantd::server {

// A part either *streams*, a tile at a time through a slot, or is *held* whole in the operation's
// device memory. Parts that every tile needs are held. So are all the parts if the format needs the
// whole tensor, or if one unit does not fit in a slot; there is then a single tile.
//
// A slot holds, in order: the scheme's tables, the streamed inputs, a format::Fault, and the
// streamed outputs. One copy takes the first three to the device and one brings the last two back.
class Plan {
 public:
  struct Place {
    Part part;
    int64_t bytes = 0;
    bool held = false;
    // In the held memory, or in the slot.
    int64_t offset = 0;
  };

  struct Extent {
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  // `signature` must be the operation's.
  Plan(Operation operation, const Signature& signature, int64_t slot_bytes, const Driver& driver);

  const Operation& operation() const { return operation_; }
  const std::vector<Place>& inputs() const { return inputs_; }
  const std::vector<Place>& outputs() const { return outputs_; }
  const std::vector<uint8_t>& tables() const { return tables_; }
  int64_t tiles() const { return tiles_; }
  int64_t held_bytes() const { return held_bytes_; }
  bool needs_prepack() const { return packed_.bytes > 0; }
  int64_t fault_offset() const { return fault_offset_; }
  int64_t slot_end() const { return slot_end_; }

  // The bytes of a part that belong to a tile; all of them for a held part.
  Extent ExtentOf(const Place& place, int64_t tile) const;

  format::Task TileTask(int64_t tile, uint8_t* mirror, uint8_t* held) const;
  format::Task PrepackTask(uint8_t* mirror, uint8_t* held) const;
  // No two of SlotPool::kDepth consecutive tiles share scratch.
  uint8_t* Scratch(int64_t tile, uint8_t* held) const;

 private:
  void ChooseTiles(const Signature& signature, int64_t slot_bytes);
  std::vector<Place> PlaceParts(const std::vector<Part>& parts);
  void ReserveWorkspace(const Driver& driver);

  Operation operation_;
  std::vector<uint8_t> tables_;
  std::vector<Place> inputs_;
  std::vector<Place> outputs_;
  int64_t units_;
  bool whole_ = false;
  int64_t tile_units_ = 0;
  int64_t tiles_ = 0;
  int64_t fault_offset_ = 0;
  int64_t slot_end_ = 0;
  int64_t held_bytes_ = 0;
  Extent packed_;
  // Of one tile.
  Extent scratch_;
};

}  // namespace quantd::server
