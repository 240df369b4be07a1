"""Bounds checks whose outcome is still on the device, so that the host need not wait for each.

A run queues its checks, and reads them in order when it must wait anyway. A tensor that is computed
meanwhile may hold garbage, so it carries a `Mark`, and whoever reads it settles the checks first.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

from gpudsl.base.errors import GPUError

_MOST_PENDING = 256  # Each holds a flag on the device, and lets a failed run go on for longer.


class DeferredChecks:
    """The checks of one run, up to the first that fails.

    Attributes:
        pending: Each check that has not passed, with the line of the effect that queued it.
        where: The line of the effect that is running.
    """

    __slots__ = ("_failure", "_lock", "_passed", "pending", "where")

    def __init__(self) -> None:
        self.pending: deque[tuple[Callable[[], None], str | None]] = deque()
        self.where: str | None = None
        self._passed = 0
        self._failure: GPUError | None = None
        self._lock = threading.RLock()

    def add(self, check: Callable[[], None]) -> None:
        """Queues a function that waits for the device, and raises if an index was out of range."""
        self.pending.append((check, self.where))
        if len(self.pending) > _MOST_PENDING:
            self.settle()

    def mark(self) -> Mark:
        """Stands for the checks so far."""
        with self._lock:
            return Mark(self, self._passed + len(self.pending))

    def settle(self, count: int | None = None) -> None:
        """Waits for the run's first `count` checks, or for all, and raises the first failure."""
        with self._lock:
            while self.pending and (count is None or self._passed < count):
                check, where = self.pending[0]
                if self._failure is None:
                    try:
                        check()
                    except GPUError as error:
                        self._failure = error._relocated(where)
                if self._failure is not None:
                    raise self._failure._detached()
                self._passed += 1
                self.pending.popleft()


class Mark(NamedTuple):
    """The first `count` of a run's `checks`."""

    checks: DeferredChecks
    count: int  # type: ignore[assignment]


# Set while the run loop performs an effect. Without it, a launch waits for its own check.
DEFERRED: ContextVar[DeferredChecks | None] = ContextVar("deferred checks", default=None)
