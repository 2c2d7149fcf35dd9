// The Hopper matmul for x in FP8, over the packed layouts of `fp8` and `int4`.
//
// The tensor cores keep only about 14 bits of a sum of FP8 products. So each step, or each few,
// starts a sum of its own, which is then added in f32. That is also where the weights' scales come
// in.
#include "kernels/cuda/matmul/hopper_kernel.cuh"

namespace quantd::cuda {
namespace {

// Four codes less their zero point, as e4m3. A sign and a magnitude below 16 make the number that
// is 2^-9 times as large.
__device__ __forceinline__ uint32_t Levels(uint32_t codes, uint32_t zeros) {
  constexpr uint32_t kSigns = 0x80808080U;
  return __vabsdiffu4(codes, zeros) | (~(codes + (kSigns - zeros)) & kSigns);
}

// A thread keeps kPart sums in the tensor cores.
template <int kBits, int kPart>
struct Fp8Operands : PackedSource {
  using Sum = float;
  static constexpr int kXBytes = 1;
  static constexpr int kTeams = 1;
  static constexpr bool kManyRegisters = kPart > 48;

  bool f16_scales;

  struct State {
    uint32_t codes;
    uint32_t params;
    float part[kPart];
  };

  __device__ __forceinline__ static State Prepare(const Multiplication& /*job*/, uint32_t w) {
    constexpr int kSlabBytes = 16 * PackedLayout::kDepth * kBits / 8;
    const int slab = threadIdx.x / kWarp;
    const int lane = threadIdx.x % kWarp;
    return {Keep(w + slab * kSlabBytes + lane * 16),
            Keep(w + kSlabs * kSlabBytes + slab * 64 + lane / 4 * 8)};
  }

  // The products overwrite these, but the compiler would keep them while a tile is written.
  __device__ __forceinline__ static void Begin(auto& state, const Multiplication& /*job*/,
                                               const BlockWork& /*work*/) {
#pragma unroll
    for (float& sum : state.part) sum = 0;
  }

  // Each register takes a row's columns 0, 8, 1 and 9 of a 16-bit fragment. Stage orders x alike.
  __device__ __forceinline__ static void Unpack(const uint32_t* words, const uint32_t (&params)[2],
                                                uint32_t (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kBits == 8) {
        a[i] = Permute(words[i / 2 * 2], words[i / 2 * 2 + 1], i % 2 == 0 ? 0x6240 : 0x7351);
      } else {
        a[i] = Levels(words[i / 2] >> (i % 2 * 4) & 0x0f0f0f0fU, Permute(params[i % 2], 0, 0x2222));
      }
    }
  }

  __device__ __forceinline__ float ScaleOf(uint32_t param) const {
    return (f16_scales ? __low2float(AsPair<format::F16>(param)) : __uint_as_float(param << 16)) *
           (kBits == 4 ? 512.0F : 1.0F);
  }
};

// The widest tile leaves no registers for a second set of its sums, so it goes in halves.
template <int kBits, int kTokens>
struct HalvingOperands : Fp8Operands<kBits, kTokens / 4> {
  using Base = Fp8Operands<kBits, kTokens / 4>;

  __device__ __forceinline__ void Multiply(Base::State& state, uint32_t x, uint32_t w,
                                           float (&sums)[kTokens / 2], const auto& released) const {
    constexpr int kPart = kTokens / 4;
    uint32_t params[2];
    uint32_t words[kBits / 2][4];
#pragma unroll
    for (int piece = 0; piece < kBits / 2; ++piece)
      LoadShared(words[piece], state.codes + w + piece * kWarp * 16);
    LoadShared(params, state.params + w);
    uint32_t a[4][4];
#pragma unroll
    for (int first = 0; first < 2 * kPart; first += kPart) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        if (first == 0)
          Base::Unpack(&words[quarter * kBits / 8][quarter * kBits / 2 % 4], params, a[quarter]);
        if (first == 0 || quarter == 0) BeginWgmma();
        WgmmaFp8(state.part, a[quarter], SwizzledOperand(x) + first * 16 + 2 * quarter,
                 quarter > 0);
      }
      CommitWgmma();
      const float scales[] = {this->ScaleOf(params[0]), this->ScaleOf(params[1])};
      if (first == 0) released();
      AwaitWgmma<0>();
      Pin(state.part);
#pragma unroll
      for (int i = 0; i < kPart; ++i)
        sums[first + i] = fmaf(state.part[i], scales[i / 2 % 2], sums[first + i]);
      Pin(sums);
    }
  }
};

// Any other adds a step's sums only once the next step's first weights are unpacked. With one scale
// along K, a sum may run on over kSteps steps.
template <int kBits, int kTokens, int kSteps>
struct LaggingOperands : Fp8Operands<kBits, kTokens / 2> {
  using Base = Fp8Operands<kBits, kTokens / 2>;
  static constexpr int kFoldedSteps = kSteps > 1 ? kSteps : INT32_MAX;

  struct State : Base::State {
    float scales[2];
    bool adds;
  };

  __device__ __forceinline__ static State Prepare(const Multiplication& job, uint32_t w) {
    return {Base::Prepare(job, w)};
  }

  __device__ __forceinline__ static void Begin(State& state, const Multiplication& job,
                                               const BlockWork& work) {
    Base::Begin(state, job, work);
    state.scales[0] = state.scales[1] = 0;
  }

  __device__ __forceinline__ void Multiply(State& state, uint32_t x, uint32_t w,
                                           float (&sums)[kTokens / 2], const auto& released) const {
    uint32_t params[2];
    LoadShared(params, state.params + w);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[kBits / 4][4];
      uint32_t a[2][4];
#pragma unroll
      for (int i = 0; i < kBits / 4; ++i)
        LoadShared(words[i], state.codes + w + (kBits / 4 * half + i) * kWarp * 16);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        Base::Unpack(&words[i * kBits / 8][i * kBits / 2 % 4], params, a[i]);
      Pin(reinterpret_cast<uint32_t (&)[8]>(a));
      if (half == 0 && kSteps == 1) {
        AwaitWgmma<0>();
        Fold(state, sums);
        Pin(sums);
      }
      BeginWgmma();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        WgmmaFp8(state.part, a[i], SwizzledOperand(x) + 4 * half + 2 * i,
                 half + i > 0 || state.adds);
      }
      CommitWgmma();
      if (half == 1 || kSteps > 1) AwaitWgmma<1>();
      if (half == 0) released();
    }
    state.adds = true;
    for (int i = 0; i < 2; ++i) state.scales[i] = this->ScaleOf(params[i]);
  }

  __device__ __forceinline__ static void Fold(State& state, float (&sums)[kTokens / 2]) {
    Pin(state.part);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      sums[i] = fmaf(state.part[i], state.scales[i / 2 % 2], sums[i]);
    state.adds = false;
  }
};

}  // namespace

void LaunchHopperFp8(const Multiplication& job, DType scales, const MatmulPlan& plan,
                     Launcher& launcher) {
  format::VisitWidth<4, 8>(job.layout.bits, [&]<int kBits>() {
    VisitTile<kHopperTiles>(plan.tokens, [&]<int kTokens>() {
      const auto launch = [&](auto operands) {
        operands.f16_scales = scales == DType::kF16;
        LaunchHopperKernel<kTokens>(operands, job, plan, launcher);
      };
      if constexpr (HasFp8Tile(kTokens) && kTokens > kWidestFoldingTile) {
        launch(HalvingOperands<kBits, kTokens>{});
      } else if constexpr (HasFp8Tile(kTokens)) {
        plan.folds ? launch(LaggingOperands<8, kTokens, 4>{})
                   : launch(LaggingOperands<kBits, kTokens, 1>{});
      }
    });
  });
}

}  // namespace quantd::cuda
