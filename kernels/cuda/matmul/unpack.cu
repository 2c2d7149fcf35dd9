// Dequantize, from packed weights.
#include "kernels/cuda/matmul/packed_step.cuh"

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
template <int kBits>
struct FloatsUnpacker : LevelsUnpacker<float, kBits, false, true> {
  using Base = LevelsUnpacker<float, kBits, false, true>;
  static constexpr int kTerms = 2;

  __device__ __forceinline__ static uint2 Unpack(uint32_t word, int i, int at,
                                                 const typename Base::Params& params,
                                                 SharedTable table) {
    return format::BitCast<uint2>(Base::Floats(word, i, at, params, table));
  }
};
template <int kBits>
struct Exact<LevelsUnpacker<float, kBits, false, true>>
    : std::type_identity<FloatsUnpacker<kBits>> {};

// Of the values [first, first + count) of a matrix with `cols` columns.
struct ValueRun {
  int64_t first;
  int64_t count;
  int64_t cols;
  void* values;
};

template <class T, class Unpacker>
__global__ void __launch_bounds__(kSlabThreads)
    UnpackKernel(const __grid_constant__ Multiplication job, int64_t first_chunk,
                 const ValueRun run) {
  const int64_t chunk = first_chunk + blockIdx.x;
  LaneWeights<Unpacker> weights = LoadChunk<Unpacker>(job, chunk);
  const int lane = threadIdx.x % kWarp;
  const int64_t left = chunk % job.layout.steps * PackedLayout::kDepth + lane % 4 * 2;
  const int64_t slab = chunk / job.layout.steps * PackedLayout::kRows + threadIdx.x / kWarp * 16;
  // Each of the lane's two rows has its values from `begin` to `end` in the run.
  T* rows[2];
  int begin[2];
  int end[2];
  for (int i = 0; i < 2; ++i) {
    const int64_t at = (slab + PackedLayout::RowInSlab(lane / 4, i)) * run.cols + left - run.first;
    const auto clamped = [](int64_t col) {
      return static_cast<int>(max(min(col, int64_t{PackedLayout::kDepth}), int64_t{0}));
    };
    rows[i] = static_cast<T*>(run.values) + at;
    begin[i] = clamped(-at);
    end[i] = clamped(min(run.count - at, run.cols - left));
  }
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint32_t a[2 * Unpacker::kTerms][4];
    weights.Unpack(0, quarter, a);
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      const int i = n / 2;
      const int col = quarter * 32 + i / 2 * 8 + n % 2;
      if (col < begin[i % 2] || col >= end[i % 2]) continue;
      if constexpr (std::is_same_v<T, float>) {
        rows[i % 2][col] = __uint_as_float(a[n % 2 * 2 + i / 4][i % 4]);
      } else {
        rows[i % 2][col] = T{static_cast<uint16_t>(a[i / 4][i % 4] >> (n % 2 * 16))};
      }
    }
  }
}

}  // namespace

cudaError_t Unpack(const ops::DequantizeTask& task, const Context& context) {
  const auto [weights, bytes, first] = task.packed.value_or(ops::DequantizeTask::Packed());
  const ValueRun run{first, task.in.storage.elements(), weights.storage.cols, task.values};
  const Multiplication job = Over(weights, bytes, PackedLayoutOf(weights, true));
  const int64_t block_values = PackedLayout::kRows * run.cols;
  const int64_t begin = run.first / block_values * job.layout.steps;
  const int64_t end = format::CeilDiv(run.first + run.count, block_values) * job.layout.steps;
  Launcher launcher(context);
  VisitAnyUnpackerAlong(weights, job.layout, [&]<class Unpacker, class T>(Unpacker, T /*tag*/) {
    launcher.Launch(UnpackKernel<T, typename Exact<Unpacker>::type>,
                    {end - begin, kSlabThreads, job.layout.chunk_bytes()}, job, begin, run);
  });
  return launcher.error();
}

}  // namespace quantd::cuda
