"""Keeps daemon threads out of native libraries while the process exits.

Python ends a daemon thread by unwinding its stack when it next asks for the GIL, and a C++ library
that is on that stack aborts the process. Exit also destroys such a library's global state.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

A = TypeVar("A")

# A call that outlasts this is unlikely to return in the short time that exit then takes.
_PATIENCE_SECONDS = 1.0

_callers: dict[object, int] = {}  # The thread of each call that is under way.
_exiting: list[int] = []  # Once exit has begun, the thread that carries it out.


class _OnRelease:
    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    def __del__(self) -> None:
        self._action()


def after_exit_handlers(action: Callable[[], object]) -> None:
    """Calls `action` after every `atexit` handler, in whatever order those were registered.

    It may therefore stop daemon threads that a user's handler would wait for. `atexit` drops its
    handlers' arguments only when all have run.
    """
    atexit.register(id, _OnRelease(action))


def before_exit(action: Callable[..., A], *args: Any) -> A:
    """Calls `action`. Exit waits a moment for it, and a daemon thread then goes no further."""
    call = object()
    try:
        _callers[call] = threading.get_ident()
        if _exiting:
            _park()
        return action(*args)
    finally:
        _callers.pop(call, None)
        if _exiting:
            _park()


def _park() -> None:
    if (thread := threading.get_ident()) not in _exiting:
        for call in [call for call, caller in _callers.copy().items() if caller == thread]:
            del _callers[call]
        threading.Event().wait()


def _wait_for_callers() -> None:
    _exiting.append(thread := threading.get_ident())
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while set(_callers.copy().values()) - {thread} and time.monotonic() < deadline:
        time.sleep(0.001)


after_exit_handlers(_wait_for_callers)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_callers.clear)
