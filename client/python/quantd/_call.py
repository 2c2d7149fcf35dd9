"""One of the client's calls, and its attempts."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from quantd._errors import InvalidArgumentError, QuantdError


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


class Call:
    """What one of the client's calls gives to all of its attempts."""

    def __init__(self, timeout: float | None, metadata: Mapping[str, str] | None) -> None:
        self.deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self.headers = list((metadata or {}).items())
        self.attempts: set[Attempt] = set()
        self.aborted = False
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
            raise QuantdError("the call's timeout has passed", "DEADLINE_EXCEEDED")
        return None if seconds > 1e8 else seconds

    def abort(self) -> None:
        """Ends the attempts that other threads are making."""
        self.aborted = True
        for attempt in self.attempts.copy():
            attempt.cancel()
