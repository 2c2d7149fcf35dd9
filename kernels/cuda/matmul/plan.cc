#include "kernels/cuda/matmul/plan.h"

#include <algorithm>
#include <sstream>

namespace quantd::cuda {
namespace {

using format::CeilDiv;
using Kernel = MatmulPlan::Kernel;

constexpr int kRows = PackedLayout::kRows;
constexpr int kDepth = PackedLayout::kDepth;

// Only for kEveryTile is a tile offered that is wider than one which holds all the tokens.
enum class Purpose : uint8_t { kMatmul, kGroups, kEveryTile };

// Offers every plan that suits a problem to `take`.
template <class Take>
class Candidates {
 public:
  Candidates(const Gpu& gpu, const ops::MatmulTask& task, Purpose purpose, const Take& take)
      : gpu_(gpu),
        task_(task),
        dense_(task.dense),
        packed_(PackedLayoutOf(task.weights, task.transpose || task.backward)),
        int8_(ops::IsInt8Layer(task)),
        purpose_(purpose),
        take_(take) {}

  void OfferAll() {
    if (packed_.bits == 0 && !int8_) return OfferPlain();
    const Feed feed = int8_ ? Feed{DType::kI8} : FeedAs(OperandType());
    if (task_.backward) return OfferBackward(feed);
    // TMA counts in 32 bits, and one cluster's sums are int32.
    const bool hopper = gpu_.hopper && std::max(dense_.m, dense_.n) < INT32_MAX / 4 &&
                        dense_.k > 0 && !(int8_ && dense_.k > ops::kInt8SafeDepth);
    OfferNarrow(feed);
    if (!hopper || packed_.short_levels) OfferPortable(feed);
    if (!hopper) return;
    OfferHopper(feed, [&](int tokens) {
      return int8_ ? HasInt8Tile(tokens) : HasTile(tokens, packed_.all_tiles, packed_.bits);
    });
    if (packed_.has_ranges && feed.terms > 1 && dense_.x_dtype == DType::kF16) {
      OfferHopper(FeedAs(DType::kF16),
                  [&](int tokens) { return HasConvertingTile(tokens, packed_.all_tiles); });
    }
    if (task_.fp8_rows && HasFp8Operands())
      OfferHopper({DType::kF8E4M3, 1, true, Sorts()}, HasFp8Tile);
  }

 private:
  // f32 weights are unpacked to three terms of bf16.
  DType OperandType() const {
    return task_.weights.dtype == DType::kF16 ? DType::kF16 : DType::kBF16;
  }

  // Scaled by a power of two, a row of bf16 fits f16. The other way, f16 has too many digits.
  Feed FeedAs(DType dtype) const {
    const DType x = dense_.x_dtype;
    int terms = 1;
    if (x == DType::kF32) terms = dtype == DType::kF16 ? 2 : 3;
    if (x == DType::kF16 && dtype == DType::kBF16) terms = 2;
    // Rows must start on 16 bytes.
    const bool staged = x != dtype || dense_.k % 8 != 0 || Sorts() || task_.fp8_rows;
    return {dtype, task_.fp8_rows ? 1 : terms, staged, Sorts()};
  }
  bool Sorts() const { return packed_.ordered && !task_.backward; }

  // Codes that are exact in e4m3, with one scale for a chunk's row.
  bool HasFp8Operands() const {
    const auto is = [&]<class... Schemes>(Schemes...) {
      return (std::holds_alternative<Schemes>(task_.weights.scheme) || ...);
    };
    return packed_.usual() && packed_.words == 1 && is(Fp8{}, Int4{}, Gptq{}, Awq{});
  }

  int StageBytes(const Feed& feed, int tokens, int chunks = 1) const {
    return MatmulPlan{.tokens = tokens, .chunks = chunks, .feed = feed, .packed = packed_}
        .StageBytes();
  }
  bool HoldsAll(const Feed& feed, int tokens) const {
    return purpose_ != Purpose::kEveryTile && tokens / feed.terms >= dense_.m;
  }

  // Until each multiprocessor has so many blocks, while each keeps a few steps to pay for its
  // start.
  int SplitsFor(int rows, int outputs, int64_t blocks) const {
    const int64_t tiles =
        std::max<int64_t>(CeilDiv(dense_.m, rows) * CeilDiv(dense_.n, outputs), 1);
    return static_cast<int>(std::clamp<int64_t>(
        std::min(blocks * gpu_.multiprocessors / tiles, dense_.k / 512), 1, 32));
  }

  // The teams of a block share its tails evenly.
  void OfferWithCuts(MatmulPlan plan, int teams) {
    take_(plan);
    const int64_t tiles = plan.Tiles(dense_);
    if (plan.splits > 1 || purpose_ == Purpose::kGroups || tiles > INT32_MAX / 4) return;
    Cut& cut = plan.cut;
    cut.wave = gpu_.multiprocessors * plan.Resident(gpu_);
    cut.tiles = static_cast<int>(tiles % cut.wave);
    if (cut.tiles == 0) return;
    // Each tail costs its block some steps' time to hand over.
    const auto even = static_cast<int>(CeilDiv(dense_.k, kDepth) / (cut.tails() + 1));
    for (const int less : {0, 1, 2, 3, 4}) {
      cut.steps = even - less;
      if (cut.steps > 0 && cut.steps % teams == 0) take_(plan);
    }
  }

  void OfferBackward(const Feed& feed) {
    const int bytes =
        std::max(2 * packed_.chunk_bytes(), kRows / 16 * kBackwardTile * SumPitch(1) * 4);
    take_({Kernel::kBackward, kBackwardTile, 1, SplitsFor(kBackwardTile / feed.terms, kDepth, 2), 2,
           bytes, feed, packed_});
  }

  void OfferPlain() {
    take_({.kernel = Kernel::kPlain,
           .tokens = kPlainTile,
           .splits = SplitsFor(kPlainTile, kPlainTile, 8),
           .feed = {DType::kF32, 1, task_.fp8_rows}});
  }

  void OfferNarrow(const Feed& feed) {
    if (int8_ || !packed_.usual() || dense_.m * feed.terms > 16) return;
    const int tokens = static_cast<int>(dense_.m) * feed.terms;
    const int bytes = 2 * kNarrowWarps * NarrowStageBytes(packed_, tokens);
    if (bytes + 4 * packed_.table_entries >
        (gpu_.hopper ? gpu_.shared_bytes : kPortableSharedBytes))
      return;
    take_({Kernel::kNarrow, tokens <= 8 ? 8 : 16, 1, 1, 2, bytes, feed, packed_});
  }

  void OfferHopper(const Feed& feed, const auto& has_tile) {
    // It keeps a copy of an 8-bit table for each lane.
    const int table_bytes = 4 * packed_.table_entries * (packed_.table_entries > 16 ? 32 : 1);
    const auto* fp8 = std::get_if<Fp8>(&task_.weights.scheme);
    constexpr int kLead = kBarrierBytes + 1024;
    for (const int tokens : kHopperTiles) {
      if (!has_tile(tokens)) continue;
      const int teams = SizeOf(feed.dtype) == 1 ? 1 : UnpackingTeams(tokens);
      const int stage = StageBytes(feed, tokens);
      const int sums = TeamSumBytes(teams, tokens);
      // Each team has stages of its own, and at least two.
      const int room = gpu_.shared_bytes - kLead - table_bytes - sums;
      // Groups jump about in memory, and so wait longer for it.
      const int most = kTeamStages * (purpose_ == Purpose::kGroups ? teams : 1);
      const int stages = std::min(room / stage, most) / teams * teams;
      if (stages < 2 * teams) continue;
      const bool folds = feed.dtype == DType::kF8E4M3 && tokens <= kWidestFoldingTile &&
                         fp8 != nullptr && fp8->scale != Fp8::Scale::kBlock;
      for (const int splits : {1, 2, 3, 4, 6, 8}) {
        if (splits > CeilDiv(dense_.k, kDepth) || gpu_.clusters.at(splits) == 0) break;
        const auto slots = static_cast<int>(CeilDiv(kRows / 16, splits)) * SlotsOfWarp(splits);
        const int bytes = kLead + std::max(stages * stage + sums, slots * tokens * kSlotPitch * 4);
        if (bytes + table_bytes > gpu_.shared_bytes) continue;
        OfferWithCuts({Kernel::kHopper, tokens, 1, splits, stages, bytes, feed, packed_, 1, folds},
                      teams);
      }
      if (HoldsAll(feed, tokens)) break;
    }
  }

  void OfferPortable(const Feed& feed) {
    // Each split of int8 sums in int32, and the splits are added in int64.
    const auto least = static_cast<int>(int8_ ? dense_.k / (ops::kInt8SafeDepth / 2) + 1 : 1);
    for (const int tokens : kPortableTiles) {
      bool built = false;
      for (const auto& [chunks, teams] : {std::pair(1, 1), {1, 2}, {2, 1}}) {
        if (!HasPortableTile(tokens, chunks, packed_.all_tiles, int8_, packed_.short_levels))
          continue;
        const int stage = StageBytes(feed, tokens, chunks);
        // A third stage is worth having while as many blocks still fit on a multiprocessor.
        const int room = teams == 1 ? gpu_.shared_bytes / 3 : kPortableSharedBytes / 2;
        const int stages = std::clamp(room / stage, 2, 4);
        const int bytes = teams * std::max(stages * stage, tokens * SumPitch(chunks) * 4);
        if (bytes + 4 * packed_.table_entries > kPortableSharedBytes) continue;
        built = true;
        for (const int more : {1, 2, 3, 4, 5, 6, 8, 12, 16}) {
          if (more * teams > 1 && least * more * teams > CeilDiv(dense_.k, kDepth)) break;
          OfferWithCuts({Kernel::kPortable, tokens, chunks, least * more, stages, bytes, feed,
                         packed_, teams},
                        teams);
        }
      }
      if (built && HoldsAll(feed, tokens)) break;
    }
  }

  const Gpu& gpu_;
  const ops::MatmulTask& task_;
  const ops::Dense& dense_;
  PackedLayout packed_;
  bool int8_;
  Purpose purpose_;
  const Take& take_;
};

MatmulPlan Cheapest(const Gpu& gpu, const ops::MatmulTask& task, Purpose purpose, Runs runs) {
  MatmulPlan best;
  double best_cost = INFINITY;
  const auto take = [&](const MatmulPlan& plan) {
    if (purpose == Purpose::kGroups && (plan.kernel == Kernel::kNarrow || plan.packed.ordered ||
                                        plan.partial_sums(task.dense) > 0))
      return;
    if (const double cost = CostOf(gpu, task, plan, runs); cost < best_cost) {
      best = plan;
      best_cost = cost;
    }
  };
  Candidates(gpu, task, purpose, take).OfferAll();
  return best;
}

}  // namespace

int MatmulPlan::Resident(const Gpu& gpu) const {
  if (kernel == Kernel::kHopper) return 1;
  const int by_registers =
      kernel == Kernel::kNarrow ? 3 : PortableBlocks(tokens, chunks, packed.short_levels) / teams;
  return std::clamp(gpu.shared_bytes / shared_bytes, 1, by_registers);
}

std::string MatmulPlan::Name() const {
  constexpr std::array kKernels = {"narrow", "hopper", "portable", "backward", "plain"};
  std::ostringstream name;
  name << kKernels.at(static_cast<size_t>(kernel)) << ' ' << quantd::Name(feed.dtype) << ' '
       << tokens << 'x' << chunks << '/' << splits << (teams > 1 ? "t" : "");
  if (cut.tiles > 0) name << '-' << cut.steps;
  return name.str();
}

MatmulPlan PlanMatmul(const Gpu& gpu, const ops::MatmulTask& task) {
  return Cheapest(gpu, task, Purpose::kMatmul, 1);
}

MatmulPlan PlanGrouped(const Gpu& gpu, const ops::MatmulTask& task, Runs runs) {
  const MatmulPlan plan = Cheapest(gpu, task, Purpose::kGroups, runs);
  if (plan.kernel != Kernel::kPlain) return plan;
  return {.tokens = kPlainTile, .packed = PackedLayoutOf(task.weights, task.transpose)};
}

std::vector<MatmulPlan> AllPlans(const Gpu& gpu, const ops::MatmulTask& task) {
  std::vector<MatmulPlan> plans;
  const auto take = [&](const MatmulPlan& plan) { plans.push_back(plan); };
  Candidates(gpu, task, Purpose::kEveryTile, take).OfferAll();
  return plans;
}

}  // namespace quantd::cuda
