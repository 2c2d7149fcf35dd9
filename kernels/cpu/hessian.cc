#include "kernels/cpu/hessian.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/method/hessian_rules.h"

namespace quantd::cpu {
namespace {

using format::CeilDiv;
using method::kDamping;
using method::kLeastPivot;

constexpr int64_t kBlock = kGptqBlock;
// The other side of one thread's product.
constexpr int64_t kTile = 512;
// Rows that are read or written side by side, where a matrix is gone through by columns.
constexpr int64_t kBand = 16;

}  // namespace

float Hessian::Entry(int64_t row, int64_t col) const {
  const int64_t at = std::max(row, col) * cols_ + std::min(row, col);
  return task_.problem.accumulates ? space_.matrix[at]
                                   : format::LoadAs(task_.problem.data_dtype, task_.data, at);
}

void Hessian::Accumulate(int64_t tokens) const {
  const method::GptqTurn& turn = task_.turn;
  const Panel x{space_.batch, cols_};
  const int64_t across = CeilDiv(turn.end, kTile);
  const int64_t tiles = CeilDiv(turn.end - turn.begin, kBlock) * across;
  context_.threads->ParallelFor(tiles, 1, [&](int64_t tile, int64_t /*end*/) {
    const int64_t top = turn.begin + tile / across * kBlock;
    const int64_t bottom = std::min(top + kBlock, turn.end);
    const int64_t left = tile % across * kTile;
    if (left >= bottom) return;
    Multiply(bottom - top, std::min(kTile, bottom - left), tokens, 1, x.From(0, top).T(),
             x.From(0, left), turn.round == 0 ? 0 : 1, matrix_.From(top, left));
  });
}

void Hessian::Check() const {
  const method::CheckEntry check{task_.problem.data_dtype, task_.data, cols_, context_.fault};
  const int64_t first = task_.turn.begin;
  context_.threads->ParallelFor(task_.turn.end - first, kBand, [&](int64_t begin, int64_t end) {
    for (int64_t col = 0; col < cols_; ++col) {
      for (int64_t row = first + begin; row < first + end; ++row) check(row, col);
    }
  });
}

void Hessian::Order() const {
  std::vector<float> powers(cols_);
  for (int64_t col = 0; col < cols_; ++col) powers[col] = Entry(col, col);
  const double sum = std::accumulate(powers.begin(), powers.end(), 0.0);
  *space_.norm = sum > 0 ? static_cast<double>(cols_) / sum : 0;
  *space_.findings = {.dead = std::ranges::count(powers, 0.0F)};
  const std::span order(space_.order, cols_);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t col) { return powers[col]; });
  for (int64_t place = 0; place < cols_; ++place) {
    const auto power = static_cast<float>(powers[order[place]] * *space_.norm);
    space_.diagonal[place] = power + kDamping;
    space_.undamped[place] = method::Undamped(power, Trust(task_.problem));
  }
}

void Hessian::Permute() const {
  const double gain = *space_.norm * Trust(task_.problem);
  const int64_t first = task_.turn.begin;
  context_.threads->ParallelFor(task_.turn.end - first, kBand, [&](int64_t begin, int64_t end) {
    for (int64_t row = first + begin; row < first + end; ++row) {
      for (int64_t col = row + 1; col < cols_; ++col) {
        matrix_(row, col) = static_cast<float>(Entry(space_.order[row], space_.order[col]) * gain);
      }
    }
  });
}

void Hessian::CopySquare(int64_t first, int64_t size, Panel out) const {
  for (int64_t row = 0; row < size; ++row) {
    out(row, row) = (probing() ? space_.undamped : space_.diagonal)[first + row];
    for (int64_t col = row + 1; col < size; ++col) {
      out(row, col) = out(col, row) = matrix_(first + row, first + col);
    }
  }
}

bool Hessian::FactorSquare(int64_t first, int64_t size, Panel square) const {
  // It works in the upper triangle, whose rows are the columns of L.
  for (int64_t k = 0; k < size; ++k) {
    const float pivot = square(k, k);
    // No pivot of a damped Gram matrix is below the damping. This is also false for NaN.
    const bool sound =
        pivot > (probing() ? kLeastPivot * space_.undamped[first + k] : kDamping / 2);
    if (!sound) return false;
    const float root = std::sqrt(pivot);
    float* column = &square(k, 0);
    for (int64_t i = k; i < size; ++i) matrix_(first + i, first + k) = column[i] /= root;
    for (int64_t i = k + 1; i < size; ++i) {
      float* row = &square(i, 0);
      const float share = column[i];
      for (int64_t j = i; j < size; ++j) row[j] -= share * column[j];
    }
  }
  return true;
}

// Each block of columns is brought up to date just before it is factored, and so H can stay above.
void Hessian::Factor() const {
  std::vector<float> entries(kBlock * kBlock);
  const Panel square{entries.data(), kBlock};
  int64_t& failed = probing() ? space_.findings->singular : space_.findings->indefinite;
  for (int64_t first = task_.turn.begin; first < task_.turn.end && failed == 0; first += kBlock) {
    const int64_t size = std::min(kBlock, cols_ - first);
    const Panel done = matrix_.From(first, 0);
    CopySquare(first, size, square);
    Multiply(size, size, first, -1, done, done.T(), 1, square);
    if (!FactorSquare(first, size, square)) {
      failed = 1;
      return;
    }
    const int64_t below = first + size;
    context_.threads->ParallelFor(cols_ - below, kTile / 2, [&](int64_t begin, int64_t end) {
      const Panel tile = matrix_.From(below + begin, first);
      const Panel mirror = matrix_.From(first, below + begin);
      for (int64_t col = 0; col < size; ++col) {
        for (int64_t row = 0; row < end - begin; ++row) tile(row, col) = mirror(col, row);
      }
      Multiply(end - begin, size, first, -1, matrix_.From(below + begin, 0), done.T(), 1, tile);
      DivideByTransposed(end - begin, size, matrix_.From(first, first), tile);
    });
  }
}

void Hessian::Weigh() const {
  const float most = space_.diagonal[cols_ - 1];
  for (int64_t place = 0; place < cols_; ++place) {
    const float root = matrix_(place, place);
    space_.weights[space_.order[place]] =
        (space_.findings->indefinite != 0 ? space_.diagonal[place] : root * root) / most;
  }
}

}  // namespace quantd::cpu
