#include "bench/bridge.h"
#include "kernels/cuda/matmul/plan.h"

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

int64_t QuantdCudaScratchBytes(const Problem* problem, const Override* choice) {
  return problem->program.ScratchBytes(cuda::Sizer(GpuFor(*choice)), problem->piece());
}

int64_t QuantdCudaWorkspaceBytes(const Problem* problem) {
  return problem->program.WorkspaceBytes(cuda::Sizer(GpuFor({})));
}

int QuantdCudaSetup(const Problem* problem, const Buffers* buffers, cudaStream_t stream) {
  return cuda::Run(problem->program.Setup(MemoryOf(*problem, *buffers)).tasks,
                   {GpuFor({}), stream});
}

// Returns a cudaError_t, or -1 if the plan asked for does not exist. Writes the plan that ran back
// to `choice`.
int QuantdCudaRun(const Problem* problem, const Buffers* buffers, Override* choice,
                  cudaStream_t stream) {
  const ops::TaskList list = problem->program.Tasks(problem->piece(), MemoryOf(*problem, *buffers));
  const cuda::Context context{GpuFor(*choice), stream, list.scratch, buffers->fault};
  const auto* matmul =
      list.tasks.size() == 1 ? std::get_if<ops::MatmulTask>(list.tasks.data()) : nullptr;
  if (matmul == nullptr) return cuda::Run(list.tasks, context);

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
