#include "kernels/cpu/draft.h"

#include "kernels/method/search_micro.h"

namespace quantd::cpu {
namespace {

// Rows that one thread takes together: a cache line of the solved codes.
constexpr int64_t kRowGrain = 64;

// Calls `f(codec, row, block)`, for each block of these rows.
template <class F>
void ForEachBlock(GgmlType type, int64_t begin, int64_t end, int64_t cols, ThreadPool& threads,
                  const F& f) {
  format::VisitGgml(type, [&]<class Codec>(Codec codec) {
    threads.ParallelFor(end - begin, kRowGrain, [&](int64_t from, int64_t to) {
      for (int64_t block = 0; block < cols / Codec::kLayout.values; ++block) {
        for (int64_t row = begin + from; row < begin + to; ++row) f(codec, row, block);
      }
    });
  });
}

}  // namespace

void ReadDraft(const ops::GptqTask& task, const method::GptqWorkspace& space, ThreadPool& threads) {
  const method::GptqProblem& problem = task.problem;
  const auto set = [&](int64_t row, int64_t group, method::Level level) {
    const int64_t at = group * problem.rows + row;
    space.levels.scales[at] = level.scale;
    space.levels.zeros[at] = level.zero;
    space.levels.biases[at] = level.bias;
  };
  method::VisitMicro(task.out.scheme, [&](const auto& format) {
    const format::MicroScales scales = format.Scales(task.out.dtype, space.draft);
    for (int64_t row = task.turn.begin; row < task.turn.end; ++row) {
      for (int64_t group = 0; group < problem.groups(); ++group) {
        set(row, group, {scales.Decode(scales.bytes[row * problem.groups() + group])});
      }
    }
  });
  const std::optional<GgmlType> type = GgmlTypeOf(task.out.scheme);
  if (!type) return;
  const format::GgmlLayout layout = format::LayoutOf(*type);
  const auto zero = static_cast<float>(layout.zero - layout.least_code());
  ForEachBlock(*type, task.turn.begin, task.turn.end, problem.cols, threads,
               [&](auto codec, int64_t row, int64_t index) {
                 format::GgmlBlock block = {};
                 codec.Unpack(space.draft.part<uint8_t>(0) +
                                  (row * problem.cols / layout.values + index) * layout.bytes,
                              block);
                 for (int span = 0; span < layout.spans(); ++span) {
                   set(row, index * layout.spans() + span,
                       {block.Scale(layout, span), zero, -block.Offset(layout, span)});
                 }
               });
}

void StoreDraft(const ops::GptqTask& task, const method::GptqWorkspace& space,
                ThreadPool& threads) {
  const method::GptqProblem& problem = task.problem;
  auto* out = task.out.storage.part<uint8_t>(0);
  const auto solved = [&](int64_t row, int64_t col) {
    return space.codes[col * problem.rows + row];
  };
  if (const std::optional<GgmlType> type = GgmlTypeOf(task.out.scheme)) {
    const format::GgmlLayout layout = format::LayoutOf(*type);
    ForEachBlock(*type, 0, problem.rows, problem.cols, threads,
                 [&](auto codec, int64_t row, int64_t index) {
                   const int64_t at = (row * problem.cols / layout.values + index) * layout.bytes;
                   format::GgmlBlock block = {};
                   codec.Unpack(space.draft.part<uint8_t>(0) + at, block);
                   for (int i = 0; i < layout.values; ++i)
                     block.codes[i] = solved(row, index * layout.values + i) + layout.least_code();
                   codec.Pack(block, out + at);
                 });
    return;
  }
  for (size_t part = 1; part < problem.draft_bytes.size() && problem.draft_bytes.at(part) > 0;
       ++part) {
    std::copy_n(space.draft.part<uint8_t>(part), problem.draft_bytes.at(part),
                task.out.storage.part<uint8_t>(part));
  }
  const int64_t row_bytes = problem.draft_bytes[0] / problem.rows;
  threads.ParallelFor(problem.rows, kRowGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = 0; i < row_bytes; ++i) {
      for (int64_t row = begin; row < end; ++row) {
        out[row * row_bytes + i] = row_bytes == problem.cols
                                       ? solved(row, i)
                                       : solved(row, 2 * i) | solved(row, 2 * i + 1) << 4;
      }
    }
  });
}

}  // namespace quantd::cpu
