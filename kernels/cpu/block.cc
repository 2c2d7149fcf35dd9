// The tasks of blocks, apart from their matmuls.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/cpu/kernels.h"
#include "kernels/ops/activation.h"
#include "kernels/ops/block_tasks.h"

namespace quantd::cpu {
namespace {

// An expert takes no more rows at once, which bounds the intermediates.
constexpr int64_t kGroupRows = 256;

int64_t OutputsOf(const ops::ExpertsTask& task) { return task.layers.back().weights.storage.rows; }

int64_t RowBytesOf(const ops::ExpertsTask& task) {
  return task.layers[0].weights.storage.cols * SizeOf(task.rows.x_dtype);
}

// A *choice* is one entry of the task's `numbers`.
struct ExpertsScratch {
  ExpertsScratch(const ops::ExpertsTask& task, format::ScratchArena& arena)
      : group_rows(std::min(kGroupRows, task.rows.count * task.top_k)),
        choices(arena.Scratch<int64_t>(task.rows.count * task.top_k)),
        sums(arena.Scratch<float>(task.rows.count * OutputsOf(task))),
        x(arena.Scratch<uint8_t>(group_rows * RowBytesOf(task))),
        y(arena.Scratch<uint8_t>(group_rows * OutputsOf(task) * SizeOf(task.rows.x_dtype))) {}

  int64_t group_rows;
  // Those of this block, by expert and then in their own order.
  int64_t* choices;
  float* sums;
  // Of one group.
  uint8_t* x;
  uint8_t* y;
};

// Returns where each expert's choices end, or nothing after a fault.
std::vector<int64_t> SortChoices(const ops::ExpertsTask& task, int64_t* choices,
                                 format::Fault& fault) {
  const int64_t first = task.range.first;
  const auto is_own = [&](int64_t choice) {
    return task.numbers[choice] >= first && task.numbers[choice] < first + task.range.count;
  };
  std::vector<int64_t> next(task.range.count);
  for (int64_t i = 0; i < task.rows.count * task.top_k; ++i) {
    if (task.numbers[i] < 0 || task.numbers[i] >= task.range.total) {
      fault.Report(format::Fault::Kind::kNotFinite, i);
      return {};
    }
    if (is_own(i)) ++next[task.numbers[i] - first];
  }
  std::exclusive_scan(next.begin(), next.end(), next.begin(), int64_t{0});
  for (int64_t i = 0; i < task.rows.count * task.top_k; ++i) {
    if (is_own(i)) choices[next[task.numbers[i] - first]++] = i;
  }
  return next;
}

std::vector<ops::Linear> LayersOf(const ops::ExpertsTask& task, int64_t expert) {
  std::vector<ops::Linear> layers = task.layers;
  for (ops::Linear& layer : layers) {
    for (void*& part : layer.weights.storage.parts) {
      part = format::At(static_cast<uint8_t*>(part), expert * task.stride);
    }
    if (layer.bias != nullptr)
      layer.bias = static_cast<const uint8_t*>(layer.bias) + expert * task.stride;
  }
  return layers;
}

// `arena` is what `scratch` has left.
void AddGroup(const ops::ExpertsTask& task, int64_t expert, std::span<const int64_t> group,
              const ExpertsScratch& scratch, format::ScratchArena arena, Context context) {
  const int64_t row_bytes = RowBytesOf(task);
  const int64_t outputs = OutputsOf(task);
  for (int64_t i = 0; i < std::ssize(group); ++i) {
    std::memcpy(scratch.x + i * row_bytes,
                static_cast<const uint8_t*>(task.rows.x) + group[i] / task.top_k * row_bytes,
                row_bytes);
  }
  const std::vector<ops::Task> tasks = ops::FeedForwardTasks(
      task.activation, LayersOf(task, expert),
      {std::ssize(group), scratch.x, task.rows.x_dtype, scratch.y, task.rows.x_dtype}, arena);
  context.scratch = arena.Scratch<uint8_t>(0);
  Run(tasks, context);
  format::VisitFloat(task.rows.x_dtype, [&]<class T>(T /*tag*/) {
    for (int64_t i = 0; i < std::ssize(group); ++i) {
      const float share = task.shares[group[i]];
      const T* y = reinterpret_cast<const T*>(scratch.y) + i * outputs;
      float* sums = scratch.sums + group[i] / task.top_k * outputs;
      for (int64_t n = 0; n < outputs; ++n) sums[n] += share * format::Widen(y[n]);
    }
  });
}

}  // namespace

void Run(const ops::ActivateTask& task, const Context& context) {
  context.threads->ParallelFor(task.count, 4096, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const float up = format::LoadAs(task.dtype, task.up, i);
      format::StoreAs(task.dtype, task.out, i,
                      task.gated
                          ? ops::Gate(task.activation, format::LoadAs(task.dtype, task.gate, i), up)
                          : ops::Activate(task.activation, up));
    }
  });
}

// Each row's experts are summed in the order of their numbers.
void Run(const ops::ExpertsTask& task, const Context& context) {
  format::ScratchArena arena(context.scratch);
  const ExpertsScratch scratch(task, arena);
  const std::vector<int64_t> ends = SortChoices(task, scratch.choices, *context.fault);
  const int64_t count = task.rows.count * OutputsOf(task);
  std::fill_n(scratch.sums, count, 0.0F);
  int64_t at = 0;
  for (int64_t expert = 0; expert < std::ssize(ends); ++expert) {
    while (at < ends[expert]) {
      const int64_t end = std::min(ends[expert], at + scratch.group_rows);
      AddGroup(task, expert, {scratch.choices + at, scratch.choices + end}, scratch, arena,
               context);
      at = end;
    }
  }
  for (int64_t i = 0; i < count; ++i)
    format::StoreAs(task.rows.y_dtype, task.rows.y, i, scratch.sums[i]);
}

int64_t ScratchBytesOf(const ops::ExpertsTask& task) {
  format::ScratchArena arena;
  const ExpertsScratch scratch(task, arena);
  int64_t most = 0;
  for (const ops::Task& one :
       ops::FeedForwardTasks(task.activation, task.layers,
                             {.count = scratch.group_rows, .x_dtype = task.rows.x_dtype}, arena)) {
    most = std::max(most, Sizer().ScratchBytes(one));
  }
  return arena.used() + most;
}

}  // namespace quantd::cpu
