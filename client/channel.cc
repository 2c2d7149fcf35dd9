#include "client/channel.h"

#include <absl/time/clock.h>

#include <algorithm>

#include "common/status.h"
#include "proto/transport.h"

namespace quantd::client {
namespace {

// A new channel looks a name up at once. One that has failed to waits ever longer, up to minutes.
constexpr absl::Duration kFailingLife = absl::Seconds(2);

bool Failing(const std::shared_ptr<grpc::Channel>& channel) {
  return channel != nullptr && channel->GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE;
}

}  // namespace

Channels::Lease Channels::Take() {
  const Lock lock(mutex_);
  Slot& slot = *std::ranges::min_element(slots_, {}, &Slot::busy);
  const int64_t generation = dialer_.generation();
  if (slot.generation != generation ||
      (Failing(slot.any) && Failing(slot.healthy) && absl::Now() - slot.opened >= kFailingLife)) {
    slot = {dialer_.Open(true), nullptr, generation, absl::Now(), slot.busy};
  }
  // A server that is about to stop still serves, and is better than none: it may be a sidecar, or
  // the one pod behind a connection to a Service.
  const bool none = Failing(slot.healthy);
  if (none && slot.any == nullptr) slot.any = dialer_.Open(false);
  ++slot.busy;
  return {new Lent{none ? slot.any : slot.healthy, generation}, [this, &slot](const Lent* lent) {
            delete lent;
            const Lock returning(mutex_);
            --slot.busy;
          }};
}

void Channels::Close() {
  const Lock lock(mutex_);
  for (Slot& slot : slots_) slot = {.busy = slot.busy};
}

absl::Status FromGrpc(const grpc::Status& status, const grpc::ClientContext& context) {
  absl::Status result(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  if (result.ok()) return result;
  const auto& trailers = context.GetServerTrailingMetadata();
  const auto pushback = trailers.find(wire::kPushbackHeader);
  return pushback != trailers.end() && pushback->second == "-1" ? Permanent(result) : result;
}

}  // namespace quantd::client
