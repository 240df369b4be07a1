"""Elementwise kernels that read against the grain, done in tiles.

A task turns a square of each such operand over into scratch, and then goes along the rows.
"""

from contextlib import ExitStack
from functools import partial

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CACHE_LINE, TINY, Processor
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.schedule.cpu import traffic
from gpudsl.compiler.schedule.cpu.context import TaskContext
from gpudsl.compiler.schedule.cpu.tiles import even_block

_SIDE = 256
_STAGED_BYTES = 8  # For each element of a tile, which then stays in the second-level cache.
_SHORTEST_SIDE = 16
_UNIT = 64  # A whole number of lines and of vectors.


def emit_transposed(
    kernel: k.Kernel, processor: Processor, arithmetic: Arithmetic
) -> ir.Routine | None:
    """The routine for a kernel that tiles would help, or None."""
    has_loops = any(isinstance(x.op, k.Fold | k.Table | k.Scatter | k.Scan) for x in kernel.values)
    if len(kernel.grid) < 2 or has_loops:
        return None
    if not all(each.is_plain for each in kernel.programs(range(len(kernel.values)))):
        return None
    *outer, last = kernel.grid
    for axis in reversed(outer):
        staged = [
            at
            for at, (op, _, _) in enumerate(kernel.values)
            if isinstance(op, k.Read)
            and abs(op.offset.stride(axis)) == 1
            and abs(op.offset.stride(last)) > TINY
        ]
        if staged and min(kernel.axes[each].extent for each in (axis, last)) >= _SHORTEST_SIDE:
            tiles = _Tiles(kernel, processor, arithmetic, staged, axis)
            return tiles.builder.finish(tiles.tasks, "general")
    return None


class _Tiles(TaskContext):
    def __init__(
        self,
        kernel: k.Kernel,
        processor: Processor,
        arithmetic: Arithmetic,
        staged: list[int],
        grain: int,
    ) -> None:
        super().__init__(kernel, arithmetic)
        b, last = self.builder, kernel.grid[-1]
        nbytes = sum(kernel.values[at].dtype.itemsize for at in staged)
        side = _SIDE
        while side > _UNIT and side * side * nbytes > _SIDE * _SIDE * _STAGED_BYTES:
            side //= 2
        staged = staged[
            : _SIDE * _SIDE * _STAGED_BYTES // (side * side * 8) if side == _UNIT else None
        ]
        sizes = {x: kernel.axes[x].extent for x in (grain, last)}
        sizes = {x: even_block(n, -(-n // side), _UNIT) for x, n in sizes.items()}
        blocks, together = {}, side * side // (sizes[grain] * sizes[last])
        for axis in reversed(kernel.grid):
            if axis not in sizes:
                blocks[axis] = min(together, kernel.axes[axis].extent)
                together //= blocks[axis]
        self.tasks, ranges = self.tile([(blocks | sizes)[axis] for axis in kernel.grid])

        widest = max(4, *(each.dtype.itemsize for each in kernel.values))
        self.lanes = max(processor.vector_bytes, CACHE_LINE) // widest
        self.streams = traffic.streams(kernel, self.lanes, processor)
        pitch = sizes[last] + CACHE_LINE // 4  # So that its rows do not share a set of the cache.
        self.pitch, self.corner = b.size("pitch", pitch), (ranges[grain][0], ranges[last][0])
        self.tiles = {
            at: self.scratch(at, sizes[grain] * pitch * kernel.values[at].dtype.itemsize)
            for at in staged
        }
        is_far = traffic.is_uncached(kernel, processor)
        with ExitStack() as batch:
            for axis in (each for each in kernel.grid if each in blocks):
                self.index[axis] = batch.enter_context(b.loop(*ranges[axis]))
            for at in staged:
                spans = (last, *ranges[last]), (grain, *ranges[grain])
                self.turn_over(at, *spans, side, partial(self.place, at), processor, is_far=is_far)
            with b.loop(*ranges[grain]) as self.index[grain]:
                row = self.index[grain] - self.corner[0]
                body = partial(self.elements, row, is_far, grain)
                (self.stream if self.streams else self.cover)(last, *ranges[last], self.lanes, body)

    def place(self, at: int, column: Term, row: Term) -> ir.Access:
        return self.dense(self.tiles[at], row * self.pitch + column)

    def elements(self, row: Term, is_far: bool, grain: int) -> None:
        column = self.index[self.kernel.grid[-1]] - self.corner[1]
        for at, value in enumerate(self.kernel.values):
            if at in self.tiles:
                place = self.place(at, column, row)
                self.terms[at] = self.builder.load(place, value.dtype, self.lanes)
            else:
                self.terms[at] = self.evaluate(at)
                if is_far:
                    self.look_ahead(at, grain, 2)
        self.write(self.kernel.writes)
