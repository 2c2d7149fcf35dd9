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
constexpr double kMemoryShare = 0.838;
constexpr double kRereading = 0.175;

// What these add to the work of unpacking, where that of `int4` is 1.
constexpr double kTable = 1.28;
constexpr double kWord = 0.156;
constexpr double kFloatArithmetic = 0.234;
constexpr double kTerm = 1.77;
constexpr double kConversion = 0.444;

// A step is one chunk of the weights.
constexpr double kNarrowStart = 6700;
constexpr double kNarrowUnpacking = 71.4;
constexpr double kNarrowToken = 8.82;
constexpr double kNarrowWait = 617;
constexpr double kNarrowBankConflicts = 34.3;
constexpr double kNarrowExposed = 0.705;

constexpr double kHopperStart = 2650;
constexpr double kHopperUnpacking = 370;
constexpr double kHopperTeamsUnpacking = 338;
constexpr double kHopperTokenBeside = 7.06;
constexpr double kHopperToken = 8.81;
constexpr double kHopperBytes = 45;
constexpr double kInt8Step = 12.9;
constexpr double kInt8Token = 5.08;
constexpr double kFp8Step = 191;
constexpr double kFp8Token = 6.1;
constexpr double kFoldingStep = 95.5;
constexpr double kFoldingToken = 5.95;
constexpr double kPairing = 1.01;
constexpr double kHopperTile = 4210;
constexpr double kHopperWriting = 4.43;
constexpr double kClusterTile = 5500;
constexpr double kClusterBlock = 8.13;
constexpr double kClusterWriting = 18;
constexpr double kHopperExposed = 0.416;

constexpr double kPortableStart = 10100;
constexpr double kPortableStep = 123;
constexpr double kPortableUnpacking = 222;
constexpr double kPortableToken = 2.49;
constexpr double kPortableMma = 0.887;
constexpr double kFactoredToken = 27.8;
constexpr double kPortableAlone = 0.497;
constexpr double kPortableTile = 1230;
constexpr double kPortableWriting = 6.03;
constexpr double kAddingStart = 1730;
constexpr double kAddingBytes = 5.42;
constexpr double kPortableExposed = 0.18;

// Handing a tail's sums over, and taking them. With more of it busy, a GPU lowers its clock, so a
// cut saves only a share of the time.
constexpr double kLeaving = 2500;
constexpr double kLeavingSums = 12;
constexpr double kJoining = 1500;
constexpr double kJoiningSums = 5;
constexpr double kCutShare = 0.9;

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
    const double waiting = kNarrowWait / kNarrowWarps * std::ceil(blocks / Resident());
    return kNarrowStart +
           Overlap(steps_ * std::max(blocks * step, waiting), Streaming(), kNarrowExposed);
  }

  double Hopper() const {
    const int cluster = plan_.splits * plan_.chunks;
    const auto waves = static_cast<double>(CeilDiv(Tiles(), gpu_.clusters.at(cluster)));
    const double tokens = plan_.tokens;
    const double ending = plan_.splits > 1
                              ? kClusterTile + kClusterBlock * cluster + kClusterWriting * tokens
                              : kHopperTile + kHopperWriting * tokens;
    const double step = std::max(HopperStep() * (plan_.chunks > 1 ? kPairing : 1),
                                 plan_.shared_bytes / (plan_.stages * kHopperBytes));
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
    const double waiting = kPortableAlone / plan_.teams;
    const double computing =
        (blocks + waiting * rounds) * steps_ * step + Cutting((Resident() + waiting) * step);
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
    const double tails = cut.tails() * (tail + kLeaving + kLeavingSums * sums);
    return kCutShare * std::max(-tail, tails - steps_ * step) + kJoining + kJoiningSums * sums;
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
