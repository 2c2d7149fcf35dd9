#pragma once

#include <absl/status/status.h>
#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/byte_buffer.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "server/engine/execution.h"

namespace quantd::server {

// One streaming call, driven by one thread. It has a completion queue of its own, so reads, writes,
// the device and cancellation all come to that thread as events, and nothing needs a lock.
//
// gRPC 1.51's callback API collapses on hosts with many cores, and its synchronous API can neither
// wait for two things at once nor pass messages unparsed.
class Stream {
 public:
  using Raw = grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  Stream();
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  // For asking gRPC for a call.
  grpc::ServerContext* context() { return &context_; }
  Raw* raw() { return &raw_; }
  grpc::CompletionQueue* queue() { return &queue_; }

  // Makes Wait return.
  const std::shared_ptr<Waker>& waker() const { return waker_; }

  // Asks for a message, unless one is on its way or the client has sent its last.
  void RequestRead();
  std::optional<grpc::ByteBuffer> TakeMessage();
  bool input_ended() const { return input_ended_; }

  bool writing() const { return writing_; }
  void Write(const grpc::ByteBuffer& message);

  // Whether the client has cancelled, gone away or run out of time.
  bool broken() const { return broken_; }

  Clock::time_point deadline() const;
  // The bytes of all the messages that have been read, or written to the end.
  int64_t progress() const { return progress_; }

  // Blocks until any of the above may have changed, or until the time given.
  // If `eager`, it polls first.
  void Wait(Clock::time_point until = Clock::time_point::max(), bool eager = false);

  // Sends the status and waits for the call's end. Returns the code that the client saw.
  // `meanwhile` is called before each wait, and says until when.
  absl::StatusCode Finish(const absl::Status& status,
                          const std::function<Clock::time_point()>& meanwhile);

 private:
  enum class Event : uint8_t { kRead = 1, kWritten, kWoken, kFinished, kEnded };
  static void* Tag(Event event);

  grpc::CompletionQueue queue_;
  grpc::ServerContext context_;
  Raw raw_{&context_};
  grpc::Alarm alarm_;
  std::atomic<bool> alarm_set_ = false;
  std::shared_ptr<Waker> waker_;

  grpc::ByteBuffer incoming_;
  int64_t progress_ = 0;
  int64_t outgoing_bytes_ = 0;
  bool reading_ = false;
  bool has_message_ = false;
  bool input_ended_ = false;
  bool writing_ = false;
  bool broken_ = false;
  bool ended_ = false;
};

}  // namespace quantd::server
