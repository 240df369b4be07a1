"""Lets an exception from a user's signal handler through code that catches exceptions.

Python runs a handler between any two instructions of the main thread, so its exception, often a
`TimeoutError`, seems to come from whatever was running. Only the traceback tells the two apart.
"""

import _thread
import contextlib
import inspect
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from itertools import pairwise
from traceback import walk_tb
from types import FrameType
from typing import TypeVar

from gpudsl.base.location import is_own_module

A = TypeVar("A")

POLL_SECONDS = 0.1  # A signal that reaches another thread does not wake the main one.


def is_from_handler(error: BaseException) -> bool:
    """Whether a signal handler raised `error`, below the frame that has now caught it."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return any(not _is_own(frame) and _is_handler(frame) for frame in frames[1:])


def reraise(error: BaseException | None) -> None:
    """Raises `error` if a signal handler raised it and gpudsl's own code has caught it."""
    traceback = None if error is None else error.__traceback__
    if error is not None and traceback and _is_own(traceback.tb_frame) and is_from_handler(error):
        raise error


@contextlib.contextmanager
def suppress(*kinds: type[BaseException]) -> Iterator[None]:
    """Like `contextlib.suppress`, but not for an exception from a signal handler."""
    try:
        yield
    except kinds as error:
        reraise(error)


def off_main_thread(action: Callable[[], A], cancel: Callable[[], None] = lambda: None) -> A:
    """Calls `action` where no handler can interrupt it, while this thread stays free to run them.

    If a handler raises, `cancel` is called and the exception goes on without waiting for `action`.
    """
    if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return action()
    results: list[A] = []
    errors: list[BaseException] = []
    finished = threading.Lock()
    finished.acquire()
    owned = [action]  # The thread outlives this call, so it must not keep what `action` holds.
    del action

    def work() -> None:
        try:
            results.append(owned.pop()())
        except BaseException as error:
            errors.append(error)
        finished.release()

    try:
        try:
            _thread.start_new_thread(work, ())  # `Thread.start` is not safe to interrupt.
        except RuntimeError as error:  # Python is ending, or has no more threads.
            reraise(error)
            work()
        while not finished.acquire(timeout=POLL_SECONDS):
            pass
    except BaseException:
        cancel()
        raise
    if errors:
        raise errors.pop()
    return results.pop()


def _is_own(frame: FrameType) -> bool:
    return is_own_module(frame.f_globals.get("__name__") or "")


def _is_handler(frame: FrameType) -> bool:
    """Whether `frame` was called with a signal's number and the frame that it interrupted.

    That finds a handler that has since been uninstalled. One that has deleted its arguments is
    found among those that are installed.
    """
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names[: frame.f_code.co_argcount]]
    if rest and isinstance(extra := values.get(rest), tuple):
        arguments += extra
    pairs = pairwise(arguments)
    if frame.f_back and any(type(x) is int and y is frame.f_back for x, y in pairs):
        return True
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers)
