#include "kernels/cuda/encode.cuh"

namespace quantd::cuda {

cudaError_t Run(const ops::QuantizeTask& task, const Context& context) {
  EncodePasses passes(context);
  ops::RunQuantize(task, passes);
  return passes.error();
}

cudaError_t Run(const ops::CompareTask& task, const Context& context) {
  Launcher passes(context);
  ops::RunCompare(task, passes);
  return passes.error();
}

}  // namespace quantd::cuda
