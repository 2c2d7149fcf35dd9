"""Retries, and the streams that stay open between calls."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from quantd._call import Attempt, Call
from quantd._channels import Channels, Line
from quantd._errors import QuantdError, found_no_server, from_grpc
from quantd._fork import GATE
from quantd._schema import Message, message_class
from quantd._streams import Headers, KeptStream, Operation, Outcome, run_alone
from quantd._watch import Watch

T = TypeVar("T")

# A stream is tied to one replica, so it is replaced now and then to give new ones their share.
_STREAM_LIFE = 10.0
# A new channel looks a name up at once. One that has failed to waits ever longer, up to minutes.
_FAILING_LIFE = 1.0
# Apart from the channels for bulk work, so that a small matmul never queues behind it in a socket.
_EXPRESS = -1


class Connection:
    def __init__(self, address: str, channels: Channels, count: int, retry_timeout: float) -> None:
        self.count = count
        self._address, self._channels, self._retry_timeout = address, channels, retry_timeout
        self._watch = Watch(channels)
        self._lock = threading.Lock()
        self._busy = [0] * count
        self._idle: deque[KeptStream] = deque()
        # The watch's thread may outlive this.
        GATE.closables.update((self, self._watch))

    def __del__(self) -> None:
        self._watch.stop_soon()

    def close(self) -> None:
        self._watch.close()
        with self._lock:
            idle, self._idle = self._idle, deque()
        for stream in idle:
            stream.close()
        self._channels.renew()
        self._channels.close_retired(even_in_use=True)

    def _attempt(self, call: Call, line: Line, use: Callable[[Attempt], T]) -> T:
        """Raises a QuantdError for gRPC's."""
        attempt = Attempt(line.generation)
        try:
            self._channels.enter(line, attempt)
            self._watch.attempts.add(attempt)
            call.attempts.add(attempt)
            call.left()
            return use(attempt)
        except grpc.RpcError as failure:
            call.left()
            if attempt.cancelled:
                message = f"server {self._address}: a server has stopped answering"
                raise QuantdError(message, "UNAVAILABLE", retryable=True) from None
            if found_no_server(failure) and time.monotonic() - line.opened >= _FAILING_LIFE:
                self._channels.retire(line)
            raise from_grpc(failure, self._address) from None
        except BaseException:
            attempt.cancel()
            raise
        finally:
            for attempts in (call.attempts, self._watch.attempts, line.attempts):
                attempts.discard(attempt)

    def _on_line(
        self, call: Call, number: int, tries: int, use: Callable[[Attempt, Line, Headers], T]
    ) -> T:
        # A server that is about to stop still serves, and is better than none.
        line = self._channels.line(number, check_health=tries % 2 == 0)
        headers = call.headers + self._channels.credentials.headers
        return self._attempt(call, line, lambda attempt: use(attempt, line, headers))

    def _retry(self, call: Call, once: Callable[[int], T]) -> T:
        give_up, tries = call.deadline, 0
        while True:
            try:
                with GATE:
                    self._watch.begin()
                    return once(tries)
            except QuantdError as error:
                give_up = min(give_up, time.monotonic() + self._retry_timeout)
                wait = min(0.01 * 2 ** min(tries, 7), 1.0) * random.uniform(0.5, 1)
                if not error.retryable or time.monotonic() + wait >= give_up:
                    raise
            time.sleep(wait)
            tries += 1

    def _bulk(self, call: Call, use: Callable[[Attempt, Line, Headers], T]) -> T:
        """On the first of the least busy channels, so that a light user opens only one."""
        with self._lock:
            number = self._busy.index(min(self._busy))
            self._busy[number] += 1
        try:
            return self._retry(call, lambda tries: self._on_line(call, number, tries, use))
        finally:
            with self._lock:
                self._busy[number] -= 1

    def unary(self, call: Call, rpc: str, **fields: Any) -> Message:
        request = message_class(f"{rpc}Request")(**fields).SerializeToString()

        def use(attempt: Attempt, line: Line, headers: Headers) -> Any:
            # The same on the wire, and this form can be cancelled.
            method: Any = line.channel.unary_stream(f"/quantd.v1.Quantizer/{rpc}")
            return b"".join(attempt.follow(method(request, timeout=call.left(), metadata=headers)))

        return message_class(f"{rpc}Response").FromString(self._bulk(call, use))

    def run(self, call: Call, rpc: str, operation: Operation) -> Outcome:
        def use(attempt: Attempt, line: Line, headers: Headers) -> Outcome:
            return run_alone(line.channel, rpc, operation, headers, attempt, call.left())

        return self._bulk(call, use)

    def _take_idle(self, rpc: str) -> KeptStream | None:
        with self._lock:
            old = [
                one
                for one in self._idle
                if time.monotonic() - one.opened >= _STREAM_LIFE
                or one.line.generation != self._channels.generation
            ]
            for stream in old:
                self._idle.remove(stream)
            newest = next((one for one in reversed(self._idle) if one.rpc == rpc), None)
            if newest is not None:
                self._idle.remove(newest)
        for stream in old:
            # Its server may be frozen.
            stream.close(farewell=stream.line.generation == self._channels.generation)
        return newest

    def with_stream(
        self, call: Call, rpc: str, bulk: bool, use: Callable[[KeptStream, Attempt], T]
    ) -> T:
        kept = not bulk and not call.headers

        def run(stream: KeptStream, attempt: Attempt) -> T:
            result = use(stream, attempt)
            if kept:
                with self._lock:
                    self._idle.append(stream)
            else:
                stream.close()
            return result

        def on_new(attempt: Attempt, line: Line, headers: Headers) -> T:
            return run(KeptStream(line, rpc, headers), attempt)

        def once(tries: int) -> T:
            if kept and (idle := self._take_idle(rpc)) is not None:
                try:
                    return self._attempt(call, idle.line, lambda attempt: run(idle, attempt))
                except QuantdError as error:
                    # The server may have closed it since, which is no failure of this call.
                    if not error.retryable:
                        raise
            return self._on_line(call, _EXPRESS, tries, on_new)

        return self._bulk(call, on_new) if bulk else self._retry(call, once)
