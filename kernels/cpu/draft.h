// The method `gptq` for formats with short blocks. `search` drafts the whole quantized tensor, the
// sweeps choose other codes for its scales, and those then take the place of the draft's.
#pragma once

#include "kernels/cpu/kernels.h"

namespace quantd::cpu {

// Sets the levels of the turn's rows from the draft.
void ReadDraft(const ops::GptqTask& task, const method::GptqWorkspace& space, ThreadPool& threads);

// Writes the task's output.
void StoreDraft(const ops::GptqTask& task, const method::GptqWorkspace& space, ThreadPool& threads);

}  // namespace quantd::cpu
