#include "client/connection.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/time/clock.h>
#include <grpcpp/alarm.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <algorithm>
#include <random>
#include <thread>

#include "client/wanted.h"
#include "common/credentials.h"
#include "common/status.h"
#include "proto/transport.h"

namespace quantd::client {
namespace {

// A stream is tied to one replica, so it is replaced now and then to give new ones their share.
constexpr absl::Duration kStreamLife = absl::Seconds(10);

// Marks an attempt that failed only for the way in which it named device memory. The next one comes
// at once, and does not count as a retry.
constexpr const char* kAgainMark = "quantd/again";

absl::Status Again(absl::Status status) {
  status.SetPayload(kAgainMark, absl::Cord());
  return status;
}

// Waits for the queue's one event.
void AwaitEvent(grpc::CompletionQueue& queue, const CallOptions& call) {
  void* tag = nullptr;
  bool ok = false;
  while (queue.AsyncNext(&tag, &ok, wire::TimeIn(absl::Milliseconds(100))) ==
         grpc::CompletionQueue::TIMEOUT) {
    if (call.tick) call.tick();
  }
}

// Waits on a completion queue, since gRPC reconnects only while some thread does.
void Pause(absl::Duration time, const CallOptions& call) {
  grpc::CompletionQueue queue;
  grpc::Alarm alarm(&queue, wire::TimeIn(time), nullptr);
  const std::stop_callback on_stop(call.stop, [&] { alarm.Cancel(); });
  AwaitEvent(queue, call);
}

// gRPC aborts the process for a header that HTTP/2 does not allow.
absl::Status CheckHeader(const std::string& name, const std::string& value) {
  const auto in_name = [](char c) {
    return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-' || c == '_' || c == '.';
  };
  if (name.empty() || !std::ranges::all_of(name, in_name)) {
    return Invalid("the header name ", Quoted(name), " must be of a-z, 0-9, '-', '_' and '.'");
  }
  if (absl::EndsWith(name, "-bin") || std::ranges::all_of(value, absl::ascii_isprint)) {
    return absl::OkStatus();
  }
  return Invalid("the value of the header '", name, "' is not printable ASCII");
}

}  // namespace

bool Retryable(const absl::Status& status) {
  // gRPC reports some broken connections as CANCELLED or UNKNOWN. DEADLINE_EXCEEDED before the
  // call's own deadline is a server's word that this process has stalled, as a suspended one does.
  return !IsPermanent(status) &&
         (absl::IsUnavailable(status) || absl::IsResourceExhausted(status) ||
          absl::IsCancelled(status) || absl::IsUnknown(status) || absl::IsDeadlineExceeded(status));
}

absl::StatusOr<std::shared_ptr<Connection>> Connection::Create(ClientOptions options, bool marks) {
  if (options.connections < 0 || options.connections > 256) {
    return Invalid("connections is ", options.connections, "; it must be from 0 to 256");
  }
  if (options.connections == 0) {
    options.connections =
        std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 4, 2, 4);
  }
  if (!options.token.empty() && !options.token_file.empty()) {
    return Invalid("a token and a token file are both given");
  }
  QUANTD_ASSIGN_OR_RETURN(Target target, TargetFor(options.address));
  QUANTD_ASSIGN_OR_RETURN(auto dialer, Dialer::Create(std::move(target), options.tls));
  const auto destroy = [](Connection* unused) {
    const InCall in_call;
    Forget(*unused);
    // Otherwise its threads are in another process.
    if (in_call.status().ok()) delete unused;
  };
  std::shared_ptr<Connection> connection(
      new Connection(std::move(options), std::move(dialer), marks), destroy);
  CloseBeforeForks(*connection);
  QUANTD_RETURN_IF_ERROR(connection->HeadersFor({}).status());
  return connection;
}

Connection::Connection(ClientOptions options, std::unique_ptr<Dialer> dialer, bool marks)
    : options_(std::move(options)),
      dialer_(std::move(dialer)),
      marks_(marks),
      watch_(*dialer_),
      bulk_(*dialer_, options_.connections),
      express_(*dialer_, options_.connections),
      staging_(socket_path().empty() ? 0 : options_.staging_bytes),
      token_(options_.token),
      sharing_(socket_path(), [this] { return Token(); }) {}

void Connection::Disconnect() {
  watch_.Stop();
  {
    const Lock lock(mutex_);
    idle_.clear();
  }
  sharing_.TakeBackDeviceMemory();
  bulk_.Close();
  express_.Close();
  connected_ = false;
}

absl::StatusOr<std::string> Connection::Token() {
  const Lock lock(mutex_);
  if (!options_.token_file.empty() && absl::Now() - token_read_ >= absl::Seconds(1)) {
    const absl::StatusOr<TokenFile> file = ReadTokens(options_.token_file);
    absl::Status read = file.ok() ? file->fault : file.status();
    // A file that is being replaced must not fail a call.
    if (!read.ok() && token_.empty()) return read;
    if (file.ok() && !file->tokens.empty()) token_ = file->tokens.front();
    token_read_ = absl::Now();
  }
  return token_;
}

absl::StatusOr<Headers> Connection::HeadersFor(const CallOptions& call) {
  QUANTD_ASSIGN_OR_RETURN(const std::string token, Token());
  Headers headers = call.metadata;
  if (!token.empty()) headers["authorization"] = "Bearer " + token;
  for (const auto& [name, value] : headers) QUANTD_RETURN_IF_ERROR(CheckHeader(name, value));
  return headers;
}

absl::Status Connection::Retry(const CallOptions& call,
                               const std::function<absl::Status()>& attempt) {
  if (call.stop.stop_requested()) return absl::CancelledError("the call was cancelled");
  connected_ = true;
  absl::Time give_up = call.deadline;
  absl::Status status;
  for (absl::Duration pause = absl::Milliseconds(10);;
       pause = std::min(2 * pause, absl::Seconds(1))) {
    watch_.Begin();
    do {
      status = attempt();
    } while (status.ErasePayload(kAgainMark) && CheckWanted(call).ok());
    if (status.ok() || !Retryable(status) || call.stop.stop_requested()) break;
    give_up = std::min(give_up, absl::Now() + options_.retry_timeout);
    // At random, so that the clients of a failed server do not all come back together.
    std::random_device random;
    const absl::Duration wait = pause * std::uniform_real_distribution(0.5, 1.0)(random);
    if (absl::Now() + wait >= give_up) break;
    Pause(wait, call);
    if (call.stop.stop_requested()) return absl::CancelledError("the call was cancelled");
  }
  // gRPC does not always say whom it could not reach.
  if (absl::IsUnavailable(status) && !IsPermanent(status)) {
    status = Annotate(status, "server " + options_.address);
  }
  if (!marks_) status.ErasePayload(kPermanentMark);
  return status;
}

absl::Status Connection::Unary(wire::Rpc rpc, const google::protobuf::Message& request,
                               google::protobuf::Message& reply, const CallOptions& call) {
  return Retry(call, [&]() -> absl::Status {
    QUANTD_ASSIGN_OR_RETURN(const Headers headers, HeadersFor(call));
    const Channels::Lease channel = bulk_.Take();
    grpc::ClientContext context;
    Prepare(context, headers, call.deadline);
    const std::stop_callback on_stop(call.stop, [&] { context.TryCancel(); });
    const Watch::Attempt attempt(watch_, channel->generation, [&] { context.TryCancel(); });
    using google::protobuf::Message;
    grpc::CompletionQueue queue;
    grpc::Status status;
    const auto reader = grpc::TemplatedGenericStub<Message, Message>(channel->channel)
                            .PrepareUnaryCall(&context, MethodOf(rpc), request, &queue);
    reader->StartCall();
    reader->Finish(&reply, &status, &status);
    AwaitEvent(queue, call);
    return attempt.Explain(FromGrpc(status, context));
  });
}

absl::StatusOr<Outcome> Connection::Run(Segment& segment, Payload& payload,
                                        const CallOptions& call) {
  Outcome outcome;
  int attempts = 0;
  const auto attempt = [&]() -> absl::Status {
    ++attempts;
    QUANTD_ASSIGN_OR_RETURN(const Headers headers, HeadersFor(call));
    Exchange exchange(watch_, bulk_.Take(), wire::RpcFor(segment.request), headers, call.deadline);
    QUANTD_ASSIGN_OR_RETURN(outcome, Carry(exchange, segment, payload, call, true));
    return absl::OkStatus();
  };
  QUANTD_RETURN_IF_ERROR(Retry(call, attempt));
  outcome.retried = attempts > 1;
  return outcome;
}

absl::StatusOr<Outcome> Connection::Carry(Exchange& exchange, Segment& segment, Payload& payload,
                                          const CallOptions& call, bool last) {
  QUANTD_ASSIGN_OR_RETURN(const auto link, sharing_.Find(segment, payload, call));
  if (link == nullptr) return exchange.Run(segment, payload, call, last);
  // After any other end the server may still be writing, and the caller will reuse that memory.
  absl::Cleanup take_back = [&] { link->Close(); };
  absl::StatusOr<Outcome> outcome = exchange.Run(segment, payload, call, last);
  const absl::Status& status = outcome.status();
  if (status.ok() || absl::IsInvalidArgument(status)) std::move(take_back).Cancel();
  // Another call has taken the memory back.
  if (absl::IsNotFound(status) && !link->open()) return Again(status);
  // The parts are on the wrong GPU, or the server lacks the room to hold the others whole.
  if (absl::IsFailedPrecondition(status) ||
      (absl::IsResourceExhausted(status) && IsPermanent(status))) {
    payload.ShareNoGpu();
    return Again(status);
  }
  return outcome;
}

absl::StatusOr<Outcome> Connection::RunStaged(Segment& segment, Payload& payload,
                                              const CallOptions& call) {
  const auto share = [&]() -> absl::StatusOr<std::shared_ptr<Region>> {
    QUANTD_ASSIGN_OR_RETURN(std::shared_ptr<Region> region, Region::Create(Staging::kRegionBytes));
    QUANTD_RETURN_IF_ERROR(sharing_.Offer(region, call));
    return region;
  };
  return staging_.Run(segment, payload, call, share,
                      [&](Segment& sent, Payload& its) { return Run(sent, its, call); });
}

std::unique_ptr<Exchange> Connection::TakeIdle(wire::Rpc rpc) {
  // Declared first, so that they are closed outside the lock.
  std::vector<std::unique_ptr<Exchange>> spent;
  const Lock lock(mutex_);
  if (!idle_.empty() && idle_.front()->age() >= kStreamLife) {
    spent.push_back(std::move(idle_.front()));
    idle_.pop_front();
  }
  // The newest, whose thread on the server may still be awake.
  std::unique_ptr<Exchange> newest;
  for (auto at = idle_.end(); newest == nullptr && at != idle_.begin();) {
    if ((*--at)->generation() != dialer_->generation()) {
      spent.push_back(std::move(*at));
    } else if ((*at)->Carries(rpc)) {
      newest = std::move(*at);
    }
    if (*at == nullptr) at = idle_.erase(at);
  }
  for (const auto& stream : spent) {
    // Its server may be frozen, so it gets no farewell.
    if (stream->generation() != dialer_->generation()) stream->Cancel();
  }
  if (newest == nullptr || newest->age() < kStreamLife) return newest;
  spent.push_back(std::move(newest));
  return nullptr;
}

absl::Status Connection::WithStream(wire::Rpc rpc, const CallOptions& call, bool bulk,
                                    const std::function<absl::Status(Exchange&)>& use) {
  const bool kept = !bulk && call.metadata.empty();
  const auto run = [&](std::unique_ptr<Exchange> exchange) {
    absl::Status status = use(*exchange);
    if (kept && exchange->open()) {
      const Lock lock(mutex_);
      idle_.push_back(std::move(exchange));
    }
    return status;
  };
  return Retry(call, [&]() -> absl::Status {
    if (auto idle = kept ? TakeIdle(rpc) : nullptr) {
      // The server may have closed it since, which is no failure of this call.
      absl::Status status = run(std::move(idle));
      if (!Retryable(status) || absl::IsDeadlineExceeded(status) || call.stop.stop_requested()) {
        return status;
      }
    }
    QUANTD_ASSIGN_OR_RETURN(const Headers headers, HeadersFor(call));
    return run(std::make_unique<Exchange>(watch_, (bulk ? bulk_ : express_).Take(), rpc, headers,
                                          absl::InfiniteFuture()));
  });
}

absl::Status Connection::CheckLocal() const {
  if (!socket_path().empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("shared memory needs a unix: address, not '", options_.address, "'"));
}

absl::StatusOr<std::shared_ptr<Region>> Connection::Share(int64_t bytes, const CallOptions& call) {
  QUANTD_RETURN_IF_ERROR(CheckLocal());
  QUANTD_ASSIGN_OR_RETURN(std::shared_ptr<Region> region, Region::Create(bytes));
  QUANTD_RETURN_IF_ERROR(Retry(call, [&] { return sharing_.Offer(region, call); }));
  return region;
}

absl::Status Connection::ShareDeviceMemory(const void* address, const CallOptions& call) {
  QUANTD_RETURN_IF_ERROR(CheckLocal());
  const std::optional<gpu::Allocation> allocation = gpu::Find(address);
  if (!allocation) return Invalid("the address is not in a GPU's memory");
  connected_ = true;
  return sharing_.Offer(*allocation, call);
}

}  // namespace quantd::client
