// Dequantize, from packed weights.
#include "kernels/cuda/matmul/packed_step.cuh"
#include "kernels/cuda/matmul/sorted.cuh"

namespace quantd::cuda {
namespace {

// An unpacker of the same layout that loses no bit at all.
template <class Unpacker>
struct Exact : std::type_identity<Unpacker> {};

// The matmul's gives a scale of 0 no sign.
template <class T, int kWidth, int kSpan, bool kOffsets>
struct Exact<GgmlUnpacker<T, kWidth, kSpan, true, kOffsets>>
    : std::type_identity<GgmlUnpacker<T, kWidth, kSpan, true, kOffsets, true>> {};

// Its two terms are the pair's two floats.
template <int kBits, bool kAcross>
struct FloatsUnpacker : LevelsUnpacker<float, kBits, kAcross, true> {
  using Base = LevelsUnpacker<float, kBits, kAcross, true>;
  static constexpr int kTerms = 2;

  __device__ __forceinline__ static uint2 Unpack(uint32_t word, int i, int at,
                                                 const typename Base::Params& params,
                                                 SharedTable table) {
    return format::BitCast<uint2>(Base::Floats(word, i, at, params, table));
  }
};
template <int kBits, bool kAcross>
struct Exact<LevelsUnpacker<float, kBits, kAcross, true>>
    : std::type_identity<FloatsUnpacker<kBits, kAcross>> {};

// The matmul's leaves the global scale to the sums, so the kernel does the arithmetic for this one.
template <class T>
struct Nvfp4Codes : Fp4Unpacker<T, true> {
  using Base = Fp4Unpacker<T, true>;

  __device__ __forceinline__ static uint32_t Unpack(const uint32_t* quarter, int i,
                                                    typename Base::Set /*set*/) {
    return Base::Codes(quarter[i / 4], i % 4);
  }
  __device__ __forceinline__ static T Scaled(T code, const uint32_t (&words)[kFp4Words],
                                             int fragment, const format::MicroScales& scales) {
    const uint32_t byte = words[fragment / 4] >> (fragment / 2 % 2 * 8 + fragment % 2 * 16) & 0xff;
    const float scale = format::Widen(format::F16{static_cast<uint16_t>(byte << 7)}) / kNvfp4Gain;
    const float level = format::Widen(code) * (kIsF16<T> ? 0x1p14F : 0x1p126F);
    return format::Narrow<T>(level * scales.Complete(scale));
  }
};
template <class T>
struct Exact<Fp4Unpacker<T, true>> : std::type_identity<Nvfp4Codes<T>> {};

// Of the values [first, first + count) of a stored matrix with `cols` columns.
struct ValueRun {
  int64_t first;
  int64_t count;
  int64_t cols;
  void* values;
  // Only for NVFP4.
  format::MicroScales scales;
};

// Chunks are counted in the order of the stored matrix's values, `along` to a band of its rows.
template <class T, class Unpacker>
__global__ void __launch_bounds__(kSlabThreads)
    UnpackKernel(const __grid_constant__ Multiplication job, int64_t first_chunk, int64_t along,
                 const ValueRun run) {
  constexpr int kSide = PackedLayout::kDepth;
  static_assert(kSide == PackedLayout::kRows);
  const int64_t band = (first_chunk + blockIdx.x) / along;
  const int64_t place = (first_chunk + blockIdx.x) % along;
  const bool across = job.layout.across;
  LaneWeights<Unpacker> weights = LoadChunk<Unpacker>(
      job, across ? place * job.layout.steps + band : band * job.layout.steps + place);
  const int lane = threadIdx.x % kWarp;
  const int64_t corner = (band * run.cols + place) * kSide - run.first;
  const int64_t cols_left = run.cols - place * kSide;
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint32_t a[2 * Unpacker::kTerms][4];
    weights.Unpack(0, quarter, a);
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      const int i = n / 2;
      T value;
      if constexpr (std::is_same_v<T, float>) {
        value = __uint_as_float(a[n % 2 * 2 + i / 4][i % 4]);
      } else {
        value = T{static_cast<uint16_t>(a[i / 4][i % 4] >> (n % 2 * 16))};
      }
      if constexpr (std::is_same_v<Unpacker, Nvfp4Codes<T>>) {
        value =
            Unpacker::Scaled(value, weights.ParamsOf(0)[i % 2], 2 * quarter + i / 4, run.scales);
      }
      const int output = threadIdx.x / kWarp * 16 + PackedLayout::RowInSlab(lane / 4, i % 2);
      const int input = quarter * 32 + i / 2 * 8 + lane % 4 * 2 + n % 2;
      const int col = across ? output : input;
      const int64_t at = corner + (across ? input : output) * run.cols + col;
      if (col < cols_left && at >= 0 && at < run.count) static_cast<T*>(run.values)[at] = value;
    }
  }
}

// A ForEach body for each position of the rows that a run touches.
template <class T>
struct UnpackSorted {
  SortedWeights<T> weights;
  ValueRun run;

  __device__ void operator()(int64_t i) const {
    const int64_t row = run.first / run.cols + i / run.cols;
    const auto position = static_cast<uint32_t>(i % run.cols);
    const int64_t at = row * run.cols + weights.layout.order(weights.packed)[position] - run.first;
    if (at >= 0 && at < run.count)
      static_cast<T*>(run.values)[at] = format::Narrow<T>(weights.At(row, position));
  }
};

}  // namespace

cudaError_t Unpack(const ops::DequantizeTask& task, const Context& context) {
  const auto [weights, transpose, bytes, first] =
      task.packed.value_or(ops::DequantizeTask::Packed());
  const Multiplication job = Over(weights, bytes, PackedLayoutOf(weights, transpose));
  const auto* nvfp4 = std::get_if<Nvfp4>(&weights.scheme);
  const format::MicroScales scales{.nv = true,
                                   .recipe = nvfp4 != nullptr ? nvfp4->recipe : MicroRecipe::kMlx,
                                   .dtype = weights.dtype,
                                   .global = const_cast<float*>(&job.trailer()->global)};
  const ValueRun run{first, task.in.storage.elements(), weights.storage.cols, task.values, scales};
  const int64_t along = transpose ? job.layout.steps : job.layout.blocks;
  const int64_t band_values = PackedLayout::kRows * run.cols;
  const int64_t begin = run.first / band_values * along;
  const int64_t end = format::CeilDiv(run.first + run.count, band_values) * along;
  Launcher launcher(context);
  format::VisitFloat(weights.dtype, [&]<class T>(T /*tag*/) {
    if (job.layout.ordered) {
      launcher.ForEach(format::RoundUp(run.first % run.cols + run.count, run.cols),
                       UnpackSorted<T>{{job.packed, job.layout}, run});
      return;
    }
    VisitUnpacker<T>(weights, job.layout, [&]<class Unpacker>(Unpacker) {
      launcher.Launch(UnpackKernel<T, typename Exact<Unpacker>::type>,
                      {end - begin, kSlabThreads, job.layout.chunk_bytes()}, job, begin, along,
                      run);
    });
  });
  return launcher.error();
}

}  // namespace quantd::cuda
