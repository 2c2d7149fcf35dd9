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
    float values[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      values[j] = decoder.Value(CodeOf(decoder.codes, codes[i], j), params[i]);
    }
    const int64_t octet = first + i * kBlockThreads;
    if (octet < octets) format::StoreAligned(out + octet * 8, Octet<T>::Narrow(values));
  }
}

// A ForEach body for whatever the kernel above cannot take.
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
    const int64_t octets = regular ? rows * whole / 8 : 0;
    if (octets > 0) DecodeOctets(decoder, octets, whole, out);
    ForEach(rows * cols - octets * 8, DecodeOne<Decoder, T>{decoder, octets * 8, cols, out});
  }

 private:
  template <class Decoder, class T>
  void DecodeOctets(const Decoder& decoder, int64_t octets, int64_t cols, T* out) {
    constexpr int64_t kStride = kBlockThreads * 8;
    const auto launch = [&]<int kBits>() {
      Launch(DecodeOctetsKernel<kBits, Decoder, T>,
             {format::CeilDiv(octets, kBlockThreads * kOctetsInFlight)}, decoder, octets, cols,
             Stride{static_cast<int>(kStride / cols), static_cast<int>(kStride % cols)}, out);
    };
    // The common widths get kernels whose shifts are constants; 0 stands for any width.
    if constexpr (std::is_same_v<decltype(decoder.codes), format::CodeStream>) {
      const int bits = decoder.codes.bits;
      format::VisitWidth<0, 4, 8>(bits == 4 || bits == 8 ? bits : 0, launch);
    } else {
      launch.template operator()<0>();
    }
  }
};

}  // namespace

cudaError_t Run(const format::DequantizeTask& task, const Context& context) {
  DecodePasses passes(context);
  format::RunDequantize(task, passes);
  return passes.error();
}

}  // namespace quantd::cuda
