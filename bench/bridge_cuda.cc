#include "bench/bridge.h"
#include "kernels/cuda/matmul_plan.h"

namespace quantd::bench {
namespace {

// What to run in place of the server's choice. bridge.py declares the same fields.
struct Override {
  bool portable;
  // A narrow plan or a Hopper plan, unless `tokens` is 0.
  bool narrow;
  int tokens;
  int splits;
};

cuda::Gpu GpuFor(const Override& choice) {
  static const cuda::Gpu kGpu = [] {
    cuda::Gpu gpu;
    cuda::QueryGpu(gpu);
    return gpu;
  }();
  cuda::Gpu gpu = kGpu;
  gpu.hopper &= !choice.portable;
  return gpu;
}

}  // namespace

extern "C" {

int64_t QuantdCudaScratchBytes(const Problem* problem, const Buffers* buffers,
                               const Override* choice) {
  return cuda::ScratchBytes(GpuFor(*choice), Bind(*problem, *buffers));
}

int64_t QuantdCudaPackedBytes(const Problem* problem, const Buffers* buffers) {
  const format::Task task = Bind(*problem, *buffers);
  const auto* matmul = std::get_if<format::MatmulTask>(&task);
  return matmul == nullptr ? 0 : cuda::PackedBytes(*matmul);
}

int QuantdCudaPrepack(const Problem* problem, const Buffers* buffers, cudaStream_t stream) {
  const auto matmul = std::get<format::MatmulTask>(Bind(*problem, *buffers));
  return cuda::Run(format::PrepackTask{matmul.weights, buffers->packed}, {GpuFor({}), stream});
}

// Returns a cudaError_t, or -1 if the plan asked for does not exist. Writes the plan that ran back
// to `choice`.
int QuantdCudaRun(const Problem* problem, const Buffers* buffers, Override* choice,
                  cudaStream_t stream) {
  const cuda::Context context{GpuFor(*choice), stream, buffers->scratch, buffers->fault};
  const format::Task task = Bind(*problem, *buffers);
  const auto* matmul = std::get_if<format::MatmulTask>(&task);
  if (matmul == nullptr)
    return std::visit([&](const auto& any) { return cuda::Run(any, context); }, task);

  cuda::MatmulPlan plan = cuda::PlanMatmul(context.gpu, *matmul);
  if (choice->tokens != 0) {
    const auto chosen =
        choice->narrow ? cuda::NarrowPlan(context.gpu, *matmul)
                       : cuda::HopperPlan(context.gpu, *matmul, choice->tokens, choice->splits);
    if (!chosen) return -1;
    plan = *chosen;
  }
  *choice = {choice->portable, plan.kernel == cuda::MatmulPlan::Kernel::kNarrow, plan.tokens,
             plan.splits};
  return cuda::Run(*matmul, plan, context);
}

}  // extern "C"
}  // namespace quantd::bench
