#include "server/engine/execution.h"

namespace quantd::server {

Report ReportFor(const Operation& operation, const Signature& signature,
                 const std::string& device) {
  const QuantizedInfo& subject = Subject(operation);
  Report report{device, Name(subject.scheme), signature.outputs, Elements(subject.tensor.shape)};
  if (const auto* matmul = std::get_if<MatmulOp>(&operation)) report.rows = Rows(matmul->x.shape);
  for (const Part& part : signature.inputs) report.input_bytes += part.bytes();
  for (const Part& part : signature.outputs) report.output_bytes += part.bytes();
  return report;
}

}  // namespace quantd::server
