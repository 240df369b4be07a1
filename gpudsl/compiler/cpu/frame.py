"""What the CPU's emitters share: tasks, vector loops and scratch."""

import math
from collections.abc import Callable, Hashable, Sequence

from gpudsl.compiler.cpu.lanes import SCRATCH_BYTES
from gpudsl.compiler.frame import Frame, Vector
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.graph.dtypes import I64, DType

_CACHE_LINE = 64


class TaskFrame(Frame):
    """A frame for one thread, which runs a block of the grid."""

    def __init__(self, kernel: Kernel, arithmetic: Arithmetic) -> None:
        super().__init__(kernel, arithmetic, I64)
        self._scratch: dict[Hashable, ir.Scratch] = {}
        self.scratch_bytes = 0  # In use now.

    def tile(self, blocks: Sequence[int]) -> tuple[int, dict[int, tuple[Term, Term]]]:
        """How many tasks `blocks` cut the grid into, and this task's range of each axis."""
        b, ranges, counts = self.builder, {}, []
        task = b.let("task", (), I64, 1)
        for axis, block in reversed(list(zip(self.kernel.grid, blocks, strict=True))):
            counts.append(-(-self.kernel.axes[axis].extent // block))
            number = task
            if axis != self.kernel.grid[0]:
                count = b.size(("blocks", axis), counts[-1])
                number, task = task % count, task / count
            size = b.size(("block", axis), block)
            ranges[axis] = number * size, (number * size + size).apply("min", self.extent(axis))
        return math.prod(counts), ranges

    def sweep(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], None]
    ) -> None:
        """Runs `body` over a range of `axis`, in whole vectors and then a partial one."""
        whole = self.whole_vectors(start, stop, lanes)
        self.passes(axis, start, whole, lanes, body)
        self.last_pass(axis, whole, stop, lanes, body)

    def whole_vectors(self, start: Term, stop: Term, lanes: int) -> Term:
        """Where the whole vectors of a range end."""
        return stop if lanes == 1 else start + ((stop - start) & -lanes)

    def passes(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], None]
    ) -> None:
        """Runs `body` over a range that is a whole number of vectors."""
        with self.builder.loop(start, stop, lanes) as self.index[axis]:
            self._run(body, Vector(axis, lanes, None))

    def last_pass(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], None]
    ) -> None:
        """Runs `body` over what is left of a range, which is less than a vector."""
        if lanes > 1:
            with self.builder.when(start < stop):
                self.index[axis] = self.builder.here(start)
                self._run(body, Vector(axis, lanes, stop - start))

    def _run(self, body: Callable[[], None], vector: Vector) -> None:
        outer = self.vector
        self.vector = vector if vector.lanes > 1 else outer
        body()
        self.vector = outer

    def dense(self, memory: ir.Scratch, offset: Term) -> ir.Access:
        """A whole vector of scratch."""
        return ir.Access(memory, offset.operand, self.builder.literal(1).operand)

    def element(self, buffer: int, offset: Affine, dtype: DType) -> tuple[ir.Access, int]:
        key, start = self.neighbourhood(buffer, offset)
        pointer = self.builder.argument(key, ir.BufferArgument(buffer, start * dtype.itemsize))
        return self.access(ir.Buffer(pointer), Affine(offset.terms, offset.constant - start))

    def scratch(self, key: Hashable, size: int) -> ir.Scratch:
        """`size` bytes of the thread's scratch, the same ones for the same `key`."""
        if key not in self._scratch:
            start = self.builder.size(("scratch", key), self.scratch_bytes)
            self._scratch[key] = ir.Scratch(start.operand)
            self.scratch_bytes += -(-size // _CACHE_LINE) * _CACHE_LINE
            if self.scratch_bytes > SCRATCH_BYTES:
                raise AssertionError(
                    f"a kernel was scheduled with {self.scratch_bytes} bytes of scratch"
                )
        return self._scratch[key]
