// An operation's first message, as a program with generated stubs holds it.
#pragma once

#include "proto/convert.h"

namespace quantd::test {

template <class Message>
Message MessageFor(const Request& request) {
  Message message;
  Require(message.ParseFromString(wire::Serialize(wire::RpcFor(request), request)), "it parses");
  message.clear_options();
  return message;
}

inline auto RequestFor(const QuantizeOp& op) { return MessageFor<v1::QuantizeRequest>({op}); }
inline auto RequestFor(const DequantizeOp& op) { return MessageFor<v1::DequantizeRequest>({op}); }
inline auto RequestFor(const MatmulOp& op) { return MessageFor<v1::MatmulRequest>({op}); }
inline auto RequestFor(const ResidentMatmulOp& op) { return MessageFor<v1::MatmulRequest>({op}); }
inline auto RequestFor(const PutWeightsOp& op) { return MessageFor<v1::PutWeightsRequest>({op}); }

}  // namespace quantd::test
