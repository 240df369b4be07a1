"""Emits a stencil on a GPU: each thread loads its windows once, and computes a tile from them.

A tile may overhang the grid. Its windows are loaded all the same, from within their buffers, and
only what the kernel writes is accessed at just the points that exist.
"""

import itertools
import math
from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from typing import TypeAlias

from gpudsl.base.dtypes import DType
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term, stack
from gpudsl.compiler.schedule.gpu.context import BlockContext
from gpudsl.compiler.schedule.gpu.stencil_plans import Stencil, Window, offset_of, plan_stencil

_Points: TypeAlias = dict[tuple[int, int], Term]  # A value at each row and lane of a tile.
_Piece: TypeAlias = tuple[ir.Access, range]  # An access to some lanes of a row.


def stencil_emitter(kernel: k.Kernel, target: CodegenTarget) -> BlockContext | None:
    """The kernel emitted in register tiles, or None if it is no stencil."""
    stencil = plan_stencil(kernel, target)
    return stencil and _Tiles(stencil, target)


class _Tiles(BlockContext):
    """A thread takes one tile at a time. `corner` is its first position on each axis."""

    def __init__(self, stencil: Stencil, target: CodegenTarget) -> None:
        kernel, tile, windows = stencil
        super().__init__(kernel, target, target.threads)
        self.tile, self.layout = tile, f"register tiles of {tile.rows} x {tile.lanes}"
        self.seen: dict[Hashable, Term] = {}  # Loads that no axis moves, by value and position.
        sizes = {
            x: {tile.row_axis: tile.rows, tile.last: tile.lanes}.get(x, 1) for x in kernel.grid
        }
        extents = {axis: kernel.axes[axis].extent for axis in kernel.grid}
        extents[tile.last] += max(tile.shifts)
        counts = {axis: ceil_div(extents[axis], sizes[axis]) for axis in kernel.grid}
        with (
            self.block_each(math.prod(counts.values()), self.threads) as (first, total),
            self.builder.when((task := first + self.thread) < total),
        ):
            self.corner = {x: at * sizes[x] for x, at in self.unflatten(task, counts).items()}
            loaded: dict[int, _Points] = {}
            for number, window in enumerate(windows):
                elements = self.load_window(number, window)
                for read in window.reads:
                    offset = offset_of(kernel, read)
                    loaded[read] = {x: elements[tile.element(offset, *x)] for x in tile.points}
            for value_id, (op, _, dtype) in enumerate(kernel.values):
                if isinstance(op, k.Read) and op.offset.terms and value_id not in loaded:
                    loaded[value_id] = self.load_own(value_id, op, dtype)
            for row in range(tile.rows):
                points = [self.compute_point(row, lane, loaded) for lane in range(tile.lanes)]
                for number, results in enumerate(zip(*points, strict=True)):
                    self.store_row(number, row, list(results))

    def base(self, offset: Affine) -> Term:
        """Where the terms of `offset` put the tile's corner."""
        self.index |= self.corner
        return self.position(Affine(offset.terms), None)

    def column(self, row: int, lane: int) -> Term:
        """A point's position on the last axis. It is unsigned, so one before the start is huge."""
        return self.corner[self.tile.last] + (lane - self.tile.shifts[row])

    def vector_access(self, buffer: int, offset: Term) -> ir.Access:
        return self.builder.access(self.buffer_pointer(buffer), offset)._replace(aligned=True)

    def load_window(self, number: int, window: Window) -> dict[int, Term]:
        """Its elements, as vectors or else, where those would leave the buffer, each clamped."""
        b, (op, _, dtype) = self.builder, self.kernel.values[window.reads[0]]
        assert isinstance(op, k.Read)
        end = max(x.size or x.within.end for x in self.kernel.touches(window.reads, ()))
        addresses = dict(self.addresses(number, window, self.base(op.offset)))

        def load_clamped(element: int) -> Term:
            offset = addresses[element].apply("min", b.size(("last", number), end - 1))
            return b.load(self.vector_access(op.buffer, offset), dtype, 1)

        if len(window.loads) == len(window.elements):
            return {element: load_clamped(element) for element in sorted(window.elements)}
        elements = {x: Accumulator(self.zero(dtype)) for x in sorted(window.elements)}
        room = end - (max(addresses) - min(addresses))
        is_inside = addresses[min(addresses)] < b.size(("room", number), max(0, room))
        with b.when(is_inside):
            for start, length in window.loads:
                vector = b.load(self.vector_access(op.buffer, addresses[start]), dtype, length)
                for lane in (n for n in range(length) if start + n in elements):
                    elements[start + lane].set(vector.extract(lane, 1))
        with b.when(~is_inside):
            for element, register in elements.items():
                register.set(load_clamped(element))
        return {element: register.get() for element, register in elements.items()}

    def addresses(self, number: int, window: Window, base: Term) -> Iterator[tuple[int, Term]]:
        """Each element that a window's loads cover. A run of neighbours shares one argument."""
        covered = [x for start, length in window.loads for x in range(start, start + length)]
        runs = itertools.groupby(enumerate(covered), lambda pair: pair[1] - pair[0])
        for run, (_, pairs) in enumerate(runs):
            elements = [element for _, element in pairs]
            origin = base + self.builder.size(("run", number, run), elements[0])
            yield from ((x, origin + (x - elements[0])) for x in elements)

    def pieces(self, key: Hashable, buffer: int, offset: Affine, row: int) -> Iterator[_Piece]:
        """Accesses to the points of a row that exist. Each is given within its own condition."""
        b, tile, start = self.builder, self.tile, self.tile.element(offset, row, 0)
        first, stop = self.base(offset) + b.size((key, row), start), self.extent(tile.last)
        with ExitStack() as conditions:
            if row and tile.row_axis is not None:
                exists = self.corner[tile.row_axis] + row < self.extent(tile.row_axis)
                conditions.enter_context(b.when(exists))
            exist = [self.column(row, lane) < stop for lane in range(tile.lanes)]
            is_whole, length = exist[0] & exist[-1], math.gcd(start, tile.lanes)
            with b.when(is_whole):
                for lane in range(0, tile.lanes, length):
                    yield self.vector_access(buffer, first + lane), range(lane, lane + length)
            if tile.lanes == 1:
                return
            with b.when(~is_whole):
                for lane in range(tile.lanes):
                    with b.when(exist[lane]):
                        yield self.vector_access(buffer, first + lane), range(lane, lane + 1)

    def load_own(self, value_id: int, op: k.Read, dtype: DType) -> _Points:
        """A read of a buffer that is updated in place, where a wider one would race."""
        points = {point: Accumulator(self.zero(dtype)) for point in self.tile.points}
        for row in range(self.tile.rows):
            for access, lanes in self.pieces(("read", value_id), op.buffer, op.offset, row):
                vector = self.builder.load(access, dtype, len(lanes))
                for lane in lanes:
                    points[row, lane].set(vector.extract(lane - lanes.start, 1))
        return {point: register.get() for point, register in points.items()}

    def compute_point(self, row: int, lane: int, loaded: dict[int, _Points]) -> list[Term]:
        """What each write stores. The builder shares the work that points have in common."""
        tile = self.tile
        self.index |= self.corner | {tile.last: self.column(row, lane)}
        if tile.row_axis is not None:
            self.index[tile.row_axis] += row
        for value_id, (op, operands, _) in enumerate(self.kernel.values):
            if value_id in loaded:
                self.terms[value_id] = loaded[value_id][row, lane]
            elif isinstance(op, k.Read | k.Gather):
                if (key := (value_id, *(self.terms[x].operand for x in operands))) not in self.seen:
                    self.seen[key] = self.evaluate(value_id)
                self.terms[value_id] = self.seen[key]
            else:
                self.terms[value_id] = self.evaluate(value_id)
        return [self.terms[write.value] for write in self.kernel.writes]

    def store_row(self, number: int, row: int, results: list[Term]) -> None:
        buffer, offset, _ = self.kernel.writes[number]
        for access, lanes in self.pieces(("write", number), buffer, offset, row):
            self.builder.store(access, stack(results[lanes.start : lanes.stop]))
