"""The threads on which the concurrent parts of a run take place."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from contextvars import Context, copy_context

from gpudsl.base.cancellation import Bell
from gpudsl.base.errors import OutOfMemory


class Worker(threading.Thread):
    """Calls `action` in a copy of its creator's context. Whoever starts one waits for it.

    It is a daemon, so that a second Ctrl-C can end a process whose callback hangs.

    Attributes:
        on_exit: Closed on this thread after each branch, and once `action` has ended. A driver that
            has leased the thread a queue of its own takes it back here. Nothing in it may raise.
    """

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        super().__init__(name=f"gpudsl {name}", daemon=True)
        self._has_ended, self._ended = False, Bell()
        self.on_exit = contextlib.ExitStack()
        self._work = [(copy_context(), action)]

    def start(self) -> None:
        """Raises `OutOfMemory` if the system allows no more threads."""
        try:
            super().start()
        except RuntimeError as error:
            raise OutOfMemory(f"the host cannot start a thread: {error}") from None

    def run(self) -> None:
        CURRENT.worker = self
        try:
            with self.on_exit:
                Context.run(*self._work.pop())
        finally:
            self._has_ended = True
            self._ended.ring()

    def finish(self) -> None:
        """Waits for the thread to end, if it has started.

        `join` comes last, since one that Ctrl-C interrupts may mark a live thread as ended.
        """
        if self.is_alive() and self is not CURRENT.worker:
            self._ended.wait(lambda: self._has_ended)
            self.join()


class _Current(threading.local):
    worker: Worker | None = None


CURRENT = _Current()  # `CURRENT.worker` is None on any other thread.
