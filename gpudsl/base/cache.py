"""A thread-safe LRU cache, bounded by the total weight of its values."""

import contextlib
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

V = TypeVar("V")

# The capacity of a cache of compiled graphs, in steps, and the least that one graph counts for.
_MAX_STEPS, _MIN_GRAPH_WEIGHT = 200_000, 200


class Cache(Generic[V]):
    """Drops the least recently used entries once their weights pass `capacity`.

    The newest entry always stays. Two threads that miss together both build, and neither waits.
    """

    def __init__(self, capacity: int, weigh: Callable[[V], int] = lambda _: 1) -> None:
        self.capacity = capacity
        self._weigh = weigh
        self._entries: OrderedDict[Hashable, V] = OrderedDict()
        self._weight = 0
        self._lock = threading.RLock()
        _LIVE.add(weakref.ref(self, _LIVE.discard))

    def get(self, key: Hashable, build: Callable[[], V]) -> V:
        """The value kept under `key`, which `build` makes if there is none."""
        value = self.find(key)
        return self.put(key, build()) if value is None else value

    def find(self, key: Hashable) -> V | None:
        """The value kept under `key`, if there is one."""
        with self._lock:
            value = self._entries.get(key)
            if value is not None:
                self._entries.move_to_end(key)
            return value

    def put(self, key: Hashable, value: V) -> V:
        """Stores `value` unless `key` is already present, and returns `value`."""
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value
                self._weight += self._weigh(value)
            while self._weight > self.capacity and len(self._entries) > 1:
                self._weight -= self._weigh(self._entries.popitem(last=False)[1])
        return value

    def items(self) -> list[tuple[Hashable, V]]:
        """A snapshot of the entries, in no set order."""
        with self._lock:
            while True:
                # A collection may run a callback that discards an entry meanwhile.
                with contextlib.suppress(RuntimeError):
                    return list(dict.items(self._entries))

    def discard(self, key: Hashable) -> None:
        """Forgets the value under `key`, if there is one."""
        with self._lock:
            if (value := self._entries.pop(key, None)) is not None:
                self._weight -= self._weigh(value)

    def clear(self) -> None:
        """Forgets everything."""
        with self._lock:
            self._entries.clear()
            self._weight = 0


def compiled_graphs(steps: Callable[[V], int]) -> Cache[V]:
    """A cache with room for many small graphs, or for a few huge ones."""
    return Cache(_MAX_STEPS, lambda value: max(steps(value), _MIN_GRAPH_WEIGHT))


# A `WeakSet` would run Python as a finaliser, which drops an exception from a signal handler.
_LIVE: set[weakref.ref[Cache[Any]]] = set()


def _unlock_all() -> None:
    """Resets the locks after `fork`, since a thread that held one does not exist in the child."""
    for cache in filter(None, [reference() for reference in list(_LIVE)]):
        cache._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
