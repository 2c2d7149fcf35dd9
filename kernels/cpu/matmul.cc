// QuantizedMatmul. Weights are decoded a cache-sized panel at a time, so the dense matrix never
// exists. Each output is summed by one thread, in an order that only K and the SIMD width decide.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "matmul.cc"
#include <hwy/foreach_target.h>  // Must come before the headers that it re-includes.

#include <functional>
#include <vector>

#include "kernels/cpu/decode_inl.h"
#include "kernels/cpu/encode_inl.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/nibbles_inl.h"
#include "kernels/ops/codec_scratch.h"
#include "kernels/ops/fp8_rows.h"
#include "kernels/ops/int8_layer.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {
namespace {

// A panel is some outputs by kPanelDepth inputs. One decoded panel serves kBlockRows rows of x.
constexpr int64_t kPanelDepth = kDecodeRun;
constexpr int64_t kBlockRows = 256;
constexpr int64_t kBlockCols = 64;
// The innermost loop keeps kDotRows by kDotCols sums in registers.
constexpr int kDotRows = 3;
constexpr int kDotCols = 4;

// Writes a run of one stored row of the weights, rounded to their type.
using RunReader = std::function<void(int64_t row, int64_t col, int64_t count, float* out)>;

template <int kRows>
HWY_INLINE void AddDots(const float* x, int64_t x_pitch, const float* panel, int64_t depth,
                        float* sums) {
  const Floats d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  hn::Vec<Floats> partial[kRows][kDotCols];
  for (auto& row : partial) {
    for (auto& sum : row) sum = hn::Zero(d);
  }
  int64_t k = 0;
  for (; k + lanes <= depth; k += lanes) {
    HWY_UNROLL(4)
    for (int c = 0; c < kDotCols; ++c) {
      const auto w = hn::LoadU(d, panel + c * kPanelDepth + k);
      HWY_UNROLL(4)
      for (int r = 0; r < kRows; ++r) {
        partial[r][c] = hn::MulAdd(hn::LoadU(d, x + r * x_pitch + k), w, partial[r][c]);
      }
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int c = 0; c < kDotCols; ++c) {
      float sum = hn::GetLane(hn::SumOfLanes(d, partial[r][c]));
      for (int64_t i = k; i < depth; ++i) sum += x[r * x_pitch + i] * panel[c * kPanelDepth + i];
      sums[r * kBlockCols + c] += sum;
    }
  }
}

// Computes blocks of outputs.
class BlockMultiplier {
 public:
  BlockMultiplier(const ops::MatmulTask& task, const RunReader& read, const float* x)
      : dense_(task.dense),
        transpose_(task.transpose),
        read_(read),
        x_(x),
        panel_((transpose_ ? kDotCols : kBlockCols) * kPanelDepth) {}

  void Multiply(int64_t row, int64_t col) {
    const int64_t rows = std::min(kBlockRows, dense_.m - row);
    const int64_t cols = std::min(kBlockCols, dense_.n - col);
    sums_.assign(rows * kBlockCols, 0.0F);
    for (int64_t k = 0; k < dense_.k; k += kPanelDepth) {
      const int64_t depth = std::min(kPanelDepth, dense_.k - k);
      if (!transpose_) ReadAcross(col, cols, k, depth);
      // Past the last output the panel holds stale weights, whose sums are dropped.
      for (int64_t c = 0; c < cols; c += kDotCols) {
        if (transpose_) ReadAlong(col + c, std::min<int64_t>(kDotCols, cols - c), k, depth);
        const float* panel = panel_.data() + (transpose_ ? 0 : c * kPanelDepth);
        const float* x = x_ + row * dense_.k + k;
        int64_t r = 0;
        for (; r + kDotRows <= rows; r += kDotRows) {
          AddDots<kDotRows>(x + r * dense_.k, dense_.k, panel, depth, &sums_[r * kBlockCols + c]);
        }
        for (; r < rows; ++r) {
          AddDots<1>(x + r * dense_.k, dense_.k, panel, depth, &sums_[r * kBlockCols + c]);
        }
      }
    }
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < cols; ++c) dense_(row + r, col + c, sums_[r * kBlockCols + c]);
    }
  }

 private:
  void ReadAlong(int64_t col, int64_t cols, int64_t k, int64_t depth) {
    for (int64_t c = 0; c < cols; ++c) read_(col + c, k, depth, &panel_[c * kPanelDepth]);
  }

  void ReadAcross(int64_t col, int64_t cols, int64_t k, int64_t depth) {
    // A cache line of each panel row is filled at once.
    constexpr int64_t kLine = 16;
    float runs[kLine][kBlockCols];
    for (int64_t first = 0; first < depth; first += kLine) {
      const int64_t count = std::min(kLine, depth - first);
      for (int64_t i = 0; i < count; ++i) read_(k + first + i, col, cols, runs[i]);
      for (int64_t c = 0; c < cols; ++c) {
        for (int64_t i = 0; i < count; ++i) panel_[c * kPanelDepth + first + i] = runs[i][c];
      }
    }
  }

  const ops::Dense& dense_;
  bool transpose_;
  const RunReader& read_;
  const float* x_;
  std::vector<float> panel_;
  std::vector<float> sums_;
};

template <class T, class Decoder>
RunReader MakeReader(const Decoder& decoder) {
  return [decoder](int64_t row, int64_t col, int64_t count, float* out) HWY_ATTR {
    DecodeRun(decoder, row, col, count, out);
    RoundArray<T>(out, count);
  };
}

template <class T>
void WidenAll(const T* in, int64_t count, float* out, ThreadPool& threads) {
  threads.ParallelFor(count, kGrainValues, [&](int64_t begin, int64_t end) HWY_ATTR {
    WidenArray(in + begin, end - begin, out + begin);
  });
}

void RoundRowToFp8(std::span<float> row) {
  float amax = 0;
  for (const float x : row) amax = format::IsFinite(x) ? std::max(amax, fabsf(x)) : INFINITY;
  const auto fp8 = ops::Fp8Row::Spanning(amax);
  for (float& x : row)
    x = format::IsFinite(amax) ? format::DecodeE4M3(fp8.Encode(x)) * fp8.scale : NAN;
}

void FloatMatmul(const ops::MatmulTask& task, EncodePasses& passes) {
  const ops::Dense& dense = task.dense;
  auto* x = passes.Scratch<float>(dense.m * dense.k);
  format::VisitFloat(dense.x_dtype, [&]<class T>(T /*tag*/) {
    WidenAll(static_cast<const T*>(dense.x), dense.m * dense.k, x, passes.threads());
  });
  if (task.fp8_rows) {
    passes.threads().ParallelFor(dense.m, 1, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        RoundRowToFp8({x + row * dense.k, x + (row + 1) * dense.k});
    });
  }
  if (task.transpose && MultiplyNibbles(task, x, passes.threads())) return;
  RunReader read;
  format::VisitDecoder(task.weights, [&]<class T>(const auto& decoder, T /*tag*/) {
    read = MakeReader<T>(decoder);
  });
  const int64_t across = format::CeilDiv(dense.n, kBlockCols);
  const int64_t blocks = format::CeilDiv(dense.m, kBlockRows) * across;
  passes.threads().ParallelFor(blocks, 1, [&](int64_t begin, int64_t end) HWY_ATTR {
    BlockMultiplier multiplier(task, read, x);
    for (int64_t block = begin; block < end; ++block) {
      multiplier.Multiply(block / across * kBlockRows, block % across * kBlockCols);
    }
  });
}

HWY_INLINE int64_t Int8Dot(const int8_t* a, const int8_t* b, int64_t depth) {
  int64_t total = 0;
  for (int64_t first = 0; first < depth; first += ops::kInt8SafeDepth) {
    const int64_t end = std::min(depth, first + ops::kInt8SafeDepth);
    int32_t sum = 0;
    for (int64_t k = first; k < end; ++k) sum += a[k] * b[k];
    total += sum;
  }
  return total;
}

// Returns the outlier columns.
template <class Passes>
const int64_t* QuantizeActivations(const ops::MatmulTask& task, ops::Int8Layer& layer,
                                   Passes& passes) {
  const ops::Dense& dense = task.dense;
  if (dense.x_dtype == DType::kI8) return nullptr;
  const format::Format<Int8> scheme{std::get<Int8>(task.weights.scheme)};
  const format::F16* halves = ops::HalvesOf(task, passes);
  auto* codes = passes.template Scratch<int8_t>(dense.m * dense.k);
  auto* stats = passes.template Scratch<float>(dense.m);
  auto* outliers = scheme.threshold > 0 ? passes.template Scratch<int64_t>(dense.k) : nullptr;
  scheme.Quantize(halves, format::Storage{dense.m, dense.k, {codes, stats, outliers}}, passes);
  layer.x_codes = codes;
  layer.x_stats = stats;
  return outliers;
}

// `outliers` are up to K columns, ended by a negative one.
void AddOutliers(const ops::Int8Layer& layer, const int64_t* outliers, int64_t row, int64_t col) {
  const ops::Dense& dense = layer.dense;
  float sum = 0;
  for (int64_t i = 0; i < dense.k && outliers[i] >= 0; ++i) {
    sum = fmaf(format::LoadAs(dense.x_dtype, dense.x, row * dense.k + outliers[i]),
               layer.OutlierWeight(col, outliers[i]), sum);
  }
  const int64_t at = row * dense.n + col;
  format::StoreAs(dense.y_dtype, dense.y, at, format::LoadAs(dense.y_dtype, dense.y, at) + sum);
}

void Int8Matmul(const ops::MatmulTask& task, EncodePasses& passes) {
  ops::Int8Layer layer(task);
  const int64_t* outliers = QuantizeActivations(task, layer, passes);
  if (passes.fault()->any()) return;
  const ops::Dense& dense = task.dense;
  const bool has_outliers = outliers != nullptr && dense.k > 0 && outliers[0] >= 0;
  passes.threads().ParallelFor(dense.n, 16, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t row = 0; row < dense.m; ++row) {
      for (int64_t col = begin; col < end; ++col) {
        layer(row, col,
              Int8Dot(layer.x_codes + row * dense.k, layer.w_codes + col * dense.k, dense.k));
        if (has_outliers) AddOutliers(layer, outliers, row, col);
      }
    }
  });
}

void Matmul(const ops::MatmulTask& task, const Context& context) {
  EncodePasses passes(context);
  if (ops::IsInt8Layer(task)) {
    Int8Matmul(task, passes);
  } else {
    FloatMatmul(task, passes);
  }
}

}  // namespace
}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::cpu {

HWY_EXPORT(Matmul);

void Run(const ops::MatmulTask& task, const Context& context) {
  HWY_DYNAMIC_DISPATCH(Matmul)(task, context);
}

int64_t Sizer::ScratchBytes(const ops::Task& task) const {
  if (const auto* experts = std::get_if<ops::ExpertsTask>(&task)) return ScratchBytesOf(*experts);
  format::DryPasses passes;
  ops::TakeCodecScratch(task, passes);
  if (const auto* matmul = std::get_if<ops::MatmulTask>(&task)) {
    if (ops::IsInt8Layer(*matmul)) {
      ops::Int8Layer layer(*matmul);
      HWY_STATIC_DISPATCH(QuantizeActivations)(*matmul, layer, passes);
    } else {
      passes.Scratch<float>(matmul->dense.m * matmul->dense.k);
    }
  }
  return passes.used();
}

}  // namespace quantd::cpu
#endif
