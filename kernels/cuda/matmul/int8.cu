// The LLM.int8 layer on the int8 tensor cores.
#include "kernels/cuda/encode.cuh"
#include "kernels/cuda/matmul/outliers.cuh"
#include "kernels/cuda/matmul/portable_kernel.cuh"

namespace quantd::cuda {
namespace {

// The portable kernel's operands. A quarter is 64 values of K here.
template <int kWarpSlabs>
class Int8Operands {
 public:
  using Sum = int32_t;
  using Value = int8_t;
  static constexpr int kXBytes = 1;
  static constexpr int kTerms = 1;
  static constexpr bool kFactored = false;
  static constexpr int kRows = PackedLayout::kRows;

  __device__ __forceinline__ Int8Operands(const Multiplication& /*job*/, uint32_t w, int slab,
                                          const auto& meanwhile) {
    meanwhile();
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rows_[i] = Keep(w + XTile<kRows>::Offset(slab * 16 + lane % 16, 2 * i + lane / 16));
  }

  __device__ __forceinline__ static int WeightBytes(const Multiplication& /*job*/) {
    return kRows * 128;
  }

  __device__ __forceinline__ static void Request(const Multiplication& job,
                                                 const BlockWork& /*work*/, int64_t block, int step,
                                                 uint32_t w) {
    const ops::Dense& dense = job.dense;
    RequestRows<kRows, 1>(w, job.packed + block * kRows * dense.k,
                          static_cast<int>(min(dense.n - block * kRows, int64_t{kRows})), dense.k,
                          int64_t{step} * 128);
  }

  __device__ __forceinline__ void Unpack(uint32_t offset, int quarter, uint32_t (&a)[2][4],
                                         int further) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      LoadMatrices(a[i], rows_[2 * quarter + i] + offset + further * 16 * 128);
  }

 private:
  uint32_t rows_[4];
};

// A ForEach body that writes 16 bytes of rows that are padded with zeros.
struct PadRows {
  const int8_t* rows;
  int64_t cols;
  int64_t pitch;
  int8_t* out;

  __device__ void operator()(int64_t i) const {
    const int64_t row = i * 16 / pitch;
    const int64_t col = i * 16 - row * pitch;
    format::Vector<int8_t, 16> bytes;
#pragma unroll
    for (int j = 0; j < 16; ++j)
      bytes.at[j] = col + j < cols ? rows[row * cols + col + j] : int8_t{0};
    format::StoreAligned(out + i * 16, bytes);
  }
};

}  // namespace

void PadInt8(const int8_t* rows, int64_t count, int64_t cols, int8_t* out, Launcher& launcher) {
  launcher.ForEach(count * Int8Pitch(cols) / 16, PadRows{rows, cols, Int8Pitch(cols), out});
}

cudaError_t RunInt8(const ops::MatmulTask& task, const MatmulPlan& plan, const Context& context) {
  EncodePasses passes(context);
  const ops::Int8Layer layer(task);
  const ops::Dense& dense = task.dense;
  const int64_t pitch = Int8Pitch(dense.k);
  const Int8Scratch scratch(task, passes);
  Multiplication job{
      .dense = dense,
      .packed = static_cast<const uint8_t*>(pitch == dense.k ? layer.w_codes : task.packed),
      .row_gains = dense.x_stats,
      .columns = layer.w_stats};
  job.dense.k = pitch;
  if (scratch.codes != nullptr) job.dense.x = scratch.codes;
  if (dense.x_dtype == DType::kI8) {
    if (pitch != dense.k) PadInt8(layer.x_codes, dense.m, dense.k, scratch.codes, passes);
  } else {
    // The padding of these rows may hold anything, since that of the weights is zeros.
    const format::F16* halves = ops::HalvesOf(task, passes);
    const format::Int8Encoder encoder{{}, scratch.stats};
    const SpanGrid grid{dense.m * dense.k, dense.k, reinterpret_cast<uint8_t*>(scratch.codes),
                        pitch};
    if (scratch.flags == nullptr) {
      passes.Spans(encoder, halves, grid);
    } else {
      passes.Spans(format::Int8OutlierEncoder{encoder, ops::ThresholdOf(task)}, halves, grid);
      SetOutliersAside(halves, grid, ops::ThresholdOf(task), scratch.flags, passes);
    }
    job.row_gains = scratch.stats;
  }
  if (plan.kernel == MatmulPlan::Kernel::kHopper) {
    LaunchHopperInt8(job, plan, passes);
  } else {
    LaunchPortableKernel<Int8Operands, true>(job, plan, passes);
  }
  if (scratch.flags != nullptr) AddOutliers(layer, scratch.flags, passes);
  return passes.error();
}

}  // namespace quantd::cuda
