// Writes weights in the PackedLayout.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/matmul/unpackers.cuh"
#include "kernels/cuda/octet.cuh"

namespace quantd::cuda {
namespace {

constexpr int kRows = PackedLayout::kRows;
constexpr int kDepth = PackedLayout::kDepth;

// One chunk to a block. Its codes pass through shared memory, a byte each.
template <class Unpacker, class Decoder>
__global__ void __launch_bounds__(kBlockThreads)
    PrepackKernel(const Decoder decoder, int64_t rows, int64_t cols, PackedLayout layout,
                  uint8_t* __restrict__ packed) {
  constexpr int kBits = Unpacker::kBits;
  __shared__ alignas(16) uint8_t codes[kRows][kDepth + 8];
  const int64_t top = blockIdx.x / layout.steps * kRows;
  const int64_t left = blockIdx.x % layout.steps * kDepth;
  uint8_t* chunk = packed + int64_t{blockIdx.x} * layout.chunk_bytes();

  for (int i = threadIdx.x; i < kRows * kDepth / 8; i += kBlockThreads) {
    const int row = i / (kDepth / 8);
    const int col = i % (kDepth / 8) * 8;
    const bool inside = top + row < rows && left + col < cols;
    const uint64_t octet = inside ? decoder.codes.Octet(top + row, left + col) : 0;
    uint64_t bytes = 0;
#pragma unroll
    for (int j = 0; j < 8; ++j) bytes |= uint64_t{CodeOf(decoder.codes, octet, j)} << (8 * j);
    format::StoreAligned(&codes[row][col], bytes);
  }
  for (int i = threadIdx.x; i < kRows << layout.sets_log2; i += kBlockThreads) {
    const int64_t row = top + i % kRows / 16 * 16 + PackedLayout::RowInSlab(i % 16 / 2, i % 2);
    const int64_t col = left + i / kRows * (kDepth >> layout.sets_log2);
    reinterpret_cast<uint32_t*>(chunk + layout.code_bytes())[i] =
        row < rows && col < cols ? Unpacker::Pack(decoder.ParamsAt(row, col)) : 0;
  }
  __syncthreads();

  constexpr int kPairs = 16 / kBits;
  const int slab = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
#pragma unroll 1
  for (int piece = 0; piece < kBits / 2; ++piece) {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kPairs; ++i) {
      // A fragment's registers: the lane's two rows, at column 2 * (lane % 4) and then 8 further.
      const int fragment = piece * kPairs + i / 4;
      const uint8_t* pair = &codes[slab * 16 + PackedLayout::RowInSlab(lane / 4, i % 2)]
                                  [fragment * 16 + i % 4 / 2 * 8 + lane % 4 * 2];
      words[i / kPairs] |= uint32_t{pair[0]} << Unpacker::BitOf(i % kPairs, 0) |
                           uint32_t{pair[1]} << Unpacker::BitOf(i % kPairs, 1);
    }
    reinterpret_cast<uint4*>(chunk)[(slab * (kBits / 2) + piece) * kWarp + lane] = {
        words[0], words[1], words[2], words[3]};
  }
}

}  // namespace

cudaError_t Run(const ops::PrepackTask& task, const Context& context) {
  Launcher launcher(context);
  const PackedLayout layout = PackedLayoutOf(task.weights);
  const format::Storage& storage = task.weights.storage;
  VisitUnpacker(task.weights, layout.bits,
                [&]<class Unpacker, class Decoder>(Unpacker, const Decoder& decoder) {
                  launcher.Launch(PrepackKernel<Unpacker, Decoder>, {layout.blocks * layout.steps},
                                  decoder, storage.rows, storage.cols, layout,
                                  static_cast<uint8_t*>(task.packed));
                });
  return launcher.error();
}

}  // namespace quantd::cuda
