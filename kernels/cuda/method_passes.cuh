// The passes that method/search.h adds to those of the formats.
#pragma once

#include "kernels/cuda/encode.cuh"
#include "kernels/method/store.h"

namespace quantd::cuda {

// A ForEach body.
struct WidenValue {
  DType dtype;
  const void* in;
  int64_t first;
  float* out;
  float limit;
  Fault* fault;

  __device__ void operator()(int64_t step) const {
    const int64_t i = first + step;
    const float x = format::LoadAs(dtype, in, i);
    const bool sound = fabsf(x) <= limit;
    if (!sound) fault->Report(Fault::Kind::kNotFinite, i);
    out[i] = sound ? x : 0;
  }
};

// A block takes kWarp rows, and a warp one octet of each. So whole sectors are used, whether the
// codes come by rows or by columns.
template <class Pack>
__global__ void __launch_bounds__(kBlockThreads)
    PackOctetsKernel(const Pack pack, uint32_t octets_in_group, uint32_t across) {
  const method::Grouping& grouping = pack.source.grouping;
  const int64_t row = int64_t{blockIdx.x / across} * kWarp + threadIdx.x % kWarp;
  const int64_t octet =
      int64_t{blockIdx.x % across} * (kBlockThreads / kWarp) + threadIdx.x / kWarp;
  if (row >= grouping.rows || octet >= grouping.groups * octets_in_group) return;
  const int64_t group = row * grouping.groups + octet / octets_in_group;
  const int64_t at = octet % octets_in_group * 8;
  const int64_t left = grouping.LengthOf(group) - at;
  if (left > 0) pack.PackOctet(group, at, left);
}

class MethodPasses : public EncodePasses {
 public:
  using EncodePasses::EncodePasses;
  using EncodePasses::ForEach;

  // These bodies are long, and need many registers. Small blocks share a multiprocessor better.
  template <class F>
  void ForEach(int64_t count, int64_t /*values*/, const F& body) {
    constexpr int kThreads = 2 * kWarp;
    Launch(ForEachKernel<F>, {format::CeilDiv(count, kThreads), kThreads}, count, body);
  }

  template <class Codes, bool kBlockwise>
  void ForEach(int64_t /*count*/, int64_t size, const method::PackGroups<Codes, kBlockwise>& pack) {
    const method::Grouping& grouping = pack.source.grouping;
    const int64_t octets = format::CeilDiv(size, 8);
    const int64_t across = format::CeilDiv(grouping.groups * octets, kBlockThreads / kWarp);
    Launch(PackOctetsKernel<method::PackGroups<Codes, kBlockwise>>,
           {format::CeilDiv(grouping.rows, kWarp) * across}, pack, static_cast<uint32_t>(octets),
           static_cast<uint32_t>(across));
  }

  void Widen(DType dtype, const void* in, int64_t first, int64_t end, float* out, float limit) {
    ForEach(end - first, WidenValue{dtype, in, first, out, limit, fault()});
  }
};

}  // namespace quantd::cuda
