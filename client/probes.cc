#include "client/probes.h"

#include "proto/transport.h"

namespace quantd::client {
namespace {

constexpr size_t kProbes = 16;

}  // namespace

Probes::Probes(const std::shared_ptr<grpc::Channel>& channel) : probes_(kProbes) {
  const grpc::Slice nothing;
  const grpc::ByteBuffer request(&nothing, 1);
  grpc::GenericStub stub(channel);
  for (Probe& probe : probes_) {
    probe.call =
        stub.PrepareUnaryCall(&probe.context, "/grpc.health.v1.Health/Check", request, &queue_);
    probe.call->StartCall();
    probe.call->Finish(&probe.reply, &probe.status, &probe);
  }
}

Probes::~Probes() {
  if (ended_ < probes_.size()) {
    for (Probe& probe : probes_) probe.context.TryCancel();
    Wait(absl::InfiniteDuration());
  }
}

bool Probes::Wait(absl::Duration time) {
  const gpr_timespec limit = wire::TimeIn(time);
  void* tag = nullptr;
  bool ok = false;
  for (; ended_ < probes_.size(); ++ended_) {
    if (queue_.AsyncNext(&tag, &ok, limit) != grpc::CompletionQueue::GOT_EVENT) return false;
    answered_ |= static_cast<Probe*>(tag)->status.error_code() != grpc::StatusCode::UNAVAILABLE;
  }
  return true;
}

}  // namespace quantd::client
