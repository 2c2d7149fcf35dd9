#include "bench/bridge.h"

#include <iostream>

#include "kernels/cpu/kernels.h"

namespace quantd::bench {
namespace {

using nlohmann::json;

Operation OperationOf(const json& request) {
  const QuantizedInfo info = QuantizedOf(request);
  if (request.contains("importance"))
    return QuantizeOp{.info = info, .method = NearestMethod{TensorOf(request.at("importance"))}};
  if (request.at("op") == "quantize") return QuantizeOp{info};
  if (request.at("op") == "dequantize") return DequantizeOp{info};
  MatmulOp op{info, TensorOf(request.at("x")), request.at("transpose").get<bool>()};
  if (request.at("fp8").get<bool>()) op.activations = DType::kF8E4M3;
  if (request.value("bias", false)) op.bias = info.tensor.dtype;
  return op;
}

json ToJson(const std::vector<Part>& parts) {
  json list = json::array();
  for (const Part& part : parts) {
    list.push_back(
        {{"name", part.name}, {"dtype", Name(part.tensor.dtype)}, {"shape", part.tensor.shape}});
  }
  return list;
}

}  // namespace

TensorInfo TensorOf(const json& entry) {
  return {DTypeNamed(entry.at("dtype").get<std::string>()), entry.at("shape").get<Shape>()};
}

QuantizedInfo QuantizedOf(const json& entry) {
  return {format::ParseSpec(entry.at("scheme").get<std::string>()), TensorOf(entry)};
}

json Described(const server::Program& program) {
  const Signature signature = program.operands().signature();
  return {{"inputs", ToJson(signature.inputs)},
          {"outputs", ToJson(signature.outputs)},
          {"constants", program.constants()}};
}

server::Memory MemoryOf(const Problem& problem, const Buffers& buffers) {
  server::Memory memory{{}, buffers.weights, buffers.constants, buffers.workspace, buffers.scratch};
  const auto bind = [&](const std::vector<ops::Operand>& operands, void* const* addresses) {
    for (const ops::Operand& operand : operands)
      memory.operands.Set(operand.part.name, *addresses++);
  };
  bind(problem.program.operands().inputs, buffers.inputs);
  bind(problem.program.operands().outputs, buffers.outputs);
  return memory;
}

extern "C" {

// Null, after a message on standard error, for a request that is not valid.
Problem* QuantdCreate(const char* request) {
  try {
    const server::Program program(OperationOf(json::parse(request)));
    return new Problem{program, Described(program).dump()};
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return nullptr;
  }
}

void QuantdDestroy(const Problem* problem) { delete problem; }

const char* QuantdDescribe(const Problem* problem) { return problem->description.c_str(); }

int64_t QuantdCpuScratchBytes(const Problem* problem) {
  return problem->program.ScratchBytes(cpu::Sizer(), problem->piece());
}

void QuantdCpuRun(const Problem* problem, const Buffers* buffers) {
  static cpu::ThreadPool threads(cpu::AvailableCores());
  const ops::TaskList list = problem->program.Tasks(problem->piece(), MemoryOf(*problem, *buffers));
  cpu::Run(list.tasks, {&threads, list.scratch, buffers->fault});
}

}  // extern "C"
}  // namespace quantd::bench
