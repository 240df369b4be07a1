"""Pauses Python's cyclic garbage collector around work that makes many short-lived objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Iterator[None]:
    """Reference counting frees nearly all that tracing and planning make.

    The collector would pass over those objects again and again, and then over the whole heap, for
    a fifth of the time. Of threads that overlap here, the first turns it back on when it leaves.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
