// The C interface through which bench/bridge.py runs the server's programs.
#pragma once

#include <cstdint>

#include "server/runtime/program.h"

namespace quantd::bench {

struct Problem {
  server::Program program;
  // The operands and the constants, as JSON.
  std::string description;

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
};

server::Memory MemoryOf(const Problem& problem, const Buffers& buffers);

}  // namespace quantd::bench
