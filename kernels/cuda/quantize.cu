#include "kernels/cuda/encode.cuh"

namespace quantd::cuda {

cudaError_t Run(const format::QuantizeTask& task, const Context& context) {
  EncodePasses passes(context);
  format::RunQuantize(task, passes);
  return passes.error();
}

}  // namespace quantd::cuda
