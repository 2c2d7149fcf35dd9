"""Makes `fork` safe. gRPC survives one only while it has no call under way and no open stream."""

import contextlib
import os
import threading
import time
import weakref
from pathlib import Path
from typing import Protocol

from quantd._errors import QuantdError

# How long a fork waits for other threads' calls.
_PATIENCE = 10.0
# And for gRPC to shut down, which it never does if the program has channels of its own.
_SHUTDOWN = 1.0


def _grpc_has_threads() -> bool:
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            if (thread / "comm").read_bytes().startswith((b"grpc_", b"event_engine", b"lifeguard")):
                return True
    return False


class Closable(Protocol):
    def close(self) -> None:
        """Leaves it fit to connect again."""


class _Gate:
    """All use of gRPC is inside this. Before a fork it empties, and every connection is closed."""

    def __init__(self) -> None:
        self.closables: weakref.WeakSet[Closable] = weakref.WeakSet()
        self._lock = threading.Condition()
        self._inside = self._forks = 0
        self._spoilt = self._used = False

    def __enter__(self) -> None:
        with self._lock:
            if self._spoilt:
                raise QuantdError(
                    "this process was forked while another thread was in a call that lasted over "
                    f"{_PATIENCE:.0f} s, so it cannot use gRPC; fork earlier, or use 'spawn'",
                    "FAILED_PRECONDITION",
                )
            while self._forks:
                self._lock.wait()
            self._inside += 1
            self._used = True

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._forks:
                self._lock.notify_all()

    def before(self) -> None:
        with self._lock:
            self._forks += 1
            if self._spoilt or not self._lock.wait_for(lambda: self._inside == 0, _PATIENCE):
                return
            # Popped, since a dropped client's channels end with the last reference to its watch.
            remaining = list(self.closables)
            while remaining:
                remaining.pop().close()
            # It shuts down on a thread of its own, under a lock that a child would inherit.
            end = time.monotonic() + _SHUTDOWN
            while self._used and _grpc_has_threads() and time.monotonic() < end:
                time.sleep(0.001)
            self._used = False

    def in_parent(self) -> None:
        with self._lock:
            self._forks -= 1
            self._lock.notify_all()

    def in_child(self) -> None:
        self._spoilt |= self._inside > 0
        self._lock = threading.Condition()
        self._inside = self._forks = 0


GATE = _Gate()
os.register_at_fork(
    before=GATE.before, after_in_parent=GATE.in_parent, after_in_child=GATE.in_child
)
