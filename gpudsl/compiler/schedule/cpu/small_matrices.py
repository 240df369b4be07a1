"""The `small matrices` specialist for CPUs: each vector lane factorises a matrix of the batch."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

from gpudsl.base.dtypes import DType
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.lower.small_matrices import (
    RowProgram,
    lower_factorisation,
    matrices_of,
    row_program,
)
from gpudsl.compiler.schedule.cpu.context import CpuTarget
from gpudsl.compiler.schedule.cpu.lanes import SCRATCH_BYTES
from gpudsl.compiler.schedule.cpu.rows import RowEmitter
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.compiler.schedule.row_programs import (
    Array,
    ProgramEmitter,
    cost,
    flat_position,
    footprint,
)
from gpudsl.compiler.schedule.rows import Phase, RowKernel, find_rows
from gpudsl.graph.graph import Graph, Step

# The elements up to which this beats LAPACK: for one matrix, and for enough to fill the lanes.
_TINY, _SMALL, _ENOUGH = 64, 256, 8


def small_matrices_specialist(target: CpuTarget) -> Specialist[ir.Routine]:
    """The specialist for this processor."""
    processor = target.processor

    def claims(graph: Graph, step: Step) -> bool:
        if (found := matrices_of(graph, step)) is None:
            return False
        count, size = found
        most = SCRATCH_BYTES // 2 // processor.vector_bytes  # The rest is for transposing.
        if size > ((_SMALL if count >= _ENOUGH else _TINY) if processor.lapack else most):
            return False
        return footprint(row_program([graph.steps[x] for x in step.operands], step)) <= most

    def emit(kernel: k.Kernel) -> ir.Routine | None:
        rows = find_rows(kernel)
        if rows is None or not isinstance(program := rows.table.routine, RowProgram):
            return None
        return _Lanes(kernel, rows, program, target).finish("small matrices")

    return Specialist(claims, lower_factorisation, emit)


class _Lanes(RowEmitter):
    def __init__(
        self, kernel: k.Kernel, rows: RowKernel, program: RowProgram, target: CpuTarget
    ) -> None:
        self.program, self._numbers = program, itertools.count()
        super().__init__(kernel, rows, target, cost(program.body))

    def _shape(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.kernel.axes[axis].extent for axis in axes)

    def _operand(self, number: int) -> ir.Scratch:
        size = math.prod(self._shape(self.rows.table.operand_axes[number]))
        return self.vectors(("operand", number), size)

    def result(self) -> ir.Scratch:
        return self.vectors("result", self.rows.table.size)

    def operand_places(self, phase: Phase) -> Sequence[tuple[ir.Scratch, Term]]:
        index = [self.index[axis] for axis in phase.axes]
        place = flat_position(self.builder, index, self._shape(phase.axes))
        operands = enumerate(self.rows.table.operand_axes)
        return [(self._operand(number), place) for number, axes in operands if axes == phase.axes]

    def _array(self, dtype: DType, size: int) -> Array:
        return partial(self.at, self.vectors(("array", next(self._numbers)), size, dtype.itemsize))

    def routine(self) -> None:
        operands = [partial(self.at, self._operand(n)) for n in range(len(self.rows.operands))]
        emitter = ProgramEmitter(self.builder, self.arithmetic, self.lanes, self._array)
        emitter.run(self.program, operands, partial(self.at, self.result()), self.rows.dtype)
