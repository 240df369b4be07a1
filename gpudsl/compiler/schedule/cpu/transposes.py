"""Tiles an elementwise kernel on a CPU when an operand is contiguous along an outer axis.

A task transposes a tile of each such operand into scratch, and then computes row by row.
"""

from functools import partial

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CACHE_LINE
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.cpu import traffic
from gpudsl.compiler.schedule.cpu.context import TRANSPOSE_PREFETCH_ROWS, CpuTarget, TaskContext
from gpudsl.compiler.schedule.cpu.tiles import even_block
from gpudsl.graph.primitives import Constant

_SIDE = 256  # Of the largest tile.
_STAGED_BYTES = 8  # Of scratch for each element of that tile, so that it stays in L2.
_MOVABLE = k.Read | k.Apply | k.Scalar | k.Within | k.Position | k.Combine | Constant
_UNIT = 64  # Sides are multiples of this: whole cache lines, and whole vectors.


def _before_transposing(kernel: k.Kernel, reads: list[int], last: int) -> list[int]:
    """What is computed from those reads alone, in their place if that is fewer values."""
    across, along = set(reads), set[int]()
    for value_id, (op, operands, _) in enumerate(kernel.values):
        moves = isinstance(op, k.Read) and op.offset.stride(last) and value_id not in across
        if moves or not isinstance(op, _MOVABLE) or not along.isdisjoint(operands):
            along.add(value_id)
        elif not across.isdisjoint(operands):
            across.add(value_id)
    used = {x for value_id in along for x in kernel.values[value_id].operands}
    ends = sorted(across & {*used, *(write.value for write in kernel.writes)})
    is_wide = all(
        kernel.values[x].dtype.itemsize >= kernel.values[reads[0]].dtype.itemsize for x in ends
    )
    return ends if len(ends) < len(reads) and is_wide else reads


class TransposingEmitter(TaskContext):
    """The reads `staged` are contiguous along `read_axis`, and the result along the last axis."""

    def __init__(
        self, kernel: k.Kernel, target: CpuTarget, read_axis: int, staged: list[int]
    ) -> None:
        super().__init__(kernel, target)
        b, last, processor = self.builder, kernel.grid[-1], target.processor
        staged = _before_transposing(kernel, staged, last)
        self.has_dead_code = True
        nbytes = sum(kernel.values[value_id].dtype.itemsize for value_id in staged)
        side = _SIDE
        while side > _UNIT and side * side * nbytes > _SIDE * _SIDE * _STAGED_BYTES:
            side //= 2
        if side == _UNIT:  # Any further reads stay strided.
            staged = staged[: _SIDE * _SIDE * _STAGED_BYTES // (side * side * 8)]
        extents = {x: kernel.axes[x].extent for x in (read_axis, last)}
        sizes = {x: even_block(n, ceil_div(n, side), _UNIT) for x, n in extents.items()}
        self.partition(sizes, batch=side * side // (sizes[read_axis] * sizes[last]))
        ranges = self.ranges

        widest = max(4, *(value.dtype.itemsize for value in kernel.values))
        self.lanes = max(processor.vector_bytes, CACHE_LINE) // widest
        self.non_temporal = traffic.is_non_temporal(kernel, self.lanes, processor)
        pitch = sizes[last] + CACHE_LINE // 4  # Padded, so that rows map to different cache sets.
        self.pitch, self.origin = b.size("pitch", pitch), (ranges[read_axis][0], ranges[last][0])
        area = sizes[read_axis] * pitch
        self.staging = {v: self.scratch(v, area * kernel.values[v].dtype.itemsize) for v in staged}
        prefetches = traffic.is_uncached(kernel, processor)
        with self.loops_over(axis for axis in kernel.grid if axis not in sizes):
            for value_id in staged:
                spans = (last, *ranges[last]), (read_axis, *ranges[read_axis])
                store = partial(self.staged_access, value_id)
                self.transpose(value_id, *spans, side, store, prefetches=prefetches)
            with b.loop(*ranges[read_axis]) as self.index[read_axis]:
                row = self.index[read_axis] - self.origin[0]
                body = partial(self.elements, row, prefetches, read_axis)
                loop = self.aligned_loop if self.non_temporal else self.overlapping_loop
                loop(last, *ranges[last], self.lanes, body)

    def staged_access(self, value_id: int, column: Term, row: Term) -> ir.Access:
        return self.builder.access(self.staging[value_id], row * self.pitch + column)

    def elements(self, row: Term, prefetches: bool, read_axis: int) -> None:
        column = self.index[self.kernel.grid[-1]] - self.origin[1]
        for value_id, value in enumerate(self.kernel.values):
            if value_id in self.staging:
                access = self.staged_access(value_id, column, row)
                self.terms[value_id] = self.builder.load(access, value.dtype, self.lanes)
            else:
                self.terms[value_id] = self.evaluate(value_id)
                if prefetches:
                    self.prefetch(value_id, read_axis, TRANSPOSE_PREFETCH_ROWS)
        self.write(self.kernel.writes)
