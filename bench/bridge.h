// The C interface through which bench/bridge.py runs the kernels that the server dispatches.
#pragma once

#include <cstdint>

#include "quantd/format/task.h"

namespace quantd::bench {

struct Problem {
  Operation operation;
  Signature signature;
  // The signature and the scheme's tables, as JSON.
  std::string description;
};

// Where one run's data lies. bridge.py declares the same fields.
struct Buffers {
  void** inputs;
  void** outputs;
  void* tables;
  void* packed;
  void* scratch;
  format::Fault* fault;
};

// The whole operation as one task.
format::Task Bind(const Problem& problem, const Buffers& buffers);

}  // namespace quantd::bench
