"""A stand-in for cupy's memory pool, which keeps no memory but has the hazards of reusing it.

cupy keeps an arena of dropped blocks for each stream, and splits and merges them. So a new block is
taken to overlap every block that has been dropped into its arena, and inherits their accesses.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from gpudsl.interpreters.cuda.stand_in_races import History, Operation, Timeline


@dataclass
class _Arena:
    used: int = 0
    size: int = 0  # The most that has been in use, which a pool would keep.
    accesses: dict[Timeline, tuple[Operation, str]] = field(default_factory=dict)  # The latest.


class MemoryPool:
    """`cupy.cuda.MemoryPool`. Any thread may add the history of a dropped block to `_dropped`."""

    def __init__(self) -> None:
        self._arenas: defaultdict[Timeline, _Arena] = defaultdict(_Arena)
        self._blocks: dict[History, tuple[_Arena, int]] = {}
        self._dropped: deque[History] = deque()

    def _allocate(self, stream: Timeline, size: int) -> History:
        self._take_back()
        arena = self._arenas[stream]
        history = History(f"a block of {size} bytes", list(arena.accesses.values()))
        self._blocks[history] = arena, size
        arena.used += size
        arena.size = max(arena.size, arena.used)
        return history

    def _take_back(self) -> None:
        while self._dropped:
            if found := self._blocks.pop(history := self._dropped.popleft(), None):
                arena, size = found
                arena.used -= size
                for operation, kind in history.accesses():
                    latest = arena.accesses.get(operation.timeline)
                    if latest is None or latest[0].precedes(operation.clock):
                        arena.accesses[operation.timeline] = operation, kind

    def total_bytes(self) -> int:
        return sum(arena.size for arena in self._arenas.values())

    def free_bytes(self) -> int:
        self._take_back()
        return sum(arena.size - arena.used for arena in self._arenas.values())

    def free_all_blocks(self) -> None:
        self._take_back()
        for arena in self._arenas.values():
            arena.size = arena.used
