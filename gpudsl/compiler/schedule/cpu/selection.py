"""Finds the first few elements of a sort on a CPU, in one pass and without sorting.

The best so far are kept in order. Most vectors hold nothing that beats the last of them.
"""

from gpudsl.base.dtypes import I64
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion.affine import Axis
from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.lower.sort_ops import SHORTEST_SELECTION, Select
from gpudsl.compiler.schedule.cpu.context import CpuTarget, TaskContext
from gpudsl.compiler.schedule.cpu.sort_keys import Keys

_TASK_KEYS = 1 << 15  # Of short rows that share a task.
_SCAN_VECTORS = 4  # That share one branch.


def emit_select(select: Select, target: CpuTarget) -> ir.Routine:
    """The routine for `select`."""
    return _Selection(select, target).finish("select")


class _Selection(TaskContext):
    """Scratch memory holds the best keys of a chunk, and their positions in it."""

    def __init__(self, select: Select, target: CpuTarget) -> None:
        grid = Kernel((Axis(select.rows, None), Axis(select.chunks, 0)), (0, 1), (), ())
        super().__init__(grid, target)
        b = self.builder
        self.keys = keys = Keys(b, select.order, self.processor.vector_bytes)
        self.count, length = b.size("count", select.count), b.size("length", select.length)
        nbytes = ceil_div(select.count, keys.lanes) * self.processor.vector_bytes
        self.best, self.positions = self.scratch("best", nbytes), self.scratch("positions", nbytes)
        size, longer = divmod(select.length, select.chunks)
        self.partition({0: max(1, _TASK_KEYS // select.length), 1: 1})
        with self.loops_over(grid.grid):
            row, chunk = self.index[0], self.index[1]
            start, stop = (
                n * b.size("chunk", size) + n.apply("min", b.size("longer", longer))
                for n in (chunk, chunk + 1)
            )
            self.origin = row * length + start
            self.scan(stop - start)
            first = (row * self.extent(1) + chunk) * self.count
            with b.loop(0, self.count) as rank:
                position = b.load(b.access(self.positions, rank), keys.dtype, 1).convert(I64)
                b.store(b.access(self.buffer_pointer(1), first + rank), start + position)

    def read(self, position: Term, lanes: int = 1) -> Term:
        access = self.builder.access(self.buffer_pointer(0), self.origin + position)
        return self.keys.load(access, lanes)

    def worst(self) -> Term:
        return self.builder.load(self.builder.access(self.best, self.count - 1), self.keys.dtype, 1)

    def scan(self, length: Term) -> None:
        """Leaves the best of the chunk in scratch memory."""
        b, keys = self.builder, self.keys
        width = min(_SCAN_VECTORS * keys.lanes, SHORTEST_SELECTION)
        # No key past all of the last `count` is wanted. That spares a chunk that keeps improving.
        bound = Accumulator(b.literal(~keys.last, keys.dtype))
        with b.loop(0, self.count) as position:
            self.insert(position, filled=position)
            bound.set(bound.get().apply("max", keys.of(self.read(length - 1 - position))))
        limit = Accumulator(keys.after(bound.get()).apply("min", self.worst()))
        with b.loop(self.count, length, width) as unseen:
            first = unseen.apply("min", length - width)
            bits = self.read(first, width)
            with b.when(keys.may_precede(bits, limit.get()).any()):
                block = keys.of(b.pin(bits))
                lanes = b.ramp(width, keys.dtype)

                def next_better(lane: Term) -> Term:
                    return ((block < limit.get()) & (lanes >= lane.convert(keys.dtype))).first()

                cursor = Accumulator(next_better(unseen - first))
                with b.when(cursor.get() < width), b.repeat() as again:
                    self.insert(first + cursor.get())
                    limit.set(limit.get().apply("min", self.worst()))
                    cursor.set(next_better(cursor.get() + 1))
                    again(cursor.get() < width)

    def insert(self, position: Term, filled: Term | None = None) -> None:
        """Puts an element after all that are no worse. Only `filled` places are in use."""
        b, dtype, lanes = self.builder, self.keys.dtype, self.keys.lanes
        key, new_position = self.keys.of(self.read(position)), position.convert(dtype)
        # The vector before the current one. No key goes before the least.
        earlier = [Accumulator(b.literal(~self.keys.last, dtype, lanes)) for _ in range(2)]
        with b.loop(0, self.count if filled is None else filled + 1, lanes) as first:
            places = b.access(self.best, first), b.access(self.positions, first)
            old = [b.load(place, dtype, lanes) for place in places]
            shifted = [
                x.get().permute(y, range(lanes - 1, 2 * lanes - 1))
                for x, y in zip(earlier, old, strict=True)
            ]
            changes, incoming = key < old[0], shifted[0].apply("max", key)
            kept = old[0]
            if filled is not None:
                is_empty = b.ramp(lanes, dtype) >= (filled - first).convert(dtype)
                changes, kept = changes | is_empty, is_empty.select(incoming, kept)
            positions = changes.select((key < shifted[0]).select(shifted[1], new_position), old[1])
            for n, new in enumerate((kept.apply("min", incoming), positions)):
                b.store(places[n], new)
                earlier[n].set(old[n])
