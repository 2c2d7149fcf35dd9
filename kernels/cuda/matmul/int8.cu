// The LLM.int8 layer on the int8 tensor cores.
#include "kernels/cuda/encode.cuh"
#include "kernels/cuda/matmul/general.cuh"
#include "kernels/ops/int8_layer.h"

namespace quantd::cuda {

cudaError_t RunInt8(const ops::MatmulTask& task, const MatmulPlan& plan, const Context& context) {
  const ops::Dense& dense = task.dense;
  EncodePasses passes(context);
  const ops::Int8Layer layer = ops::PrepareInt8Layer(task, passes);
  if (plan.kernel == MatmulPlan::Kernel::kHopper) {
    LaunchHopperInt8(layer, plan, passes);
    return passes.error();
  }
  LaunchGeneralKernel(DenseSource<int8_t>{layer.x_codes, dense.m, dense.k},
                      DenseSource<int8_t>{layer.w_codes, dense.n, dense.k}, false,
                      SumSink<int32_t, ops::Int8Layer>(layer, dense, plan, passes), passes);
  return passes.error();
}

}  // namespace quantd::cuda
