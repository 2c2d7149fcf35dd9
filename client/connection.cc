#include "client/connection.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/time/clock.h>
#include <grpcpp/alarm.h>

#include <algorithm>
#include <random>
#include <thread>

#include "common/credentials.h"
#include "common/status.h"
#include "proto/transport.h"

namespace quantd::client {
namespace {

// A stream is tied to one replica, so it is replaced now and then to give new ones their share.
constexpr absl::Duration kStreamLife = absl::Seconds(10);

bool Retryable(const absl::Status& status) {
  // gRPC reports some broken connections as CANCELLED or UNKNOWN. DEADLINE_EXCEEDED before the
  // call's own deadline is a server's word that this process has stalled, as a suspended one does.
  return !IsPermanent(status) &&
         (absl::IsUnavailable(status) || absl::IsResourceExhausted(status) ||
          absl::IsCancelled(status) || absl::IsUnknown(status) || absl::IsDeadlineExceeded(status));
}

// Waits on a completion queue, since gRPC reconnects only while some thread does.
void Pause(absl::Duration time, const std::stop_token& stop) {
  grpc::CompletionQueue queue;
  grpc::Alarm alarm(&queue, wire::TimeIn(time), nullptr);
  const std::stop_callback on_stop(stop, [&] { alarm.Cancel(); });
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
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

absl::StatusOr<std::shared_ptr<Connection>> Connection::Create(ClientOptions options) {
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
  std::shared_ptr<Connection> connection(new Connection(std::move(options), std::move(dialer)),
                                         destroy);
  CloseBeforeForks(*connection);
  QUANTD_RETURN_IF_ERROR(connection->HeadersFor({}).status());
  return connection;
}

Connection::Connection(ClientOptions options, std::unique_ptr<Dialer> dialer)
    : options_(std::move(options)),
      dialer_(std::move(dialer)),
      watch_(*dialer_),
      bulk_(*dialer_, options_.connections),
      express_(*dialer_, options_.connections),
      staging_(socket_path().empty() ? 0 : options_.staging_bytes),
      token_(options_.token) {}

void Connection::Disconnect() {
  watch_.Stop();
  {
    const Lock lock(mutex_);
    idle_.clear();
  }
  bulk_.Close();
  express_.Close();
  connected_ = false;
}

absl::StatusOr<std::string> Connection::Token() {
  const Lock lock(mutex_);
  if (!options_.token_file.empty() && absl::Now() - token_read_ >= absl::Seconds(1)) {
    const absl::StatusOr<TokenFile> file = ReadTokens(options_.token_file);
    const absl::Status read = file.ok() ? file->fault : file.status();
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
    status = attempt();
    if (status.ok() || !Retryable(status) || call.stop.stop_requested()) break;
    give_up = std::min(give_up, absl::Now() + options_.retry_timeout);
    // At random, so that the clients of a failed server do not all come back together.
    std::random_device random;
    const absl::Duration wait = pause * std::uniform_real_distribution(0.5, 1.0)(random);
    if (absl::Now() + wait >= give_up) break;
    Pause(wait, call.stop);
    if (call.stop.stop_requested()) return absl::CancelledError("the call was cancelled");
  }
  // gRPC does not always say whom it could not reach.
  if (absl::IsUnavailable(status) && !IsPermanent(status)) {
    status = Annotate(status, "server " + options_.address);
  }
  status.ErasePayload(kPermanentMark);
  return status;
}

absl::Status Connection::Unary(const CallOptions& call, const UnaryCall& invoke) {
  return Retry(call, [&]() -> absl::Status {
    QUANTD_ASSIGN_OR_RETURN(const Headers headers, HeadersFor(call));
    const Channels::Lease channel = bulk_.Take();
    grpc::ClientContext context;
    Prepare(context, headers, call.deadline);
    const std::stop_callback on_stop(call.stop, [&] { context.TryCancel(); });
    const Watch::Attempt attempt(watch_, channel->generation, [&] { context.TryCancel(); });
    return attempt.Explain(FromGrpc(invoke(channel->channel, context), context));
  });
}

absl::StatusOr<Outcome> Connection::Run(Segment& segment, Payload& payload,
                                        const CallOptions& call) {
  Outcome outcome;
  int attempts = 0;
  const auto attempt = [&]() -> absl::Status {
    ++attempts;
    QUANTD_RETURN_IF_ERROR(FindShared(segment, payload, call));
    QUANTD_ASSIGN_OR_RETURN(const Headers headers, HeadersFor(call));
    Exchange exchange(watch_, bulk_.Take(), wire::RpcFor(segment.request), headers, call.deadline);
    QUANTD_ASSIGN_OR_RETURN(outcome, exchange.Run(segment, payload, call, true));
    return absl::OkStatus();
  };
  QUANTD_RETURN_IF_ERROR(Retry(call, attempt));
  outcome.retried = attempts > 1;
  return outcome;
}

absl::StatusOr<Outcome> Connection::RunStaged(Segment& segment, Payload& payload,
                                              const CallOptions& call) {
  const auto share = [&]() -> absl::StatusOr<std::shared_ptr<Region>> {
    QUANTD_ASSIGN_OR_RETURN(std::shared_ptr<Region> region, Region::Create(Staging::kRegionBytes));
    QUANTD_RETURN_IF_ERROR(Offer(region, call));
    return region;
  };
  return staging_.Run(segment, payload, call, share,
                      [&](Segment& sent, Payload& its) { return Run(sent, its, call); });
}

std::unique_ptr<Exchange> Connection::TakeIdle() {
  // Declared first, so that they are closed outside the lock.
  std::vector<std::unique_ptr<Exchange>> spent;
  const Lock lock(mutex_);
  if (!idle_.empty() && idle_.front()->age() >= kStreamLife) {
    spent.push_back(std::move(idle_.front()));
    idle_.pop_front();
  }
  for (; !idle_.empty() && idle_.back()->generation() != dialer_->generation(); idle_.pop_back()) {
    spent.push_back(std::move(idle_.back()));
  }
  for (const auto& stream : spent) {
    // Its server may be frozen, so it gets no farewell.
    if (stream->generation() != dialer_->generation()) stream->Cancel();
  }
  if (idle_.empty()) return nullptr;
  std::unique_ptr<Exchange> newest = std::move(idle_.back());
  idle_.pop_back();
  if (newest->age() < kStreamLife) return newest;
  spent.push_back(std::move(newest));
  return nullptr;
}

absl::Status Connection::WithMatmulStream(const CallOptions& call, bool bulk,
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
    if (auto idle = kept ? TakeIdle() : nullptr) {
      // The server may have closed it since, which is no failure of this call.
      absl::Status status = run(std::move(idle));
      if (!Retryable(status) || absl::IsDeadlineExceeded(status) || call.stop.stop_requested()) {
        return status;
      }
    }
    QUANTD_ASSIGN_OR_RETURN(const Headers headers, HeadersFor(call));
    return run(std::make_unique<Exchange>(watch_, (bulk ? bulk_ : express_).Take(), MatmulOp::kRpc,
                                          headers, absl::InfiniteFuture()));
  });
}

absl::StatusOr<std::shared_ptr<Region>> Connection::Share(int64_t bytes, const CallOptions& call) {
  if (socket_path().empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("shared memory needs a unix: address, not '", options_.address, "'"));
  }
  QUANTD_ASSIGN_OR_RETURN(std::shared_ptr<Region> region, Region::Create(bytes));
  QUANTD_RETURN_IF_ERROR(Retry(call, [&] { return Offer(region, call); }));
  return region;
}

absl::Status Connection::Offer(const std::shared_ptr<Region>& region, const CallOptions& call) {
  QUANTD_ASSIGN_OR_RETURN(const std::string token, Token());
  QUANTD_RETURN_IF_ERROR(region->Handle(socket_path(), token, call).status());
  const Lock lock(mutex_);
  std::erase_if(regions_, [](const auto& known) { return known.expired(); });
  regions_.push_back(region);
  return absl::OkStatus();
}

absl::Status Connection::FindShared(Segment& segment, Payload& payload, const CallOptions& call) {
  if (socket_path().empty()) return absl::OkStatus();
  std::vector<std::shared_ptr<Region>> regions;
  {
    const Lock lock(mutex_);
    for (const auto& known : regions_) {
      if (auto region = known.lock()) regions.push_back(std::move(region));
    }
  }
  segment.request.shared.clear();
  const auto find = [&](const Stretch& stretch, bool input) -> absl::Status {
    const auto address = reinterpret_cast<uintptr_t>(payload.Locate(stretch, input));
    for (const auto& region : regions) {
      const size_t size = region->bytes().size();
      const uintptr_t offset = address - reinterpret_cast<uintptr_t>(region->bytes().data());
      if (offset >= size || static_cast<size_t>(stretch.bytes) > size - offset) continue;
      QUANTD_ASSIGN_OR_RETURN(const std::string token, Token());
      QUANTD_ASSIGN_OR_RETURN(std::string handle, region->Handle(socket_path(), token, call));
      segment.request.shared.push_back({stretch.part->name, std::move(handle), offset});
    }
    return absl::OkStatus();
  };
  if (regions.empty()) return absl::OkStatus();
  for (const Stretch& input : segment.inputs) QUANTD_RETURN_IF_ERROR(find(input, true));
  for (const Stretch& output : segment.outputs) QUANTD_RETURN_IF_ERROR(find(output, false));
  return absl::OkStatus();
}

}  // namespace quantd::client
