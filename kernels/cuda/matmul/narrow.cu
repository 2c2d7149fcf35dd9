// The matmul over packed weights for up to 16 tokens, where only bandwidth and latency count.
//
// A block has just 32 outputs, so that even a small matrix fills the GPU without splitting K across
// blocks. Its warps take the steps along K in turn. Each streams its own through two stages of
// shared memory, so no warp waits for another until they add their sums.
#include "kernels/cuda/matmul/epilogue.cuh"
#include "kernels/cuda/matmul/packed_step.cuh"

namespace quantd::cuda {
namespace {

constexpr int kOutputs = kNarrowSlabs * 16;
// Of each warp's steps.
constexpr int kPrefetched = 2;

template <class Unpacker, int kTokens>
__global__ void __maxnreg__(80) NarrowKernel(const __grid_constant__ Multiplication job) {
  const ops::Dense& dense = job.dense;
  const PackedLayout& layout = job.layout;
  constexpr int kCodeBytes = kOutputs * PackedLayout::kDepth * Unpacker::kBits / 8;
  constexpr int kPieces = kSlabs / kNarrowSlabs;
  extern __shared__ uint4 shared[];
  const int lane = threadIdx.x % kWarp;
  // The shuffle lets the assembler keep the loop in uniform registers.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int m = static_cast<int>(dense.m) * job.terms;
  const int k = static_cast<int>(dense.k);
  const int steps = static_cast<int>(layout.steps);
  const int stage_bytes = NarrowStageBytes(layout, m);
  const int x_offset = stage_bytes - m * kNarrowRowBytes;
  uint8_t* stages = reinterpret_cast<uint8_t*>(shared) + warp * 2 * stage_bytes;
  const uint32_t first = SharedAddress(stages);

  // Where this lane's copies of the next step come from and go. Eight lanes copy a set of
  // parameters, and sixteen a row of x.
  const int piece = blockIdx.x % kPieces;
  const uint8_t* chunk =
      job.packed + (blockIdx.x / kPieces * layout.steps + warp) * layout.chunk_bytes();
  const uint8_t* codes = chunk + piece * kCodeBytes + lane * 16;
  const uint8_t* params =
      chunk + kPieces * kCodeBytes + (lane / 8 * kPieces + piece) * 128 + lane % 8 * 16;
  int col = warp * PackedLayout::kDepth + lane % 16 * 8;
  const uint16_t* x = static_cast<const uint16_t*>(dense.x) + int64_t{lane / 16} * k;
  const uint32_t weights_to = Keep(first + lane * 16);
  const uint32_t x_to = Keep(first + x_offset + lane / 16 * kNarrowRowBytes + lane % 16 * 16);
  const int rows_left = static_cast<int>(Keep(m - lane / 16));
  const bool copies_params = Keep(lane < 8 * layout.words) != 0;
  const int stride = kNarrowWarps * layout.chunk_bytes();
  const auto request = [&](int step, uint32_t offset) {
    if (step < steps) {
#pragma unroll
      for (int at = 0; at < kCodeBytes; at += kWarp * 16)
        CopyAsync(weights_to + offset + at, codes + at);
      if (copies_params) CopyAsync(weights_to + offset + kCodeBytes, params);
      const uint16_t* from = x + (col < k ? col : 0);
#pragma unroll
      for (int row = 0; row < kTokens; row += 2, from += 2 * k) {
        if (row >= m) break;
        if (row < rows_left) CopyAsync(x_to + offset + row * kNarrowRowBytes, from, col < k);
      }
      codes += stride;
      params += stride;
      col += kNarrowWarps * PackedLayout::kDepth;
    }
    CommitCopies();
  };
  // While an earlier kernel ends. A lane takes one line of a step's codes, or of its parameters.
#pragma unroll
  for (int i = 0; i < kPrefetched; ++i) {
    if (warp + i * kNarrowWarps >= steps) break;
    if (lane * 128 < kCodeBytes) Prefetch(codes + i * stride + lane * (128 - 16));
    if (copies_params && lane % 8 == 0) Prefetch(params + i * stride);
  }
  AwaitEarlierKernels();
  const SharedTable table = ShareTable<Unpacker, 1>(job.tables, kNarrowWarps * kWarp, [&] {
    request(warp, 0);
    request(warp + kNarrowWarps, stage_bytes);
  });
  const int64_t output = int64_t{blockIdx.x} * kOutputs + lane;
  const Epilogue<float> epilogue{job};
  if (warp == 0) epilogue.Anticipate(output);
  if constexpr (Unpacker::kUsesTable) __syncthreads();
  LaneWeights<Unpacker, kNarrowSlabs, kNarrowSlabs> weights(first, 0, layout.words, table);
  // Tokens past the last repeat it, and their sums are dropped.
  uint32_t tokens[kTokens / 8];
#pragma unroll
  for (int group = 0; group < kTokens / 8; ++group) {
    tokens[group] =
        Keep(first + x_offset + min(group * 8 + lane % 8, m - 1) * kNarrowRowBytes + lane / 8 * 16);
  }

  float sums[kNarrowSlabs][kTokens / 2] = {};
  uint32_t offset = 0;
  for (int step = warp; step < steps; step += kNarrowWarps, offset ^= stage_bytes) {
    AwaitCopies<1>();
    __syncwarp();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      uint32_t b[kTokens / 8][4];
#pragma unroll
      for (int group = 0; group < kTokens / 8; ++group)
        LoadMatrices(b[group], tokens[group] + offset + quarter * 64);
#pragma unroll
      for (int slab = 0; slab < kNarrowSlabs; ++slab) {
        uint32_t a[2][4];
        weights.Unpack(offset, quarter, a, slab);
#pragma unroll
        for (int i = 0; i < kTokens / 4; ++i) {
          Mma<typename Unpacker::Value>(sums[slab] + i / 2 * 4, a[i % 2], b[i / 2][i % 2 * 2],
                                        b[i / 2][i % 2 * 2 + 1]);
        }
      }
    }
    __syncwarp();
    request(step + 2 * kNarrowWarps, offset);
  }

  // A warp's sums take the place of its stages.
#pragma unroll
  for (int slab = 0; slab < kNarrowSlabs; ++slab) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      if (TokenOfSum(i) >= m) continue;
      reinterpret_cast<float*>(
          stages)[TokenOfSum(i) * kOutputs + slab * 16 + OutputOfSum<float>(i)] = sums[slab][i];
    }
  }
  const auto column = epilogue.ColumnAt(output);
  __syncthreads();
  for (int row = warp; row < dense.m && output < dense.n; row += kNarrowWarps) {
    const float row_gain = epilogue.RowGain(row);
    float sum = 0;
#pragma unroll 1
    for (int token = (row + 1) * job.terms - 1; token >= row * job.terms; --token) {
#pragma unroll
      for (int from = 0; from < kNarrowWarps; ++from) {
        sum += reinterpret_cast<const float*>(
            shared)[from * (stage_bytes / 2) + token * kOutputs + lane];
      }
    }
    epilogue.Write(row, output, sum, row_gain, column);
  }
}

}  // namespace

void LaunchNarrow(const Multiplication& job, const format::Matrix& weights, const MatmulPlan& plan,
                  Launcher& launcher) {
  static_assert(kOutputs == kWarp, "a lane adds up one output");
  const LaunchShape shape{format::CeilDiv(job.dense.n, kOutputs), kNarrowWarps * kWarp,
                          plan.shared_bytes, 1, true};
  VisitUsualUnpacker(weights, job.layout.bits, [&]<class Unpacker>(Unpacker, const auto&) {
    format::VisitWidth<8, 16>(plan.tokens, [&]<int kTokens>() {
      VisitFastest<Unpacker, kTokens>(job.layout, [&]<class Fastest>(Fastest) {
        launcher.Launch(NarrowKernel<Fastest, kTokens>, shape, job);
      });
    });
  });
}

}  // namespace quantd::cuda
