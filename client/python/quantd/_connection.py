"""Deadlines, retries, and the streams that stay open between calls."""

import itertools
import math
import random
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import grpc

from quantd._channels import Channels
from quantd._errors import InvalidArgumentError, QuantdError, from_grpc
from quantd._schema import Message, message_class
from quantd._streams import Headers, MatmulStream, Operation, Outcome, run_alone

T = TypeVar("T")

# A stream is tied to one replica, so it is replaced now and then to give new ones their share.
_STREAM_LIFE = 10.0
# Apart from the channels for bulk work, so that a small matmul never queues behind it in a socket.
_EXPRESS = -1


class Call:
    """What one of the client's calls gives to all of its attempts."""

    def __init__(self, timeout: float | None, metadata: Mapping[str, str] | None) -> None:
        self.deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self.headers = list((metadata or {}).items())
        for name, value in self.headers:
            if not re.fullmatch(r"[a-z0-9_.-]+", name):
                raise InvalidArgumentError(f"the header name '{name}' must be of a-z, 0-9 and -_.")
            if not re.fullmatch(r"[ -~]*", value):
                raise InvalidArgumentError(
                    f"the value of the header '{name}' is not printable ASCII"
                )

    def left(self) -> float | None:
        """Raises if there is none."""
        seconds = self.deadline - time.monotonic()
        if seconds <= 0:
            raise QuantdError("the call's timeout has passed", "DEADLINE_EXCEEDED")
        return None if seconds > 1e8 else seconds


class Connection:
    def __init__(self, address: str, channels: Channels, count: int, retry_timeout: float) -> None:
        self.count = count
        self._address, self._channels, self._retry_timeout = address, channels, retry_timeout
        self._lock = threading.Lock()
        self._busy = [0] * count
        self._idle: deque[MatmulStream] = deque()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        self._channels.close()

    def _retry(self, call: Call, number: int, attempt: Callable[[grpc.Channel, Headers], T]) -> T:
        give_up = call.deadline
        for tries in itertools.count():
            # A server that is about to stop still serves, and is better than none.
            channel = self._channels.get(number, check_health=tries % 2 == 0)
            try:
                return attempt(channel, call.headers + self._channels.headers)
            except grpc.RpcError as failure:
                error = from_grpc(failure, self._address)
            call.left()
            give_up = min(give_up, time.monotonic() + self._retry_timeout)
            wait = min(0.01 * 2 ** min(tries, 7), 1.0) * random.uniform(0.5, 1)
            if not error.retryable or time.monotonic() + wait >= give_up:
                break
            time.sleep(wait)
        raise error

    def _bulk(self, call: Call, attempt: Callable[[grpc.Channel, Headers], T]) -> T:
        """On the first of the least busy channels, so that a light user opens only one."""
        with self._lock:
            number = self._busy.index(min(self._busy))
            self._busy[number] += 1
        try:
            return self._retry(call, number, attempt)
        finally:
            with self._lock:
                self._busy[number] -= 1

    def unary(self, call: Call, rpc: str, **fields: Any) -> Message:
        request = message_class(f"{rpc}Request")(**fields).SerializeToString()

        def attempt(channel: grpc.Channel, headers: Headers) -> Any:
            method: Any = channel.unary_unary(f"/quantd.v1.Quantizer/{rpc}")
            return method(request, timeout=call.left(), metadata=headers)

        return message_class(f"{rpc}Response").FromString(self._bulk(call, attempt))

    def run(self, call: Call, rpc: str, operation: Operation) -> Outcome:
        return self._bulk(
            call, lambda channel, headers: run_alone(channel, rpc, operation, headers, call.left())
        )

    def _take_idle(self) -> MatmulStream | None:
        with self._lock:
            old = [one for one in self._idle if time.monotonic() - one.opened >= _STREAM_LIFE]
            for stream in old:
                self._idle.remove(stream)
            newest = self._idle.pop() if self._idle else None
        for stream in old:
            stream.close()
        return newest

    def with_matmul_stream(self, call: Call, bulk: bool, use: Callable[[MatmulStream], T]) -> T:
        kept = not bulk and not call.headers

        def run(stream: MatmulStream) -> T:
            result = use(stream)
            if kept:
                with self._lock:
                    self._idle.append(stream)
            else:
                stream.close()
            return result

        def attempt(channel: grpc.Channel, headers: Headers) -> T:
            return run(MatmulStream(channel, headers))

        if kept and (idle := self._take_idle()) is not None:
            try:
                return run(idle)
            except grpc.RpcError as failure:
                # The server may have closed it since, which is no failure of this call.
                if not (error := from_grpc(failure, self._address)).retryable:
                    raise error from None
        return self._bulk(call, attempt) if bulk else self._retry(call, _EXPRESS, attempt)
