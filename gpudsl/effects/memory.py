"""Counts the bytes that a session has live, and enforces `memory_limit`."""

import itertools
from typing import Any

from gpudsl.graph.errors import OutOfMemory


class Ledger:
    """The live allocations on one open device.

    It takes no lock, since buffers are released by finalisers, at any point in any thread.
    """

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._sizes: dict[int, int] = {}
        self._tickets = itertools.count()

    @property
    def live(self) -> int:
        """The bytes allocated and not yet dropped."""
        return sum(self._sizes.copy().values())

    def reserve(self, sizes: list[int]) -> "list[Allocation]":
        """One allocation for each size, or `OutOfMemory` and none."""
        made = [Allocation(self._sizes, next(self._tickets), size) for size in sizes]
        if self._limit is not None and (live := self.live) > self._limit:
            made.clear()
            raise OutOfMemory(
                f"{sum(sizes):,} bytes more are needed with {live - sum(sizes):,} live, "
                f"and memory_limit is {self._limit:,}"
            )
        return made


class Allocation:
    """A device buffer, counted for as long as this object lives."""

    __slots__ = ("_sizes", "_ticket", "buffer")

    def __init__(self, sizes: dict[int, int], ticket: int, size: int) -> None:
        self._sizes = sizes
        self._ticket = ticket
        self.buffer: Any = None
        sizes[ticket] = size

    def __del__(self) -> None:
        self._sizes.pop(self._ticket, None)
