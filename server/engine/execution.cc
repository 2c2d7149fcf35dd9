#include "server/engine/execution.h"

namespace quantd::server {

Report ReportFor(const Program& program, const Signature& signature, const std::string& device) {
  const QuantizedInfo& subject = program.subject();
  Report report{device, Name(subject.scheme), signature.outputs, Elements(subject.tensor.shape)};
  if (program.method() != Method()) report.method = Name(program.method());
  report.rows = program.operands().rows;
  for (const Part& part : signature.inputs) report.input_bytes += part.bytes();
  for (const Part& part : signature.outputs) report.output_bytes += part.bytes();
  return report;
}

}  // namespace quantd::server
