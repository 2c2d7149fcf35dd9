"""The exceptions, and what gRPC's become."""

from typing import Any

import grpc

# gRPC reports some broken connections as CANCELLED or UNKNOWN.
_RETRYABLE = {"UNAVAILABLE", "RESOURCE_EXHAUSTED", "CANCELLED", "UNKNOWN"}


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


def from_grpc(error: grpc.RpcError, address: str) -> QuantdError:
    code, message = error.code().name, error.details() or ""
    if code == "INVALID_ARGUMENT":
        return InvalidArgumentError(message)
    if code == "UNAVAILABLE":
        message = f"server {address}: {message}"
    trailers: Any = error.trailing_metadata() or ()
    permanent = dict(trailers).get("grpc-retry-pushback-ms") == "-1"
    return QuantdError(message, code, code in _RETRYABLE and not permanent)
