"""Keeps concurrent branches from all doing the same slow thing, such as compiling one graph."""

import contextlib
import os
import threading
from collections.abc import Hashable, Iterator

from gpudsl.base.cancellation import SCOPE, Bell

_flights: dict[Hashable, tuple[int, list[Bell]]] = {}  # The leader's thread, and those that wait.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_flights.clear)


@contextlib.contextmanager
def single_flight(key: Hashable) -> Iterator[None]:
    """Threads take turns at the block for `key`, which should first look in its cache.

    That holds only for threads in a cancel scope. Any other could not be stopped from waiting, and
    a signal handler's run might wait for the very code that it has interrupted.
    """
    if SCOPE.get() is None:
        yield
        return
    own: tuple[int, list[Bell]] = threading.get_ident(), []
    try:
        while (flight := _flights.setdefault(key, own))[0] != own[0]:
            flight[1].append(bell := Bell())
            bell.wait_in_scope(lambda: _flights.get(key) is not flight)
        yield
    finally:
        if _flights.get(key) is own:
            del _flights[key]
            for bell in own[1]:
                bell.ring()
