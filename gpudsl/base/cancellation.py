"""Cooperative cancellation: a tree of cancel scopes, and the checks and waits that heed them.

The run loop makes a scope current only while it performs an effect. So the library's loops and
waits stop, while a user's callback, and any run that the callback starts, never does.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from queue import Empty, SimpleQueue

from gpudsl.base import signals


class Cancelled(BaseException):
    """Unwinds work whose scope has been cancelled. It is no failure, so `recover` passes it on."""


class CancelScope:
    """Work that is cancelled together, with all the scopes within it. Any thread may cancel it.

    It takes no lock. Each side writes before it reads, so a scope or a callback that is added
    during `cancel` is not missed, though a callback may be called twice.

    Attributes:
        deadline: The earliest time, by `time.monotonic`, at which a timer will cancel it.
    """

    __slots__ = ("_callbacks", "_children", "deadline", "is_cancelled", "parent")

    def __init__(self, parent: CancelScope | None = None) -> None:
        self.parent, self.is_cancelled = parent, False
        self.deadline: float = parent.deadline if parent else math.inf
        self._children: set[CancelScope] = set()
        self._callbacks: set[Callable[[], object]] = set()
        if parent:
            parent._children.add(self)
            self.is_cancelled |= parent.is_cancelled

    def cancel(self) -> None:
        """Marks this scope and those within it, and wakes whatever waits in them."""
        scopes = [self]
        for scope in scopes:
            scope.is_cancelled = True
            scopes += scope._children.copy()
        for scope in scopes:
            for callback in scope._callbacks.copy():
                callback()

    def detach(self) -> None:
        """Leaves the parent, once the work has ended."""
        if self.parent:
            self.parent._children.discard(self)

    @contextmanager
    def calling(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within this block, cancellation calls `callback`, from the thread that cancels."""
        try:
            self._callbacks.add(callback)
            if self.is_cancelled:
                raise Cancelled
            yield
        finally:
            self._callbacks.discard(callback)


SCOPE: ContextVar[CancelScope | None] = ContextVar("cancel scope", default=None)


def checkpoint() -> None:
    """Raises `Cancelled` if the current scope has been."""
    if (scope := SCOPE.get()) and scope.is_cancelled:
        raise Cancelled


class Bell:
    """Wakes a thread that waits for some state to change.

    Unlike a `threading.Condition`, it holds no lock that Ctrl-C could leave in the wrong state.
    """

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()

    def ring(self) -> None:
        """Call it after changing the state."""
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, holds: Callable[[], object], end: float = math.inf) -> None:
        """Waits for `holds()`, but not past the time `end`. It takes no notice of cancellation."""
        while not holds() and (left := end - time.monotonic()) > 0:
            with signals.suppress(Empty):
                self._rings.get(timeout=min(left, signals.POLL_SECONDS))

    def wait_in_scope(self, holds: Callable[[], object], end: float = math.inf) -> None:
        """Like `wait`, but raises `Cancelled` if the current scope is."""
        if not holds():
            with (scope := SCOPE.get() or CancelScope()).calling(self.ring):
                self.wait(lambda: holds() or scope.is_cancelled, end)
            checkpoint()


def sleep(seconds: float) -> None:
    """Like `time.sleep`, but raises `Cancelled` if the current scope is."""
    Bell().wait_in_scope(lambda: False, time.monotonic() + seconds)
