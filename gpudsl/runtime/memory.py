"""Counts the bytes that a session has live, and enforces `memory_limit`."""

import weakref
from typing import Any

from gpudsl.base.errors import OutOfMemory


class Allocation:
    """A device buffer, counted for as long as this object lives."""

    __slots__ = ("__weakref__", "buffer")
    buffer: Any


class MemoryTracker:
    """The live allocations on one open device.

    An allocation may be dropped at any point in any thread, so releasing it takes no lock and runs
    no Python code.
    """

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self._sizes: dict[weakref.ref[Allocation], int] = {}

    @property
    def live(self) -> int:
        """The bytes allocated and not yet dropped."""
        return sum(self._sizes.copy().values())

    def reserve(self, sizes: list[int]) -> list[Allocation]:
        """One allocation for each size, or `OutOfMemory` and none."""
        allocations, known = [], self._sizes
        for size in sizes:
            allocations.append(Allocation())
            known[weakref.ref(allocations[-1], known.pop)] = size
        if self.limit is not None and (live := self.live) > self.limit:
            allocations.clear()
            raise OutOfMemory(
                f"{sum(sizes):,} bytes more are needed with {live - sum(sizes):,} live, "
                f"and memory_limit is {self.limit:,}"
            )
        return allocations
