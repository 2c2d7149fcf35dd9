"""The servers of a fleet: which there are, and which of them answer."""

import contextlib
import dataclasses
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from quantd._call import Scope
from quantd._client import Client
from quantd._errors import QuantdError
from quantd._target import hosts_of

# Seconds between lookups of the names, and between probes of one server.
_PERIOD = 1.0
# For a probe, before its server's calls move.
_OVERDUE = 3.0


class Member:
    """One server. `calls` has the scope of each call under way, and when that began."""

    def __init__(self, address: str, connect: Callable[[], Client]) -> None:
        self.address, self.connect = address, connect
        self.client = connect()
        self.up = True
        self.calls: dict[Scope, float] = {}
        self.prober: threading.Thread | None = None

    def doubtful(self) -> bool:
        began = min(self.calls.copy().values(), default=time.monotonic())
        return not self.up or time.monotonic() - began >= _PERIOD


def _addresses(host: str, port: str) -> list[str]:
    """In one family, since a server that has both would count twice."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    four = [f"{one[4][0]}:{port}" for one in found if one[0] == socket.AF_INET]
    return four or [f"[{one[4][0]}]:{port}" for one in found]


class Members:
    """`on_tick` is called about once a second, on a thread that ends with this object."""

    def __init__(
        self, address: str, options: dict[str, Any], on_tick: "weakref.WeakMethod[Any]"
    ) -> None:
        self._hosts, self._options, self._on_tick = hosts_of(address), options, on_tick
        self._found: dict[tuple[str, str], list[str]] = {}
        self._watching: tuple[int, threading.Event] | None = None
        self._all: dict[str, Member] = {}
        self._look_up()

    @property
    def watching(self) -> bool:
        """From its first use until it is closed."""
        return self._watching is not None

    def all(self) -> list[Member]:
        if self._watching is None or self._watching[0] != os.getpid():
            stop = threading.Event()
            self._watching = os.getpid(), stop
            threading.Thread(target=_watch, args=(weakref.ref(self), stop), daemon=True).start()
        return list(self._all.values())

    def close(self) -> None:
        if (watching := self._watching) is not None:
            self._watching = None
            watching[1].set()
        for member in self._all.values():
            member.client.close()

    def _member(self, address: str, host: str) -> Member:
        options: dict[str, Any] = self._options | {"retry_timeout": 0}
        if (tls := options.get("tls")) is not None and not tls.server_name:
            options["tls"] = dataclasses.replace(tls, server_name=host)
        return Member(address, lambda: Client(address, **options))

    def _look_up(self) -> None:
        for host in self._hosts:
            # A name that fails for a moment keeps its servers.
            with contextlib.suppress(OSError, UnicodeError):
                self._found[host] = _addresses(*host)
        before = self._all
        self._all = {
            address: before.get(address) or self._member(address, host[0])
            for host, addresses in self._found.items()
            for address in addresses
        }
        # One that has left may have calls that nothing else would end.
        for address, member in before.items():
            if address not in self._all:
                _give_up(member)

    def tick(self) -> None:
        # Credentials that are being replaced fail a new member, until the next tick.
        with contextlib.suppress(QuantdError):
            self._look_up()
        for member in self._all.values():
            if member.doubtful() and not (member.prober and member.prober.is_alive()):
                member.prober = threading.Thread(target=self._probe, args=[member], daemon=True)
                member.prober.start()
        if (on_tick := self._on_tick()) is not None:
            on_tick()

    def _probe(self, member: Member) -> None:
        """On connections of its own, which carry no payload to queue behind."""
        try:
            client = member.connect()
            client.info(timeout=_OVERDUE)
        except QuantdError as error:
            silent = error.code in ("UNAVAILABLE", "DEADLINE_EXCEEDED")
            if silent and any(one.up and one is not member for one in self._all.values()):
                _give_up(member)
            return
        if not member.up:
            member.client, member.up = client, True


def _give_up(member: Member) -> None:
    member.up = False
    for scope in member.calls.copy():
        scope.abort()


def _watch(reference: "weakref.ref[Members]", stop: threading.Event) -> None:
    while not stop.wait(_PERIOD) and (members := reference()) is not None:
        members.tick()
        del members
