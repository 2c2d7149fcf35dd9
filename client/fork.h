// Makes fork safe. A child can use gRPC only if that was shut down at the fork, so before one,
// calls are held back and every connection is closed. Parent and child then connect again for
// themselves.
//
// That needs GRPC_POLL_STRATEGY=poll: gRPC's epoll set outlasts its shutdown, and the two processes
// would take each other's events. Without it a fork costs nothing, and the child's calls are
// refused.
#pragma once

#include <absl/status/status.h>

namespace quantd::client {

class Forkable {
 public:
  virtual bool connected() const = 0;
  // Lets go of all of gRPC. No call is under way.
  virtual void Disconnect() = 0;
  // In the child: forgets what must stay the parent's alone.
  virtual void LeaveToParent() = 0;

 protected:
  ~Forkable() = default;
};

void CloseBeforeForks(Forkable& forkable);
void Forget(Forkable& forkable);

// Lives for as long as one of the client's calls does.
class InCall {
 public:
  InCall();
  ~InCall();
  InCall(const InCall&) = delete;
  InCall& operator=(const InCall&) = delete;

  // Fails in a child whose parent was still connected at the fork.
  absl::Status status() const;
};

}  // namespace quantd::client
