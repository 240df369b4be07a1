"""The `fft` specialist for GPUs: a block transforms a few short rows in shared memory.

The prologue stores each element at its digit-reversed place. Each stage is then in place, with a
butterfly in the registers of each thread and one barrier.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from gpudsl.base.dtypes import DType
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.lower.fourier import Butterflies, lower_transform, short_rows
from gpudsl.compiler.schedule.gpu.context import BlockContext
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.compiler.schedule.rows import (
    Phase,
    RowKernel,
    butterfly,
    find_rows,
    lookup_offset,
    needed_for,
)
from gpudsl.graph.graph import Graph, Step

_WIDEST_RADIX = 8
_BLOCK_ELEMENTS = 2048  # A butterfly for each thread of a usual block.
_COALESCED_ROWS = 8  # Where rows are interleaved in memory, so many of them fill its sectors.
_SHARED_UNIT = 256  # Shared arrays are a multiple of this long, so that few sizes need new code.
_ROW, _BUTTERFLY, _GROUP = -1, -2, -3  # Coordinates that are no axes of the kernel.


def _padded(position: int) -> int:
    return position + (position >> 5) + (position >> 10)


def _capacity(target: CodegenTarget, dtype: DType) -> int:
    """The complex numbers that fit a block's shared memory, with their padding."""
    room = target.spec.shared_bytes // (2 * dtype.itemsize) // _SHARED_UNIT * _SHARED_UNIT
    return room - (_padded(room) - room)


def specialists(target: CodegenTarget) -> list[Specialist[ir.Routine]]:
    """The `fft` specialist."""

    def claims(graph: Graph, step: Step) -> bool:
        if (found := short_rows(graph, step)) is None:
            return False
        return found[1] <= _capacity(target, graph.steps[step.operands[0]].dtype)

    def emit(kernel: k.Kernel) -> ir.Routine | None:
        rows = find_rows(kernel)
        if rows is None or not isinstance(routine := rows.table.routine, Butterflies):
            return None
        return _Transform(kernel, rows, routine, target).finish("fft")

    return [Specialist(claims, partial(lower_transform, _WIDEST_RADIX), emit)]


class _Transform(BlockContext):
    def __init__(
        self, kernel: k.Kernel, rows: RowKernel, routine: Butterflies, target: CodegenTarget
    ) -> None:
        super().__init__(kernel, target, target.threads)
        b, (prologue,), self.rows, self.length = self.builder, rows.prologues, rows, routine.length
        order = sorted(
            rows.batch, key=lambda x: prologue.contiguity(x) + rows.epilogue.contiguity(x)
        )
        self.batch = {axis: kernel.axes[axis].extent for axis in order}
        count, is_interleaved = math.prod(self.batch.values()), self._rows_are_adjacent
        least = _COALESCED_ROWS if is_interleaved(prologue) or is_interleaved(rows.epilogue) else 1
        most = min(count, _capacity(target, rows.dtype) // self.length)
        self.share = min(max(least, _BLOCK_ELEMENTS // self.length), most)
        size = ceil_div(_padded(self.share * self.length), _SHARED_UNIT) * _SHARED_UNIT
        self.parts = [self.shared(part, rows.dtype, size) for part in (0, 1)]
        self.pitch, self.layout = b.size("length", self.length), "rows in shared memory"
        with self._blocks_of_rows(count):
            self.barrier()  # Other threads may still be reading the previous rows.
            with self._elements(prologue) as (row, _):
                self.compute(prologue.roots)
                values = [self.terms[root] for root in prologue.roots]
                place = rows.shared(self, 2, self.index[prologue.axes[0]]).convert(b.index)
                for part, value in enumerate(values):
                    b.store(self._place(row * self.pitch + place, part), value)
            for stage in range(len(routine.radices)):
                self.barrier()
                self._stage(stage, routine.radices)
            self.barrier()
            with self._elements(rows.epilogue) as (row, is_real), b.when(is_real):
                for value_id in needed_for(kernel, rows.epilogue.roots):
                    is_lookup = value_id in rows.lookups
                    term = self._look_up(row, value_id) if is_lookup else self.evaluate(value_id)
                    self.terms[value_id] = term
                self.write(kernel.writes)

    @contextmanager
    def _blocks_of_rows(self, count: int) -> Iterator[None]:
        with self.block_each(ceil_div(count, self.share)) as (block, _):
            self.first = block * self.builder.size("share", self.share)
            self.count = self.builder.size("rows", count)
            yield

    def _rows_are_adjacent(self, phase: Phase) -> bool:
        """Whether memory is more contiguous from row to row than within one."""
        across = max(map(phase.contiguity, self.batch), default=None)
        return across is not None and across > max(map(phase.contiguity, phase.axes), default=0)

    @contextmanager
    def _each(self, key: object, counts: dict[int, int]) -> Iterator[dict[int, Term]]:
        """Shares a grid out among the threads, and gives the coordinates of a point."""
        outer, b = self.builder, self.builder
        with b.loop(
            self.thread, b.size((key, "points"), math.prod(counts.values())), self.threads
        ) as n:
            self.builder = b.scoped(key)  # Each grid has its own counts.
            coordinates = self.unflatten(n, counts)
            self.builder = outer
            yield coordinates

    @contextmanager
    def _elements(self, phase: Phase) -> Iterator[tuple[Term, Term]]:
        """Loops over a phase for the block's rows. Gives the row, and whether there is one."""
        within = {axis: self.kernel.axes[axis].extent for axis in phase.axes}
        rows = {_ROW: self.share}
        with self._each(
            phase.axes, within | rows if self._rows_are_adjacent(phase) else rows | within
        ) as at:
            row = at.pop(_ROW)
            self.index |= at | self.unflatten(
                (self.first + row).apply("min", self.count - 1), self.batch
            )
            yield row, self.first + row < self.count

    def _place(self, element: Term, part: int) -> ir.Access:
        """Padding keeps strides that are powers of two from falling in one bank."""
        return self.builder.access(self.parts[part], element + (element >> 5) + (element >> 10))

    def _stage(self, stage: int, radices: tuple[int, ...]) -> None:
        b, radix, apart = self.builder, radices[stage], math.prod(radices[:stage])
        groups = self.length // (radix * apart)
        counts = {_GROUP: self.share * groups, **({_BUTTERFLY: apart} if stage else {})}
        with self._each(("stage", stage), counts) as at:
            j = at.get(_BUTTERFLY, b.literal(0))
            start = at[_GROUP] * (radix * apart) + j
            places = [partial(self._place, start + t * apart) for t in range(radix)]
            butterfly(
                self, self.rows, places, 1, j * b.size(("root", stage), groups) if stage else None
            )

    def _look_up(self, row: Term, value_id: int) -> Term:
        b, offset = self.builder, lookup_offset(self, self.rows, value_id)
        element, affine = row * self.pitch + (offset >> 1), self.rows.lookups[value_id]
        if not any(stride % 2 for _, stride in affine.terms):
            return b.load(self._place(element, affine.constant % 2), self.rows.dtype, 1)
        re, im = (b.load(self._place(element, part), self.rows.dtype, 1) for part in (0, 1))
        return ((offset & 1) == 0).select(re, im)
