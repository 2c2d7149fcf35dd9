#pragma once

#include "kernels/cuda/kernels.h"

namespace quantd::cuda {

// Between the device and pinned memory, as a kernel. A copy engine's turn takes longer to come,
// above all behind bulk work. Both sides must be aligned to 16 bytes, and padded to a multiple of
// that.
cudaError_t Copy(void* to, const void* from, int64_t bytes, const Context& context);

}  // namespace quantd::cuda
