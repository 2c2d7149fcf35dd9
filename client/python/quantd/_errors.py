"""The exceptions, and what gRPC's become."""

from typing import Any

import grpc

# gRPC reports some broken connections as CANCELLED or UNKNOWN. DEADLINE_EXCEEDED before the call's
# own deadline is a server's word that this process has stalled, as a suspended one does.
_RETRYABLE = {"UNAVAILABLE", "RESOURCE_EXHAUSTED", "CANCELLED", "UNKNOWN", "DEADLINE_EXCEEDED"}


class QuantdError(Exception):
    """A call failed. `code` is the name of its gRPC status."""

    def __init__(self, message: str, code: str = "UNKNOWN", retryable: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.retryable = retryable


class InvalidArgumentError(QuantdError, ValueError):
    """A description or a value is wrong. The message names it."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "INVALID_ARGUMENT")


class QuantdWarning(UserWarning):
    """A result is sound, but may be worse than it could be."""


def timed_out() -> QuantdError:
    return QuantdError("the call's timeout has passed", "DEADLINE_EXCEEDED")


def from_status(code: str, message: str, retryable: bool) -> QuantdError:
    if code == "INVALID_ARGUMENT":
        return InvalidArgumentError(message)
    return QuantdError(message, code, retryable)


def _trailers(error: grpc.RpcError) -> dict[str, Any]:
    trailers: Any = error.trailing_metadata() or ()
    return dict(trailers)


def found_no_server(error: grpc.RpcError) -> bool:
    return error.code() == grpc.StatusCode.UNAVAILABLE and "x-request-id" not in _trailers(error)


def from_grpc(error: grpc.RpcError, address: str) -> QuantdError:
    code, message = error.code().name, error.details() or ""
    if code == "UNAVAILABLE":
        message = f"server {address}: {message}"
    elif code == "UNIMPLEMENTED" and not message:
        message = "the server is too old for blocks and their layers"
    permanent = _trailers(error).get("grpc-retry-pushback-ms") == "-1"
    return from_status(code, message, code in _RETRYABLE and not permanent)
