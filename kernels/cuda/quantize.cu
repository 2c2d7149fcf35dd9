#include "kernels/cuda/encode.cuh"

namespace quantd::cuda {

cudaError_t Run(const ops::QuantizeTask& task, const Context& context) {
  EncodePasses passes(context);
  ops::RunQuantize(task, passes);
  return passes.error();
}

}  // namespace quantd::cuda
