// The Spans and Squares passes. Each reads its input from device memory once.
#pragma once

#include <bit>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/micro_encoder.cuh"
#include "kernels/cuda/octet.cuh"
#include "kernels/format/schemes/blockwise.h"

namespace quantd::cuda {

using format::Fault;
using format::Range;
using format::SpanGrid;

__device__ __forceinline__ Range Merge(Range a, Range b) {
  return {MinOrNan(a.lo, b.lo), MaxOrNan(a.hi, b.hi)};
}

template <class Encoder, class T, int kCount>
__device__ __forceinline__ Range RangeOf(const Encoder& encoder, const Octet<T> (&octets)[kCount]) {
  if constexpr (sizeof(T) == 2 && !Encoder::kFilters) {
    Pair<T> lo = AsPair<T>(octets[0].words[0]);
    Pair<T> hi = lo;
#pragma unroll
    for (int i = 1; i < 4 * kCount; ++i) {
      lo = __hmin2_nan(lo, AsPair<T>(octets[i / 4].words[i % 4]));
      hi = __hmax2_nan(hi, AsPair<T>(octets[i / 4].words[i % 4]));
    }
    return Merge({__low2float(lo), __low2float(hi)}, {__high2float(lo), __high2float(hi)});
  } else {
    Range range{INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < 8 * kCount; ++i) {
      float x = octets[i / 8][i % 8];
      if constexpr (Encoder::kFilters) x = encoder.Observe(x);
      range = Merge(range, {x, x});
    }
    return range;
  }
}

// Merges the ranges of `team` consecutive threads: a power of two, or the whole block. Every
// thread of the block must call it.
__device__ __forceinline__ Range TeamRange(Range range, int team) {
  for (int distance = min(team, kWarp) / 2; distance > 0; distance /= 2) {
    range = Merge(range, {__shfl_xor_sync(kAllLanes, range.lo, distance),
                          __shfl_xor_sync(kAllLanes, range.hi, distance)});
  }
  if (team <= kWarp) return range;
  __shared__ float2 of_warp[kBlockThreads / kWarp];
  const int warp = threadIdx.x / kWarp;
  const int warps = team / kWarp;
  __syncthreads();
  if (threadIdx.x % kWarp == 0) of_warp[warp] = {range.lo, range.hi};
  __syncthreads();
  const int first = warp & ~(warps - 1);
  for (int i = first; i < first + warps; ++i) range = Merge(range, {of_warp[i].x, of_warp[i].y});
  return range;
}

// Looks at values first, first + stride, ... below `end`.
template <class T>
__device__ __noinline__ void ReportNotFinite(const T* values, int64_t first, int64_t end,
                                             int stride, Fault* fault) {
  for (int64_t i = first; i < end; i += stride) {
    if (!format::IsFinite(format::Widen(values[i]))) {
      fault->Report(Fault::Kind::kNotFinite, i);
      return;
    }
  }
}

template <class Encoder>
inline constexpr bool kHasCodebook = requires(Encoder encoder) { encoder.table; };

// A codebook is searched at addresses that differ by lane, which shared memory serves best.
template <class Encoder>
__device__ __forceinline__ Encoder WithSharedCodebook(Encoder encoder) {
  if constexpr (kHasCodebook<Encoder>) {
    constexpr int kVectors = sizeof(format::Codebook) / sizeof(uint4);
    __shared__ uint4 copy[kVectors];
    for (int i = threadIdx.x; i < kVectors; i += blockDim.x) {
      copy[i] = reinterpret_cast<const uint4*>(encoder.table)[i];
    }
    __syncthreads();
    encoder.table = reinterpret_cast<const format::Codebook*>(copy);
  }
  return encoder;
}

// The codes of the first `count` values, then padding, in the order of their bytes in memory.
template <class Encoder, class T>
__device__ __forceinline__ uint64_t EncodeOctet(const Encoder& encoder,
                                                const typename Encoder::Params& params,
                                                const Octet<T>& octet, int count = 8) {
  uint32_t halves[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t code = i < count ? encoder.Encode(octet[i], params) : encoder.PadCode(params);
    // A multiply-add runs on a wider pipeline than a shift and an or.
    halves[i / 4] += code * (1U << (Encoder::kHighFirst ? i % 4 ^ 1 : i % 4) * Encoder::kBits);
  }
  return halves[0] + (uint64_t{halves[1]} << 4 * Encoder::kBits);
}

// Stores the low `count` bytes of `word`, as widely as the address allows.
template <int kMost>
__device__ __forceinline__ void StoreBytes(uint8_t* out, uint64_t word, int count) {
  const auto address = reinterpret_cast<uintptr_t>(out);
  if (kMost == 8 && count == 8 && address % 8 == 0) {
    *reinterpret_cast<uint64_t*>(out) = word;
  } else if (kMost >= 4 && count == kMost && address % 4 == 0) {
    reinterpret_cast<uint32_t*>(out)[0] = static_cast<uint32_t>(word);
    if (kMost == 8) reinterpret_cast<uint32_t*>(out)[1] = static_cast<uint32_t>(word >> 32);
  } else if (kMost == 2 && count == 2 && address % 2 == 0) {
    *reinterpret_cast<uint16_t*>(out) = static_cast<uint16_t>(word);
  } else {
#pragma unroll 1
    for (int i = 0; i < count; ++i) out[i] = static_cast<uint8_t>(word >> (8 * i));
  }
}

// For whole spans whose length is a power of two, with no gaps between their codes. A span's values
// stay in the registers of its team of threads.
template <class Encoder, class T>
__global__ void __launch_bounds__(kBlockThreads)
    ShortSpansKernel(const Encoder global_encoder, const T* __restrict__ values, int64_t runs,
                     int team_log2, uint32_t* __restrict__ codes, Fault* fault) {
  constexpr int kBits = Encoder::kBits;
  const Encoder encoder = WithSharedCodebook(global_encoder);
  for (int64_t first = static_cast<int64_t>(blockIdx.x) * kBlockThreads; first < runs;
       first += static_cast<int64_t>(gridDim.x) * kBlockThreads) {
    // Threads past the end repeat the last run, so that they can take part in the merge.
    const int64_t run = min(first + threadIdx.x, runs - 1);
    Octet<T> octets[Encoder::kRun / 8];
#pragma unroll
    for (int i = 0; i < Encoder::kRun / 8; ++i) {
      octets[i] = Octet<T>::Load(values + run * Encoder::kRun + 8 * i);
    }
    const Range range = TeamRange(RangeOf(encoder, octets), 1 << team_log2);
    if (first + threadIdx.x >= runs) continue;
    if (!range.finite()) {
      ReportNotFinite(values, run * Encoder::kRun, (run + 1) * Encoder::kRun, 1, fault);
      continue;
    }
    const auto params = encoder.Choose(range, false);
    if ((threadIdx.x & ((1 << team_log2) - 1)) == 0 && !encoder.Store(run >> team_log2, params)) {
      fault->Report(Fault::Kind::kScaleOverflow, run * Encoder::kRun);
    }
    uint32_t words[kBits + 2] = {};
#pragma unroll
    for (int i = 0; i < Encoder::kRun / 8; ++i) {
      const uint64_t packed = EncodeOctet(encoder, params, octets[i]);
      const int word = i * kBits / 4;
      const int shift = i * kBits % 4 * 8;
      words[word] |= static_cast<uint32_t>(packed << shift);
      words[word + 1] |= static_cast<uint32_t>(packed >> (32 - shift));
      if (shift > 0) words[word + 2] |= static_cast<uint32_t>(packed >> 32 >> (32 - shift));
    }
    // The widest vector that divides the run's words.
    constexpr int kWords = kBits * Encoder::kRun / 32;
    constexpr int kWidth = kWords % 4 == 0 ? 4 : (kWords % 2 == 0 ? 2 : 1);
#pragma unroll
    for (int i = 0; i < kWords; i += kWidth) {
      format::Vector<uint32_t, kWidth> vector;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) vector.at[j] = words[i + j];
      format::StoreAligned(codes + run * kWords + i, vector);
    }
  }
}

// For spans of any length and alignment, one to a block. The first `staged` values of a span wait
// in shared memory between its two passes; any others are read twice.
template <class Encoder, class T>
__global__ void __launch_bounds__(kBlockThreads)
    LongSpansKernel(const Encoder global_encoder, const T* __restrict__ values, SpanGrid grid,
                    int64_t first_span, int staged, Fault* fault) {
  extern __shared__ uint4 shared[];
  AwaitEarlierKernels();
  const Encoder encoder = WithSharedCodebook(global_encoder);
  const int64_t span = first_span + blockIdx.x;
  const int64_t first = span * grid.span;
  const int64_t length = min(grid.span, grid.elements - first);
  const T* in = values + first;
  T* stage = reinterpret_cast<T*>(shared);
  const int mine = threadIdx.x * 8;
  const int stride = blockDim.x * 8;

  // A thread reads back only what it copied, so it needs no barrier. `rest` is its first octet
  // that is not staged.
  const int fast = reinterpret_cast<uintptr_t>(in) % 16 == 0
                       ? static_cast<int>(min(length & ~int64_t{7}, int64_t{staged}))
                       : 0;
  int rest = mine;
  for (; rest < fast; rest += stride) {
#pragma unroll
    for (int i = 0; i < 8; i += 16 / sizeof(T))
      CopyAsync(SharedAddress(stage + rest + i), in + rest + i);
  }
  CommitCopies();
  Range range{INFINITY, -INFINITY};
  for (int64_t at = rest; at < length; at += stride) {
    const Octet<T> octet[1] = {Octet<T>::Gather(in + at, length - at, in)};
    range = Merge(range, RangeOf(encoder, octet));
  }
  AwaitCopies<0>();
#pragma unroll 2
  for (int at = mine; at < fast; at += stride) {
    const Octet<T> octet[1] = {Octet<T>::Load(stage + at)};
    range = Merge(range, RangeOf(encoder, octet));
  }
  range = TeamRange(range, blockDim.x);
  if (!range.finite()) {
    ReportNotFinite(values, first + threadIdx.x, first + length, blockDim.x, fault);
    return;
  }

  const auto params = encoder.Choose(range, length < grid.span);
  if (threadIdx.x == 0 && !encoder.Store(span, params)) {
    fault->Report(Fault::Kind::kScaleOverflow, first);
  }
  if constexpr (Encoder::kBits > 0) {
    constexpr int kBits = Encoder::kBits;
    uint8_t* out = grid.codes + span * grid.stride;
    for (int at = mine; at < fast; at += stride) {
      const uint64_t packed = EncodeOctet(encoder, params, Octet<T>::Load(stage + at));
      StoreBytes<kBits>(out + at / 8 * kBits, packed, kBits);
    }
    for (int64_t at = rest; at < length; at += stride) {
      const int count = static_cast<int>(min(length - at, int64_t{8}));
      const uint64_t packed =
          EncodeOctet(encoder, params, Octet<T>::Gather(in + at, count, in), count);
      StoreBytes<kBits>(out + at / 8 * kBits, packed,
                        static_cast<int>(format::PackedBytes<Encoder>(count)));
    }
  }
}

// One square to a block, held in registers.
template <class Encoder, class T>
__global__ void __launch_bounds__(kBlockThreads)
    SquaresKernel(const Encoder encoder, const T* __restrict__ values, int64_t rows, int64_t cols,
                  uint32_t across, uint8_t* __restrict__ codes, Fault* fault) {
  constexpr int kSide = format::kSquareSide;
  constexpr int kRowStep = kBlockThreads / (kSide / 8);
  constexpr int kOctets = kSide / kRowStep;
  const int64_t top = static_cast<int64_t>(blockIdx.x / across) * kSide;
  const int64_t left = static_cast<int64_t>(blockIdx.x % across) * kSide;
  const int64_t row = top + threadIdx.x / (kSide / 8);
  const int64_t col = left + threadIdx.x % (kSide / 8) * 8;
  const auto first = [&](int i) { return (row + i * kRowStep) * cols + col; };
  const auto count = [&](int i) {
    return row + i * kRowStep < rows
               ? static_cast<int>(max(min(cols - col, int64_t{8}), int64_t{0}))
               : 0;
  };

  Octet<T> octets[kOctets];
  const bool full = cols % 8 == 0 && top + kSide <= rows && left + kSide <= cols;
  if (full) {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) octets[i] = Octet<T>::Load(values + first(i));
  } else {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      octets[i] = Octet<T>::Gather(values + first(i), count(i), values + top * cols + left);
    }
  }
  const Range range = TeamRange(RangeOf(encoder, octets), kBlockThreads);
  if (!range.finite()) {
    for (int i = 0; i < kOctets; ++i)
      ReportNotFinite(values, first(i), first(i) + count(i), 1, fault);
    return;
  }
  const auto params = encoder.Choose(range, false);
  if (threadIdx.x == 0 && !encoder.Store(blockIdx.x, params)) {
    fault->Report(Fault::Kind::kScaleOverflow, first(0));
  }
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    StoreBytes<8>(codes + first(i), EncodeOctet(encoder, params, octets[i]), full ? 8 : count(i));
  }
}

class EncodePasses : public Launcher {
 public:
  using Launcher::Launcher;

  template <class Encoder, class T>
  void Spans(const Encoder& encoder, const T* values, const SpanGrid& grid) {
    int64_t done = 0;
    if constexpr (Encoder::kShortSpans) {
      const auto team = static_cast<uint64_t>(grid.span / Encoder::kRun);
      if (grid.span % Encoder::kRun == 0 && std::has_single_bit(team) && team <= kBlockThreads) {
        done = grid.elements / grid.span;
        const int64_t runs = done * grid.span / Encoder::kRun;
        // A block that has to copy a codebook first takes several turns to pay for it.
        const int64_t blocks = format::CeilDiv(runs, kBlockThreads);
        const int64_t most = kHasCodebook<Encoder> ? 32 * gpu().multiprocessors : INT32_MAX;
        Launch(ShortSpansKernel<Encoder, T>, {std::min(blocks, most)}, encoder, values, runs,
               std::countr_zero(team), reinterpret_cast<uint32_t*>(grid.codes), fault());
      }
    }
    if constexpr (!Encoder::kShortSpansOnly) {
      // Three blocks fit on a multiprocessor at the longest, so one computes while others load.
      const int64_t room = (gpu().shared_bytes / 3 - 8192) / 1024 * 1024 / sizeof(T);
      const auto staged = static_cast<int>(std::min(grid.span / 8 * 8, room));
      const auto threads = static_cast<int>(
          std::bit_floor<uint64_t>(std::clamp<int64_t>(grid.span / 32, kWarp, kBlockThreads)));
      for (; done < grid.count(); done += INT32_MAX) {
        Launch(LongSpansKernel<Encoder, T>,
               {std::min<int64_t>(grid.count() - done, INT32_MAX), threads,
                staged * static_cast<int>(sizeof(T)), 1, true},
               encoder, values, grid, done, staged, fault());
      }
    }
  }

  template <int kBits, class T>
  void Spans(const format::MicroEncoder<T, kBits>& encoder, const T* values, const SpanGrid& grid) {
    const format::MicroScales& scales = encoder.scales;
    format::VisitWidth<0, 1>(scales.as_mlx() ? 1 : 0, [&]<int kMlx>() {
      if (!scales.nv)
        return Spans(FixedMicroEncoder<T, kBits, false, kMlx>{{}, scales}, values, grid);
      Spans(FixedMicroEncoder<T, 4, true, kMlx>{{}, scales}, values, grid);
    });
  }

  // Encodes scales less their offset, which is `given` or else their mean, and stores that too.
  void Nest(const format::BlockwiseEncoder<8, false>& encoder, const float* scales,
            const SpanGrid& grid, std::optional<float> given, float* offset);

  template <class Encoder, class T>
  void Squares(const Encoder& encoder, const T* values, int64_t rows, int64_t cols,
               uint8_t* codes) {
    const int64_t across = format::CeilDiv(cols, format::kSquareSide);
    Launch(SquaresKernel<Encoder, T>, {format::CeilDiv(rows, format::kSquareSide) * across},
           encoder, values, rows, cols, static_cast<uint32_t>(across), codes, fault());
  }
};

}  // namespace quantd::cuda
