"""Operations on streams: a stream of their own, or one that stays open."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np

from quantd import _frames
from quantd._arrays import Buffer, Bytes
from quantd._call import Attempt
from quantd._channels import Line
from quantd._errors import QuantdError
from quantd._schema import Message, message_class

Headers = list[tuple[str, str]]


@dataclass
class Operation:
    """`request` has the header. An output goes into `into`, or else into the `room` for it."""

    request: Message
    first: dict[str, Bytes]
    abreast: dict[str, Bytes]
    into: dict[str, Bytes] = field(default_factory=dict)
    room: Callable[[Message], Bytes] = lambda part: np.empty(part.bytes, np.uint8)
    # Whether the parts of `first` go one after another, as a block's many must.
    in_turn: bool = False

    def messages(self) -> Iterator[bytes]:
        first = [dict([part]) for part in self.first.items()] if self.in_turn else [self.first]
        return _frames.encode(self.request.SerializeToString(), *first, self.abreast)


@dataclass
class Outcome:
    outputs: dict[str, Buffer]
    handle: str = ""
    weights_missing: bool = False
    warnings: tuple[str, ...] = ()


def _check_understood(request: Message, reply: Message) -> None:
    """An older server would ignore these fields, and say nothing."""
    if getattr(request.header, "activations", 0) and not reply.header.activations:
        raise QuantdError("the server is too old to quantize activations", "UNIMPLEMENTED")
    method = getattr(request.header, "method", None)
    if (name := method and method.WhichOneof("kind")) and reply.header.method != name:
        raise QuantdError(f"the server is too old for the method {name}", "UNIMPLEMENTED")


def _receive(replies: Iterator[bytes], operation: Operation) -> Outcome:
    reply = message_class("Response")()
    rooms = dict(operation.into)
    done: dict[str, int] = {}
    for message in replies:
        fields, chunks = _frames.decode(message)
        if fields:
            reply.MergeFromString(fields)
            _check_understood(operation.request, reply)
            for part in reply.header.parts:
                if part.name not in rooms:
                    rooms[part.name] = operation.room(part)
                done.setdefault(part.name, 0)
        for name, offset, data in chunks:
            if done.get(name) != offset or offset + len(data) > rooms[name].size:
                raise QuantdError(f"the server sent an unexpected chunk of '{name}'", "DATA_LOSS")
            done[name] += len(data)
            rooms[name][offset : done[name]] = np.frombuffer(data, np.uint8)
        if reply.weights_missing or reply.HasField("summary"):
            break
    else:
        raise QuantdError("the reply ended without a summary", "DATA_LOSS")
    outputs = {}
    for part in reply.header.parts:
        if done[part.name] != rooms[part.name].size and not part.ragged:
            raise QuantdError(f"the server sent too little of '{part.name}'", "DATA_LOSS")
        outputs[part.name] = Buffer.of_part(part, rooms[part.name][: done[part.name]])
    summary = reply.summary
    return Outcome(outputs, summary.handle, reply.weights_missing, tuple(summary.warnings))


def _open(
    channel: grpc.Channel, rpc: str, messages: Iterator[bytes], headers: Headers, left: float | None
) -> Any:
    method: Any = channel.stream_stream(f"/quantd.v1.Quantizer/{rpc}")
    return method(messages, timeout=left, metadata=headers)


def run_alone(
    channel: grpc.Channel,
    rpc: str,
    operation: Operation,
    headers: Headers,
    attempt: Attempt,
    left: float | None,
) -> Outcome:
    call = attempt.follow(_open(channel, rpc, attempt.hearing(operation.messages()), headers, left))
    try:
        outcome = _receive(attempt.hearing(call), operation)
        # Waits for the status, so that the server counts a success.
        call.code()
        return outcome
    finally:
        call.cancel()


def _chain(work: "queue.SimpleQueue[Iterable[bytes] | None]") -> Iterator[bytes]:
    for messages in iter(work.get, None):
        yield from messages


class KeptStream:
    """A stream for one caller at a time. Any failure ends it."""

    def __init__(self, line: Line, rpc: str, headers: Headers) -> None:
        self.line, self.rpc, self.opened = line, rpc, time.monotonic()
        self._work: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self._call = _open(line.channel, rpc, _chain(self._work), headers, None)

    def run(self, operation: Operation, attempt: Attempt, left: float | None) -> Outcome:
        timer = None if left is None else threading.Timer(left, self._call.cancel)
        if timer is not None:
            operation.request.options.timeout_seconds = left
            timer.start()
        self._work.put(attempt.hearing(operation.messages()))
        try:
            return _receive(attempt.hearing(attempt.follow(self._call)), operation)
        except BaseException:
            self._call.cancel()
            raise
        finally:
            if timer is not None:
                timer.cancel()

    def close(self, farewell: bool = True) -> None:
        """A farewell gives the server a moment to end the stream, so that it counts a success."""
        timer = threading.Timer(0.1 if farewell else 0, self._call.cancel)
        timer.start()
        self._work.put(None)
        self._call.code()
        timer.cancel()

    def __del__(self) -> None:
        # Frees gRPC's thread that waits for more requests.
        self._work.put(None)
