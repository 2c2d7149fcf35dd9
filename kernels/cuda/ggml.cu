// Quantizes to ggml's types.
#include "kernels/cuda/method_passes.cuh"
#include "kernels/method/search.h"

namespace quantd::cuda {
namespace {

using format::GgmlBlock;
using format::GgmlLayout;
using method::GgmlProblem;

// A ForEach body.
struct SetVariance {
  GgmlProblem problem;
  __device__ void operator()(int64_t i) const { problem.SetVariance(i); }
};

// Reads another span's value, among the threads of one block of values.
struct Neighbours {
  int spans;

  __device__ int mine() const { return threadIdx.x % spans; }
  __device__ float operator()(float x, int span) const {
    return __shfl_sync(kAllLanes, x, span, spans);
  }
};

constexpr int kSpanThreads = 4 * kWarp;

// For the rules that search. A thread keeps one span in its registers.
template <int kSpan>
__global__ void __launch_bounds__(kSpanThreads, 3)
    SearchSpansKernel(const __grid_constant__ GgmlProblem problem, uint8_t* __restrict__ out) {
  // As bytes, since every thread would run the blocks' constructors.
  __shared__ alignas(GgmlBlock) uint8_t blocks[kSpanThreads][sizeof(GgmlBlock)];
  const Neighbours neighbours{problem.layout.spans()};
  const int64_t count = problem.elements / problem.layout.values;
  const int64_t index = GlobalThread() / neighbours.spans;
  // Threads past the end repeat the last block, so that they can take part in the shuffles.
  const method::GgmlTile<1, kSpan> tile(
      problem, min(index, count - 1) * neighbours.spans + neighbours.mine(), neighbours);
  auto& block = *reinterpret_cast<GgmlBlock*>(blocks[threadIdx.x / neighbours.spans]);
  tile.Get(0, neighbours.mine(), block);
  __syncwarp();
  if (neighbours.mine() == 0 && index < count)
    format::PackGgml(problem.type, block, out + index * problem.layout.bytes);
}

// The first of the values that satisfies `wanted`, or else `otherwise`.
template <class T>
__device__ __forceinline__ float First(const Octet<T> (&octets)[4], float otherwise,
                                       const auto& wanted) {
#pragma unroll
  for (int i = 31; i >= 0; --i) {
    const float x = octets[i / 8][i % 8];
    otherwise = wanted(x) ? x : otherwise;
  }
  return otherwise;
}

// GgmlTile's rules with no search, in few enough instructions to keep up with memory. False if a
// scale cannot be stored.
template <GgmlType kType, class T>
__device__ __forceinline__ bool Divide(const Octet<T> (&octets)[4], Range range, GgmlBlock& block) {
  constexpr GgmlLayout kLayout = format::LayoutOf(kType);
  constexpr bool kBytes = kLayout.zero == 128;
  constexpr int kTop = kLayout.top_code();
  if constexpr (kType == GgmlType::kMxfp4) {
    block.d = method::HalfPowerFor(range.amax());
    const float gain = 0.5F / block.d;
#pragma unroll
    for (int i = 0; i < 32; ++i)
      block.codes[i] = format::EncodeE2M1(octets[i / 8][i % 8] * gain, true);
    return true;
  } else {
    // Of two extremes that differ only in their sign, ggml takes the first.
    if constexpr (kLayout.has_offsets()) {
      if (range.lo == 0) range.lo = First(octets, 0, [](float x) { return x == 0; });
      if (range.hi == 0) range.hi = First(octets, 0, [](float x) { return x == 0; });
      block.d = (range.hi - range.lo) / kTop;
      block.dmin = -range.lo;
    } else if constexpr (kBytes) {
      block.d = range.amax() / 127;
    } else {
      float peak = -range.lo > range.hi ? range.lo : range.hi;
      if (-range.lo == range.hi)
        peak = First(octets, 0, [&](float x) { return x != 0 && fabsf(x) == range.hi; });
      block.d = peak / -kLayout.zero;
    }
    // A scale can be too small to invert. The codes are then 0.
    float gain = method::InverseOrZero(block.d);
    const float lift = format::IsFinite(gain) ? kLayout.zero + 0.5F : 0;
    gain = format::IsFinite(gain) ? gain : 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float y = (octets[i / 8][i % 8] - (kLayout.has_offsets() ? range.lo : 0)) * gain;
      block.codes[i] = kBytes ? __float2int_rz(y + copysignf(0x1.fffffep-2F, y)) + 128
                              : __float_as_uint(__fadd_rz(fminf(y + lift, kTop), 0x1p23F));
    }
    return fabsf(block.d) < 65520 && fabsf(block.dmin) < 65520 && range.amax() < 0x1p29F;
  }
}

// A thread takes one block of values.
template <GgmlType kType, class T>
__global__ void __launch_bounds__(kBlockThreads)
    DivideKernel(const T* __restrict__ values, int64_t count, uint8_t* __restrict__ out,
                 Fault* fault) {
  constexpr int kBytes = format::LayoutOf(kType).bytes;
  __shared__ alignas(16) uint8_t staged[kBlockThreads * kBytes];
  const int64_t first = min(GlobalThread(), count - 1) * 32;
  Octet<T> octets[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) octets[i] = Octet<T>::Load(values + first + 8 * i);
  struct Unfiltered : format::EncoderDefaults {};
  const Range range = RangeOf(Unfiltered(), octets);
  GgmlBlock block;
  const bool sound = Divide<kType>(octets, range, block);
  if (!range.finite()) {
    ReportNotFinite(values, first, first + 32, 1, fault);
  } else if (!sound) {
    fault->Report(Fault::Kind::kScaleOverflow, first);
  }
  format::GgmlCodec<kType>::Pack(block, staged + threadIdx.x * kBytes);
  __syncthreads();
  const int64_t top = int64_t{blockIdx.x} * kBlockThreads;
  const int bytes = static_cast<int>(min(count - top, int64_t{kBlockThreads})) * kBytes;
  out += top * kBytes;
  for (int at = threadIdx.x * 16; at + 16 <= bytes; at += kBlockThreads * 16)
    format::StoreAligned(out + at, format::LoadAligned<uint4>(staged + at));
  if (const int at = bytes / 16 * 16 + threadIdx.x; at < bytes) out[at] = staged[at];
}

template <GgmlType... kTypes>
void LaunchDivide(GgmlType type, const ops::GgmlTask& task, Launcher& launcher) {
  const int64_t count = task.out.storage.elements() / 32;
  format::VisitFloat(task.out.dtype, [&]<class T>(T /*tag*/) {
    for (const auto& [known, kernel] : {std::pair(kTypes, &DivideKernel<kTypes, T>)...}) {
      if (known != type) continue;
      launcher.Launch(kernel, {format::CeilDiv(count, kBlockThreads)},
                      static_cast<const T*>(task.values), count, task.out.storage.part<uint8_t>(0),
                      launcher.fault());
    }
  });
}

}  // namespace

cudaError_t Run(const ops::GgmlTask& task, const Context& context) {
  using enum GgmlType;
  MethodPasses passes(context);
  const GgmlType type = GgmlTypeOf(task.out.scheme).value_or(kQ8_0);
  const method::GgmlRule rule = method::RuleOf(type, task.importance.weights != nullptr);
  if (!task.searches && rule.weights == method::GgmlRule::Weights::kNone) {
    LaunchDivide<kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kMxfp4>(type, task, passes);
    return passes.error();
  }
  const GgmlProblem problem =
      method::PoseGgml(task.values, task.importance, task.searches, task.out, passes);
  if (problem.elements > 0 && problem.rule.weights == method::GgmlRule::Weights::kBlended)
    passes.ForEach(problem.elements / problem.stretch, problem.stretch, SetVariance{problem});
  passes.Launch(
      problem.layout.span == 16 ? SearchSpansKernel<16> : SearchSpansKernel<32>,
      {format::CeilDiv(problem.elements / problem.layout.span, kSpanThreads), kSpanThreads},
      problem, task.out.storage.part<uint8_t>(0));
  return passes.error();
}

}  // namespace quantd::cuda
