// The Decode pass.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/octet.cuh"

namespace quantd::cuda {
namespace {

// Octets that a thread requests before it decodes the first.
constexpr int kOctetsInFlight = 4;

// A table is read at addresses that differ by lane, which shared memory serves best.
template <class Decoder>
__device__ __forceinline__ Decoder WithSharedTable(Decoder decoder) {
  if constexpr (requires { decoder.values; }) {
    __shared__ float copy[kBlockThreads];
    static_assert(kBlockThreads == 256);
    copy[threadIdx.x] = decoder.values[threadIdx.x];
    __syncthreads();
    decoder.values = copy;
  }
  return decoder;
}

// With its layout in constants.
template <GgmlType kType>
struct FixedGgmlDecoder : format::GgmlDecoder {
  __device__ __forceinline__ void Fix() {
    constexpr format::GgmlLayout kLayout = format::LayoutOf(kType);
    codes.layout = kLayout;
  }
};

// The distance between a thread's octets, so that it divides only once.
struct Stride {
  int rows;
  int cols;
};

// For rows of whole octets, each of which has one set of parameters. Consecutive lanes write
// consecutive 16 bytes.
template <int kBits, class Decoder, class T>
__global__ void __launch_bounds__(kBlockThreads)
    DecodeOctetsKernel(Decoder global_decoder, int64_t octets, int64_t cols, Stride stride,
                       T* __restrict__ out) {
  if constexpr (kBits > 0) global_decoder.codes.bits = kBits;
  if constexpr (requires { global_decoder.Fix(); }) global_decoder.Fix();
  const int64_t first =
      static_cast<int64_t>(blockIdx.x) * (kBlockThreads * kOctetsInFlight) + threadIdx.x;
  int64_t row = octets * 8 == cols ? 0 : first / (cols / 8);
  int64_t col = first * 8 - row * cols;
  uint64_t codes[kOctetsInFlight];
  typename Decoder::Params params[kOctetsInFlight];
#pragma unroll
  for (int i = 0; i < kOctetsInFlight; ++i) {
    // Past the end, load the first octet: a branch here would keep the loads from overlapping.
    const bool inside = first + i * kBlockThreads < octets;
    codes[i] = global_decoder.codes.Octet(inside ? row : 0, inside ? col : 0);
    params[i] = global_decoder.ParamsAt(inside ? row : 0, inside ? col : 0);
    row += stride.rows;
    col += stride.cols;
    if (col >= cols) {
      col -= cols;
      ++row;
    }
  }
  const Decoder decoder = WithSharedTable(global_decoder);
#pragma unroll
  for (int i = 0; i < kOctetsInFlight; ++i) {
    const int64_t octet = first + i * kBlockThreads;
    if (octet < octets)
      format::StoreAligned(out + octet * 8, DecodeCodes<T>(decoder, codes[i], params[i]));
  }
}

// Also brings the word's 256 bytes into L2, where neighbouring blocks will want them.
__device__ __forceinline__ uint32_t LoadAndPrefetch(const uint32_t* address) {
  uint32_t word = 0;
  asm("ld.global.nc.L2::256B.u32 %0, [%1];" : "=r"(word) : "l"(address));
  return word;
}

// Turns eight words of AWQ codes, one for each input, into eight octets, one for each output in
// AWQ's order: a transpose of nibbles, in three rounds of swaps.
__device__ __forceinline__ void TransposeNibbles(uint32_t (&words)[8]) {
  constexpr uint32_t kKept[] = {0x0f0f0f0fU, 0x00ff00ffU, 0x0000ffffU};
#pragma unroll
  for (int round = 0; round < 3; ++round) {
    const int distance = 1 << round;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if ((i & distance) != 0) continue;
      const uint32_t swapped = (words[i] >> (4 * distance) ^ words[i + distance]) & kKept[round];
      words[i] ^= swapped << (4 * distance);
      words[i + distance] ^= swapped;
    }
  }
}

constexpr int kInt4Tile = 128;
// A tile reads only 64 bytes of each of AWQ's rows, so this many blocks in turn go along them.
constexpr int kAwqNeighbours = 8;

// The int4 checkpoints, a tile to a block. A thread writes one octet in each of 8 rows, which share
// a word of zero points. GPTQ and AWQ store their codes along N, so theirs are read that way and
// turned around in shared memory.
template <format::Int4Packing kPacking, class T>
__global__ void __launch_bounds__(kBlockThreads)
    DecodeInt4Kernel(format::Int4Decoder<T> decoder, int64_t cols, uint32_t across,
                     T* __restrict__ out) {
  using Packing = format::Int4Packing;
  decoder.codes.packing = kPacking;
  decoder.g_idx = nullptr;
  const uint32_t run = kPacking == Packing::kAwq ? kAwqNeighbours : 1;
  const int64_t top = int64_t{blockIdx.x / run / across * run + blockIdx.x % run} * kInt4Tile;
  const int64_t left = int64_t{blockIdx.x / run % across} * kInt4Tile;
  const int major = threadIdx.x / 16;
  const int minor = threadIdx.x % 16;
  // Past an edge, read the last whole square of 8 by 8, and write nothing.
  const auto row_at = [&](int i) { return min(top / 8 + i, decoder.rows / 8 - 1) * 8; };
  const auto col_at = [&](int i) { return min(left / 8 + i, cols / 8 - 1) * 8; };

  uint32_t words[8];
  if constexpr (kPacking == Packing::kGptq) {
    const uint32_t* first = decoder.codes.words + col_at(major) / 8 * decoder.codes.pitch;
    const auto loaded = format::LoadAligned<format::Vector<uint32_t, 8>>(first + row_at(minor));
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i] = loaded.at[i];
  } else {
    const uint32_t* first =
        decoder.codes.words + (kPacking == Packing::kAwq
                                   ? col_at(major) * decoder.codes.pitch + row_at(minor) / 8
                                   : row_at(major) * decoder.codes.pitch + col_at(minor) / 8);
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i] = LoadAndPrefetch(first + i * decoder.codes.pitch);
  }
  typename format::Int4Decoder<T>::Params params[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) params[i] = decoder.ParamsAt(row_at(major) | i, col_at(minor));
  if constexpr (kPacking != Packing::kCompressedTensors) {
    __shared__ uint32_t turned[8][16][17];
    if constexpr (kPacking == Packing::kAwq) TransposeNibbles(words);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      turned[i][minor][major] =
          words[kPacking == Packing::kAwq ? format::Int4Codes::AwqShift(i) / 4 : i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i] = turned[i][major][minor];
  }
  if (top + major * 8 + 8 > decoder.rows || left + minor * 8 >= cols) return;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    format::StoreAligned(out + (row_at(major) + i) * cols + col_at(minor),
                         DecodeCodes<T>(decoder, words[i], params[i]));
  }
}

// A ForEach body for whatever the kernels above cannot take.
template <class Decoder, class T>
struct DecodeOne {
  Decoder decoder;
  int64_t first;
  int64_t cols;
  T* out;

  __device__ void operator()(int64_t i) const {
    const int64_t row = (first + i) / cols;
    const int64_t col = first + i - row * cols;
    out[first + i] =
        format::Narrow<T>(decoder.Value(decoder.codes.At(row, col), decoder.ParamsAt(row, col)));
  }
};

class DecodePasses : public Launcher {
 public:
  using Launcher::Launcher;

  template <class Decoder, class T>
  void Decode(const Decoder& decoder, int64_t rows, int64_t cols, T* out) {
    if (rows * cols == 0) return;
    const int64_t whole = cols / 8 * 8;
    const bool regular = (rows == 1 || whole == cols) && decoder.Regular(8, whole);
    int64_t done = 0;
    if constexpr (std::is_same_v<Decoder, format::Int4Decoder<T>>) {
      if (regular) done = rows / 8 * 8 * cols;
      if (done > 0) DecodeInt4(decoder, cols, out);
    } else {
      if (regular) done = rows * whole;
      if (done > 0) DecodeOctets(decoder, done / 8, whole, out);
    }
    ForEach(rows * cols - done, DecodeOne<Decoder, T>{decoder, done, cols, out});
  }

  // Its rows are whole blocks, and so can be taken as one.
  template <class T>
  void Decode(const format::GgmlDecoder& decoder, int64_t rows, int64_t cols, T* out) {
    const int64_t octets = rows * cols / 8;
    format::VisitGgml(decoder.type, [&]<GgmlType kType>(format::GgmlCodec<kType> /*tag*/) {
      Launch(DecodeOctetsKernel<0, FixedGgmlDecoder<kType>, T>,
             {format::CeilDiv(octets, kBlockThreads * kOctetsInFlight)},
             FixedGgmlDecoder<kType>{decoder}, octets, rows * cols, Stride{0, kBlockThreads * 8},
             out);
    });
  }

 private:
  template <class T>
  void DecodeInt4(const format::Int4Decoder<T>& decoder, int64_t cols, T* out) {
    using Packing = format::Int4Packing;
    const int64_t across = format::CeilDiv(cols, kInt4Tile);
    const Packing packing = decoder.codes.packing;
    Launch(packing == Packing::kGptq  ? DecodeInt4Kernel<Packing::kGptq, T>
           : packing == Packing::kAwq ? DecodeInt4Kernel<Packing::kAwq, T>
                                      : DecodeInt4Kernel<Packing::kCompressedTensors, T>,
           {format::RoundUp(format::CeilDiv(decoder.rows, kInt4Tile),
                            packing == Packing::kAwq ? kAwqNeighbours : 1) *
            across},
           decoder, cols, static_cast<uint32_t>(across), out);
  }

  template <class Decoder, class T>
  void DecodeOctets(const Decoder& decoder, int64_t octets, int64_t cols, T* out) {
    constexpr int64_t kStride = kBlockThreads * 8;
    // The common widths get kernels whose shifts are constants; 0 stands for any width.
    const int bits = decoder.codes.bits;
    format::VisitWidth<0, 4, 8>(bits == 4 || bits == 8 ? bits : 0, [&]<int kBits>() {
      Launch(DecodeOctetsKernel<kBits, Decoder, T>,
             {format::CeilDiv(octets, kBlockThreads * kOctetsInFlight)}, decoder, octets, cols,
             Stride{static_cast<int>(kStride / cols), static_cast<int>(kStride % cols)}, out);
    });
  }
};

}  // namespace

cudaError_t Run(const ops::DequantizeTask& task, const Context& context) {
  if (task.packed) return Unpack(task, context);
  DecodePasses passes(context);
  ops::RunDequantize(task, passes);
  return passes.error();
}

}  // namespace quantd::cuda
