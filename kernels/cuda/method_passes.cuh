// The passes that method/search.h adds to those of the formats.
#pragma once

#include "kernels/cuda/encode.cuh"
#include "kernels/method/store.h"

namespace quantd::cuda {

// A ForEach body, for each octet. The output has room for a whole last one.
template <class T>
struct WidenOctet {
  const T* in;
  int64_t count;
  float* out;
  Fault* fault;

  __device__ void operator()(int64_t octet) const {
    const int64_t first = octet * 8;
    const auto x = Octet<T>::Gather(in + first, count - first, in + first);
    format::Vector<float, 8> wide;
    int bad = 8;
#pragma unroll
    for (int i = 7; i >= 0; --i) {
      wide.at[i] = format::IsFinite(x[i]) ? x[i] : 0;
      bad = format::IsFinite(x[i]) ? bad : i;
    }
    if (bad < 8) fault->Report(Fault::Kind::kNotFinite, first + bad);
    format::StoreAligned(out + first, wide);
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

  void Widen(DType dtype, const void* in, int64_t count, float* out) {
    format::VisitFloat(dtype, [&]<class T>(T /*tag*/) {
      ForEach(format::CeilDiv(count, 8),
              WidenOctet<T>{static_cast<const T*>(in), count, out, fault()});
    });
  }
};

}  // namespace quantd::cuda
