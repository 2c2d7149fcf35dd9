#include "server/engine/execution.h"

namespace quantd::server {

Report ReportFor(const Program& program, const Signature& signature, const std::string& device) {
  Report report{device, Name(program.subject().scheme), signature.outputs, program.elements()};
  report.block = program.block_kind();
  if (program.method() != Method()) report.method = Name(program.method());
  report.activations = program.activations();
  report.rows = program.operands().rows;
  for (const Part& part : signature.inputs) report.input_bytes += part.bytes();
  for (const Part& part : signature.outputs) report.output_bytes += part.bytes();
  return report;
}

}  // namespace quantd::server
