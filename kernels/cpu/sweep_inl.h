// The sweeps of the method `gptq`. Highway includes this once for each instruction set.
#if defined(QUANTD_CPU_SWEEP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_CPU_SWEEP_INL_H
#undef QUANTD_CPU_SWEEP_INL_H
#else
#define QUANTD_CPU_SWEEP_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/cpu/hessian.h"
#include "kernels/method/grids.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

// Takes some rows of the weights through one block of columns. Rows are independent, so every
// loop here runs across them.
template <class Grid>
class Sweeper {
 public:
  static constexpr int64_t kRows = 128;
  static constexpr int64_t kBlock = kGptqBlock;

  Sweeper(const Grid& grid, const ops::GptqTask& task, const GptqWorkspace& space, int64_t top,
          int64_t first)
      : task_(task),
        space_(space),
        grid_(grid),
        top_(top),
        rows_(std::min(kRows, task.problem.rows - top)),
        first_(first),
        size_(std::min(kBlock, task.problem.cols - first)),
        behind_(task.problem.cols - first - size_),
        matrix_{space.matrix, task.problem.cols},
        errors_{space.errors + top * task.problem.cols, rows_} {}

  // Rounds each column once it has taken up the errors of those behind it.
  void FeedForward() {
    const bool coupled = space_.findings->indefinite == 0;
    if (coupled && behind_ > 0) {
      Multiply(size_, rows_, behind_, 1, matrix_.From(first_ + size_, first_).T(),
               errors_.From(first_ + size_, 0), 1, pulls());
    }
    for (int64_t k = size_ - 1; k >= 0; --k) {
      const int64_t place = first_ + k;
      const int64_t corner = top_ * task_.problem.cols + space_.order[place];
      for (int64_t row = 0; row < rows_; ++row) {
        before_[row] =
            format::LoadAs(task_.out.dtype, task_.values, corner + row * task_.problem.cols);
      }
      Round(k, coupled ? 1 / matrix_(place, place) : 0);
      std::copy_n(change_.data(), rows_, &errors_(place, 0));
      if (coupled) Pass(k, &matrix_(place, first_));
    }
  }

  // Gives each column the best codes, with all the others as they are. `square` is the block's H.
  void Polish(Panel square) {
    Multiply(size_, rows_, first_, 1, matrix_.From(0, first_).T(), errors_, 1, pulls());
    Multiply(size_, rows_, size_, 1, square, errors_.From(first_, 0), 1, pulls());
    if (behind_ > 0) {
      Multiply(size_, rows_, behind_, 1, matrix_.From(first_, first_ + size_),
               errors_.From(first_ + size_, 0), 1, pulls());
    }
    for (int64_t k = size_ - 1; k >= 0; --k) {
      Decode(k);
      Round(k, 1 / square(k, k));
      float* HWY_RESTRICT errors = &errors_(first_ + k, 0);
      for (int64_t row = 0, rows = rows_; row < rows; ++row) errors[row] += change_[row];
      Pass(k, &square(k, 0));
    }
  }

 private:
  struct Column {
    const float* HWY_RESTRICT scales;
    const float* HWY_RESTRICT zeros;
    const float* HWY_RESTRICT biases;
    uint8_t* HWY_RESTRICT codes;

    HWY_INLINE method::Level At(int64_t row) const {
      return {scales[row], zeros[row], biases[row]};
    }
  };

  Panel pulls() { return {pulls_.data(), kRows}; }

  Column ColumnAt(int64_t k) const {
    const int64_t col = space_.order[first_ + k];
    const int64_t at = col / task_.problem.group * task_.problem.rows + top_;
    return {space_.levels.scales + at, space_.levels.zeros + at, space_.levels.biases + at,
            space_.codes + col * task_.problem.rows + top_};
  }

  void Decode(int64_t k) {
    const Grid grid = grid_;
    const Column column = ColumnAt(k);
    for (int64_t row = 0, rows = rows_; row < rows; ++row) {
      before_[row] = grid.Value(grid.Restored(column.codes[row]), column.At(row));
    }
  }

  // Rounds `before_` plus its pull, and leaves in `change_` what that adds to the error.
  void Round(int64_t k, float gain) {
    const Grid grid = grid_;
    const Column column = ColumnAt(k);
    const float* HWY_RESTRICT pull = &pulls()(k, 0);
    const int64_t rows = rows_;
    std::array<uint32_t, kRows> codes;
    for (int64_t row = 0; row < rows; ++row) {
      const method::Level level = column.At(row);
      const float code = grid.Code(before_[row] + pull[row] * gain, level, level.inverse());
      change_[row] = before_[row] - grid.Value(code, level);
      codes[row] = grid.Stored(code);
    }
    for (int64_t row = 0; row < rows; ++row) column.codes[row] = static_cast<uint8_t>(codes[row]);
  }

  // Passes the change on to the block's columns before k.
  void Pass(int64_t k, const float* couplings) {
    const std::array<float, kRows> change = change_;
    for (int64_t j = 0; j < k; ++j) {
      float* HWY_RESTRICT pull = &pulls()(j, 0);
      const float coupling = couplings[j];
      for (int64_t row = 0; row < kRows; ++row) pull[row] += coupling * change[row];
    }
  }

  const ops::GptqTask& task_;
  const GptqWorkspace& space_;
  Grid grid_;
  int64_t top_;
  int64_t rows_;
  // The block, by places in the order, and how many columns come after it.
  int64_t first_;
  int64_t size_;
  int64_t behind_;
  Panel matrix_;
  // Of these rows, by [place, row].
  Panel errors_;
  // For each of the block's columns and each row, what the other columns' errors ask of it.
  alignas(64) std::array<float, kBlock * kRows> pulls_ = {};
  alignas(64) std::array<float, kRows> before_ = {};
  alignas(64) std::array<float, kRows> change_ = {};
};

template <class Grid>
void Sweep(const Grid& grid, const ops::GptqTask& task, const GptqWorkspace& space,
           const Context& context) {
  constexpr int64_t kBlock = kGptqBlock;
  const bool polishes = task.turn.round > 0;
  if (polishes && space.findings->indefinite != 0) return;
  const int64_t cols = task.problem.cols;
  std::vector<float> entries(kBlock * kBlock);
  const Panel square{entries.data(), kBlock};
  for (int64_t back = task.turn.begin; back < task.turn.end; back += kBlock) {
    const int64_t first = format::RoundUp(cols, kBlock) - kBlock - back;
    Hessian(task, space, context).CopySquare(first, std::min(kBlock, cols - first), square);
    const auto sweep = [&](int64_t top, int64_t /*end*/) HWY_ATTR {
      Sweeper<Grid> sweeper(grid, task, space, top, first);
      polishes ? sweeper.Polish(square) : sweeper.FeedForward();
    };
    context.threads->ParallelFor(task.problem.rows, Sweeper<Grid>::kRows, sweep);
  }
}

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
