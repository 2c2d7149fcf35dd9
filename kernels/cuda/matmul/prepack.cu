// Writes weights in the usual PackedLayout, a chunk at a time.
#include "kernels/cuda/matmul/packed_step.cuh"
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
    uint64_t octet = 0;
    if (top + row < rows && left + col + 8 <= cols) {
      octet = decoder.codes.Octet(top + row, left + col);
    } else if (!BlockUnpacker<Unpacker> && top + row < rows) {
      // Past its end a row repeats its last code, whose value is sure to be finite.
#pragma unroll 1
      for (int j = 0; j < 8; ++j)
        octet |= uint64_t{decoder.codes.At(top + row, min(left + col + j, cols - 1))}
                 << (j * decoder.codes.bits);
    }
    uint64_t bytes = 0;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      uint32_t code = CodeOf(decoder.codes, octet, j);
      if constexpr (BlockUnpacker<Unpacker>) {
        if (inside) code = Unpacker::Recode(decoder, top + row, left + col, code);
      }
      bytes |= uint64_t{code} << (8 * j);
    }
    format::StoreAligned(&codes[row][col], bytes);
  }
  for (int i = threadIdx.x; i < kRows * layout.words; i += kBlockThreads) {
    const int64_t row = top + i % kRows / 16 * 16 + PackedLayout::RowInSlab(i % 16 / 2, i % 2);
    uint32_t word = 0;
    if constexpr (BlockUnpacker<Unpacker>) {
      if (row < rows) word = Unpacker::PackWord(decoder, row, left, i / kRows);
    } else {
      const int64_t col = left + i / kRows * (kDepth / layout.words);
      if (row < rows && col < cols) word = Unpacker::Pack(decoder.ParamsAt(row, col));
    }
    reinterpret_cast<uint32_t*>(chunk + layout.code_bytes())[i] = word;
  }
  if constexpr (std::is_same_v<Decoder, format::MicroDecoder<4>>) {
    // What a scale of 1 stands for.
    constexpr uint32_t kOne = 0x38;
    if (layout.has_gain && GlobalThread() == 0) {
      auto* trailer = reinterpret_cast<PackedLayout::Trailer*>(packed + layout.trailer_offset());
      trailer->gain = decoder.scales.Decode(kOne) * kNvfp4Gain;
      trailer->global = decoder.scales.as_mlx() ? 1 : *decoder.scales.global;
    }
  }
  __syncthreads();

  const int slab = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  format::Vector<uint32_t, 2 * kBits> all = {};
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint32_t* words = all.at + quarter * (kBits / 2);
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      // A fragment's registers: the lane's two rows, at column 2 * (lane % 4) and then 8 further.
      const int i = n / 2;
      const uint32_t code = codes[slab * 16 + PackedLayout::RowInSlab(lane / 4, i % 2)]
                                 [quarter * 32 + i / 2 * 8 + lane % 4 * 2 + n % 2];
      if constexpr (BlockUnpacker<Unpacker>) {
        Unpacker::Place(words, code, i, n % 2);
      } else {
        constexpr int kPairs = 16 / kBits;
        words[i / kPairs] |= code << Unpacker::BitOf(i % kPairs, n % 2);
      }
    }
  }
#pragma unroll
  for (int piece = 0; piece < kBits / 2; ++piece) {
    reinterpret_cast<uint4*>(chunk)[(slab * (kBits / 2) + piece) * kWarp + lane] =
        format::LoadAligned<uint4>(all.at + 4 * piece);
  }
}

// Finds each output's largest magnitude, as its unpacker gives it. One chunk to a block.
template <class Unpacker>
__global__ void __launch_bounds__(kSlabThreads)
    RangesKernel(const Multiplication job, uint32_t* ranges) {
  using T = typename Unpacker::Value;
  LaneWeights<Unpacker> weights = LoadChunk<Unpacker>(job, blockIdx.x);
  Pair<T> most[2] = {};
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint32_t a[2][4];
    weights.Unpack(0, quarter, a);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      most[i % 2] = __hmax2(most[i % 2], __habs2(AsPair<T>(a[i / 4][i % 4])));
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    uint32_t bits = __float_as_uint(fmaxf(__low2float(most[i]), __high2float(most[i])));
    bits = max(bits, __shfl_xor_sync(kAllLanes, bits, 1));
    bits = max(bits, __shfl_xor_sync(kAllLanes, bits, 2));
    const int64_t slab = blockIdx.x / job.layout.steps * kSlabs + threadIdx.x / kWarp;
    if (threadIdx.x % 4 == 0)
      atomicMax(ranges + slab * 16 + PackedLayout::RowInSlab(threadIdx.x % kWarp / 4, i), bits);
  }
}

}  // namespace

cudaError_t Run(const ops::PrepackTask& task, const Context& context) {
  Launcher launcher(context);
  const format::Storage& storage = task.weights.storage;
  auto* packed = static_cast<uint8_t*>(task.packed);
  if (ops::IsInt8Layer({task.weights, task.transpose, {}})) {
    PadInt8(storage.part<int8_t>(0), storage.rows, storage.cols, static_cast<int8_t*>(task.packed),
            launcher);
    return launcher.error();
  }
  const PackedLayout layout = PackedLayoutOf(task.weights, task.transpose);
  const int64_t chunks = layout.blocks * layout.steps;
  if (layout.ordered || layout.has_ranges)
    launcher.Clear(packed + layout.trailer_offset(),
                   layout.order_offset() - layout.trailer_offset());
  if (layout.usual() && !layout.ordered) {
    VisitUsualUnpacker(task.weights, layout.bits,
                       [&]<class Unpacker, class Decoder>(Unpacker, const Decoder& decoder) {
                         launcher.Launch(PrepackKernel<Unpacker, Decoder>, {chunks}, decoder,
                                         storage.rows, storage.cols, layout, packed);
                       });
  } else {
    PrepackAny(task, layout, launcher);
  }
  if (layout.has_ranges) {
    VisitUsualUnpacker<format::BF16>(
        task.weights, layout.bits, [&]<class Unpacker>(Unpacker, const auto& /*decoder*/) {
          launcher.Launch(RangesKernel<Unpacker>, {chunks, kSlabThreads, layout.chunk_bytes()},
                          Over(task.weights, packed, layout),
                          reinterpret_cast<uint32_t*>(packed + layout.ranges_offset()));
        });
  }
  return launcher.error();
}

}  // namespace quantd::cuda
