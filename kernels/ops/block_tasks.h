// The tasks that run a block.
#pragma once

#include <span>
#include <vector>

#include "kernels/ops/block.h"

namespace quantd::ops {

// The activation's inputs and its result have the type of x.
std::vector<Task> FeedForwardTasks(Activation activation, std::span<const Linear> layers,
                                   const RowsThrough& rows, format::ScratchArena& intermediates);

// `layers` and `stride` are as in an ExpertsTask. `operands` are those of `op`.
std::vector<Task> BlockTasks(const BlockRecipe& recipe, std::vector<Linear> layers, int64_t stride,
                             const ApplyOp& op, const Operands& operands, Piece piece,
                             const Bindings& at, format::ScratchArena& intermediates);

}  // namespace quantd::ops
