#include "server/rpc/upkeep.h"

#include <absl/strings/str_cat.h>

#include "server/engine/execution.h"
#include "server/rpc/log.h"
#include "server/rpc/wait.h"

namespace quantd::server {

Upkeep::Upkeep(std::string name, absl::Duration interval, std::function<absl::Status()> chore)
    : name_(std::move(name)),
      interval_(interval),
      chore_(std::move(chore)),
      thread_(&Upkeep::Run, this) {}

Upkeep::~Upkeep() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_one();
  thread_.join();
}

bool Upkeep::succeeded() const {
  const Lock lock(mutex_);
  return last_.ok();
}

void Upkeep::Run() {
  while (true) {
    const absl::Status status = chore_();
    Lock lock(mutex_);
    if (status != last_) {
      Log(status.ok() ? Level::kInfo : Level::kWarning,
          absl::StrCat(name_, ": ", status.ok() ? "sound again" : status.message()));
    }
    last_ = status;
    const Clock::time_point next =
        After(Clock::now(), status.ok() ? interval_ : std::min(interval_, absl::Seconds(1)));
    while (!stopping_ && Clock::now() < next) WaitUntil(stop_, lock, next);
    if (stopping_) return;
  }
}

}  // namespace quantd::server
