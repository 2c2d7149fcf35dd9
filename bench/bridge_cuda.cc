#include <iostream>

#include "bench/bridge.h"
#include "kernels/cuda/matmul/plan.h"

namespace quantd::bench {
namespace {

using nlohmann::json;

// What to run in place of the server's choice. bridge.py declares the same fields.
struct Override {
  bool portable;
  // Of a matmul: which of its kernels, and unless it is negative, an index into QuantdCudaPlans.
  cuda::Phase phase;
  int plan;
};

cuda::Gpu GpuFor(const Override& choice) {
  static const cuda::Gpu kGpu = [] {
    cuda::Gpu gpu;
    cuda::QueryGpu(gpu);
    return gpu;
  }();
  return choice.portable ? kGpu.Portable() : kGpu;
}

const ops::MatmulTask* OnlyMatmul(const ops::TaskList& list) {
  return list.tasks.size() == 1 ? std::get_if<ops::MatmulTask>(list.tasks.data()) : nullptr;
}

cuda::MatmulPlan PlanFor(const ops::MatmulTask& task, const Override& choice) {
  const cuda::Gpu gpu = GpuFor(choice);
  return choice.plan < 0 ? cuda::PlanMatmul(gpu, task) : cuda::AllPlans(gpu, task).at(choice.plan);
}

server::Program PutOf(const server::WeightsLayout& layout) {
  return {PutBlockOp{layout.info}, layout};
}

}  // namespace

extern "C" {

// Like QuantdCreate, for a layer of gated experts. The description also says where their parts go.
Problem* QuantdCudaCreateExperts(const char* text) {
  try {
    const json request = json::parse(text);
    const auto count = request.at("count").get<int64_t>();
    ResidentInfo info{{}, BlockRecipe{Activation::kSilu, ExpertRange{0, count, count}}};
    for (const json& layer : request.at("layers")) info.layers.push_back({QuantizedOf(layer)});
    const auto layout =
        std::make_shared<const server::WeightsLayout>(info, cuda::Sizer(GpuFor({})));
    const server::Program program(ApplyOp{.handle = "",
                                          .x = TensorOf(request.at("x")),
                                          .top_k = request.at("top_k").get<int64_t>()},
                                  *layout);
    json description = Described(program);
    description["bytes"] = layout->bytes;
    description["tables"] = {layout->tables_offset, layout->tables};
    for (const auto& item : layout->items)
      description["items"][item.name] = {item.kept, item.offset};
    return new Problem{program, description.dump(), layout};
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return nullptr;
  }
}

// A matmul's plans and the planner's choice, as JSON that lasts until the next call.
const char* QuantdCudaPlans(const Problem* problem, const Override* choice) {
  static std::string text;
  const cuda::Gpu gpu = GpuFor(*choice);
  const ops::TaskList list = problem->program.Tasks(problem->piece(), {});
  const auto& task = std::get<ops::MatmulTask>(list.tasks.at(0));
  json plans = {{"chosen", cuda::PlanMatmul(gpu, task).Name()}};
  for (const cuda::MatmulPlan& plan : cuda::AllPlans(gpu, task))
    plans["all"].push_back({plan.Name(), cuda::CostOf(gpu, task, plan, 1)});
  text = plans.dump();
  return text.c_str();
}

int64_t QuantdCudaScratchBytes(const Problem* problem, const Override* choice) {
  const ops::TaskList list = problem->program.Tasks(problem->piece(), {});
  if (const ops::MatmulTask* matmul = OnlyMatmul(list))
    return cuda::ScratchBytes(*matmul, PlanFor(*matmul, *choice));
  return problem->program.ScratchBytes(cuda::Sizer(GpuFor(*choice)), problem->piece());
}

int64_t QuantdCudaWorkspaceBytes(const Problem* problem) {
  const cuda::Sizer sizer(GpuFor({}));
  return (problem->weights ? PutOf(*problem->weights) : problem->program).WorkspaceBytes(sizer);
}

// This and the next return a cudaError_t.
int QuantdCudaSetup(const Problem* problem, const Buffers* buffers, cudaStream_t stream) {
  const server::Memory memory = MemoryOf(*problem, *buffers);
  const ops::TaskList list = problem->weights ? PutOf(*problem->weights).Tasks({0, 1}, memory)
                                              : problem->program.Setup(memory);
  return cuda::Run(list.tasks, {GpuFor({}), stream});
}

int QuantdCudaRun(const Problem* problem, const Buffers* buffers, const Override* choice,
                  cudaStream_t stream) {
  const ops::TaskList list = problem->program.Tasks(problem->piece(), MemoryOf(*problem, *buffers));
  const cuda::Context context{GpuFor(*choice), stream, list.scratch, buffers->fault};
  if (const ops::MatmulTask* matmul = OnlyMatmul(list))
    return cuda::Run(*matmul, PlanFor(*matmul, *choice), context, choice->phase);
  return cuda::Run(list.tasks, context);
}

}  // extern "C"
}  // namespace quantd::bench
