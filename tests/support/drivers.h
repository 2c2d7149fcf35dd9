// Drivers that wrap a real one, to watch it or to make it misbehave.
#pragma once

#include <cstring>
#include <functional>
#include <mutex>
#include <vector>

#include "server/backend/driver.h"

namespace quantd::test {

class ForwardingDriver : public server::Driver {
 public:
  explicit ForwardingDriver(std::unique_ptr<Driver> inner) : inner_(std::move(inner)) {}

  Properties properties() const override { return inner_->properties(); }
  absl::StatusOr<std::shared_ptr<uint8_t>> Allocate(int64_t bytes) override {
    return inner_->Allocate(bytes);
  }
  absl::StatusOr<std::shared_ptr<uint8_t>> AllocateHost(int64_t bytes) override {
    return inner_->AllocateHost(bytes);
  }
  absl::StatusOr<std::shared_ptr<void>> Pin(uint8_t* host, int64_t bytes) override {
    return inner_->Pin(host, bytes);
  }
  absl::StatusOr<Imported> Import(const std::string& ipc_handle) override {
    return inner_->Import(ipc_handle);
  }
  const ops::Sizer& sizer() const override { return inner_->sizer(); }
  absl::StatusOr<server::Phases> Execute(int lane, const server::Work& work) override {
    return inner_->Execute(lane, work);
  }

 private:
  std::unique_ptr<Driver> inner_;
};

// Fills new memory and every task's outputs with bytes that are NaN in each float type, so that a
// kernel that skips an output, or reads what nothing wrote, cannot pass by luck.
class PoisoningDriver : public ForwardingDriver {
 public:
  PoisoningDriver(std::unique_ptr<Driver> inner, int64_t slot_bytes)
      : ForwardingDriver(std::move(inner)), poison_(slot_bytes, 0xff) {}

  // The last lane is kept for Allocate.
  Properties properties() const override {
    Properties properties = ForwardingDriver::properties();
    --properties.lanes;
    return properties;
  }

  absl::StatusOr<std::shared_ptr<uint8_t>> Allocate(int64_t bytes) override {
    auto memory = ForwardingDriver::Allocate(bytes);
    const std::scoped_lock lock(spare_lane_);
    for (int64_t at = 0; memory.ok() && at < bytes; at += std::ssize(poison_)) {
      Poison(properties().lanes + 1, memory->get() + at, std::min(bytes - at, std::ssize(poison_)));
    }
    return memory;
  }

  absl::StatusOr<server::Phases> Execute(int lane, const server::Work& work) override {
    if (work.bind) {
      std::memset(work.slot + work.upload_end, 0xff, work.download_end - work.upload_end);
      Poison(lane, nullptr, work.download_end);
    }
    return ForwardingDriver::Execute(lane, work);
  }

 private:
  void Poison(int lane, uint8_t* mirror, int64_t bytes) {
    ForwardingDriver::Execute(lane, {poison_.data(), mirror, bytes, 0, 0, nullptr}).IgnoreError();
  }

  std::vector<uint8_t> poison_;
  std::mutex spare_lane_;
};

// Calls a hook before each piece of work. The hook may block, and its error fails the work.
class HookedDriver : public ForwardingDriver {
 public:
  HookedDriver(std::unique_ptr<Driver> inner, std::string id, std::function<absl::Status()> hook)
      : ForwardingDriver(std::move(inner)), id_(std::move(id)), hook_(std::move(hook)) {}

  Properties properties() const override {
    Properties properties = ForwardingDriver::properties();
    properties.id = id_;
    properties.can_hang = true;
    return properties;
  }

  absl::StatusOr<server::Phases> Execute(int lane, const server::Work& work) override {
    if (absl::Status status = hook_(); !status.ok()) return status;
    return ForwardingDriver::Execute(lane, work);
  }

 private:
  std::string id_;
  std::function<absl::Status()> hook_;
};

}  // namespace quantd::test
