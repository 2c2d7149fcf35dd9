#include "bench/bridge.h"

#include <iostream>
#include <nlohmann/json.hpp>

#include "kernels/cpu/kernels.h"

namespace quantd::bench {
namespace {

using nlohmann::json;

TensorInfo TensorOf(const json& entry) {
  return {DTypeNamed(entry.at("dtype").get<std::string>()), entry.at("shape").get<Shape>()};
}

Operation OperationOf(const json& request) {
  const QuantizedInfo info{format::ParseSpec(request.at("scheme").get<std::string>()),
                           TensorOf(request)};
  if (request.at("op") == "quantize") return QuantizeOp{info};
  if (request.at("op") == "dequantize") return DequantizeOp{info};
  MatmulOp op{info, TensorOf(request.at("x"))};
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

format::Task Bind(const Problem& problem, const Buffers& buffers) {
  const Signature& signature = problem.signature;
  format::Task task =
      format::Bind(problem.operation, 0, signature.units, {buffers.inputs, signature.inputs.size()},
                   {buffers.outputs, signature.outputs.size()}, buffers.tables);
  if (auto* matmul = std::get_if<format::MatmulTask>(&task)) matmul->packed = buffers.packed;
  return task;
}

extern "C" {

// Null, after a message on standard error, for a request that is not valid.
Problem* QuantdCreate(const char* request) {
  try {
    const Operation operation = OperationOf(json::parse(request));
    const Signature signature = format::Describe(operation);
    const std::vector<uint8_t> tables = format::Tables(Subject(operation).scheme);
    const json description = {{"inputs", ToJson(signature.inputs)},
                              {"outputs", ToJson(signature.outputs)},
                              {"tables", tables}};
    return new Problem{operation, signature, description.dump()};
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return nullptr;
  }
}

void QuantdDestroy(const Problem* problem) { delete problem; }

const char* QuantdDescribe(const Problem* problem) { return problem->description.c_str(); }

int64_t QuantdCpuScratchBytes(const Problem* problem, const Buffers* buffers) {
  return cpu::ScratchBytes(Bind(*problem, *buffers));
}

void QuantdCpuRun(const Problem* problem, const Buffers* buffers) {
  static cpu::ThreadPool threads(cpu::AvailableCores());
  const cpu::Context context{&threads, buffers->scratch, buffers->fault};
  std::visit([&](const auto& task) { cpu::Run(task, context); }, Bind(*problem, *buffers));
}

}  // extern "C"
}  // namespace quantd::bench
