"""Spreads blocks over servers, so that their memory adds up."""

import contextlib
import hashlib
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from quantd._arrays import Array, Buffer
from quantd._blocks import make_block, sum_shards
from quantd._call import SCOPE, Call, Scope
from quantd._client import Client, ServerInfo
from quantd._errors import InvalidArgumentError, QuantdError, timed_out
from quantd._members import Member, Members
from quantd._values import Block, BlockLayer, QuantizedTensor

T = TypeVar("T")

# After these, a server gets no calls until it answers a probe.
_GONE = ("UNAVAILABLE", "CANCELLED", "UNKNOWN")
# After these, another server may do better.
_UNFIT = ("RESOURCE_EXHAUSTED", "INTERNAL", "UNIMPLEMENTED")


class _Placed(NamedTuple):
    """`holders` are the clients that have put it; a server that comes back has a new one."""

    key: bytes
    holders: "weakref.WeakSet[Client]"


def _key_of(block: Block) -> bytes:
    """From its content, so that every process places it alike."""
    digest = hashlib.sha256(block._put["put_block"].SerializeToString(deterministic=True))
    for part in block._inputs.values():
        digest.update(part.data)
    return digest.digest()


def _put(client: Client, block: Block, timeout: float | None, metadata: Any = None) -> None:
    client._way.put_block(Call(timeout, metadata), block)


class Fleet:
    """Several servers, each of which holds its share of the blocks. Thread-safe.

    `address` is HOST:PORT, or several with commas between them. Every address of a name is a
    server, and names are looked up each second. Each block is kept on `copies` servers, chosen by
    rendezvous hashing, so a server that comes or goes moves only its own share. The calls and the
    other options are those of `Client`.
    """

    def __init__(
        self, address: str, *, copies: int = 1, retry_timeout: float = 5.0, **options: Any
    ) -> None:
        if copies < 1:
            raise InvalidArgumentError(f"copies is {copies}; it must be at least 1")
        self._address, self._copies, self._retry_timeout = address, copies, retry_timeout
        self._lock = threading.Lock()
        self._placed: weakref.WeakKeyDictionary[Block, _Placed] = weakref.WeakKeyDictionary()
        self._repairer: threading.Thread | None = None
        self._members = Members(address, options, weakref.WeakMethod(self._start_repair))

    def close(self) -> None:
        self._members.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def servers(self) -> list[str]:
        """Those that are not known to be down."""
        return sorted(member.address for member in self._members.all() if member.up)

    def homes(self, block: Block) -> list[str]:
        """The servers on which it belongs now."""
        return [member.address for member in self._homes(self._place(block).key)]

    def info(self, **options: Any) -> ServerInfo:
        """Of one server."""
        return self._call(None, lambda client: client.info(**options), options)

    def quantize(self, tensor: Array, scheme: str, **options: Any) -> QuantizedTensor:
        return self._call(None, lambda client: client.quantize(tensor, scheme, **options), options)

    def put_block(
        self,
        layers: Sequence[QuantizedTensor],
        *,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
        **recipe: Any,
    ) -> Block:
        """Returns once each of its homes has it, or has failed while another has not."""
        limit, start = {"timeout": timeout}, time.monotonic()

        def parts_of(tensor: QuantizedTensor) -> dict[str, Buffer]:
            return self._call(
                None, lambda client: client._parts(tensor, Call(timeout, None), None), limit, start
            )

        block = make_block(layers, parts_of, **recipe)

        def put(client: Client) -> None:
            _put(client, block, timeout, metadata)
            self._place(block).holders.add(client)

        self._call(block, put, limit, start)
        self._copy(block, start, timeout)
        return block

    def run_block(self, block: Block | Sequence[Block], x: Array, **options: Any) -> Array:
        if not isinstance(block, Block):
            defaults = dict.fromkeys(["experts", "expert_weights", "output"])
            return sum_shards(self.run_block, block, x, defaults | options)
        return self._call(block, lambda client: client.run_block(block, x, **options), options)

    def matmul(self, layer: BlockLayer, x: Array, **options: Any) -> Array:
        return self._call(layer.block, lambda client: client.matmul(layer, x, **options), options)

    def dequantize(self, layer: BlockLayer | QuantizedTensor, **options: Any) -> Array:
        block = layer.block if isinstance(layer, BlockLayer) else None
        return self._call(block, lambda client: client.dequantize(layer, **options), options)

    def drop_weights(self, block: Block | BlockLayer, *, timeout: float | None = None) -> bool:
        """From every server that answers. Says whether any had it."""
        whole, found = block.block if isinstance(block, BlockLayer) else block, False
        with self._lock:
            self._placed.pop(whole, None)
        start = time.monotonic()
        for member in self._members.all():
            with contextlib.suppress(QuantdError):
                found |= member.up and self._attempt(
                    member, lambda client: client.drop_weights(whole, timeout=timeout), start
                )
        return found

    def _place(self, block: Block) -> _Placed:
        if (placed := self._placed.get(block)) is None:
            new = _Placed(_key_of(block), weakref.WeakSet())
            with self._lock:
                placed = self._placed.setdefault(block, new)
        return placed

    def _ranked(self, key: bytes) -> list[Member]:
        """Those that are down come last."""

        def rank(member: Member) -> tuple[bool, bytes]:
            return not member.up, hashlib.sha256(key + member.address.encode()).digest()

        return sorted(self._members.all(), key=rank)

    def _homes(self, key: bytes) -> list[Member]:
        return [member for member in self._ranked(key)[: self._copies] if member.up]

    def _candidates(self, block: Block | None) -> list[Member]:
        """Its homes, the least busy first, and then the others. With no block, all are homes."""
        ranked = self._ranked(b"" if block is None else self._place(block).key)
        live = [member for member in ranked if member.up] or ranked
        count = len(live) if block is None else self._copies
        return sorted(live[:count], key=lambda member: len(member.calls)) + live[count:]

    def _attempt(self, member: Member, use: Callable[[Client], T], start: float) -> T:
        scope = Scope()
        scope.start = start
        token = SCOPE.set(scope)
        member.calls[scope] = time.monotonic()
        try:
            return use(member.client)
        except QuantdError as error:
            if error.code in _GONE:
                member.up = False
                raise QuantdError(str(error), "UNAVAILABLE", retryable=True) from None
            raise
        finally:
            del member.calls[scope]
            SCOPE.reset(token)

    def _call(
        self,
        block: Block | None,
        use: Callable[[Client], T],
        options: Mapping[str, Any],
        start: float | None = None,
    ) -> T:
        """Tries each server in turn. The timeout among the options is for all of that."""
        start = start or time.monotonic()
        timeout, give_up = options.get("timeout"), None
        while True:
            failures = []
            for member in self._candidates(block):
                try:
                    result = self._attempt(member, use, start)
                    member.up = True
                    return result
                except QuantdError as error:
                    if not (error.retryable or error.code in _UNFIT):
                        raise
                    failures.append(error)
            lost = QuantdError(f"cannot resolve '{self._address}'", "UNAVAILABLE", retryable=True)
            failure = max(failures, key=lambda one: one.retryable, default=lost)
            give_up = give_up or time.monotonic() + self._retry_timeout
            if not failure.retryable or time.monotonic() >= give_up:
                raise failure
            if timeout is not None and time.monotonic() - start >= timeout:
                raise timed_out()
            time.sleep(0.05)

    def _copy(self, block: Block, start: float, timeout: float | None = None) -> None:
        """To the homes that lack it. One that has refused gets it only when a call needs it."""
        if (placed := self._placed.get(block)) is None:
            return
        for member in self._homes(placed.key):
            if member.client not in placed.holders:
                placed.holders.add(member.client)
                with contextlib.suppress(QuantdError):
                    self._attempt(member, lambda client: _put(client, block, timeout), start)

    def _start_repair(self) -> None:
        """A lone copy is put by the first call that misses it. Spare ones would never be."""
        if self._copies > 1 and not (self._repairer and self._repairer.is_alive()):
            self._repairer = threading.Thread(target=self._repair, daemon=True)
            self._repairer.start()

    def _repair(self) -> None:
        with self._lock:
            blocks = list(self._placed)
        for block in blocks:
            if self._members.watching:
                self._copy(block, time.monotonic())
