"""Defers Ctrl-C to the run loop's safe points, so that it neither skips a cleanup nor is lost."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from gpudsl.base.location import is_library


class Interrupts:
    """Replaces Python's default SIGINT handler during a run. A user's handler is left in place.

    While `allowed` is false, a first Ctrl-C is only noted as `pending`, and the run loop raises it
    at its next safe point. A second one is raised at once, to escape a cleanup that hangs.
    """

    def __init__(self) -> None:
        self.allowed = False
        self.pending = False
        self.is_unwinding = False  # Whether the cleanups that are running are those of a Ctrl-C.
        self._previous: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            previous = signal.getsignal(signal.SIGINT)
            if previous is signal.default_int_handler or isinstance(previous, Interrupts):
                self._previous = previous
                signal.signal(signal.SIGINT, self)
        return self

    def __exit__(self, *_: object) -> None:
        previous = self._previous
        if previous is not None and signal.getsignal(signal.SIGINT) is self:
            signal.signal(signal.SIGINT, previous)
        self.raise_pending()

    def __call__(self, _signal: int, frame: FrameType | None) -> None:
        if self.allowed or self.pending:
            # Library code may be running as a finaliser, whose exceptions Python drops.
            self.pending = frame is not None and is_library(frame)
            self.allowed = False
            raise KeyboardInterrupt
        self.pending = True

    def raise_pending(self) -> None:
        """Raises the interrupt that was held back, if there is one."""
        if self.pending:
            self.pending = False
            raise KeyboardInterrupt
