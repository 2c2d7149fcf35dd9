// The LLM.int8 layer on the int8 tensor cores.
#include "kernels/cuda/encode.cuh"
#include "kernels/cuda/matmul_tiled.cuh"
#include "quantd/format/int8_layer.h"

namespace quantd::cuda {

cudaError_t RunInt8(const format::MatmulTask& task, const MatmulPlan& plan,
                    const Context& context) {
  const format::Dense& dense = task.dense;
  EncodePasses passes(context);
  const format::Int8Layer layer = format::PrepareInt8Layer(task, passes);
  if (plan.kernel == MatmulPlan::Kernel::kHopper) {
    LaunchHopperInt8(layer, plan, passes);
    return passes.error();
  }
  LaunchTiledKernel(DenseSource<int8_t>{layer.x_codes, dense.m, dense.k},
                    DenseSource<int8_t>{layer.w_codes, dense.n, dense.k}, false,
                    SumSink<int32_t, format::Int8Layer>(layer, dense, plan, passes), passes);
  return passes.error();
}

}  // namespace quantd::cuda
