// The nested scales of the blockwise formats, in two launches.
#include "kernels/cuda/encode.cuh"

namespace quantd::cuda {
namespace {

using format::CenterScales;
using format::kSumFanIn;
using format::kSumLanes;

// What is left of the sum after its first two levels.
constexpr int kSums = kSumLanes / kSumFanIn;
constexpr int kSumsInBlock = kBlockThreads / kSumFanIn;
static_assert(kSums == kSumFanIn * kSumFanIn && kSumFanIn == kWarp);

__global__ void __launch_bounds__(kBlockThreads, 3)
    SumKernel(const float* values, int64_t count, double* sums) {
  constexpr int kInFlight = 56;
  __shared__ double lanes[kBlockThreads];
  const int lane =
      threadIdx.x / kSumsInBlock * kSums + blockIdx.x * kSumsInBlock + threadIdx.x % kSumsInBlock;
  AwaitEarlierKernels();
  double sum = 0;
  for (int64_t first = lane; first < count; first += kInFlight * kSumLanes) {
    const auto left =
        static_cast<int>(min(format::CeilDiv(count - first, kSumLanes), int64_t{kInFlight}));
    float loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i] = i < left ? values[first + i * kSumLanes] : 0;
#pragma unroll
    for (const float value : loaded) sum += value;
  }
  lanes[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kSumsInBlock) return;
  sum = 0;
  for (int i = threadIdx.x; i < kBlockThreads; i += kSumsInBlock) sum += lanes[i];
  sums[lane] = sum;
}

// The last two levels, for a whole block.
__device__ __forceinline__ float MeanOf(const double* sums, int64_t count) {
  __shared__ float mean;
  if (threadIdx.x < kWarp) {
    double part = 0;
#pragma unroll
    for (int i = 0; i < kSumFanIn; ++i) part += sums[i * kSumFanIn + threadIdx.x];
    double sum = 0;
#pragma unroll
    for (int i = 0; i < kSumFanIn; ++i) sum += __shfl_sync(kAllLanes, part, i);
    if (threadIdx.x == 0) mean = CenterScales::Mean(sum, count);
  }
  __syncthreads();
  return mean;
}

// A team of threads keeps a span in registers. Its length is a power of two.
constexpr int kOctets = 4;
constexpr int kRun = 8 * kOctets;

__global__ void __launch_bounds__(kBlockThreads, 4)
    NestKernel(const format::BlockwiseEncoder<8, false> global_encoder, const float* scales,
               SpanGrid grid, const double* sums, float given, float* offset) {
  // SumKernel has already waited for the scales.
  if (sums == nullptr) AwaitEarlierKernels();
  const int64_t first = GlobalThread() * kRun;
  const int span_log2 = __ffsll(grid.span) - 1;
  const int64_t span = first >> span_log2;
  // Past the end, a span repeats its first scale.
  const float* filler = scales + (span << span_log2 < grid.elements ? span << span_log2 : 0);
  Octet<float> octets[kOctets] = {};
#pragma unroll
  for (int i = 0; i < kOctets && grid.elements > 0; ++i)
    octets[i] = Octet<float>::Gather(scales + first + 8 * i, grid.elements - first - 8 * i, filler);
  const auto encoder = WithSharedCodebook(global_encoder);
  if (sums != nullptr) AwaitEarlierKernels();
  const float mean = sums == nullptr ? given : MeanOf(sums, grid.elements);
  if (first == 0) *offset = mean;
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    octets[i / 8].words[i % 8] =
        __float_as_uint(CenterScales::Centered(octets[i / 8][i % 8], mean));
  const Range range = TeamRange(RangeOf(encoder, octets), static_cast<int>(grid.span / kRun));
  if (first >= grid.elements) return;
  const auto params = encoder.Choose(range, (span + 1) << span_log2 > grid.elements);
  if (first == span << span_log2) encoder.Store(span, params);
  if (params.divide || params.steps > 1) {
#pragma unroll 1
    for (int64_t i = first; i < min(first + kRun, grid.elements); ++i)
      grid.codes[i] = encoder.Encode(CenterScales::Centered(scales[i], mean), params);
    return;
  }
  const format::BlockwiseEncoder<8, true> usual{{}, encoder.absmax, encoder.table};
#pragma unroll
  for (int i = 0; i < kOctets; ++i)
    StoreBytes<8>(grid.codes + first + 8 * i,
                  EncodeOctet(usual, usual.Choose(range, false), octets[i]), 8);
}

}  // namespace

void EncodePasses::Nest(const format::BlockwiseEncoder<8, false>& encoder, const float* scales,
                        const SpanGrid& grid, std::optional<float> given, float* offset) {
  double* sums = given ? nullptr : Scratch<double>(kSums);
  if (!given)
    Launch(SumKernel, {.blocks = kSums / kSumsInBlock, .overlaps = true}, scales, grid.elements,
           sums);
  const int64_t blocks = format::CeilDiv(std::max<int64_t>(grid.elements, 1), kBlockThreads * kRun);
  Launch(NestKernel, {.blocks = blocks, .overlaps = true}, encoder, scales, grid, sums,
         given.value_or(0), offset);
}

}  // namespace quantd::cuda
