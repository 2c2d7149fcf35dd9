// How both ends use gRPC.
#pragma once

#include <absl/status/status.h>
#include <absl/time/time.h>
#include <grpc/grpc.h>
#include <grpcpp/support/status.h>

#include <algorithm>
#include <array>
#include <string>
#include <utility>

namespace quantd::wire {

inline constexpr std::array<std::pair<const char*, int>, 7> kTransportArguments = {{
    // A fixed window. Left to probe, gRPC lets a fast sender park hundreds of megabytes at a slow
    // receiver, outside any limit of ours.
    {GRPC_ARG_HTTP2_BDP_PROBE, 0},
    {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 8 << 20},
    // HTTP/2's limit. Large frames arrive as few, large slices.
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (1 << 24) - 1},
    // Pings find a peer that has vanished, which would otherwise hold a call for hours.
    {GRPC_ARG_KEEPALIVE_TIME_MS, 30'000},
    // But on a slow link a ping queues behind megabytes. Other clocks find a frozen peer sooner.
    {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 120'000},
    {"grpc.http2.ping_timeout_ms", 120'000},
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
}};

// gRPC's own trailer for retries. A value of -1 says that another try would fail too.
inline constexpr const char* kPushbackHeader = "grpc-retry-pushback-ms";

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

inline gpr_timespec TimeIn(absl::Duration time) {
  if (time > absl::Hours(24 * 365)) return gpr_inf_future(GPR_CLOCK_MONOTONIC);
  const int64_t nanoseconds = absl::ToInt64Nanoseconds(std::max(time, absl::ZeroDuration()));
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_nanos(nanoseconds, GPR_TIMESPAN));
}

}  // namespace quantd::wire
