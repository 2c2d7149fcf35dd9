"""One of the client's calls, and its attempts."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from quantd._errors import InvalidArgumentError, QuantdError, timed_out


class Attempt:
    """One RPC of a call. Any thread may cancel it."""

    def __init__(self, generation: int) -> None:
        self.generation = generation
        self.heard = time.monotonic()
        self.cancelled = False
        self._rpc: Any = None

    def follow(self, rpc: Any) -> Any:
        self._rpc = rpc
        if self.cancelled:
            rpc.cancel()
        return rpc

    def cancel(self) -> None:
        self.cancelled = True
        if self._rpc is not None:
            self._rpc.cancel()

    def hearing(self, messages: Iterator[bytes]) -> Iterator[bytes]:
        """The same messages, with a note of when the last went or came."""
        for message in messages:
            self.heard = time.monotonic()
            yield message


class Scope:
    """Lets another thread abort the call that is made within it. Timeouts count from its making."""

    def __init__(self) -> None:
        self.start = time.monotonic()
        self.aborted = False
        self.calls: list[Call] = []

    def abort(self) -> None:
        self.aborted = True
        for call in self.calls:
            call.abort()


SCOPE: ContextVar[Scope | None] = ContextVar("quantd", default=None)


class Call:
    """What one of the client's calls gives to all of its attempts. Its arrays may be on `gpu`."""

    def __init__(
        self, timeout: float | None, metadata: Mapping[str, str] | None, gpu: Any = None
    ) -> None:
        scope = SCOPE.get()
        start = time.monotonic() if scope is None else scope.start
        self.deadline = start + (math.inf if timeout is None else timeout)
        self.headers = list(metadata.items()) if metadata else []
        self.gpu = gpu
        # Each has a method `cancel`.
        self.attempts: set[Any] = set()
        # From the server, for the caller.
        self.warnings: list[str] = []
        self.aborted = False
        self.in_scope = scope is not None
        if scope is not None:
            scope.calls.append(self)
            if scope.aborted:
                self.abort()
        for name, value in self.headers:
            if not re.fullmatch(r"[a-z0-9_.-]+", name):
                raise InvalidArgumentError(f"the header name '{name}' must be of a-z, 0-9 and -_.")
            if not re.fullmatch(r"[ -~]*", value):
                raise InvalidArgumentError(
                    f"the value of the header '{name}' is not printable ASCII"
                )

    def left(self) -> float | None:
        """Raises if there is none, or if the call has been aborted."""
        if self.aborted:
            raise QuantdError("the call was cancelled", "CANCELLED")
        seconds = self.deadline - time.monotonic()
        if seconds <= 0:
            raise timed_out()
        return None if seconds > 1e8 else seconds

    def abort(self) -> None:
        """Ends the attempts that other threads are making."""
        self.aborted = True
        for attempt in self.attempts.copy():
            attempt.cancel()
