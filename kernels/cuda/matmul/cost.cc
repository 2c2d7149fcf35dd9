// What a plan costs, in clocks. The GPU's properties give the rates of its memory and its tensor
// cores, and how many blocks run at once. The constants are latencies and counts of instructions,
// which `bench/run.py sweep` measures.
#include <algorithm>

#include "kernels/cuda/matmul/plan.h"

namespace quantd::cuda {
namespace {

using format::CeilDiv;
using Kernel = MatmulPlan::Kernel;

// The share of its peak that memory reaches, and the cost of reading weights again from L2.
constexpr double kMemoryShare = 0.93;
constexpr double kRereading = 0.304;

// What these add to the work of unpacking, where that of `int4` is 1.
constexpr double kTable = 1.05;
constexpr double kWord = 0.2;
constexpr double kFloatArithmetic = 0.1;
constexpr double kTerm = 1.29;
constexpr double kConversion = 0.365;

// A step is one chunk of the weights.
constexpr double kNarrowStart = 4240;
constexpr double kNarrowUnpacking = 99;
constexpr double kNarrowToken = 7.1;
constexpr double kNarrowWait = 874;
constexpr double kNarrowRound = 55.9;
constexpr double kNarrowBankConflicts = 33.8;
constexpr double kNarrowExposed = 0.622;

constexpr double kHopperStart = 1370;
constexpr double kHopperUnpacking = 385;
constexpr double kHopperTeamsUnpacking = 378;
constexpr double kHopperTokenBeside = 6.12;
constexpr double kHopperToken = 8.56;
constexpr double kHopperBytes = 70.4;
constexpr double kInt8Step = 18.1;
constexpr double kInt8Token = 4.26;
constexpr double kFp8Step = 192;
constexpr double kFp8Token = 5.77;
constexpr double kFoldingStep = 203;
constexpr double kFoldingToken = 4.31;
constexpr double kHopperTile = 5020;
constexpr double kHopperWriting = 14.6;
constexpr double kClusterTile = 4510;
constexpr double kClusterBlock = 230;
constexpr double kClusterWriting = 26.2;
constexpr double kInt8Writing = 16.8;
constexpr double kHopperExposed = 0.284;

constexpr double kPortableStart = 8680;
constexpr double kPortableStep = 46.2;
constexpr double kPortableUnpacking = 224;
constexpr double kPortableToken = 4.98;
constexpr double kPortableMma = 0.721;
constexpr double kFactoredToken = 19.4;
constexpr double kPortableAlone = 0.39;
constexpr double kPortableLatency = 0.0302;
constexpr double kPortableTile = 979;
constexpr double kPortableWriting = 19.6;
constexpr double kAddingStart = 1870;
constexpr double kAddingBytes = 5.48;
constexpr double kPortableExposed = 0.163;

// Handing a tail's sums over, and taking them.
constexpr double kLeaving = 1110;
constexpr double kLeavingBlock = 1060;
constexpr double kLeavingSums = 21.4;
constexpr double kJoining = 3020;
constexpr double kJoiningSums = 22.3;

// Arithmetic and memory never overlap fully, so more multiprocessors help even where memory bounds.
double Overlap(double computing, double streaming, double exposed) {
  return std::max(computing, streaming) + exposed * std::min(computing, streaming);
}

class Estimate {
 public:
  Estimate(const Gpu& gpu, const ops::MatmulTask& task, const MatmulPlan& plan, Runs runs)
      : gpu_(gpu),
        task_(task),
        plan_(plan),
        int8_(plan.feed.dtype == DType::kI8),
        factored_(plan.packed.short_levels && plan.kernel == Kernel::kPortable),
        terms_(task.weights.dtype == DType::kF32 && !int8_ && !factored_ ? 3 : 1),
        runs_(runs),
        rows_of_tiles_(CeilDiv(task.dense.m, plan.rows())),
        steps_(CeilDiv(task.dense.k, int64_t{PackedLayout::kDepth} * plan.splits)) {}

  double Narrow() const {
    double blocks = EachMultiprocessor(CeilDiv(task_.dense.n, kNarrowSlabs * 16));
    // Blocks that start early crowd onto the multiprocessors that first have room.
    if (gpu_.hopper && blocks > 1) blocks = std::max<double>(blocks, Resident());
    const double step = kNarrowUnpacking * Unpacking() +
                        kNarrowToken * static_cast<double>(task_.dense.m * plan_.feed.terms) +
                        (plan_.packed.table_entries > 16 ? kNarrowBankConflicts : 0);
    const double rounds = std::ceil(blocks / Resident());
    const double all =
        std::max(blocks * step, kNarrowWait / kNarrowWarps) + kNarrowRound * (rounds - 1);
    return kNarrowStart + Overlap(steps_ * all, Streaming(), kNarrowExposed);
  }

  double Hopper() const {
    const auto waves = static_cast<double>(CeilDiv(Tiles(), gpu_.clusters.at(plan_.splits)));
    const double tokens = plan_.tokens;
    double ending = plan_.splits > 1
                        ? kClusterTile + kClusterBlock * plan_.splits + kClusterWriting * tokens
                        : kHopperTile + kHopperWriting * tokens;
    if (int8_ && plan_.splits > 1) ending += kInt8Writing * tokens;
    const double step = std::max(HopperStep(), plan_.StageBytes() / kHopperBytes);
    const double computing = waves * steps_ * step + Cutting(step);
    return kHopperStart + Overlap(computing, Streaming(), kHopperExposed) + waves * ending;
  }

  double Portable() const {
    const Cut& cut = plan_.cut;
    const double blocks = EachMultiprocessor(cut.tiles > 0 ? format::RoundUp(Tiles(), cut.wave)
                                                           : Tiles() * plan_.splits);
    const double tokens = plan_.tokens;
    // For a chunk, each warp has two products for each token, or one in int8.
    const double products = tokens * ((int8_ ? 1 : 2 * terms_) * gpu_.mma_clocks * kPortableMma +
                                      (factored_ ? kFactoredToken : 0));
    const double step = kPortableStep + kPortableToken * tokens +
                        plan_.chunks * (products + kPortableUnpacking * Unpacking());
    // A team waits for its own loads, unless others run meanwhile.
    const double rounds = std::ceil(blocks / Resident());
    const double waiting =
        (kPortableAlone * step + kPortableLatency * plan_.WeightBytes() / (plan_.stages - 1)) /
        plan_.teams;
    const double computing =
        (blocks * step + rounds * waiting) * steps_ + Cutting(Resident() * step + waiting);
    const auto sums = static_cast<double>(plan_.partial_sums(task_.dense));
    return kPortableStart + Overlap(computing, Streaming(), kPortableExposed) +
           rounds * kPortableTile + blocks * kPortableWriting * tokens * plan_.chunks +
           (sums > 0 ? kAddingStart + kAddingBytes * sums / gpu_.bytes_per_clock : 0);
  }

 private:
  int64_t Tiles() const { return runs_ * plan_.Tiles(task_.dense); }
  double EachMultiprocessor(int64_t blocks) const {
    return static_cast<double>(CeilDiv(blocks, gpu_.multiprocessors));
  }
  int Resident() const { return plan_.Resident(gpu_); }

  // What cutting the last wave adds to its time, which is negative where it pays.
  double Cutting(double step) const {
    const Cut& cut = plan_.cut;
    if (cut.tiles == 0) return 0;
    const double sums = plan_.tokens * plan_.chunks * plan_.teams * Resident();
    const double tail = cut.steps * step;
    const bool new_block = plan_.kernel == Kernel::kPortable || plan_.feed.terms > 1;
    const double leaving = kLeaving + kLeavingSums * sums + (new_block ? kLeavingBlock : 0);
    const double tails = cut.tails() * (tail + leaving);
    return std::max(-tail, tails - steps_ * step) + kJoining + kJoiningSums * sums;
  }

  double Streaming() const {
    const int64_t bytes = int8_ ? task_.dense.n * task_.dense.k : plan_.packed.bytes();
    return static_cast<double>(runs_ * bytes) / (kMemoryShare * gpu_.bytes_per_clock) *
           (1 + kRereading * static_cast<double>(rows_of_tiles_ - 1));
  }

  double Unpacking() const {
    const PackedLayout& packed = plan_.packed;
    if (int8_ || packed.form == PackedLayout::Form::kValues) return 0;
    const bool converts = task_.weights.dtype == DType::kBF16 && plan_.feed.dtype == DType::kF16;
    return 1 + kWord * (packed.words - 1) + kTerm * (terms_ - 1) + (converts ? kConversion : 0) +
           (packed.table_entries > 0 ? kTable : 0) +
           (packed.form != PackedLayout::Form::kOwn ? kFloatArithmetic : 0);
  }

  double HopperStep() const {
    const double tokens = plan_.tokens * terms_;
    if (int8_) return kInt8Step + kInt8Token * tokens;
    if (plan_.folds) return kFoldingStep + kFoldingToken * tokens;
    if (plan_.feed.dtype == DType::kF8E4M3) return kFp8Step + kFp8Token * tokens;
    // Unpacking bounds a narrow tile's step, and the tensor cores a wide one's.
    const double unpacking =
        Unpacking() *
        (UnpackingTeams(plan_.tokens) == 2 ? kHopperTeamsUnpacking : kHopperUnpacking);
    return std::max(unpacking + kHopperTokenBeside * tokens, kHopperToken * tokens);
  }

  const Gpu& gpu_;
  const ops::MatmulTask& task_;
  const MatmulPlan& plan_;
  bool int8_;
  bool factored_;
  // Of the weights.
  int terms_;
  Runs runs_;
  int64_t rows_of_tiles_;
  double steps_;
};

}  // namespace

double CostOf(const Gpu& gpu, const ops::MatmulTask& task, const MatmulPlan& plan, Runs runs) {
  const Estimate estimate(gpu, task, plan, runs);
  if (plan.kernel == Kernel::kNarrow) return estimate.Narrow();
  if (plan.kernel == Kernel::kHopper) return estimate.Hopper();
  // The other two are only ever offered alone.
  return plan.kernel == Kernel::kPortable ? estimate.Portable() : 0;
}

}  // namespace quantd::cuda
