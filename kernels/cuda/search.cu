#include "kernels/cuda/method_passes.cuh"
#include "kernels/method/search.h"

namespace quantd::cuda {

cudaError_t Run(const ops::SearchTask& task, const Context& context) {
  MethodPasses passes(context);
  method::Search(task.values, task.importance, task.signed_scales, task.out, passes);
  return passes.error();
}

}  // namespace quantd::cuda
