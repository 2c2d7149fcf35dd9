// Blocks, and the operations of the RPC Apply.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/ops/resident.h"

namespace quantd {

// What one handle names, without its bytes: a block, or with no recipe one layer of weights.
struct ResidentInfo {
  // All of a block's experts are alike, so one's layers stand for all.
  std::vector<WeightsInfo> layers;
  std::optional<BlockRecipe> recipe = {};

  int64_t experts() const { return recipe && recipe->experts ? recipe->experts->count : 1; }
  // Layers are numbered through all the experts.
  const WeightsInfo& layer(int64_t number) const { return layers[number % layers.size()]; }
};

struct PutBlockOp {
  ResidentInfo block;
};

struct ApplyOp {
  static constexpr const char* kRpc = "Apply";
  // The numbers are those of quantd.v1.ApplyHeader.Action.
  enum class Action : uint8_t { kRun = 1, kMultiply, kMultiplyBack, kDequantize };

  std::string handle;
  Action action = Action::kRun;
  // For any action but kRun.
  int64_t layer = 0;
  TensorInfo x = {};
  // How many experts each row of x names.
  int64_t top_k = 0;
  std::optional<DType> output = {};
  bool reproducible = false;
  bool report_missing = false;
};

namespace ops {

inline constexpr int64_t kMaxProjections = 8;
// In one block, and for one row.
inline constexpr int64_t kMaxExperts = 256;

// "projections", "feed_forward" and "experts".
std::span<const std::string_view> BlockKinds();
std::string_view KindOf(const BlockRecipe& recipe);

// The name that a layer's part has in its block, and the layer of such a name.
std::string PartOfLayer(int64_t layer, std::string_view part);
int64_t LayerOfPart(const std::string& name);

// The weights by which each row is multiplied. For a shard of experts it is the mean.
int64_t WeightsForRow(const ResidentInfo& block, int64_t top_k);

// The rest throw FormatError.

// Its outputs are its inputs, which are all that the server keeps.
Operands Describe(const PutBlockOp& op);
Signature WireSignature(const PutBlockOp& op);
// The operation on one layer that `op` stands for. For kRun it is only a token of the block.
Operation OperationOf(const ResidentInfo& info, const ApplyOp& op);
// Its inputs are only those that the caller sends.
Operands Describe(const ResidentInfo& info, const ApplyOp& op);

}  // namespace ops
}  // namespace quantd
