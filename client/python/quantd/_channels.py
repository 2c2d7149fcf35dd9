"""Addresses, credentials and the channels that they give."""

import contextlib
import os
import re
import socket
import ssl
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import grpc

from quantd._errors import InvalidArgumentError, QuantdError

PathLike = str | os.PathLike[str]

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
    ("grpc.http2.max_pings_without_data", 0),
)


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files, which are read again as they change.

    Without `ca_file`, gRPC's own authorities are trusted. `server_name` is the name in the server's
    certificate; by default the address's first host.
    """

    ca_file: PathLike | None = None
    cert_file: PathLike | None = None
    key_file: PathLike | None = None
    server_name: str | None = None


def _read(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise InvalidArgumentError(f"cannot read '{path}': {error.strerror}") from None


def _read_tls(tls: Tls) -> tuple[bytes | None, ...]:
    paths = (tls.ca_file, tls.key_file, tls.cert_file)
    return tuple(None if path is None else _read(path) for path in paths)


def _check_tls(tls: Tls) -> None:
    """gRPC would take any files, and then fail each handshake without saying why."""
    if (tls.cert_file is None) != (tls.key_file is None):
        raise InvalidArgumentError("a TLS certificate and its key must be given together")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    what = f"'{tls.ca_file}' holds no certificate"
    try:
        if tls.ca_file is not None:
            context.load_verify_locations(tls.ca_file)
        what = f"'{tls.cert_file}' and '{tls.key_file}' are not a certificate and its key"
        if tls.cert_file is not None:
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError:
        raise InvalidArgumentError(f"{what} in PEM form") from None


def _read_token(path: PathLike) -> str:
    for line in _read(path).decode("latin-1").split("\n"):
        if line.strip() and not line.lstrip().startswith("#"):
            return line.strip()
    raise InvalidArgumentError(f"'{path}' holds no token")


def _target(address: str) -> tuple[str, str | None]:
    """gRPC's URI, and a list's first host: gRPC takes a list only of numeric addresses."""
    address = address.strip()
    if re.match(r"(dns|ipv4|ipv6|unix|unix-abstract|xds):", address):
        return address, None
    servers = []
    for one in map(str.strip, address.split(",")):
        match = re.fullmatch(r"\[?([^/]+?)\]?:([0-9]+)", one)
        if match is None or not 0 < int(match[2]) < 65536:
            raise InvalidArgumentError(f"the server address '{one}' is not HOST:PORT")
        servers.append((match[1], match[2]))
    if len(servers) == 1:
        return f"dns:///{address}", None
    forms = ((socket.AF_INET, "ipv4:", "{}:{}"), (socket.AF_INET6, "ipv6:", "[{}]:{}"))
    for family, scheme, form in forms:
        numeric = []
        try:
            for host, port in servers:
                found = socket.getaddrinfo(host, None, family, flags=socket.AI_V4MAPPED)
                numeric.append(form.format(found[0][4][0], port))
        except OSError:
            continue
        return scheme + ",".join(numeric), servers[0][0]
    raise QuantdError(f"cannot resolve the host '{host}'", "UNAVAILABLE")


class Channels:
    """Numbered channels, each with connections of its own, opened on first use. Thread-safe."""

    def __init__(
        self, address: str, tls: Tls | None, token: str | None, token_file: PathLike | None
    ) -> None:
        if token is not None and token_file is not None:
            raise InvalidArgumentError("a token and a token file are both given")
        self._uri, self._host = _target(address)
        self._tls, self._token, self._token_file = tls, token, token_file
        self._pem: tuple[bytes | None, ...] = ()
        self._open: dict[tuple[int, bool], grpc.Channel] = {}
        self._lock = threading.Lock()
        self._reload()

    def _reload(self) -> None:
        self._read_at = time.monotonic()
        token = self._token if self._token_file is None else _read_token(self._token_file)
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise InvalidArgumentError("a token is printable ASCII, without spaces")
        self.headers = [] if token is None else [("authorization", f"Bearer {token}")]
        if self._tls is not None and (pem := _read_tls(self._tls)) != self._pem:
            _check_tls(self._tls)
            # Calls under way keep the channels that they have.
            self._pem, self._open = pem, {}

    def get(self, number: int, check_health: bool) -> grpc.Channel:
        with self._lock:
            if time.monotonic() - self._read_at >= 1:
                # A file that is being replaced must not fail a call.
                with contextlib.suppress(InvalidArgumentError):
                    self._reload()
            if (number, check_health) not in self._open:
                self._open[number, check_health] = self._connect(check_health)
            return self._open[number, check_health]

    def _connect(self, check_health: bool) -> grpc.Channel:
        config = _BALANCED % (_HEALTH_CHECKED if check_health else "")
        options = [*OPTIONS, ("grpc.service_config", config)]
        if self._tls is None:
            return grpc.insecure_channel(self._uri, options)
        if name := self._tls.server_name or self._host:
            options.append(("grpc.ssl_target_name_override", name))
        return grpc.secure_channel(self._uri, grpc.ssl_channel_credentials(*self._pem), options)

    def close(self) -> None:
        with self._lock:
            channels, self._open = self._open, {}
        for channel in channels.values():
            channel.close()
