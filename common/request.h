// What starts an operation on the wire, as plain values that the client and the server share.
#pragma once

#include <absl/time/time.h>

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/method/inputs.h"
#include "kernels/ops/block.h"

namespace quantd {

// A part that lies in shared memory, and so has no chunks.
struct SharedPart {
  std::string part;
  std::string region;
  uint64_t offset = 0;
};

struct Request {
  std::variant<Operation, PutWeightsOp, ResidentMatmulOp, PutBlockOp, ApplyOp> op;
  std::vector<SharedPart> shared = {};
  std::optional<ops::Origin> origin = {};
  absl::Duration timeout = absl::InfiniteDuration();
};

inline const Method& MethodOf(const Request& request) {
  if (const auto* put = std::get_if<PutWeightsOp>(&request.op)) return put->method;
  const auto* operation = std::get_if<Operation>(&request.op);
  return operation != nullptr ? ops::MethodOf(*operation) : method::AllMethods().front();
}

inline std::optional<DType> ActivationsOf(const Request& request) {
  if (const auto* resident = std::get_if<ResidentMatmulOp>(&request.op))
    return resident->activations;
  const auto* operation = std::get_if<Operation>(&request.op);
  return operation != nullptr ? ops::ActivationsOf(*operation) : std::nullopt;
}

}  // namespace quantd
