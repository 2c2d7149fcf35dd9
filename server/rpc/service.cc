#include "server/rpc/service.h"

#include "common/status.h"
#include "kernels/method/inputs.h"
#include "proto/chunk_codec.h"
#include "proto/convert.h"
#include "proto/transport.h"

namespace quantd::server {

Service::Service(const Engine& engine, const ServerOptions& options, Admission& admission)
    : engine_(engine), options_(options), admission_(admission) {
  for (const wire::StreamingRpc& rpc : wire::StreamingRpcs()) MarkMethodRaw(rpc.index);
}

grpc::Status Service::GetInfo(grpc::ServerContext* context, const v1::GetInfoRequest* /*request*/,
                              v1::GetInfoResponse* info) {
  return Answer("GetInfo", *context, [&] {
    Fill(*info);
    return absl::OkStatus();
  });
}

grpc::Status Service::DropWeights(grpc::ServerContext* context,
                                  const v1::DropWeightsRequest* request,
                                  v1::DropWeightsResponse* reply) {
  return Answer("DropWeights", *context, [&] {
    reply->set_found(engine_.weights().Drop(request->handle()));
    return absl::OkStatus();
  });
}

grpc::Status Service::Describe(grpc::ServerContext* context, const v1::DescribeRequest* request,
                               v1::DescribeResponse* reply) {
  return Answer("Describe", *context, [&]() -> absl::Status {
    QUANTD_ASSIGN_OR_RETURN(*reply, wire::Describe(*request));
    return absl::OkStatus();
  });
}

grpc::Status Service::Answer(const char* rpc, grpc::ServerContext& context,
                             const std::function<absl::Status()>& answer) {
  const Admission::Ticket ticket = admission_.Enter(rpc, context);
  const absl::Status status = ticket.verdict.ok() ? answer() : ticket.verdict;
  admission_.Leave(ticket, status, status.code(), 0);
  return wire::ToGrpc(status);
}

void Service::Fill(v1::GetInfoResponse& info) const {
  info.set_version(QUANTD_VERSION);
  for (size_t i = 0; i < engine_.devices().size(); ++i) {
    const Device& device = *engine_.devices()[i];
    v1::DeviceInfo& entry = *info.add_devices();
    entry.set_id(device.properties().id);
    entry.set_description(device.properties().description);
    entry.set_memory_limit_bytes(device.memory().limit());
    entry.set_memory_used_bytes(device.memory().used());
    entry.set_weights_limit_bytes(engine_.weights().budget(i).limit());
    entry.set_weights_used_bytes(engine_.weights().budget(i).used());
    entry.set_out_of_service(!device.in_service());
  }
  const ops::Sizer& kernels = engine_.devices().front()->driver().sizer();
  for (const Scheme& scheme : format::AllSchemes()) {
    info.add_schemes(std::string(Name(scheme)));
  }
  for (const Method& method : method::AllMethods()) {
    if (kernels.Lacks(method).empty()) info.add_methods(std::string(Name(method)));
  }
  for (const std::string_view kind : ops::BlockKinds()) info.add_blocks(std::string(kind));
  v1::Limits& limits = *info.mutable_limits();
  limits.set_max_message_bytes(wire::kMaxMessageBytes);
  limits.set_max_elements(kMaxElements);
  limits.set_max_rank(kMaxRank);
  limits.set_pool_bytes(options_.engine.backend.pool_bytes);
  limits.set_slot_bytes(options_.engine.backend.slot_bytes);
  limits.set_reorder_bytes(options_.engine.reorder_bytes);
  limits.set_max_queue(options_.engine.max_queue);
  limits.set_max_calls(options_.max_calls);
  limits.set_max_tensor_bytes(options_.engine.max_tensor_bytes);
  limits.set_buffer_bytes(options_.buffer_bytes);
  limits.set_shared_memory_bytes(options_.engine.shared_memory_bytes);
  limits.set_shared_allocations(options_.engine.shared_allocations);
}

}  // namespace quantd::server
