"""Channels, in generations of which only the latest takes new calls."""

import threading
import time
from dataclasses import dataclass, field

import grpc

from quantd._call import Attempt
from quantd._credentials import Credentials
from quantd._errors import QuantdError
from quantd._target import Target

_BALANCED = '{"loadBalancingConfig": [{"round_robin": {}}]%s}'
_HEALTH_CHECKED = ', "healthCheckConfig": {"serviceName": "quantd.v1.Quantizer"}'
# The C++ client's settings.
OPTIONS = (
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.http2.max_frame_size", (1 << 24) - 1),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.ping_timeout_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
)


@dataclass(eq=False)
class Line:
    """A channel with connections of its own. It is closed once it is retired and unused."""

    channel: grpc.Channel
    generation: int
    opened: float = field(default_factory=time.monotonic)
    attempts: set[Attempt] = field(default_factory=set)
    closed: bool = False


class Channels:
    """Numbered lines, opened on first use. Thread-safe."""

    def __init__(self, target: Target, credentials: Credentials) -> None:
        self.target, self.credentials = target, credentials
        self.generation = 0
        self._current: dict[tuple[int, bool], Line] = {}
        self._retired: set[Line] = set()
        self._lock = threading.Lock()

    def open(self, check_health: bool) -> grpc.Channel:
        config = _BALANCED % (_HEALTH_CHECKED if check_health else "")
        options = [*OPTIONS, ("grpc.service_config", config)]
        options.append(("grpc.enable_http_proxy", int(not self.target.direct)))
        if (tls := self.credentials.tls) is None:
            return grpc.insecure_channel(self.target.uri, options)
        if name := tls.server_name or self.target.host:
            options.append(("grpc.ssl_target_name_override", name))
        return grpc.secure_channel(self.target.uri, self.credentials.for_channel(), options)

    def line(self, number: int, check_health: bool) -> Line:
        with self._lock:
            if (line := self._current.get((number, check_health))) is None:
                line = Line(self.open(check_health), self.generation)
                self._current[number, check_health] = line
            return line

    def retire(self, line: Line) -> None:
        with self._lock:
            self._current = {key: one for key, one in self._current.items() if one is not line}
            self._retired.add(line)

    def renew(self) -> int:
        """Retires every line, and returns the generation that has ended."""
        with self._lock:
            self._retired.update(self._current.values())
            self._current = {}
            self.generation += 1
            return self.generation - 1

    def close_retired(self, even_in_use: bool = False) -> None:
        with self._lock:
            done = {line for line in self._retired if even_in_use or not line.attempts}
            self._retired -= done
            for line in done:
                line.closed = True
        for line in done:
            line.channel.close()

    def enter(self, line: Line, attempt: Attempt) -> None:
        """Keeps the line open until the attempt leaves its set."""
        with self._lock:
            if line.closed:
                raise QuantdError("the connection was closed", "UNAVAILABLE", retryable=True)
            line.attempts.add(attempt)
