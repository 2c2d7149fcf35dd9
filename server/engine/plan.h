// Decides where a program's operands lie, and how many units go to the device at a time.
#pragma once

#include <cstdint>
#include <vector>

#include "server/engine/regions.h"
#include "server/runtime/program.h"

namespace quantd::server {

// A streamed operand goes through a slot, a piece at a time. A whole one is *held* in the
// operation's device memory, and a resident one lies among its weights. The streamed ones are held
// too if the program needs all its units at once, or if one unit does not fit in a slot; there is
// then a single piece. So there is for a codec whose client has operands on the device. Kernels
// use those *in place*, and not held, if they can. Of an accumulated operand, one batch is held.
//
// A slot holds, in order: the program's constants, the streamed inputs, a format::Fault, any note,
// and the streamed outputs. One copy takes the first three to the device, and one brings back all
// from the fault on.
// Streamed operands in shared memory come after those, and have copies of their own.
class Plan {
 public:
  enum class Home : uint8_t { kSlot, kHeld, kWeights, kInPlace };

  struct Place {
    Part part;
    int64_t bytes = 0;
    bool checked = false;
    Home home = Home::kSlot;
    int64_t offset = 0;
    // The whole part in shared memory, or null.
    uint8_t* shared = nullptr;
    // Set if it is accumulated.
    int64_t batch_bytes = 0;

    bool streams() const { return home == Home::kSlot; }
    // Whether it is loaded before the pieces, or fetched after them.
    bool moves_whole() const { return home == Home::kHeld || home == Home::kWeights; }
  };

  // Where each home starts on the device.
  struct Bases {
    uint8_t* mirror = nullptr;
    uint8_t* held = nullptr;
    uint8_t* weights = nullptr;

    uint8_t* Of(const Place& place) const;
  };

  struct Extent {
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  Plan(Program program, int64_t slot_bytes, const ops::Sizer& sizer, const SharedParts& shared);

  const Program& program() const { return program_; }
  const std::vector<Place>& inputs() const { return inputs_; }
  const std::vector<Place>& outputs() const { return outputs_; }
  // What each slot starts with.
  std::span<const uint8_t> slot_constants() const;
  int64_t pieces() const { return pieces_; }
  int64_t held_bytes() const { return held_bytes_; }
  int64_t turns() const { return turns_; }
  int64_t fault_offset() const { return fault_offset_; }
  int64_t note_offset() const { return note_offset_; }
  int64_t slot_end() const { return slot_end_; }

  ops::Piece UnitsOf(int64_t piece) const;
  // The bytes of a part that belong to a piece; all of them unless it streams.
  Extent ExtentOf(const Place& place, int64_t piece) const;
  // The bytes of a held input that may be loaded for a turn, or after the turns for the pieces.
  Extent LoadedFor(const Place& input, int64_t turn) const;
  // No two of SlotPool::kDepth consecutive pieces share scratch.
  Memory MemoryOf(int64_t piece, const Bases& bases) const;
  Memory MemoryOfTurn(int64_t turn, const Bases& bases) const;

 private:
  void ChoosePieces(int64_t slot_bytes);
  std::vector<Place> PlaceAll(const std::vector<ops::Operand>& operands, const SharedParts& shared);

  Program program_;
  std::vector<Place> inputs_;
  std::vector<Place> outputs_;
  bool whole_ = false;
  int64_t piece_units_ = 0;
  int64_t pieces_ = 0;
  int64_t turns_ = 0;
  int64_t fault_offset_ = 0;
  int64_t note_offset_ = 0;
  int64_t slot_end_ = 0;
  int64_t held_bytes_ = 0;
  // Where these lie among what is held. The scratch is that of one piece.
  int64_t workspace_ = 0;
  Extent scratch_;
};

}  // namespace quantd::server
