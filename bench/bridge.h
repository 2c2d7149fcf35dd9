// The C interface through which bench/bridge.py runs the server's programs.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json.hpp>

#include "server/runtime/program.h"

namespace quantd::bench {

struct Problem {
  server::Program program;
  // The operands and the constants, as JSON.
  std::string description;
  // Only of a block.
  std::shared_ptr<const server::WeightsLayout> weights = {};

  // The whole operation.
  ops::Piece piece() const { return {0, program.operands().units}; }
};

// Where one run's data lies, with operands in the order of the description. bridge.py declares the
// same fields.
struct Buffers {
  void** inputs;
  void** outputs;
  void* constants;
  void* workspace;
  void* scratch;
  format::Fault* fault;
  uint8_t* weights;
};

// Of a request's "dtype" and "shape", and of those with its "scheme".
TensorInfo TensorOf(const nlohmann::json& entry);
QuantizedInfo QuantizedOf(const nlohmann::json& entry);
nlohmann::json Described(const server::Program& program);

server::Memory MemoryOf(const Problem& problem, const Buffers& buffers);

}  // namespace quantd::bench
