"""Memory that allocators keep for reuse, which is freed when any allocation fails."""

from collections.abc import Callable
from typing import Any, TypeVar

from gpudsl.base import signals
from gpudsl.base.errors import OutOfMemory

A = TypeVar("A")

# By the name of a pool, a function that frees its idle memory and says whether there was any.
POOLS: dict[str, Callable[[], bool]] = {}


def with_room(action: Callable[..., A], *args: Any) -> A:
    """Calls `action`, and once more if it runs out of memory while a pool has some to free."""
    try:
        return action(*args)
    except (MemoryError, OutOfMemory) as error:
        signals.reraise(error)
        # An `OutOfMemory` that stands for no library's error is a fixed limit, or a test's fault.
        is_exhausted = isinstance(error, MemoryError) or error.__context__ is not None
        if not (is_exhausted and sum(free() for free in list(POOLS.values()))):
            raise
    return action(*args)
