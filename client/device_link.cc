#include "client/device_link.h"

#include <sys/socket.h>

#include <condition_variable>

#include "client/region.h"
#include "client/wanted.h"
#include "common/status.h"

namespace quantd::client {
namespace {

// How long freed memory may stay mapped, and so out of the program's reach.
constexpr std::chrono::milliseconds kSweep(100);
// For a kernel that has started to end. A server that takes longer has frozen.
constexpr absl::Duration kLetGo = absl::Seconds(1);
constexpr absl::Duration kAnswer = absl::Seconds(5);

}  // namespace

DeviceLink::DeviceLink(Descriptor socket, Token token)
    : socket_(std::move(socket)),
      token_(std::move(token)),
      sweeper_([this](const std::stop_token& stop) { Sweep(stop); }) {}

absl::StatusOr<std::string> DeviceLink::RegionOf(const gpu::Allocation& allocation,
                                                 const CallOptions& call) {
  QUANTD_ASSIGN_OR_RETURN(const auto lock, LockFor(mutex_, call));
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver gives addresses as integers
  const auto* base = reinterpret_cast<const void*>(allocation.base);
  const auto known = offered_.find(base);
  if (known != offered_.end() && known->second.id == allocation.id) return known->second.region;
  // The server cannot map what overlaps a freed allocation that it still has.
  ReleaseFreed(call);
  QUANTD_ASSIGN_OR_RETURN(gpu::Exported exported, gpu::Export(allocation));
  v1::ShareRequest request;
  request.mutable_device()->set_gpu_uuid(std::move(exported.gpu_uuid));
  request.mutable_device()->set_ipc_handle(std::move(exported.ipc_handle));
  absl::StatusOr<std::string> region = Ask(std::move(request), call);
  // A server that has no room may have some later.
  if (!absl::IsResourceExhausted(region.status())) offered_[base] = {allocation.id, region};
  return region;
}

absl::StatusOr<std::string> DeviceLink::Ask(v1::ShareRequest request, const CallOptions& call) {
  QUANTD_ASSIGN_OR_RETURN(*request.mutable_token(), token_());
  const absl::StatusOr<v1::ShareResponse> reply = AskToShare(socket_, request, -1, kAnswer, call);
  if (reply.ok()) return RegionIn(*reply);
  // Its answer could still come, and would be taken for the next one's.
  closed_ = true;
  shutdown(socket_.get(), SHUT_WR);
  return reply.status();
}

void DeviceLink::Close() {
  closed_ = true;
  shutdown(socket_.get(), SHUT_WR);
  HasHungUp(socket_, kLetGo);
}

void DeviceLink::ReleaseFreed(const CallOptions& call) {
  std::erase_if(offered_, [&](const auto& entry) {
    const auto& [base, offered] = entry;
    const std::optional<gpu::Allocation> now = gpu::Find(base);
    if (now && now->id == offered.id) return false;
    v1::ShareRequest request;
    request.set_release(offered.region.value_or(""));
    if (offered.region.ok()) Ask(std::move(request), call).IgnoreError();
    return true;
  });
}

void DeviceLink::Sweep(const std::stop_token& stop) {
  std::condition_variable_any never;
  std::unique_lock lock(mutex_);
  while (!never.wait_for(lock, stop, kSweep, [&] { return stop.stop_requested() || closed_; })) {
    ReleaseFreed({.stop = stop});
  }
}

}  // namespace quantd::client
