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
  const uint32_t negative = (zeros | kSigns) - codes;
  const uint32_t positive = (codes + (kSigns - zeros)) & ~kSigns;
  // A selector's fourth bit fills the byte with its sign.
  return Blend(positive, negative, Permute(negative, 0, 0xba98));
}

template <int kBits, int kTokens>
struct Fp8Operands : PackedSource {
  using Sum = float;
  static constexpr int kXBytes = 1;
  static constexpr int kTeams = 1;
  static constexpr bool kManyRegisters = kTokens > 96;
  // There are too few registers for a second set of a wide tile's sums, so it goes in parts.
  static constexpr int kParts = kTokens <= 144 ? 1 : (kTokens < 256 ? 2 : 3);
  static constexpr int kPart = format::RoundUp(format::CeilDiv(kTokens / 2, kParts), 8);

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

  // Adds the part from sum kFirst on, whose products have been started, and then does the rest.
  template <int kFirst>
  __device__ __forceinline__ static void Finish(State& state, const uint32_t (&a)[4][4], uint64_t b,
                                                const float (&scales)[2],
                                                float (&sums)[kTokens / 2]) {
    constexpr int kEnd = std::min(kFirst + kPart, kTokens / 2);
    CommitWgmma();
    AwaitWgmma<0>();
    Pin(state.part);
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i)
      sums[i] = fmaf(state.part[i - kFirst], scales[i / 2 % 2], sums[i]);
    if constexpr (kEnd < kTokens / 2) {
      Pin(sums);
      BeginWgmma();
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        WgmmaFp8<std::min(kPart, kTokens / 2 - kEnd)>(state.part, a[quarter],
                                                      b + kEnd * 16 + 2 * quarter, quarter > 0);
      }
      Finish<kEnd>(state, a, b, scales, sums);
    }
  }

  __device__ __forceinline__ void Multiply(State& state, uint32_t x, uint32_t w,
                                           float (&sums)[kTokens / 2], const auto& released) const {
    uint32_t params[2];
    uint32_t words[kBits / 2][4];
#pragma unroll
    for (int piece = 0; piece < kBits / 2; ++piece)
      LoadShared(words[piece], state.codes + w + piece * kWarp * 16);
    LoadShared(params, state.params + w);
    released();
    uint32_t a[4][4];
    const uint64_t b = SwizzledOperand(x);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      Unpack(&words[quarter * kBits / 8][quarter * kBits / 2 % 4], params, a[quarter]);
      BeginWgmma();
      WgmmaFp8<kPart>(state.part, a[quarter], b + 2 * quarter, quarter > 0);
    }
    const float scales[] = {ScaleOf(params[0]), ScaleOf(params[1])};
    Finish<0>(state, a, b, scales, sums);
  }

  __device__ __forceinline__ float ScaleOf(uint32_t param) const {
    return (f16_scales ? __low2float(AsPair<format::F16>(param)) : __uint_as_float(param << 16)) *
           (kBits == 4 ? 512.0F : 1.0F);
  }
};

// For `fp8` with one scale along K, which lets a sum run on over several steps.
template <int kTokens>
struct Fp8RowOperands : Fp8Operands<8, kTokens> {
  using Base = Fp8Operands<8, kTokens>;

  struct State {
    uint32_t codes;
    uint32_t params;
    bool adds;
    float part[kTokens / 2];
  };

  __device__ __forceinline__ static State Prepare(const Multiplication& job, uint32_t w) {
    const auto base = Base::Prepare(job, w);
    return {base.codes, base.params};
  }

  __device__ __forceinline__ static void Multiply(State& state, uint32_t x, uint32_t w,
                                                  float (& /*sums*/)[kTokens / 2],
                                                  const auto& released) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[2][4];
      uint32_t a[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        LoadShared(words[i], state.codes + w + (2 * half + i) * kWarp * 16);
#pragma unroll
      for (int i = 0; i < 2; ++i) Base::Unpack(words[i], {}, a[i]);
      Pin(reinterpret_cast<uint32_t (&)[8]>(a));
      BeginWgmma();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        WgmmaFp8<kTokens / 2>(state.part, a[i], SwizzledOperand(x) + 4 * half + 2 * i,
                              half + i > 0 || state.adds);
      }
      CommitWgmma();
      AwaitWgmma<1>();
      if (half == 0) released();
    }
    state.adds = true;
  }

  __device__ __forceinline__ void Fold(State& state, uint32_t w, float (&sums)[kTokens / 2]) const {
    uint32_t params[2];
    LoadShared(params, state.params + w);
    const float scales[] = {this->ScaleOf(params[0]), this->ScaleOf(params[1])};
    Pin(state.part);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) sums[i] = fmaf(state.part[i], scales[i / 2 % 2], sums[i]);
    state.adds = false;
  }
};

}  // namespace

void LaunchHopperFp8(const Multiplication& job, DType scales, const MatmulPlan& plan,
                     Launcher& launcher) {
  const bool f16 = scales == DType::kF16;
  format::VisitWidth<4, 8>(job.layout.bits, [&]<int kBits>() {
    VisitTile<kHopperTiles>(plan.tokens, [&]<int kTokens>() {
      if constexpr (kBits == 8 && HasFp8Tile(kTokens) && kTokens <= kWidestFoldingTile) {
        if (plan.folds)
          return LaunchHopperKernel<kTokens>(Fp8RowOperands<kTokens>{{{}, f16}}, job, plan,
                                             launcher);
      }
      if constexpr (HasFp8Tile(kTokens))
        LaunchHopperKernel<kTokens>(Fp8Operands<kBits, kTokens>{{}, f16}, job, plan, launcher);
    });
  });
}

}  // namespace quantd::cuda
