"""Finds a server that has frozen, and gets calls away from it, as client/watch.h describes."""

import threading
import time
from typing import Any

import grpc

from quantd._call import Attempt
from quantd._channels import Channels

_PROBES = 16
# The rest are in seconds.
_PERIOD = 1.0
# For a probe, before no new call goes to its server.
_OVERDUE = 3.0
# The same, before calls are given up though there is no other server.
_HOPELESS = 30.0
# With no call, before the watch ends.
_UNUSED = 30.0
# Before a name is looked up again for the probes, which must know the servers that have joined.
_LINE_LIFE = 30.0


class _Probes:
    """A channel for health checks, and those that are under way on it."""

    def __init__(self, channels: Channels) -> None:
        self.opened = time.monotonic()
        self._channel = channels.open(check_health=False)
        self.send()

    def send(self) -> None:
        check: Any = self._channel.unary_unary("/grpc.health.v1.Health/Check")
        self._calls = [check.future(b"") for _ in range(_PROBES)]

    def ended(self) -> bool:
        return all(call.done() for call in self._calls)

    def answered(self) -> bool:
        return any(one.done() and one.code() != grpc.StatusCode.UNAVAILABLE for one in self._calls)

    def close(self) -> None:
        self._channel.close()


class Watch:
    """Its thread runs from a call's start until there has been none for a while. Thread-safe."""

    def __init__(self, channels: Channels) -> None:
        self.attempts: set[Attempt] = set()
        self._channels = channels
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._running = False
        self._used = 0.0
        # The last generation that has a connection to a frozen server.
        self._condemned = -1

    def begin(self) -> None:
        """Call before taking a line, so that the probes connect to every server that it does."""
        with self._lock:
            self._used = time.monotonic()
            if self._running:
                return
            if self._thread is not None:
                self._thread.join()
            self._stopping.clear()
            self._channels.credentials.reload()
            # Nobody has been watching the old lines' servers.
            self._channels.renew()
            probes = _Probes(self._channels)
            self._thread = threading.Thread(None, self._run, "quantd-watch", [probes], daemon=True)
            self._thread.start()
            self._running = True

    def stop_soon(self) -> None:
        self._stopping.set()

    def close(self) -> None:
        """The next call starts it again."""
        with self._lock:
            self._stopping.set()
            self._running = False
            if self._thread is not None:
                self._thread.join()

    def _run(self, probes: _Probes) -> None:
        try:
            self._connect(probes)
            while self._rest():
                if (following := self._round(probes)) is not probes:
                    probes.close()
                    probes = following
        finally:
            probes.close()

    def _round(self, probes: _Probes) -> _Probes:
        """Returns those for the next."""
        target = self._channels.target
        named = not target.uri.startswith("ipv") and not target.direct
        connected, reloaded = probes.answered(), self._channels.credentials.reload()
        following = probes
        if reloaded or not connected or (named and time.monotonic() - probes.opened >= _LINE_LIFE):
            following = _Probes(self._channels)
            if reloaded:
                self._channels.renew()
            self._connect(following, _PERIOD if connected else _HOPELESS)
        # After the next have connected, which cannot reach a server that has frozen by then.
        if connected:
            probes.send()
            if not self._await(probes, _OVERDUE) and not self._stopping.is_set():
                if following is not probes:
                    following.close()
                return self._investigate(probes)
        return following

    def _investigate(self, suspect: _Probes) -> _Probes:
        fresh = _Probes(self._channels)
        generation = self._channels.renew()
        hopeless = time.monotonic() + _HOPELESS - _OVERDUE
        elsewhere = False
        while not elsewhere and time.monotonic() < hopeless:
            ended, elsewhere = self._await(fresh, _PERIOD), fresh.answered()
            if self._await(suspect, _PERIOD) or self._stopping.is_set():
                return fresh
            if ended and not elsewhere:
                fresh.close()
                fresh = _Probes(self._channels)
        self._condemned = generation
        return fresh

    def _connect(self, probes: _Probes, seconds: float = _HOPELESS) -> None:
        """Waits for a first answer. Until then there is no server to suspect."""
        while time.monotonic() - probes.opened < seconds and not self._stopping.is_set():
            if self._await(probes, 0.1) or probes.answered():
                return

    def _await(self, probes: _Probes, seconds: float) -> bool:
        end = time.monotonic() + seconds
        while not probes.ended() and time.monotonic() < end and not self._stopping.wait(0.02):
            self._give_up_silent()
        return probes.ended()

    def _rest(self) -> bool:
        """Returns whether to go on."""
        self._give_up_silent()
        self._channels.close_retired()
        if self._stopping.wait(_PERIOD):
            return False
        # Whoever has the lock is either making a call or waiting for this thread.
        if not self._lock.acquire(blocking=False):
            return True
        if self.attempts:
            self._used = time.monotonic()
        running = self._running = time.monotonic() - self._used < _UNUSED
        self._lock.release()
        return running

    def _give_up_silent(self) -> None:
        for one in self.attempts.copy():
            if one.generation <= self._condemned and time.monotonic() - one.heard >= _PERIOD:
                one.cancel()
