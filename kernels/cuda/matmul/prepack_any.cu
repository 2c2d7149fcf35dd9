// Writes the packed layouts that prepack.cu does not, a word at a time, through any decoder.
#include "kernels/cuda/matmul/common.cuh"
#include "kernels/cuda/matmul/fragment_unpackers.cuh"
#include "kernels/cuda/matmul/sorted.cuh"
#include "kernels/format/visit.h"

namespace quantd::cuda {
namespace {

using Form = PackedLayout::Form;
using format::Unpacking;

constexpr int kRows = PackedLayout::kRows;
constexpr int kDepth = PackedLayout::kDepth;

// A warp lists the columns of one group, in order, after those of the groups before it.
__global__ void __launch_bounds__(kBlockThreads)
    OrderKernel(const int32_t* g_idx, int cols, int group, int32_t* order, int32_t* homes,
                uint32_t* uneven) {
  const auto number = static_cast<int>(GlobalThread() / kWarp);
  const int lane = threadIdx.x % kWarp;
  const int64_t home = int64_t{number} * group;
  if (home >= cols) return;
  int next = 0;
#pragma unroll 8
  for (int col = lane; col < cols; col += kWarp) next += g_idx[col] < number ? 1 : 0;
  next = __reduce_add_sync(kAllLanes, next);
  if (next != home && lane == 0) atomicOr(uneven, 1);
  const auto put = [&](int at, int col) {
    order[at] = col;
    homes[at] = static_cast<int32_t>(home);
  };
#pragma unroll 8
  for (int left = 0; left < cols; left += kWarp) {
    const bool own = left + lane < cols && g_idx[left + lane] == number;
    const uint32_t all = __ballot_sync(kAllLanes, own);
    if (own) put(next + __popc(all & ((1U << lane) - 1)), left + lane);
    next += __popc(all);
  }
  for (int at = cols + lane; number == 0 && at < format::RoundUp(cols, kDepth); at += kWarp)
    put(at, -1);
}

// A ForEach body for each word of the chunks, and then for each entry of any table.
template <class T, class Decoder>
struct PackWord {
  static constexpr Unpacking kUnpacking = Decoder::kUnpacking;
  static constexpr bool kHasOwn = sizeof(T) == 2 && (kUnpacking == Unpacking::kScaleAndBias ||
                                                     kUnpacking == Unpacking::kScaleAndZero);

  Decoder decoder;
  PackedLayout layout;
  int64_t n;
  int64_t k;
  uint8_t* packed;

  struct Place {
    int64_t row;
    int64_t col;
  };

  // Past an edge the matrix repeats it, which keeps every value finite.
  __device__ __forceinline__ Place Stored(int64_t output, int64_t input) const {
    output = min(output, n - 1);
    input = min(input, k - 1);
    return layout.across ? Place{input, output} : Place{output, input};
  }
  // With an order, the decoder has no `g_idx`, and `at` has a position.
  __device__ typename Decoder::Params ParamsAt(Place at) const {
    return decoder.ParamsAt(at.row, at.col);
  }

  __device__ uint32_t CodeAt(Place at) const {
    int64_t col = at.col;
    if (layout.ordered) {
      col = layout.order(packed)[at.col];
      at.col = layout.homes(packed)[at.col];
    }
    const uint32_t code = decoder.codes.At(at.row, col);
    if constexpr (sizeof(T) == 2) {
      if (layout.form == Form::kValues)
        return format::Narrow<T>(decoder.Value(code, ParamsAt(at))).bits;
    }
    if constexpr (kUnpacking == Unpacking::kScaleAndZero) {
      if (layout.form == Form::kLevels)
        return code + kLevelOfZero - format::NearestInt(ParamsAt(at).zero);
    }
    return code;
  }

  __device__ uint32_t Codes(int64_t top, int64_t left, int word) const {
    const int pieces = layout.bits / 2;
    const int pairs = 16 / layout.bits;
    const int lane = word / 4 % kWarp;
    const int piece = word / (4 * kWarp);
    const bool has_table = layout.form == Form::kLevels || layout.form == Form::kCut;
    uint32_t codes = 0;
#pragma unroll 2
    for (int j = 0; j < 2 * pairs; ++j) {
      // The pair's place among the lane's 32 registers, and in the word.
      const int at = (piece % pieces * 4 + word % 4) * pairs + j / 2;
      const int bit =
          has_table ? TableBitOf(layout.bits, j / 2, j % 2) : PairBitOf(layout.bits, j / 2, j % 2);
      codes |= CodeAt(Stored(top + piece / pieces * 16 + PackedLayout::RowInSlab(lane / 4, at % 2),
                             left + at / 2 * 8 + lane % 4 * 2 + j % 2))
               << bit;
    }
    return codes;
  }

  // The scale or the offset of kLevels. Adding -0 changes no value.
  __device__ uint32_t LevelsWord(Place at, bool second) const {
    const auto params = ParamsAt(at);
    float offset = -0.0F;
    if constexpr (requires { params.bias; }) offset = params.bias;
    if constexpr (requires { params.shift; }) offset = params.shift;
    if constexpr (requires { params.offset; }) offset = -params.offset;
    return __float_as_uint(second ? offset : ScaleOf(params));
  }

  __device__ uint32_t OwnWord(Place at) const {
    if constexpr (!kHasOwn) {
      return 0;
    } else if constexpr (kUnpacking == Unpacking::kScaleAndZero) {
      return Int4Unpacker<T>::Pack(ParamsAt(at));
    } else {
      return AffineUnpacker<T, 4>::Pack(ParamsAt(at));
    }
  }

  // A block may go on in the next row, but not past the last.
  __device__ uint32_t CutWord(int64_t row, int64_t left, int word) const {
    const auto within = [&](int64_t col) { return min(col, (n - row) * k - 1); };
    if (word < kCutWords - 1)
      return __float_as_uint(ScaleOf(ParamsAt({row, within(left + 32 * word)})));
    uint32_t cuts = 0;
    for (int i = 0; i < 4; ++i)
      cuts |= min(decoder.SpanLeft(row, left + 32 * i), int64_t{32}) << (8 * i);
    return cuts;
  }

  __device__ uint32_t Params(int64_t top, int64_t left, int word, int i) const {
    const int set_words = layout.has_offsets ? 2 : 1;
    const int along = word / set_words * kDepth / (layout.words / set_words);
    const int64_t output =
        top + (layout.across ? along : i / 16 * 16 + PackedLayout::RowInSlab(i % 16 / 2, i % 2));
    const int64_t input =
        left + (layout.across ? i / 16 * 16 + i % 16 / 4 * 2 + i % 4 / 2 * 8 + i % 2 : along);
    if (layout.form == Form::kCut) return CutWord(min(output, n - 1), left, word);
    if (layout.form == Form::kLevels)
      return LevelsWord(Stored(output, input), word % set_words == 1);
    if (!layout.across) return OwnWord(Stored(output, input));
    return Permute(OwnWord(Stored(output, input & ~1)), OwnWord(Stored(output, input | 1)),
                   i % 2 == 0 ? 0x5410 : 0x7632);
  }

  __device__ float Level(uint32_t code) const {
    if constexpr (kUnpacking == Unpacking::kScaleAndZero)
      return static_cast<float>(code) - kLevelOfZero;
    return decoder.Value(code, typename Decoder::Params{1});
  }

  __device__ void operator()(int64_t i) const {
    const int chunk_words = layout.chunk_bytes() / 4;
    const int64_t chunk = i / chunk_words;
    const int word = static_cast<int>(i - chunk * chunk_words);
    const int64_t block = chunk / layout.steps;
    if (block == layout.blocks) {
      reinterpret_cast<float*>(packed + layout.table_offset())[word] = Level(word);
      return;
    }
    const int64_t left = (chunk - block * layout.steps) * kDepth;
    const int param = word - layout.code_bytes() / 4;
    reinterpret_cast<uint32_t*>(packed)[i] =
        param < 0 ? Codes(block * kRows, left, word)
                  : Params(block * kRows, left, param / kRows, param % kRows);
  }
};

}  // namespace

void PrepackAny(const ops::PrepackTask& task, const PackedLayout& layout, Launcher& launcher) {
  const format::Storage& storage = task.weights.storage;
  auto* packed = static_cast<uint8_t*>(task.packed);
  format::VisitDecoder(task.weights, [&]<class Decoder, class T>(Decoder decoder, T) {
    if constexpr (requires { decoder.g_idx; }) {
      auto* trailer = reinterpret_cast<PackedLayout::Trailer*>(packed + layout.trailer_offset());
      if (layout.ordered) {
        launcher.Launch(OrderKernel, {format::CeilDiv(decoder.groups, kBlockThreads / kWarp)},
                        std::exchange(decoder.g_idx, nullptr), static_cast<int>(storage.cols),
                        static_cast<int>(decoder.group), layout.order(packed), layout.homes(packed),
                        &trailer->uneven);
      }
    }
    const auto [n, k] = layout.across ? std::pair(storage.cols, storage.rows)
                                      : std::pair(storage.rows, storage.cols);
    launcher.ForEach((layout.trailer_offset() + layout.ranges_offset() - layout.table_offset()) / 4,
                     PackWord<T, Decoder>{decoder, layout, n, k, packed});
  });
}

}  // namespace quantd::cuda
