#include "server/rpc/admission.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <atomic>
#include <random>

#include "server/rpc/log.h"
#include "server/rpc/wait.h"

namespace quantd::server {
namespace {

constexpr size_t kLongestId = 128;

absl::string_view Header(const grpc::ServerContext& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

absl::string_view BearerToken(const grpc::ServerContext& context) {
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view value = Header(context, "authorization");
  if (!absl::StartsWithIgnoreCase(value, kScheme)) return {};
  return absl::StripAsciiWhitespace(value.substr(kScheme.size()));
}

// The caller's own if it can go back in a header.
std::string RequestId(const grpc::ServerContext& context) {
  const absl::string_view given = Header(context, "x-request-id").substr(0, kLongestId);
  if (!given.empty() && std::all_of(given.begin(), given.end(), absl::ascii_isprint)) {
    return std::string(given);
  }
  static std::atomic<uint64_t> next = uint64_t{std::random_device()()} << 32;
  return absl::StrCat(absl::Hex(next++, absl::kZeroPad16));
}

Level LevelFor(absl::StatusCode code) {
  if (code == absl::StatusCode::kInternal) return Level::kError;
  // Text is for a terminal, which a line for each success would flood.
  return code != absl::StatusCode::kOk || LogIsJson() ? Level::kInfo : Level::kDebug;
}

}  // namespace

Admission::Ticket Admission::Enter(const std::string& rpc, grpc::ServerContext& context,
                                   std::shared_ptr<Waker> waker) {
  metrics_.CallStarted(rpc);
  Ticket ticket{rpc, RequestId(context),
                std::string(Header(context, "traceparent").substr(0, kLongestId)), context.peer()};
  context.AddTrailingMetadata("x-request-id", ticket.request_id);
  ticket.seat->waker = std::move(waker);
  const absl::StatusOr<Tokens::Pass> pass = tokens_.Check(BearerToken(context));
  ticket.verdict = pass.status();
  if (pass.ok()) {
    ticket.pass = *pass;
    ticket.link = door_.Use(ticket.peer);
  }
  const Lock lock(mutex_);
  ++present_;
  if (pass.ok() && std::ssize(seats_) >= max_calls_ && !Displace()) {
    ticket.verdict = absl::ResourceExhaustedError(
        absl::StrCat("the server has ", seats_.size(), " calls open (--max_calls)"));
  }
  if (ticket.verdict.ok()) seats_.insert(ticket.seat);
  return ticket;
}

bool Admission::Displace() {
  const auto spare_from = [](const auto& seat) { return seat->spare_from.load(); };
  const auto longest = std::ranges::min_element(seats_, {}, spare_from);
  if (spare_from(*longest) > Clock::now()) return false;
  (*longest)->displaced = true;
  (*longest)->waker->Wake();
  seats_.erase(longest);
  ++displaced_;
  return true;
}

void Admission::Leave(const Ticket& ticket, const absl::Status& status, absl::StatusCode seen,
                      int64_t operations) {
  LogFields fields = {{"rpc", ticket.rpc},
                      {"status", absl::StatusCodeToString(seen)},
                      {"request_id", ticket.request_id},
                      {"peer", ticket.peer},
                      {"seconds", SecondsSince(ticket.start)},
                      {"operations", operations}};
  if (!ticket.traceparent.empty()) fields.emplace_back("traceparent", ticket.traceparent);
  if (!status.ok()) fields.emplace_back("error", std::string(status.message()));
  Log(LevelFor(seen), "call ended", fields);
  const Lock lock(mutex_);
  metrics_.CallEnded(ticket.rpc, seen);
  seats_.erase(ticket.seat);
  if (--present_ == 0) empty_.notify_all();
}

void Admission::WakeAll() {
  const Lock lock(mutex_);
  for (const auto& seat : seats_) {
    if (seat->waker != nullptr) seat->waker->Wake();
  }
}

void Admission::WaitUntilEmpty(Clock::time_point until) {
  Lock lock(mutex_);
  while (present_ > 0 && Clock::now() < until) WaitUntil(empty_, lock, until);
}

}  // namespace quantd::server
