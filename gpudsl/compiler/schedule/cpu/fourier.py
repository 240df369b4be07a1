"""The `fft` specialist for CPUs: in-place butterflies on a block of rows, depth first.

Each short transform is finished while it is in the first-level cache, before the next is begun.
"""

import math
from collections.abc import Sequence
from functools import partial

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.lower.fourier import Butterflies, lower_transform, short_rows
from gpudsl.compiler.schedule.cpu.context import CpuTarget
from gpudsl.compiler.schedule.cpu.rows import RowEmitter
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.compiler.schedule.rows import Phase, RowKernel, butterfly, find_rows
from gpudsl.graph.graph import Graph, Step

_MOST_BLOCK_BYTES = 512 << 10  # A longer transform takes two passes.
# With so few rows most lanes would idle. A longer transform is then cut into more, shorter rows.
_FEW_ROWS, _LONGEST_WITH_FEW_ROWS = 4, 512
_COST_PER_STAGE = 12  # Of an element, in vector instructions.


def fourier_specialist(target: CpuTarget) -> Specialist[ir.Routine]:
    """The specialist for this processor."""
    processor = target.processor

    def claims(graph: Graph, step: Step) -> bool:
        if (found := short_rows(graph, step)) is None:
            return False
        rows, length = found
        fits = 2 * length * processor.vector_bytes <= _MOST_BLOCK_BYTES
        return fits and (rows > _FEW_ROWS or length <= _LONGEST_WITH_FEW_ROWS)

    def emit(kernel: k.Kernel) -> ir.Routine | None:
        rows = find_rows(kernel)
        if rows is None or not isinstance(routine := rows.table.routine, Butterflies):
            return None
        return _Transform(kernel, rows, routine, target).finish("fft")

    return Specialist(claims, partial(lower_transform, processor.registers // 2), emit)


class _Transform(RowEmitter):
    def __init__(
        self, kernel: k.Kernel, rows: RowKernel, routine: Butterflies, target: CpuTarget
    ) -> None:
        self.radices, self.length = routine.radices, routine.length
        super().__init__(kernel, rows, target, _COST_PER_STAGE * self.length * len(self.radices))

    def result(self) -> ir.Scratch:
        return self.vectors("rows", 2 * self.length)

    def operand_places(self, phase: Phase) -> Sequence[tuple[ir.Scratch, Term]]:
        place = self.rows.shared(self, 2, self.index[phase.axes[0]]).convert(self.builder.index)
        return [(self.result(), place * 2 + part) for part in (0, 1)]

    def routine(self) -> None:
        self._stages(self.builder.literal(0), len(self.radices) - 1)

    def _stages(self, start: Term, last: int) -> None:
        """The stages up to `last`, on the elements that they combine, from `start` on."""
        b, radix, apart = self.builder, self.radices[last], math.prod(self.radices[:last])

        def place(element: Term, part: int) -> ir.Access:
            return self.at(self.result(), element * 2 + part)

        if not last:
            places = [partial(place, start + t) for t in range(radix)]
            butterfly(self, self.rows, places, self.lanes, None)
            return
        with b.loop(0, radix * apart, apart) as offset:
            self._stages(start + offset, last - 1)
        with b.loop(0, apart) as j:
            places = [partial(place, start + j + t * apart) for t in range(radix)]
            root = j * b.size(("root", last), self.length // (radix * apart))
            butterfly(self, self.rows, places, self.lanes, root)
