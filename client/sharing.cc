#include "client/sharing.h"

#include "client/wanted.h"
#include "common/status.h"

namespace quantd::client {
namespace {

// The part whose content a server checks on the host, if the request has one.
std::string_view CheckedPart(const Request& request) {
  if (std::holds_alternative<SearchMethod>(MethodOf(request))) return "importance";
  if (const auto* operation = std::get_if<Operation>(&request.op)) {
    return format::TraitsOf(Subject(*operation).scheme).checked_part;
  }
  const auto* put = std::get_if<PutWeightsOp>(&request.op);
  return put != nullptr ? format::TraitsOf(put->weights.quantized.scheme).checked_part : "";
}

}  // namespace

absl::Status Sharing::Offer(const std::shared_ptr<Region>& region, const CallOptions& call) {
  QUANTD_ASSIGN_OR_RETURN(const std::string token, token_());
  QUANTD_RETURN_IF_ERROR(region->Handle(socket_path_, token, call).status());
  const Lock lock(mutex_);
  std::erase_if(regions_, [](const auto& known) { return known.expired(); });
  regions_.push_back(region);
  return absl::OkStatus();
}

absl::Status Sharing::Offer(const gpu::Allocation& allocation, const CallOptions& call) {
  QUANTD_ASSIGN_OR_RETURN(const std::shared_ptr<DeviceLink> link, Link());
  return link->RegionOf(allocation, call).status();
}

absl::StatusOr<std::shared_ptr<DeviceLink>> Sharing::Link() {
  // Declared first, so that it is closed outside the lock.
  std::shared_ptr<DeviceLink> ended;
  const Lock lock(mutex_);
  if (link_ != nullptr && link_->open()) return link_;
  ended = std::move(link_);
  QUANTD_ASSIGN_OR_RETURN(Descriptor socket, ConnectToShare(socket_path_, "--share_device_memory"));
  return link_ = std::make_shared<DeviceLink>(std::move(socket), token_);
}

void Sharing::TakeBackDeviceMemory() {
  Lock lock(mutex_);
  const std::shared_ptr<DeviceLink> link = std::move(link_);
  lock.Release();
  if (link != nullptr) link->Close();
}

absl::StatusOr<std::shared_ptr<DeviceLink>> Sharing::Find(Segment& segment, Payload& payload,
                                                          const CallOptions& call) {
  if (socket_path_.empty()) return nullptr;
  std::vector<std::shared_ptr<Region>> regions;
  {
    const Lock lock(mutex_);
    for (const auto& known : regions_) {
      if (auto region = known.lock()) regions.push_back(std::move(region));
    }
  }
  std::vector<SharedPart>& shared = segment.request.shared;
  shared.clear();
  const std::shared_ptr<DeviceLink> link =
      payload.may_share_gpu() ? Link().value_or(nullptr) : nullptr;
  if (regions.empty() && link == nullptr) return nullptr;

  bool linked = false;
  const auto find = [&](const Stretch& stretch, bool input) -> absl::Status {
    const uint8_t* start = payload.Locate(stretch, input);
    const auto address = reinterpret_cast<uintptr_t>(start);
    for (const auto& region : regions) {
      const size_t size = region->bytes().size();
      const uintptr_t offset = address - reinterpret_cast<uintptr_t>(region->bytes().data());
      if (offset >= size || static_cast<size_t>(stretch.bytes) > size - offset) continue;
      QUANTD_ASSIGN_OR_RETURN(const std::string token, token_());
      QUANTD_ASSIGN_OR_RETURN(std::string handle, region->Handle(socket_path_, token, call));
      shared.push_back({stretch.part->name, std::move(handle), offset});
    }
    const std::optional<gpu::Allocation> allocation =
        link != nullptr ? gpu::Find(start) : std::nullopt;
    if (!allocation || stretch.part->name == CheckedPart(segment.request)) return absl::OkStatus();
    // Whatever the server cannot map travels in chunks.
    if (auto region = link->RegionOf(*allocation, call); region.ok()) {
      shared.push_back({stretch.part->name, *std::move(region), address - allocation->base});
      linked = true;
    }
    return CheckWanted(call);
  };
  for (const Stretch& input : segment.inputs) QUANTD_RETURN_IF_ERROR(find(input, true));
  for (const Stretch& output : segment.outputs) QUANTD_RETURN_IF_ERROR(find(output, false));
  return linked ? link : nullptr;
}

}  // namespace quantd::client
