// What the matmul kernels share, and the launcher of each.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/matmul/plan.h"

namespace quantd::cuda {

template <class T>
inline constexpr bool kIsF16 = std::is_same_v<T, format::F16>;

// A matmul as its main kernel sees it.
struct Multiplication {
  // Its x is what the tensor cores read: `terms` tokens for each of the m rows, k values apart.
  ops::Dense dense;
  int terms = 1;
  // For int8, the weights' rows, which are k bytes apart too.
  const uint8_t* packed = nullptr;
  PackedLayout layout = {};
  const void* tables = nullptr;
  // Each that is set multiplies the sums: one for each row, one for all, and one for each output.
  // Outside int8, the last are the layout's ranges, and stand for their PowerScale.
  const float* row_gains = nullptr;
  const float* gain = nullptr;
  const float* columns = nullptr;
  Groups groups = {};

  const PackedLayout::Trailer* trailer() const {
    return reinterpret_cast<const PackedLayout::Trailer*>(packed + layout.trailer_offset());
  }
};

// All that comes from the weights.
inline Multiplication Over(const format::Matrix& weights, const void* packed,
                           const PackedLayout& layout) {
  const auto* bytes = static_cast<const uint8_t*>(packed);
  Multiplication job{{}, 1, bytes, layout, weights.storage.tables};
  if (layout.form == PackedLayout::Form::kLevels) job.tables = bytes + layout.table_offset();
  if (layout.has_gain) job.gain = &job.trailer()->gain;
  return job;
}

template <class U>
QUANTD_HD const U* Moved(const U* pointer, int64_t bytes) {
  return reinterpret_cast<const U*>(reinterpret_cast<const uint8_t*>(pointer) + bytes);
}

// The power of two that brings a largest magnitude to between 2^14 and 2^15, and its inverse.
struct PowerScale {
  float up;
  float down;

  __device__ __forceinline__ explicit PowerScale(float amax) {
    const uint32_t exponent = max(__float_as_uint(amax) >> 23 & 0xff, 15U);
    up = __uint_as_float((268 - exponent) << 23);
    down = __uint_as_float((exponent - 14) << 23);
  }
};

// Calls `f<kTokens>()` for the one of `kTiles` that is `tokens`.
template <auto kTiles, class F>
void VisitTile(int tokens, const F& f) {
  [&]<size_t... kAt>(std::index_sequence<kAt...>) {
    format::VisitWidth<kTiles[kAt]...>(tokens, f);
  }(std::make_index_sequence<kTiles.size()>());
}

template <class T>
void LaunchHopper(const Multiplication& job, const format::Matrix& weights, const MatmulPlan& plan,
                  Launcher& launcher);
void LaunchHopperFp8(const Multiplication& job, DType scales, const MatmulPlan& plan,
                     Launcher& launcher);
void LaunchHopperInt8(const Multiplication& job, const MatmulPlan& plan, Launcher& launcher);
void LaunchNarrow(const Multiplication& job, const format::Matrix& weights, const MatmulPlan& plan,
                  Launcher& launcher);
void LaunchBackward(const Multiplication& job, const format::Matrix& weights,
                    const MatmulPlan& plan, Launcher& launcher);
template <class T>
void LaunchPortable(const Multiplication& job, const format::Matrix& weights,
                    const MatmulPlan& plan, Launcher& launcher);

// Which of a matmul's outputs the plain kernel computes.
struct PlainScope {
  // If set, none unless this is nonzero.
  const uint32_t* only_if = nullptr;
  // With groups, only those of this number.
  int number = 0;
};
// Its x is the caller's. With `row_gains`, those are the scales by which it quantizes x to FP8.
// With an ordered layout it reads that and not the parts, and a backward product is in its order.
void LaunchPlain(const Multiplication& job, const format::Matrix& weights, bool transpose,
                 int splits, const PlainScope& scope, Launcher& launcher);

// Gives a job the x that its plan wants, in scratch. With `launches` clear, it is there already.
void Stage(Multiplication& job, const Feed& feed, bool fp8_rows, bool launches, Launcher& launcher);

// A task's matmul, or with groups one for each of `sets` like weights.
void Multiply(const ops::MatmulTask& task, const MatmulPlan& plan, const Groups& groups,
              int64_t sets, Launcher& launcher, Phase phase = Phase::kAll);
void PrepackAny(const ops::PrepackTask& task, const PackedLayout& layout, Launcher& launcher);
void PadInt8(const int8_t* rows, int64_t count, int64_t cols, int8_t* out, Launcher& launcher);
cudaError_t RunInt8(const ops::MatmulTask& task, const MatmulPlan& plan, const Context& context);

}  // namespace quantd::cuda
