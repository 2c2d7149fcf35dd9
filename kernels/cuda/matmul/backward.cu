// The product x W, from weights [N, K] that were packed for x W^T.
#include "kernels/cuda/matmul/epilogue.cuh"
#include "kernels/cuda/matmul/packed_step.cuh"

namespace quantd::cuda {
namespace {

// A block has one column of chunks, and each warp a slab of every chunk. The warps transpose their
// fragments, so that x is the tensor cores' A operand, and add their sums at the end.
template <class Unpacker>
__global__ void __launch_bounds__(kSlabThreads)
    BackwardKernel(const TileGrid grid, const __grid_constant__ PartialSums<float> partial) {
  using Four = format::Vector<float, 4>;
  constexpr int kPitch = SumPitch(1);
  extern __shared__ uint4 shared[];
  const Multiplication& job = partial.job;
  const BlockWork work = grid.WorkOf(blockIdx.x);
  const int lane = threadIdx.x % kWarp;
  const int slab = threadIdx.x / kWarp;
  const int bytes = job.layout.chunk_bytes();
  const auto request = [&](int step) {
    if (step < work.steps) {
      RequestChunk(job, (work.first_step + step) * job.layout.steps + work.tile_n,
                   SharedAddress(shared) + step % 2 * bytes);
    }
    CommitCopies();
  };
  const SharedTable table = ShareTable<Unpacker, 1>(job.tables, kSlabThreads, [&] { request(0); });
  __syncthreads();
  LaneWeights<Unpacker> weights(SharedAddress(shared), slab, job.layout.words, table);

  float sums[16][4] = {};
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step) {
    // Transposed, a lane's fragments are of four adjacent rows of the weights.
    const int64_t k =
        (int64_t{work.first_step} + step) * PackedLayout::kRows + slab * 16 + lane % 4 * 4;
    uint2 tokens[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = i * 8 + lane / 4;
      if (k < job.dense.k && token < work.rows * job.terms)
        tokens[i] = static_cast<const uint2*>(
            job.dense.x)[((work.top * job.terms + token) * job.dense.k + k) / 4];
    }
    const uint32_t a[] = {tokens[0].x, tokens[1].x, tokens[0].y, tokens[1].y};
    AwaitCopies<0>();
    __syncthreads();
    request(step + 1);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      uint32_t b[2 * Unpacker::kTerms][4];
      weights.Unpack(step % 2 * bytes, quarter, b);
#pragma unroll
      for (int i = 0; i < 4 * Unpacker::kTerms; ++i) {
        const uint32_t* pair = b[i / 2] + i % 2 * 2;
        Mma<typename Unpacker::Value>(sums[4 * quarter + i % 4], a, TransposeMatrix(pair[0]),
                                      TransposeMatrix(pair[1]));
      }
    }
  }

  auto* tiles = reinterpret_cast<float*>(shared);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int token = slab * kBackwardTile + i % 2 * 8 + lane / 4;
    format::StoreAligned(tiles + token * kPitch + i / 2 * 8 + lane % 4 * 2,
                         float2{sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]});
  }
  __syncthreads();
  const int64_t col = int64_t{work.tile_n} * PackedLayout::kDepth + lane * 4;
#pragma unroll 1
  for (int row = slab; row < work.rows && col < job.dense.n; row += kSlabs) {
    Four sum = {};
#pragma unroll 1
    for (int i = 0; i < kSlabs * job.terms; ++i) {
      const int token = i % kSlabs * kBackwardTile + row * job.terms + i / kSlabs;
      AddFour(sum.at, format::LoadAligned<Four>(tiles + token * kPitch + lane * 4));
    }
    partial.Put(work, row, col, sum);
  }
}

}  // namespace

void LaunchBackward(const Multiplication& job, const format::Matrix& weights,
                    const MatmulPlan& plan, Launcher& launcher) {
  const TileGrid grid(job, kBackwardTile, PackedLayout::kDepth, PackedLayout::kRows, plan.splits);
  const PartialSums<float> partial(job, plan.splits, launcher);
  format::VisitFloat(weights.dtype, [&]<class T>(T /*tag*/) {
    VisitUnpackerAlong<T>(weights, job.layout, [&]<class Unpacker>(Unpacker) {
      launcher.Launch(BackwardKernel<Unpacker>, {grid.MostJobs(), kSlabThreads, plan.shared_bytes},
                      grid, partial);
    });
  });
  partial.AddUp(launcher);
}

}  // namespace quantd::cuda
