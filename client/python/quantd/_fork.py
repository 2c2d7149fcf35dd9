"""Makes `fork` safe. gRPC survives one only while it has no call under way and no open stream."""

import os
import threading
import weakref
from typing import Protocol

from quantd._errors import QuantdError

# How long a fork waits for other threads' calls.
_PATIENCE = 10.0


class Closable(Protocol):
    def close(self) -> None:
        """Leaves it fit to connect again."""


class _Gate:
    """All use of gRPC is inside this. Before a fork it empties, and every connection is closed."""

    def __init__(self) -> None:
        self.closables: weakref.WeakSet[Closable] = weakref.WeakSet()
        self._lock = threading.Condition()
        self._inside = self._forks = 0
        self._spoilt = False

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
            for closable in list(self.closables):
                closable.close()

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
