"""Certificates and tokens, read again as their files change."""

import contextlib
import os
import re
import ssl
import time
from dataclasses import dataclass
from pathlib import Path

import grpc

from quantd._errors import InvalidArgumentError

PathLike = str | os.PathLike[str]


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
        if token := re.sub(r"(^|\s)#.*", "", line).strip():
            return token
    raise InvalidArgumentError(f"'{path}' holds no token")


class Credentials:
    """What was last read and found sound. Not thread-safe."""

    def __init__(self, tls: Tls | None, token: str | None, token_file: PathLike | None) -> None:
        if token is not None and token_file is not None:
            raise InvalidArgumentError("a token and a token file are both given")
        self.tls, self._token, self._token_file = tls, token, token_file
        self._pem: tuple[bytes | None, ...] = ()
        self._read_at = time.monotonic()
        self._load_token()
        self._load_tls()

    def reload(self) -> bool:
        """Returns whether the certificates have changed."""
        if time.monotonic() - self._read_at < 1:
            return False
        self._read_at, earlier = time.monotonic(), self._pem
        for load in (self._load_token, self._load_tls):
            # A file that is being replaced must not fail a call.
            with contextlib.suppress(InvalidArgumentError):
                load()
        return self._pem != earlier

    def for_channel(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(*self._pem)

    def _load_token(self) -> None:
        token = self._token if self._token_file is None else _read_token(self._token_file)
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise InvalidArgumentError("a token is printable ASCII, without spaces")
        self.headers = [] if token is None else [("authorization", f"Bearer {token}")]

    def _load_tls(self) -> None:
        if self.tls is None or (pem := _read_tls(self.tls)) == self._pem:
            return
        _check_tls(self.tls)
        # The check has read the files for itself.
        if _read_tls(self.tls) != pem:
            raise InvalidArgumentError("the TLS files changed while they were being read")
        self._pem = pem
