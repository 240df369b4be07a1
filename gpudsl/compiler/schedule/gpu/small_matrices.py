"""The `small matrices` specialist for GPUs: each thread factorises a matrix in private arrays."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from gpudsl.base.dtypes import DType
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.lower.small_matrices import (
    RowProgram,
    lower_factorisation,
    matrices_of,
    row_program,
)
from gpudsl.compiler.schedule.gpu.context import BlockContext
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.compiler.schedule.row_programs import Array, ProgramEmitter, flat_position, footprint
from gpudsl.compiler.schedule.rows import Phase, RowKernel, find_rows, lookup_offset, needed_for
from gpudsl.graph.graph import Graph, Step

_MOST_ELEMENTS = 144  # Of a matrix. A larger one has work enough for many threads.
_MOST_BYTES = 12 << 10  # A driver may reserve this much for every thread that can be resident.
_THREADS = 64  # Small blocks spread a short batch over more units.


def specialists(target: CodegenTarget) -> list[Specialist[ir.Routine]]:
    """The `small matrices` specialist."""

    def claims(graph: Graph, step: Step) -> bool:
        if (found := matrices_of(graph, step)) is None or found[1] > _MOST_ELEMENTS:
            return False
        operands = [graph.steps[x] for x in step.operands]
        return footprint(row_program(operands, step)) * operands[0].dtype.itemsize <= _MOST_BYTES

    def emit(kernel: k.Kernel) -> ir.Routine | None:
        rows = find_rows(kernel)
        if rows is None or not isinstance(program := rows.table.routine, RowProgram):
            return None
        return _Threads(kernel, rows, program, target).finish("small matrices")

    return [Specialist(claims, lower_factorisation, emit)]


class _Threads(BlockContext):
    def __init__(
        self, kernel: k.Kernel, rows: RowKernel, program: RowProgram, target: CodegenTarget
    ) -> None:
        super().__init__(kernel, target, min(_THREADS, target.threads))
        b, self.layout = self.builder, "a matrix for each thread"
        batch = {axis: kernel.axes[axis].extent for axis in rows.batch}
        shapes = [tuple(kernel.axes[x].extent for x in axes) for axes in rows.table.operand_axes]
        operands = [self._array(rows.dtype, math.prod(shape)) for shape in shapes]
        result = self._array(rows.dtype, rows.table.size)
        with (
            self.block_each(math.prod(batch.values()), self.threads) as (first, count),
            b.when(first + self.thread < count),
        ):
            self.index |= self.unflatten(first + self.thread, batch)
            own = list(zip(rows.operands, rows.table.operand_axes, shapes, operands, strict=True))
            for phase in rows.prologues:
                with self._loops(phase):
                    self.compute(phase.roots)
                    for root, axes, shape, array in (x for x in own if x[1] == phase.axes):
                        place = flat_position(b, [self.index[axis] for axis in axes], shape)
                        b.store(array(place), self.terms[root])
            emitter = ProgramEmitter(b, self.arithmetic, 1, self._array)
            emitter.run(program, operands, result, rows.dtype)
            with self._loops(rows.epilogue):
                for value_id in needed_for(kernel, rows.epilogue.roots):
                    if value_id in rows.lookups:
                        access = result(lookup_offset(self, rows, value_id))
                        self.terms[value_id] = b.load(access, rows.dtype, 1)
                    else:
                        self.terms[value_id] = self.evaluate(value_id)
                self.write(kernel.writes)

    def _array(self, dtype: DType, size: int) -> Array:
        return partial(self.builder.access, self.builder.private(dtype, size))

    @contextmanager
    def _loops(self, phase: Phase) -> Iterator[None]:
        with ExitStack() as loops:
            for axis in phase.axes:
                self.index[axis] = loops.enter_context(self.builder.loop(0, self.extent(axis)))
            yield
