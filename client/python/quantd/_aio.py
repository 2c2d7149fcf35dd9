"""The client for asyncio."""

import asyncio
import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from quantd._arrays import gpu_of
from quantd._call import SCOPE, Scope
from quantd._client import Client
from quantd._errors import InvalidArgumentError, timed_out
from quantd._values import QuantizedTensor

P = ParamSpec("P")
T = TypeVar("T")


def _streams_of(arguments: list[Any]) -> list[Any]:
    """PyTorch's current stream, which is a thread's own, on each GPU that the arguments are on."""
    gpus = set()
    for argument in arguments:
        parts = argument.parts if isinstance(argument, QuantizedTensor) else argument
        parts = list(parts.values()) if isinstance(parts, dict) else parts
        gpus.add(gpu_of(*parts) if isinstance(parts, list | tuple) else gpu_of(parts))
    return [sys.modules["torch"].cuda.current_stream(gpu) for gpu in gpus - {None}]


def _awaitable(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    def start(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        streams = _streams_of([*args, *kwargs.values()])

        def work() -> T:
            with contextlib.ExitStack() as stack:
                for stream in streams:
                    stack.enter_context(sys.modules["torch"].cuda.stream(stream))
                return method(self.blocking, *args, **kwargs)

        return self._run(work, kwargs.get("timeout"))

    return start


class AsyncClient:
    """`Client`'s calls as coroutines, on threads of its own. `blocking` is that `Client`.

    At most `in_flight` calls are under way, and others wait their turn, within their timeouts.
    A task that is cancelled ends its call first, so its arrays are free when it returns.
    """

    def __init__(
        self, address: str = "127.0.0.1:50051", *, in_flight: int = 32, **options: Any
    ) -> None:
        if in_flight < 1:
            raise InvalidArgumentError(f"in_flight is {in_flight}; it must be at least 1")
        self.blocking = Client(address, **options)
        self._pool = ThreadPoolExecutor(in_flight, "quantd")

    info = _awaitable(Client.info)
    quantize = _awaitable(Client.quantize)
    quantize_layers = _awaitable(Client.quantize_layers)
    dequantize = _awaitable(Client.dequantize)
    matmul = _awaitable(Client.matmul)
    put_weights = _awaitable(Client.put_weights)
    put_block = _awaitable(Client.put_block)
    run_block = _awaitable(Client.run_block)
    drop_weights = _awaitable(Client.drop_weights)
    parts_of = _awaitable(Client.parts_of)
    empty = _awaitable(Client.empty)
    share = _awaitable(Client.share)

    async def close(self) -> None:
        await asyncio.to_thread(self.blocking.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, work: Callable[[], T], timeout: Any) -> T:
        scope, context = Scope(), contextvars.copy_context()
        context.run(SCOPE.set, scope)
        queued = self._pool.submit(context.run, work)
        result = asyncio.wrap_future(queued)
        try:
            await asyncio.wait([result], timeout=timeout)
            if not result.done() and queued.cancel():
                raise timed_out()
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            queued.cancel()
            scope.abort()
            while not result.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([result])
            if not result.cancelled():
                result.exception()
            raise
