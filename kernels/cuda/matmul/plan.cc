#include "kernels/cuda/matmul/plan.h"

#include <algorithm>

#include "kernels/method/search.h"
#include "kernels/ops/int8_layer.h"
#include "kernels/ops/passes.h"

namespace quantd::cuda {
namespace {

using format::CeilDiv;
using Kernel = MatmulPlan::Kernel;

// Barriers, a small table, alignment, and what the driver keeps for each block.
constexpr int kSharedOverhead = 3 * 1024;

bool UsesTensorCores(DType weights, DType x) { return weights != DType::kF32 && x == weights; }

PackedLayout PackedLayoutFor(const format::Matrix& weights, bool transpose, DType x) {
  return transpose && UsesTensorCores(weights.dtype, x) ? PackedLayoutOf(weights) : PackedLayout{};
}

PackedLayout PackedLayoutFor(const ops::MatmulTask& task) {
  return PackedLayoutFor(task.weights, task.transpose, task.dense.x_dtype);
}

// Whether the kernels look codes up in a table of 256 entries.
bool HasWideTable(const format::Matrix& weights) {
  bool wide = false;
  format::VisitDecoder(weights, [&]<class Decoder>(const Decoder& decoder, auto /*tag*/) {
    wide = Decoder::kUnpacking == format::Unpacking::kScaledTable && decoder.codes.bits == 8;
  });
  return wide;
}

// Splits K until there are `wanted` blocks, while each keeps a few steps to amortize its start.
int SplitsFor(int64_t tiles, int64_t steps, int64_t wanted) {
  const int64_t splits = std::min(wanted / std::max<int64_t>(tiles, 1), steps / 4);
  return static_cast<int>(std::clamp<int64_t>(splits, 1, 32));
}

// An estimate in microseconds. The constants are fits to `bench/run.py sweep` on an H100.
double HopperCost(const Gpu& gpu, const ops::Dense& dense, const MatmulPlan& plan) {
  const bool int8 = plan.packed.bits == 0;
  const int64_t tiles = CeilDiv(dense.n, PackedLayout::kRows) * CeilDiv(dense.m, plan.tokens);
  const auto waves = static_cast<double>(CeilDiv(tiles, gpu.clusters.at(plan.splits)));
  const auto steps =
      static_cast<double>(CeilDiv(dense.k, int64_t{PackedLayout::kDepth} * plan.splits));
  // Unpacking or loading bounds a narrow tile's step, and the tensor cores a wide one's.
  const double step = int8 ? 0.11 + 0.0018 * plan.tokens
                           : std::max(0.24 + 0.0031 * plan.tokens, 0.0046 * plan.tokens);
  const double computing = waves * steps * step;
  // Each further row of tiles reads the weights again, from L2 at best.
  const double passes = 0.73 + 0.27 * static_cast<double>(CeilDiv(dense.m, plan.tokens));
  const double streaming =
      passes * static_cast<double>(int8 ? dense.n * dense.k : plan.packed.bytes()) / 3.1e6;
  const double ending =
      plan.splits > 1 ? waves * (3.3 + 0.025 * plan.tokens) : 1.7 + waves * 0.023 * plan.tokens;
  // The two never overlap fully, so more multiprocessors help even a plan that memory bounds.
  return std::max(computing, streaming) + 0.23 * std::min(computing, streaming) + ending;
}

// The narrow kernel starts sooner and spreads more evenly, but each of its blocks reads all of x.
bool PrefersNarrow(const Gpu& gpu, const ops::MatmulTask& task,
                   const std::optional<MatmulPlan>& hopper) {
  const ops::Dense& dense = task.dense;
  const int64_t narrow_blocks = CeilDiv(dense.n, kNarrowSlabs * 16);
  if (narrow_blocks <= gpu.multiprocessors && dense.k <= 8192) {
    return !hopper || dense.m <= 8 || 2 * narrow_blocks > gpu.multiprocessors;
  }
  if (!hopper) return dense.m <= 8;
  // Only the Hopper kernel has room for an 8-bit table without bank conflicts.
  if (dense.m > 4 || HasWideTable(task.weights)) return false;
  // In these arithmetic sets the pace, and with so few rows the narrow kernel has less of it.
  const bool laborious =
      hopper->packed.bits == 2 || GgmlTypeOf(task.weights.scheme) == GgmlType::kQ4_K;
  const int64_t blocks = hopper->packed.blocks * hopper->splits;
  const int64_t places = format::RoundUp(blocks, gpu.multiprocessors);
  return laborious || hopper->splits > 2 || blocks * 5 < places * 3;
}

std::optional<MatmulPlan> BestHopperPlan(const Gpu& gpu, const ops::MatmulTask& task) {
  std::optional<MatmulPlan> best;
  double best_cost = INFINITY;
  for (const int tokens : kHopperTiles) {
    for (const int splits : {1, 2, 3, 4, 6, 8}) {
      const auto plan = HopperPlan(gpu, task, tokens, splits);
      if (!plan) continue;
      const double cost = HopperCost(gpu, task.dense, *plan);
      if (cost < best_cost) {
        best = plan;
        best_cost = cost;
      }
    }
    if (tokens >= task.dense.m) break;
  }
  return best;
}

// These set all but the layout's size.
template <class Decoder>
PackedLayout Packing(const Decoder& decoder, int64_t cols) {
  if (Decoder::kUnpacking == format::Unpacking::kNone) return {};
  if constexpr (requires { decoder.Packable(); }) {
    if (!decoder.Packable()) return {};
  }
  const auto bits = static_cast<int>(std::bit_ceil<unsigned>(decoder.codes.bits));
  for (const int sets : {1, 2, 4}) {
    if (decoder.Regular(PackedLayout::kDepth / sets, cols))
      return {.bits = bits, .words = sets, .wide_tiles = bits == 4};
  }
  return {};
}

PackedLayout Packing(const format::MicroDecoder<4>& decoder, int64_t /*cols*/) {
  return {.bits = 4, .words = kFp4Words, .wide_tiles = true, .has_gain = decoder.scales.nv};
}

PackedLayout Packing(const format::GgmlDecoder& decoder, int64_t /*cols*/) {
  using Levels = format::GgmlLayout::Levels;
  const Levels levels = decoder.codes.layout.levels;
  if (levels != Levels::kEven)
    return {.bits = 4, .words = levels == Levels::kFp4 ? kFp4Words : 4, .wide_tiles = true};
  const GgmlForm form = FormOf(decoder.type);
  return {form.bits, GgmlWords(form.span, form.nested, form.offsets)};
}

}  // namespace

PackedLayout PackedLayoutOf(const format::Matrix& weights) {
  const format::Storage& storage = weights.storage;
  // Rows of x must start on 16 bytes.
  if (storage.elements() == 0 || storage.cols % 8 != 0 || storage.cols > INT32_MAX / 2) return {};
  PackedLayout layout;
  format::VisitDecoder(
      weights, [&](const auto& decoder, auto /*tag*/) { layout = Packing(decoder, storage.cols); });
  if (layout.bits == 0) return {};
  layout.blocks = CeilDiv(storage.rows, PackedLayout::kRows);
  layout.steps = CeilDiv(storage.cols, PackedLayout::kDepth);
  return layout;
}

std::optional<MatmulPlan> NarrowPlan(const Gpu& gpu, const ops::MatmulTask& task) {
  const PackedLayout packed = PackedLayoutFor(task);
  const int64_t m = task.dense.m;
  if (packed.bits == 0 || m > 16) return std::nullopt;
  const int bytes = 2 * kNarrowWarps * NarrowStageBytes(packed, static_cast<int>(m));
  if (bytes + kSharedOverhead > gpu.shared_bytes) return std::nullopt;
  return MatmulPlan{Kernel::kNarrow, m <= 8 ? 8 : 16, kNarrowWarps, 2, packed};
}

std::optional<MatmulPlan> HopperPlan(const Gpu& gpu, const ops::MatmulTask& task, int tokens,
                                     int splits) {
  constexpr int kDepth = PackedLayout::kDepth;
  const ops::Dense& dense = task.dense;
  const PackedLayout packed = PackedLayoutFor(task);
  // TMA counts in 32 bits.
  if (!gpu.hopper || std::max(dense.m, dense.n) > INT32_MAX / 2 ||
      splits > CeilDiv(dense.k, kDepth)) {
    return std::nullopt;
  }
  int stage = 0;
  if (ops::IsInt8Layer(task)) {
    // TMA needs rows that start on 16 bytes, and the sums are int32.
    if (dense.k % 16 != 0 || dense.k > ops::kInt8SafeDepth) return std::nullopt;
    stage = (tokens + PackedLayout::kRows) * kDepth;
  } else {
    if (packed.bits == 0 || !HasTile(tokens, packed.wide_tiles)) return std::nullopt;
    stage = tokens * kDepth * 2 + packed.chunk_bytes();
  }
  const bool wide_table = HasWideTable(task.weights);
  const int teams = packed.bits == 0 ? 1 : UnpackingTeams(tokens);
  const int room = gpu.shared_bytes - kSharedOverhead - TeamSumBytes(teams, tokens) -
                   (wide_table ? kWideTableBytes : 0);
  // Each team has stages of its own, and at least two.
  const int stages = std::min(room / stage, kMaxStages) / teams * teams;
  if (stages < 2 * teams || gpu.clusters.at(splits) == 0) return std::nullopt;
  return MatmulPlan{Kernel::kHopper, tokens, splits, stages, packed};
}

MatmulPlan PlanMatmul(const Gpu& gpu, const ops::MatmulTask& task) {
  const ops::Dense& dense = task.dense;
  const std::optional<MatmulPlan> hopper = BestHopperPlan(gpu, task);
  if (PrefersNarrow(gpu, task, hopper)) {
    if (const auto narrow = NarrowPlan(gpu, task)) return *narrow;
  }
  if (hopper) return *hopper;
  const PackedLayout packed = PackedLayoutFor(task);
  if (packed.bits != 0) {
    const int tokens = dense.m <= 16 ? 16 : 64;
    const int64_t tiles = packed.blocks * CeilDiv(dense.m, tokens);
    return {Kernel::kPacked, tokens, SplitsFor(tiles, packed.steps, 3L * gpu.multiprocessors), 0,
            packed};
  }
  const int64_t tiles = CeilDiv(dense.m, kPlainTile) * CeilDiv(dense.n, kPlainTile);
  int splits = SplitsFor(tiles, CeilDiv(dense.k, 128), 8L * gpu.multiprocessors);
  Kernel kernel =
      UsesTensorCores(task.weights.dtype, dense.x_dtype) ? Kernel::kGeneral : Kernel::kF32;
  if (ops::IsInt8Layer(task)) {
    kernel = Kernel::kGeneral;
    // Each split sums in int32, and the splits are added in int64.
    splits = std::max(splits, static_cast<int>(CeilDiv(dense.k, ops::kInt8SafeDepth / 2)));
  }
  return {kernel, kPlainTile, splits, 0, {}};
}

int64_t Sizer::PackedBytes(const format::Matrix& weights, bool transpose, DType x) const {
  return PackedLayoutFor(weights, transpose, x).bytes();
}

int64_t Sizer::ScratchBytes(const ops::Task& task) const {
  format::DryPasses passes;
  if (const auto* quantize = std::get_if<ops::QuantizeTask>(&task)) {
    ops::RunQuantize(*quantize, passes);
  } else if (const auto* search = std::get_if<ops::SearchTask>(&task)) {
    method::Search(search->values, search->importance, search->signed_scales, search->out, passes);
  } else if (const auto* ggml = std::get_if<ops::GgmlTask>(&task)) {
    method::PoseGgml(ggml->values, ggml->importance, ggml->searches, ggml->out, passes);
  } else if (const auto* compare = std::get_if<ops::CompareTask>(&task)) {
    ops::RunCompare(*compare, passes);
  } else if (const auto* matmul = std::get_if<ops::MatmulTask>(&task)) {
    if (ops::IsInt8Layer(*matmul)) ops::PrepareInt8Layer(*matmul, passes);
    passes.Scratch<float>(PlanMatmul(gpu_, *matmul).partial_sums(matmul->dense));
  }
  return passes.used();
}

}  // namespace quantd::cuda
