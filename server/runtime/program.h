#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/ops/block.h"
#include "kernels/ops/turns.h"
#include "server/runtime/weights_layout.h"

namespace quantd::server {

// Where a device has what one piece of a program needs. All null, it serves to size the piece.
struct Memory {
  // Each operand that is not resident, at the piece's own stretch of it.
  ops::Bindings operands = {};
  // The start of the resident weights' allocation.
  uint8_t* weights = nullptr;
  // A copy of Program::constants, unless those are resident.
  const void* constants = nullptr;
  // Program::WorkspaceBytes that last as long as the operation.
  void* workspace = nullptr;
  // Program::ScratchBytes for this piece alone.
  void* scratch = nullptr;
  // Program::NoteBytes, which come back to the host after a turn.
  void* note = nullptr;
};

// An operation as a device runs it: Setup for each turn, one after another, and then Tasks for each
// piece, in any order. It knows nothing of how bytes arrive, or of other operations.
class Program {
 public:
  // These throw FormatError. The layout must outlive the program.
  explicit Program(Operation operation);
  Program(const ResidentMatmulOp& op, const WeightsLayout& weights);
  Program(const ApplyOp& op, const WeightsLayout& weights);
  // These fill the weights' memory. Their outputs are all that it stores, read back.
  Program(const PutWeightsOp& op, const WeightsLayout& weights);
  Program(const PutBlockOp& op, const WeightsLayout& weights);

  // Those that cross to the device and back.
  const ops::Operands& operands() const { return operands_; }
  // Of a block, this is the first layer.
  const QuantizedInfo& subject() const { return Subject(operation_); }
  // The values that it converts or puts, or the weights by which it multiplies each row.
  int64_t elements() const;
  // That of the block which it runs, or empty.
  std::string_view block_kind() const;
  // Where a resident operand lies: in the weights' allocation, or in the workspace.
  const WeightsLayout::Item& ItemOf(const ops::Operand& operand) const;

  // Bytes that the kernels read besides the operands.
  const std::vector<uint8_t>& constants() const { return constants_; }
  // Set if they are resident: where, in the weights' allocation, they are to be stored.
  std::optional<int64_t> constants_offset() const;

  // Whether the units of programs like this one can be joined into one piece, and whether `other`
  // is like it. Their weights must be the same.
  bool joinable() const { return joinable_; }
  bool JoinsWith(const Program& other) const;

  // Cuts a solve into turns for these kernels. What follows is of no use for one until then.
  void PlanTurns(const ops::Sizer& sizer) { turns_ = {operation_, sizer}; }

  // Whether there is anything to run.
  bool computes() const;
  const Method& method() const { return ops::MethodOf(operation_); }
  std::optional<DType> activations() const { return ops::ActivationsOf(operation_); }
  int64_t WorkspaceBytes(const ops::Sizer& sizer) const;
  int64_t ScratchBytes(const ops::Sizer& sizer, ops::Piece piece) const;

  int64_t Turns(const ops::Sizer& sizer) const;
  // The batch of the accumulated operand that a turn needs in place. Without one, it needs all the
  // whole operands.
  std::optional<int64_t> BatchOf(int64_t turn) const;
  int64_t BatchUnits() const { return turns_.BatchUnits(); }
  ops::TaskList Setup(const Memory& memory, int64_t turn = 0) const;
  ops::TaskList Tasks(ops::Piece piece, const Memory& memory) const;

  // Where bad values are counted from, in a turn and in a piece.
  ops::Watched WatchedBy(int64_t turn) const;
  ops::Watched WatchedBy(ops::Piece piece) const;
  // What the last turn's note has to tell the caller.
  int64_t NoteBytes() const { return turns_.count() > 0 ? ops::Turns::kNoteBytes : 0; }
  std::vector<std::string> Warnings(const uint8_t* note) const { return turns_.Warnings(note); }

  // For an operand that is `checked`: its bytes from `offset` on. Throws FormatError.
  void Check(const Part& part, int64_t offset, std::span<const uint8_t> bytes) const;

 private:
  // Null unless it runs a block.
  const BlockRecipe* recipe() const;
  // Of the parts that a put does not keep, with which its workspace starts.
  int64_t PartsBytes() const;
  ops::Bindings BindingsIn(const Memory& memory) const;
  // Makes the bindings of a whole resident layer those that one piece of an ApplyOp reads.
  void Narrow(ops::Piece piece, ops::Bindings& at) const;
  std::vector<ops::Task> Bind(ops::Piece piece, const Memory& memory,
                              format::ScratchArena& intermediates) const;
  // Has the tasks of an ApplyOp read a layer of which only the packed form is kept.
  void ReadPacked(ops::Piece piece, const Memory& memory, ops::Task& task) const;
  // Whether the weights of a matmul are not yet packed as it needs them.
  bool PacksForItself() const;
  // The program's matmul, if that is so.
  std::optional<ops::MatmulTask> OwnMatmul(const Memory& memory) const;

  Operation operation_;
  ops::Operands operands_;
  ops::Turns turns_;
  const WeightsLayout* weights_ = nullptr;
  // Its layer is the one that `operation_` reads.
  std::optional<ApplyOp> applied_;
  std::vector<uint8_t> constants_;
  bool puts_ = false;
  bool runs_operation_ = true;
  bool joinable_ = false;
};

// The bytes of an output that its caller gets. A ragged part is filled up with negative entries.
std::span<const uint8_t> Trimmed(const Part& part, std::span<const uint8_t> bytes);

}  // namespace quantd::server
