"""The threads on which the concurrent parts of a run take place."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from contextvars import copy_context

from gpudsl.base.errors import OutOfMemory
from gpudsl.base.signals import POLL_SECONDS


class Worker(threading.Thread):
    """Calls `action` in a copy of its creator's context. Whoever starts one waits for it.

    It is a daemon, so that a second Ctrl-C can end a process whose callback hangs.

    Attributes:
        on_exit: Closed on this thread once `action` has ended. A driver that has leased the thread
            a queue of its own takes it back here. Nothing in it may raise.
    """

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        super().__init__(name=f"gpudsl {name}", daemon=True)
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
        context, action = self._work.pop()
        with self.on_exit:
            context.run(action)

    def finish(self) -> None:
        """Waits for the thread to end, if it has started. Signal handlers still run meanwhile."""
        while self.is_alive():
            self.join(POLL_SECONDS)


class _Current(threading.local):
    worker: Worker | None = None


CURRENT = _Current()  # `CURRENT.worker` is None on any other thread.
