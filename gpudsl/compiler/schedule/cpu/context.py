"""What the CPU's emitters share: tasks, vector loops and scratch."""

import math
from collections.abc import Callable, Hashable, Sequence

from gpudsl.base.dtypes import I64, DType
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.kernel import Kernel, Read, Write
from gpudsl.compiler.hardware import CACHE_LINE, Processor
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.schedule.context import EmitterContext, Vector, backward_slice
from gpudsl.compiler.schedule.cpu.lanes import SCRATCH_BYTES

_MOST_TURNED_LANES = 16


class TaskContext(EmitterContext):
    """A frame for one thread, which runs a block of the grid."""

    def __init__(self, kernel: Kernel, arithmetic: Arithmetic) -> None:
        super().__init__(kernel, arithmetic, I64)
        self._scratch: dict[Hashable, ir.Scratch] = {}
        self.scratch_bytes = 0  # In use now.
        self.streams = False  # Whether whole vectors of results go around the caches.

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
            if self.kernel.axes[axis].limit is None:  # Any other is never cut.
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

    def cover(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], None]
    ) -> None:
        """Like `sweep`, but a last whole vector overlaps the one before: masked stores are slow."""
        end = (stop - start < lanes).select(start, stop)
        with self.builder.loop(start, end, lanes) as first:
            self.index[axis] = first.apply("min", stop - lanes)
            self._run(body, Vector(axis, lanes, None))
        self.last_pass(axis, end, stop, lanes, body)

    def stream(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], None]
    ) -> None:
        """Like `sweep`, but the whole vectors are those that start on a line of the result."""
        b, ((buffer, offset, at),) = self.builder, self.kernel.writes
        self.index[axis], dtype = start, self.kernel.values[at].dtype
        memory, within, *_ = self.element(buffer, offset, dtype)[0]
        assert isinstance(memory, ir.Buffer)
        address = b.let("argument", (b.literal(memory.argument),), I64, 1)
        first = (address >> dtype.itemsize.bit_length() - 1) + Term(b, within, len(b.blocks) - 1)
        aligned = (start + (-first & CACHE_LINE // dtype.itemsize - 1)).apply("min", stop)
        whole = self.whole_vectors(aligned, stop, lanes)
        self.passes(axis, aligned, whole, lanes, body)
        with b.loop(0, 2) as end:  # The two ends share their code.
            low, high = (end == 0).select(start, whole), (end == 0).select(aligned, stop)
            self.last_pass(axis, low, high, lanes, body)

    def write(self, writes: Sequence[Write]) -> None:
        if not self.streams or self.vector is None or self.vector.count is not None:
            return super().write(writes)
        for buffer, offset, at in writes:
            access, lanes = self.element(buffer, offset, self.kernel.values[at].dtype)
            self.builder.emit(ir.Store(access, self.terms[at].spread(lanes).operand, streams=True))
        return None

    def look_ahead(self, at: int, axis: int, steps: int) -> None:
        """If value `at` reads a run of memory, asks for what it will read `steps` along `axis`."""
        (op, _, dtype), vector = self.kernel.values[at], self.vector
        if isinstance(op, Read) and vector:
            if op.offset.stride(vector.axis) != 1 or not (stride := op.offset.stride(axis)):
                return
            b, (access, lanes) = self.builder, self.element(op.buffer, op.offset, dtype)
            first = Term(b, access.offset, len(b.blocks) - 1) + self.stride(axis, stride) * steps
            for lane in range(0, lanes, CACHE_LINE // dtype.itemsize):
                b.emit(ir.Prefetch(access._replace(offset=(first + lane).operand), dtype))

    def turn_over(
        self,
        at: int,
        across: tuple[int, Term, Term],
        along: tuple[int, Term, Term],
        longest: int,
        place: Callable[[Term, Term], ir.Access],
        processor: Processor,
        *,
        is_far: bool = False,
        whole: int = 1,
    ) -> None:
        """Computes value `at` in vectors `along` one range, and stores it in vectors `across` one.

        A range is an axis, a start and a stop, and `along` is at most `longest`. `place` is given
        the distance from each start. It needs room for whole vectors, both ways. The last position
        `across` is repeated up to a multiple of `whole`.
        """
        b, dtype = self.builder, self.kernel.values[at].dtype
        width = min(processor.vector_bytes // dtype.itemsize, _MOST_TURNED_LANES)
        (row, top, bottom), (column, left, right) = across, along
        strip = self.scratch(("strip", at), width * longest * dtype.itemsize)
        pitch = b.size(("strip", at), longest)

        def element() -> None:
            self.compute([at])
            offset = line * pitch + (self.index[column] - left)
            b.emit(ir.Store(self.dense(strip, offset), self.terms[at].spread(width).operand))
            for each in backward_slice(self.kernel, [at]) if is_far else ():
                self.look_ahead(each, row, 2)

        with b.loop(0, (bottom - top + (whole - 1)) & -whole, width) as first:
            with b.loop(0, width) as line:
                self.index[row] = (top + first + line).apply("min", bottom - 1)
                self.sweep(column, left, right, width, element)
            with b.loop(0, right - left, width) as start:
                places = (self.dense(strip, pitch * n + start) for n in range(width))
                square = _transposed([b.load(each, dtype, width) for each in places])
                for n, each in enumerate(square):
                    b.emit(ir.Store(place(first, start + n), each.operand))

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
            self.scratch_bytes += -(-size // CACHE_LINE) * CACHE_LINE
            if self.scratch_bytes > SCRATCH_BYTES:
                raise AssertionError(
                    f"a kernel was scheduled with {self.scratch_bytes} bytes of scratch"
                )
        return self._scratch[key]


def _transposed(rows: list[Term]) -> list[Term]:
    """Each round swaps the blocks off the diagonal, in squares of twice the last round's side."""
    lanes = range(size := len(rows))
    for half in (1 << bit for bit in range(size.bit_length() - 1)):
        rows = [
            rows[r & ~half].permute(
                rows[r | half], [(n & ~half | r & half) + size * bool(n & half) for n in lanes]
            )
            for r in lanes
        ]
    return rows
