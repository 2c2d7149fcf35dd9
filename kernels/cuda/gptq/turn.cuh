// The phases of the method `gptq`. Each enqueues the task's turn.
#pragma once

#include "kernels/cuda/gptq/workspace.h"
#include "kernels/cuda/launch.cuh"

namespace quantd::cuda {

struct Turn {
  const ops::GptqTask& task;
  const GptqWorkspace& space;
  Launcher& launcher;
  const Blas& blas;

  void Multiply(const Product& product) const {
    if (launcher.error() == cudaSuccess) launcher.Note(blas.Multiply(product));
  }
};

void Accumulate(const Turn& turn);
void CheckHessian(const Turn& turn);
// Sets the order and the diagonals, and puts H in that order.
void Sort(const Turn& turn);
void Factor(const Turn& turn);
// Sets the couplings, from the factor for the first sweep and from H for the second.
void Couple(const Turn& turn, int64_t sweep);
// The turn counts the places of all the sweeps.
void Sweep(const Turn& turn);

// Calls `body(row, col)` for every 8th column, from 0, of a square. A warp takes 8 rows of 32, and
// so uses whole sectors of the square and of its transpose.
template <class F>
__global__ void __launch_bounds__(kBlockThreads) PatchesKernel(const F body, uint32_t across) {
  const int warp = threadIdx.x / kWarp;
  body(int64_t{blockIdx.x / across} * 32 + warp / 2 * 8 + threadIdx.x % kWarp / 4,
       int64_t{blockIdx.x % across} * 64 + warp % 2 * 32 + threadIdx.x % 4 * 8);
}

template <class F>
void ForEachPatch(const Turn& turn, const F& body) {
  const int64_t side = turn.space.places;
  turn.launcher.Launch(PatchesKernel<F>, {side / 32 * (side / 64)}, body,
                       static_cast<uint32_t>(side / 64));
}

}  // namespace quantd::cuda
