// The scratch of the tasks that every backend runs with the same passes.
#pragma once

#include "kernels/method/search.h"
#include "kernels/ops/passes.h"

namespace quantd::ops {

// Takes none for any other task.
inline void TakeCodecScratch(const Task& task, format::DryPasses& passes) {
  if (const auto* quantize = std::get_if<QuantizeTask>(&task)) {
    RunQuantize(*quantize, passes);
  } else if (const auto* search = std::get_if<SearchTask>(&task)) {
    method::Search(search->values, search->importance, search->signed_scales, search->out, passes);
  } else if (const auto* ggml = std::get_if<GgmlTask>(&task)) {
    method::PoseGgml(ggml->values, ggml->importance, ggml->searches, ggml->out, passes);
  } else if (const auto* compare = std::get_if<CompareTask>(&task)) {
    RunCompare(*compare, passes);
  }
}

}  // namespace quantd::ops
