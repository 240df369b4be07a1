"""Bounds checks whose outcome is still on the device, so that the host need not wait for each.

A run queues its checks, and reads them in order when it must wait anyway. A tensor that depends on
an unread one may hold garbage, so it carries a `Mark`, and whoever reads it settles that first.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from gpudsl.base.cancellation import SCOPE
from gpudsl.base.errors import GPUError

A = TypeVar("A")

_MOST_PENDING = 256  # Each holds a flag on the device, and lets a failed run go on for longer.


class DeferredChecks:
    """The checks of one run, up to the first that fails.

    Attributes:
        count: How many have been added.
        pending: Each that has not passed, with its number and the line of the effect that added it.
        where: The line of the effect that is running.
    """

    __slots__ = ("_failure", "_lock", "count", "pending", "where")

    def __init__(self) -> None:
        self.count = 0
        self.pending: deque[tuple[int, Callable[[], None], str | None]] = deque()
        self.where: str | None = None
        self._failure: GPUError | None = None
        self._lock = threading.RLock()

    def add(self, check: Callable[[], None]) -> None:
        """Queues a function that waits for the device, and raises if an index was out of range."""
        self.count += 1
        self.pending.append((self.count, check, self.where))
        if len(self.pending) > _MOST_PENDING:
            self.settle()

    def mark(self, earlier: int, inputs: Iterable[Mark | None]) -> Mark | None:
        """That of a call's outputs, given the `count` before the call and its inputs' marks."""
        if self.count > earlier:
            return Mark(self, self.count)
        return max(filter(None, inputs), key=lambda mark: mark.last, default=None)

    def settle(self, last: int | None = None) -> None:
        """Waits for the checks up to number `last`, or for all, and raises the first failure."""
        with self._lock:
            while self.pending:
                number, check, where = self.pending[0]
                if last is not None and number > last:
                    return
                if self._failure is None:
                    try:
                        check()
                    except GPUError as error:
                        self._failure = error._relocated(where)
                if self._failure is not None:
                    raise self._failure._detached()
                self.pending.popleft()


class Mark(NamedTuple):
    """A run's `checks`, up to number `last`."""

    checks: DeferredChecks
    last: int


# Set while the run loop performs an effect. Without it, a launch waits for its own check.
DEFERRED: ContextVar[DeferredChecks | None] = ContextVar("deferred checks", default=None)


def settle_run() -> None:
    """Waits for the checks that the current run has deferred, and raises if one has failed."""
    if checks := DEFERRED.get():
        checks.settle()


def outside_run(action: Callable[..., A], /, *args: Any, **kwargs: Any) -> A:
    """Calls `action` apart from the current run, whose failures and cancellation it does not share.

    A traced function or a signal handler may start a run of its own within an effect of another.
    """
    outer, scope = DEFERRED.set(None), SCOPE.set(None)
    try:
        return action(*args, **kwargs)
    finally:
        DEFERRED.reset(outer)
        SCOPE.reset(scope)
