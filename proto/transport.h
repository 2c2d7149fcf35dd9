// The HTTP/2 settings of both ends.
#pragma once

#include <grpc/grpc.h>

#include <array>
#include <utility>

namespace quantd::wire {

inline constexpr std::array<std::pair<const char*, int>, 5> kTransportArguments = {{
    // A fixed window. Left to probe, gRPC lets a fast sender park hundreds of megabytes at a slow
    // receiver, outside any limit of ours.
    {GRPC_ARG_HTTP2_BDP_PROBE, 0},
    {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 8 << 20},
    // HTTP/2's limit. Large frames arrive as few, large slices.
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (1 << 24) - 1},
    // Pings find a peer that has vanished, which would otherwise hold a call for hours.
    {GRPC_ARG_KEEPALIVE_TIME_MS, 30'000},
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
}};

}  // namespace quantd::wire
