// The Hopper matmul over packed weights, which are unpacked to 16 bits in registers.
#pragma once

#include "kernels/cuda/matmul/hopper_kernel.cuh"

namespace quantd::cuda {

// With kConverts, bf16 weights meet f16 x. Each output's are then scaled to fit f16.
template <class Unpacker, int kTokens, bool kConverts = false>
struct PackedOperands : PackedSource {
  using Sum = float;
  using Value = std::conditional_t<kConverts, format::F16, typename Unpacker::Value>;
  static constexpr int kXBytes = 2;
  static constexpr int kTeams = UnpackingTeams(kTokens);
  static constexpr bool kManyRegisters = kTokens > 176;
  static constexpr int kFragments = 2 * Unpacker::kTerms;
  // How many quarters go to wgmma at once. The narrowest tile's are too short to hide an unpacking.
  static constexpr int kBatch = kTokens == 16 && Unpacker::kTerms == 1 ? 2 : 1;
  // Two teams have no registers for two batches of three terms, and overlap with each other.
  static constexpr bool kOverlaps = kTeams == 1 || Unpacker::kTerms == 1;
  static constexpr bool kSumsLesser = SumsLesserTerms(kTokens, Unpacker::kTerms);
  static constexpr int kFoldedSteps = INT32_MAX;

  struct State {
    LaneWeights<Unpacker> weights;
    Pair<format::BF16> scales[2];
    float lesser[kTokens / 2];
  };

  __device__ __forceinline__ static State Prepare(const Multiplication& job, uint32_t w) {
    const SharedTable table = ShareTable<Unpacker, Unpacker::kBits == 8 ? kWarp : 1>(
        job.tables, kTeams * kSlabThreads, [] {});
    if constexpr (Unpacker::kUsesTable) SyncFirst<kTeams * kSlabThreads>();
    return {LaneWeights<Unpacker>(w, threadIdx.x / kWarp % kSlabs, job.layout.words, table)};
  }

  __device__ __forceinline__ static void Begin(State& state, const Multiplication& job,
                                               const BlockWork& work)
    requires kConverts
  {
    const float* ranges = Moved(job.columns, work.offset) +
                          int64_t{work.tile_n} * PackedLayout::kRows +
                          threadIdx.x / kWarp % kSlabs * 16;
    for (int i = 0; i < 2; ++i)
      state.scales[i] = __float2bfloat162_rn(PowerScale(ranges[OutputOfSum<float>(2 * i)]).up);
  }

  // A batch is unpacked while the one before it multiplies.
  __device__ __forceinline__ static void Multiply(State& state, uint32_t x, uint32_t w,
                                                  float (&sums)[kTokens / 2],
                                                  const auto& released) {
#pragma unroll
    for (int first = 0; first < 4; first += kBatch) {
      uint32_t a[kBatch][kFragments][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) state.weights.Unpack(w, first + i, a[i]);
#pragma unroll
      for (int i = 0; i < 8 * kBatch && kConverts; ++i) {
        uint32_t& pair = a[i / 8][i / 4 % 2][i % 4];
        pair = AsWord(__hmul2_rn(AsPair<format::BF16>(pair), state.scales[i % 2]));
        pair = NarrowPair<Value>(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U));
      }
      const uint64_t b =
          SwizzledOperand(x) + (first / 2 * XTile<kTokens>::kPanelBytes + first % 2 * 64) / 16;
      // Or the compiler would put the last of the unpacking between two wgmma.
      if constexpr (Unpacker::kTerms > 1) Pin(reinterpret_cast<uint32_t (&)[4 * kFragments]>(a));
      BeginWgmma();
#pragma unroll
      for (int i = 0; i < kFragments * kBatch; ++i) {
        Wgmma<Value>(kSumsLesser && i >= 2 ? state.lesser : sums, a[i / kFragments][i % kFragments],
                     b + i / kFragments * 4 + i % 2 * 2);
      }
      CommitWgmma();
      AwaitWgmma<kOverlaps ? 1 : 0>();
      if (first == 0) released();
    }
  }

  __device__ __forceinline__ static void Fold(State& state, float (&sums)[kTokens / 2])
    requires kSumsLesser
  {
    Pin(state.lesser);
    Pin(sums);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      sums[i] += state.lesser[i];
      state.lesser[i] = 0;
    }
  }
};

template <class T>
void LaunchHopper(const Multiplication& job, const format::Matrix& weights, const MatmulPlan& plan,
                  Launcher& launcher) {
  VisitUnpacker<T>(weights, job.layout, [&]<class Unpacker>(Unpacker) {
    VisitTile<kHopperTiles>(plan.tokens, [&]<int kTokens>() {
      if constexpr (std::is_same_v<T, format::BF16> && !FragmentUnpacker<Unpacker> &&
                    HasConvertingTile(kTokens, Unpacker::kAllTiles)) {
        if (plan.feed.dtype == DType::kF16) {
          return LaunchHopperKernel<kTokens>(PackedOperands<Unpacker, kTokens, true>{}, job, plan,
                                             launcher);
        }
      }
      if constexpr (HasTile(kTokens, Unpacker::kAllTiles, Unpacker::kBits)) {
        VisitFastest<Unpacker, kTokens>(job.layout, [&]<class Fastest>(Fastest) {
          LaunchHopperKernel<kTokens>(PackedOperands<Fastest, kTokens>{}, job, plan, launcher);
        });
      } else {
        launcher.Note(cudaErrorInvalidConfiguration);
      }
    });
  });
}

}  // namespace quantd::cuda
