"""Device memory from cupy's pool, which gets a block back only once it is safe to reuse.

The pool keeps a dropped block for the stream that allocated it, its *home*, and gives it out again
at once. That is safe if no other stream has used it. Any other block is held back until those uses
have run, as torch's `record_stream` does. But a host that runs ahead of the device would then take
ever more memory. So past a bound, the home stream waits for the oldest uses on the device.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from gpudsl.interpreters.cuda.context import Context
from gpudsl.interpreters.cuda.streams import Stream

# What is held back for one stream. Blocks are counted by the submission that used them last, since
# an item of a pipeline may have many. Those of two are held whatever their size: double buffering.
LEAST_HELD, MOST_HELD, MOST_HELD_BYTES = 2, 16, 256 << 20

_Uses: TypeAlias = tuple[tuple[Stream, int], ...]


@dataclass(slots=True)
class Sharing:
    """The accesses to a block that is not private to its home stream.

    Attributes:
        writer: The stream that wrote it last, at its tick `written`.
        uses: The tick of each stream's last access, from that write on.
        is_lent: The memory is another library's.
        is_exported: Another library may read it.
    """

    home: Stream
    writer: Stream
    written: int
    uses: dict[Stream, int]
    is_lent: bool = False
    is_exported: bool = False


class Block:
    """An allocation. It has no `__init__`, which would cost each launch Python calls.

    Attributes:
        pointer: Its `cupy.cuda.MemoryPointer`, whose address is `ptr`.
        stream: Its home, while no other stream has used it. Then it is None, and `sharing` is set.
        used: The tick of its last access, while it has a `stream`.
        written: That of its last write.
    """

    pointer: Any
    ptr: int
    stream: Stream | None
    sharing: Sharing | None = None
    used = written = 0


class Blocks:
    """Makes the blocks of one context, which must be current, and holds back shared ones."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._shared: dict[weakref.ref[Block], tuple[Any, Sharing]] = {}
        # Dropping runs no Python, which could take no lock and would lose a signal's exception.
        self._dropped: dict[weakref.ref[Block], None] = {}  # An ordered set.
        self._held: dict[Stream, dict[_Uses, list[Any]]] = {}  # By their home, oldest first.

    def adopt(self, stream: Stream, pointers: Iterable[Any]) -> list[Block]:
        """Blocks whose home is `stream`. If `pointers` is lazy, it can reuse what was held back."""
        if self._dropped or stream in self._held:
            with self._context._lock:
                self.release()
                self._trim(stream)
        blocks = []
        for pointer in pointers:
            blocks.append(block := Block())
            block.pointer, block.ptr, block.stream = pointer, pointer.ptr, stream
        return blocks

    def share(self, block: Block, *, is_lent: bool = False) -> Sharing:
        """Lets any stream use `block`. The context must be locked."""
        if home := block.stream:
            used = block.used or home.advance()
            block.sharing = Sharing(home, home, block.written or used, {home: used}, is_lent)
            if not is_lent:
                key = weakref.ref(block, self._dropped.setdefault)
                self._shared[key] = block.pointer, block.sharing
            block.stream = None
        assert block.sharing
        return block.sharing

    def release(self) -> bool:
        """Gives the pool the dropped blocks whose uses have run, and says if there were any."""
        if not (self._dropped or self._held):
            return False
        with self._context._lock:
            is_any = False
            for key in self._dropped.copy():  # An interrupt or a signal handler may come anywhere.
                if found := self._shared.get(key):
                    self._hold(*found)
                self._shared.pop(key, None)
                self._dropped.pop(key, None)
            for home, held in list(self._held.items()):
                for uses in list(held):
                    if not all(stream.has_run(tick) for stream, tick in uses):
                        break
                    is_any |= bool(held.pop(uses, None))
                if not held:
                    self._held.pop(home, None)
        return is_any

    def _hold(self, pointer: Any, sharing: Sharing) -> None:
        if sharing.is_exported:  # A consumer's work on the legacy stream precedes this tick.
            default = self._context.streams.default
            sharing.uses[default] = default.advance()
        if uses := tuple(use for use in sharing.uses.items() if use[0] is not sharing.home):
            self._held.setdefault(sharing.home, {}).setdefault(uses, []).append(pointer)

    def _trim(self, home: Stream) -> None:
        held = self._held.get(home, {})
        while len(held) > LEAST_HELD and (
            len(held) > MOST_HELD
            or sum(x.mem.size for pointers in held.values() for x in pointers) > MOST_HELD_BYTES
        ):
            for stream, tick in (oldest := next(iter(held))):
                home.follow(stream, tick)
            held.pop(oldest, None)
