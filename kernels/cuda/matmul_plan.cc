#include "kernels/cuda/matmul_plan.h"

#include <algorithm>

#include "quantd/format/int8_layer.h"

namespace quantd::cuda {
namespace {

using format::CeilDiv;
using Kernel = MatmulPlan::Kernel;

// The most blocks in a cluster that every Hopper GPU allows.
constexpr int kMaxCluster = 8;
// Barriers, a small table, alignment, and what the driver keeps for each block.
constexpr int kSharedOverhead = 3 * 1024;

bool UsesTensorCores(const format::MatmulTask& task) {
  return task.weights.dtype != DType::kF32 && task.dense.x_dtype == task.weights.dtype;
}

PackedLayout PackedLayoutFor(const format::MatmulTask& task) {
  const bool packs = task.transpose && UsesTensorCores(task) && !format::IsInt8Layer(task);
  return packs ? PackedLayoutOf(task.weights) : PackedLayout{};
}

// Splits K until there are `wanted` blocks, while each keeps a few steps to amortize its start.
int SplitsFor(int64_t tiles, int64_t steps, int64_t wanted) {
  const int64_t splits = std::min(wanted / std::max<int64_t>(tiles, 1), steps / 4);
  return static_cast<int>(std::clamp<int64_t>(splits, 1, 32));
}

// Tiles of up to 64 tokens leave room for a second block on the multiprocessor.
int BlocksPerMultiprocessor(int tokens) { return tokens <= 64 ? 2 : 1; }

// An estimate in clock cycles. The constants are fits to `quantd_bench --sweep` on an H100.
double HopperCost(const Gpu& gpu, const format::Dense& dense, const MatmulPlan& plan) {
  const int64_t blocks = plan.packed.blocks * CeilDiv(dense.m, plan.tokens) * plan.splits;
  const auto steps = static_cast<double>(CeilDiv(plan.packed.steps, plan.splits));
  const auto turns = static_cast<double>(CeilDiv(blocks, gpu.multiprocessors));
  const double step = std::max(8.0 * plan.tokens, 400 + 4.0 * plan.tokens);
  const double ends = 2000 + 20.0 * plan.tokens + (plan.splits > 1 ? 500 + 20.0 * plan.tokens : 0);
  const double waves = std::ceil(turns / BlocksPerMultiprocessor(plan.tokens));
  const double memory = static_cast<double>(plan.packed.bytes()) / 1700;
  return std::max(turns * steps * step, memory) + waves * ends + 0.1 * turns * steps * step;
}

MatmulPlan BestHopperPlan(const Gpu& gpu, const format::MatmulTask& task) {
  MatmulPlan best;
  double best_cost = INFINITY;
  for (const int tokens : {16, 32, 64, 128, 256}) {
    for (int splits = 1; splits <= kMaxCluster; splits *= 2) {
      const MatmulPlan plan = HopperPlan(gpu, task, tokens, splits);
      if (plan.stages == 0) continue;
      const double cost = HopperCost(gpu, task.dense, plan);
      if (cost < best_cost) {
        best = plan;
        best_cost = cost;
      }
    }
    if (tokens >= task.dense.m) break;
  }
  return best;
}

}  // namespace

PackedLayout PackedLayoutOf(const format::Matrix& weights) {
  const format::Storage& storage = weights.storage;
  const auto* rowwise = std::get_if<Rowwise>(&weights.scheme);
  // Rows of x must start on 16 bytes, and a row's parameters must fit in one word.
  if (storage.elements() == 0 || storage.cols % 8 != 0 || storage.cols > INT32_MAX / 2 ||
      (rowwise != nullptr && rowwise->wide())) {
    return {};
  }
  PackedLayout layout;
  format::VisitDecoder(weights, [&](const auto& decoder, auto /*tag*/) {
    for (int sets_log2 = 2; sets_log2 >= 0; --sets_log2) {
      if (!decoder.Regular(PackedLayout::kDepth >> sets_log2, storage.cols)) return;
      layout = {static_cast<int>(std::bit_ceil<unsigned>(decoder.codes.bits)), sets_log2,
                CeilDiv(storage.rows, PackedLayout::kRows),
                CeilDiv(storage.cols, PackedLayout::kDepth)};
    }
  });
  return layout;
}

MatmulPlan HopperPlan(const Gpu& gpu, const format::MatmulTask& task, int tokens, int splits) {
  MatmulPlan plan{Kernel::kHopper, tokens, splits, 0, PackedLayoutFor(task)};
  // The widest tile is built for 4-bit weights only.
  if (splits > plan.packed.steps || (tokens == 256 && plan.packed.bits != 4)) return plan;
  const bool wide_table = std::holds_alternative<Blockwise8>(task.weights.scheme);
  const int stage = tokens * PackedLayout::kDepth * 2 + plan.packed.chunk_bytes();
  const int room = gpu.shared_bytes / BlocksPerMultiprocessor(tokens) - kSharedOverhead -
                   (wide_table ? kWideTableBytes : 0);
  if (room / stage >= 2) plan.stages = std::min(room / stage, 8);
  return plan;
}

MatmulPlan PlanMatmul(const Gpu& gpu, const format::MatmulTask& task) {
  const format::Dense& dense = task.dense;
  const PackedLayout packed = PackedLayoutFor(task);
  if (packed.bits != 0) {
    if (gpu.hopper && dense.m <= INT32_MAX / 2) return BestHopperPlan(gpu, task);
    const int tokens = dense.m <= 16 ? 16 : 64;
    const int64_t tiles = packed.blocks * CeilDiv(dense.m, tokens);
    return {Kernel::kPacked, tokens, SplitsFor(tiles, packed.steps, 3L * gpu.multiprocessors), 0,
            packed};
  }
  const int64_t tiles = CeilDiv(dense.m, kPlainTile) * CeilDiv(dense.n, kPlainTile);
  int splits = SplitsFor(tiles, CeilDiv(dense.k, 128), 8L * gpu.multiprocessors);
  Kernel kernel = UsesTensorCores(task) ? Kernel::kTiled : Kernel::kF32;
  if (format::IsInt8Layer(task)) {
    kernel = Kernel::kTiledInt8;
    // Each split sums in int32, and the splits are added in int64.
    splits = std::max(splits, static_cast<int>(CeilDiv(dense.k, format::kInt8SafeDepth / 2)));
  }
  return {kernel, kPlainTile, splits, 0, {}};
}

int64_t PackedBytes(const format::MatmulTask& task) { return PackedLayoutFor(task).bytes(); }

int64_t ScratchBytes(const Gpu& gpu, const format::Task& task) {
  format::DryPasses passes;
  if (const auto* quantize = std::get_if<format::QuantizeTask>(&task)) {
    format::RunQuantize(*quantize, passes);
  } else if (const auto* matmul = std::get_if<format::MatmulTask>(&task)) {
    if (format::IsInt8Layer(*matmul)) format::PrepareInt8Layer(*matmul, passes);
    passes.Scratch<float>(PlanMatmul(gpu, *matmul).partial_sums(matmul->dense));
  }
  return passes.used();
}

}  // namespace quantd::cuda
