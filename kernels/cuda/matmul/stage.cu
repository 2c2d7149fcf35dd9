// Brings x to the form that the tensor cores read: padded, in the weights' order, and of their
// type.
#include "kernels/cuda/encode.cuh"
#include "kernels/cuda/matmul/common.cuh"
#include "kernels/cuda/matmul/scratch.h"
#include "kernels/ops/fp8_rows.h"

namespace quantd::cuda {
namespace {

struct Staging {
  StagingScratch to;
  Feed feed;
  bool fp8_rows;
  int64_t k;
  // If set, each position's column, or -1.
  const int32_t* order;
};

// A thread takes the 16 values of one fragment at a time.
template <class T>
struct Sixteen {
  Octet<T> octets[2];

  __device__ __forceinline__ float operator[](int i) const { return octets[i / 8][i % 8]; }

  __device__ __forceinline__ static Sixteen At(const T* row, int64_t col, const Staging& staging) {
    if (staging.order == nullptr && staging.k % 8 == 0)
      return {Octet<T>::Load(row + col),
              col + 8 < staging.k ? Octet<T>::Load(row + col + 8) : Octet<T>{}};
    using Places = format::Vector<int32_t, 16>;
    Places from;
    if (staging.order != nullptr) {
      from = format::LoadAligned<Places>(staging.order + col);
    } else {
      const auto count = static_cast<int>(min(staging.k - col, int64_t{16}));
      row += col;
#pragma unroll
      for (int i = 0; i < 16; ++i) from.at[i] = i < count ? i : -1;
    }
    // A load that had a branch of its own would wait for the one before.
    format::Vector<T, 16> loaded;
#pragma unroll
    for (int i = 0; i < 16; ++i) loaded.at[i] = row[max(from.at[i], 0)];
#pragma unroll
    for (int i = 0; i < 16; ++i) loaded.at[i] = from.at[i] >= 0 ? loaded.at[i] : T{};
    return format::BitCast<Sixteen>(loaded);
  }
};

template <class U>
__device__ __forceinline__ void WriteTerms(float (&values)[16], const Staging& staging, U* out) {
#pragma unroll 1
  for (int term = 0; term < staging.feed.terms; ++term, out += staging.to.pitch) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float part[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // Rounded to bf16, the largest values would overflow. A NaN must stay one.
        const float value = values[8 * half + i];
        part[i] = kIsF16<U> || format::IsNan(value)
                      ? value
                      : __uint_as_float(__float_as_uint(value) & 0xffff0000U);
      }
      const auto octet = Octet<U>::Narrow(part);
      format::StoreAligned(out + 8 * half, octet);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& value = values[8 * half + i];
        value = format::IsFinite(value) ? value - octet[i] : 0;
      }
    }
  }
}

// A row to a block.
template <class T>
__global__ void __launch_bounds__(kBlockThreads) StageKernel(const T* x, const Staging staging) {
  const T* row = x + blockIdx.x * staging.k;
  const StagingScratch& to = staging.to;
  const int64_t first = threadIdx.x * 16;
  const int stride = blockDim.x * 16;
  if (staging.order != nullptr && first < to.pitch) Prefetch(staging.order + first);
  AwaitEarlierKernels();
  if (staging.order != nullptr && first < staging.k) PrefetchNear(row + first);
  // A thread's first values stay in its registers between the two passes.
  Sixteen<T> values = {};
  if (first < to.pitch) values = Sixteen<T>::At(row, first, staging);
  float amax = 0;
  if (to.gains != nullptr) {
    // The row itself has the same range, and is quicker to read.
    Staging plain = staging;
    plain.order = nullptr;
    Range range = RangeOf(format::EncoderDefaults(), values.octets);
#pragma unroll 2
    for (int64_t col = first + (staging.order == nullptr ? stride : 0); col < to.pitch;
         col += stride)
      range =
          Merge(range, RangeOf(format::EncoderDefaults(), Sixteen<T>::At(row, col, plain).octets));
    range = TeamRange(range, blockDim.x);
    amax = range.finite() ? range.amax() : INFINITY;
  }
  const auto fp8 = ops::Fp8Row::Spanning(amax);
  const PowerScale power(amax);
  if (to.gains != nullptr && threadIdx.x == 0)
    to.gains[blockIdx.x] = staging.fp8_rows ? fp8.scale : power.down;
  if (to.tokens == nullptr) return;

  for (int64_t col = first; col < to.pitch; col += stride) {
    if (col != first) values = Sixteen<T>::At(row, col, staging);
    const int64_t at = int64_t{blockIdx.x} * staging.feed.terms * to.pitch + col;
    if (staging.feed.dtype == DType::kF8E4M3) {
      // In the order of hopper_fp8.cu.
      format::Vector<uint8_t, 16> codes;
#pragma unroll
      for (int i = 0; i < 16; ++i)
        codes.at[i] = fp8.Encode(values[i / 4 * 2 + i % 2 * 8 + i / 2 % 2]);
      format::StoreAligned(to.tokens + at, codes);
      continue;
    }
    float scaled[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      scaled[i] = staging.fp8_rows ? format::DecodeE4M3(fp8.Encode(values[i]))
                                   : values[i] * (to.gains != nullptr ? power.up : 1);
    }
    if (staging.feed.dtype == DType::kF16) {
      WriteTerms(scaled, staging, reinterpret_cast<format::F16*>(to.tokens) + at);
    } else {
      WriteTerms(scaled, staging, reinterpret_cast<format::BF16*>(to.tokens) + at);
    }
  }
}

}  // namespace

void Stage(Multiplication& job, const Feed& feed, bool fp8_rows, bool launches,
           Launcher& launcher) {
  ops::Dense& dense = job.dense;
  const Staging staging{{dense, feed, fp8_rows, launcher},
                        feed,
                        fp8_rows,
                        dense.k,
                        feed.sorted ? job.layout.order(job.packed) : nullptr};
  const auto threads = static_cast<int>(
      std::bit_ceil<uint64_t>(std::clamp<int64_t>(dense.k / 16, kWarp, kBlockThreads)));
  format::VisitFloat(dense.x_dtype, [&]<class T>(T /*tag*/) {
    launcher.Launch(StageKernel<T>,
                    {.blocks = launches ? dense.m : 0, .threads = threads, .overlaps = true},
                    static_cast<const T*>(dense.x), staging);
  });
  job.row_gains = staging.to.gains;
  if (staging.to.tokens == nullptr) return;
  job.terms = feed.terms;
  dense.x = staging.to.tokens;
  dense.k = staging.to.pitch;
}

}  // namespace quantd::cuda
