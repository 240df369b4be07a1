"""The emitter context for CPUs: tasks, vector loops, prefetches and per-thread scratch memory."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from gpudsl.base.dtypes import I64, DType
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.digits import combined_pattern
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.kernel import DigitRead, Digits, Gather, Kernel, Read
from gpudsl.compiler.hardware import CACHE_LINE, Processor
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Builder, Term
from gpudsl.compiler.loops.dead_code import prune
from gpudsl.compiler.loops.digit_vectors import sum_in_lane
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.schedule.context import EmitterContext, Vector, backward_slice
from gpudsl.compiler.schedule.cpu.lanes import SCRATCH_BYTES
from gpudsl.compiler.schedule.cpu.speculation import speculative_read

LEAST_TASK_COST = 16_000  # In vector instructions: about what it costs to wake a thread.
TRANSPOSE_PREFETCH_ROWS = 2  # How many rows ahead a tiled transpose prefetches.
_SPARSEST_PREFETCH = 8  # What more lanes share, such as a scale, is left to the hardware.
_MOST_TRANSPOSED_LANES = 16  # The side of a square that is transposed in registers.


class CpuTarget(NamedTuple):
    """A processor, with the user's options."""

    processor: Processor
    fast_math: bool


class TaskContext(EmitterContext):
    """Emits one task: a block of the grid, run by one thread. `ranges` bounds it on each axis."""

    interleaves = True

    def __init__(self, kernel: Kernel, target: CpuTarget) -> None:
        self.processor = cpu = target.processor
        arithmetic = Arithmetic(cpu.converts_half, target.fast_math, has_fma=cpu.has_fma)
        super().__init__(kernel, arithmetic, self.make_builder())
        self._scratch: dict[Hashable, ir.Scratch] = {}
        self.scratch_bytes = 0  # In use now.
        self.tasks = 1
        self.has_dead_code = any(isinstance(op, Digits) for op, _, _ in kernel.values)
        self.ranges: dict[int, tuple[Term, Term]] = {}
        self.strips: dict[int, int] = {}  # For a long loop's axis, the positions between polls.

    def make_builder(self) -> Builder:
        """Where the code goes: by default, into a new routine."""
        return Builder(I64, self.processor.vector_bytes)

    def finish(self, emitter: str) -> ir.Routine:
        """The routine."""
        routine = self.builder.finish(self.tasks, emitter)
        return routine._replace(body=prune(routine.body, set())) if self.has_dead_code else routine

    def partition(self, blocks: Mapping[int, int], batch: int = 1, stripes: int = 0) -> None:
        """Sets `ranges`. A task spans `blocks` on those axes, and `batch` points of the others.

        With `stripes`, each thread's range of the tasks is that many blocks of the first axis,
        dealt out in turn (a block-cyclic distribution). The last few may be empty.
        """
        b, ranges = self.builder, self.ranges
        task = b.let("task", (), I64, 1)
        for axis in reversed(self.kernel.grid):
            extent, _, _, _, limit = self.kernel.axes[axis]
            block = blocks.get(axis, min(batch, extent))
            if axis not in blocks:
                batch //= block
            partitions, number = ceil_div(extent, block), task
            if stripes and axis == self.kernel.grid[0]:
                partitions = stripes * self.processor.threads
                number = task % stripes * b.size("threads", self.processor.threads) + task / stripes
            self.tasks *= partitions
            if axis != self.kernel.grid[0]:
                count = b.size(("blocks", axis), partitions)
                number, task = task % count, task / count
            if limit is None:  # An axis with a limit is never partitioned.
                size = b.size(("block", axis), block)
                stop = (number * size + size).apply("min", self.extent(axis))
                ranges[axis] = (
                    (number * size).apply("min", stop) if stripes else number * size,
                    stop,
                )

    @contextmanager
    def axis_loop(self, axis: int, start: Term, stop: Term, step: int = 1) -> Iterator[Term]:
        """Opens a loop along `axis`. If it is in `strips`, it is strip-mined to poll between them.

        That keeps the order of the iterations, and adds nothing to any one of them.
        """
        b = self.builder
        if axis not in self.strips:
            with b.loop(start, stop, step) as index:
                yield index
            return
        strip = b.size(("strip length", axis, step), ceil_div(self.strips[axis], step) * step)
        with b.loop(start, stop, strip) as first:
            with b.loop(first, (first + strip).apply("min", stop), step) as index:
                yield index
            b.emit(ir.Poll())

    @contextmanager
    def loops_over(self, axes: Iterable[int]) -> Iterator[None]:
        """Nested scalar loops over this task's range of each of `axes`."""
        with ExitStack() as loops:
            for axis in axes:
                self.index[axis] = loops.enter_context(self.builder.loop(*self.ranges[axis]))
            yield

    def vector_loop(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], object]
    ) -> None:
        """Emits `body` over a range of `axis`: a loop of full vectors, then a masked tail."""
        vector_end = self.vector_end(start, stop, lanes)
        self.main_loop(axis, start, vector_end, lanes, body)
        self.tail(axis, vector_end, stop, lanes, body)

    def overlapping_loop(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], object]
    ) -> None:
        """Like `vector_loop`, but the tail is a full vector that overlaps the one before.

        Masked stores are slow. `body` must be safe to run twice on an element, unless the kernel
        works in place.
        """
        if self.kernel.is_in_place():
            self.vector_loop(axis, start, stop, lanes, body)
            return
        end = (stop - start < lanes).select(start, stop)
        self.overlapping_vectors(axis, start, end, lanes, body)
        self.tail(axis, end, stop, lanes, body)

    def overlapping_vectors(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], object]
    ) -> None:
        """Covers a range, which is empty or at least one vector long, with full vectors."""
        with self.axis_loop(axis, start, stop, lanes) as first:
            self.index[axis] = first.apply("min", stop - lanes)
            self._vectorised(body, Vector(axis, lanes, None))

    def aligned_loop(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], object]
    ) -> None:
        """Like `vector_loop`, with a head peeled so that full vectors are cache-line aligned.

        They are aligned in the kernel's only result, as non-temporal stores require.
        """
        b, aligned = self.builder, self.aligned_start(axis, start, stop)
        vector_end = self.vector_end(aligned, stop, lanes)
        self.main_loop(axis, aligned, vector_end, lanes, body)
        with b.loop(0, 2) as end:  # The head and the tail share their code.
            low, high = (end == 0).select(start, vector_end), (end == 0).select(aligned, stop)
            self.tail(axis, low, high, lanes, body)

    def aligned_start(self, axis: int, start: Term, stop: Term) -> Term:
        """The first position of a range at which the only result starts a cache line, or `stop`."""
        b, ((buffer, offset, value_id),) = self.builder, self.kernel.writes
        self.index[axis], dtype = start, self.kernel.values[value_id].dtype
        memory, element_offset, *_ = self.buffer_access(buffer, offset, dtype)[0]
        assert isinstance(memory, ir.Buffer)
        address = b.let("argument", (b.literal(memory.argument),), I64, 1)
        first = (address >> dtype.itemsize.bit_length() - 1) + b.wrap(element_offset)
        return (start + (-first & CACHE_LINE // dtype.itemsize - 1)).apply("min", stop)

    def prefetch(self, value_id: int, axis: int, steps: int) -> None:
        """If the value is a contiguous vector read, prefetches it `steps` further along `axis`."""
        (op, operands, dtype), vector = self.kernel.values[value_id], self.vector
        if isinstance(op, DigitRead) and vector:
            self._prefetch_by_digits(value_id, op, vector, axis, steps)
        elif isinstance(op, Read | Gather) and vector:
            if op.offset.stride(vector.axis) != 1 or not (stride := op.offset.stride(axis)):
                return
            b, (access, lanes) = (
                self.builder,
                (
                    self.buffer_access(op.buffer, op.offset, dtype)
                    if isinstance(op, Read)
                    else self.indirect_access(value_id, op, self.terms[operands[0]])
                ),
            )
            first = b.wrap(access.offset) + self.stride(axis, stride) * steps
            for lane in range(0, lanes, CACHE_LINE // dtype.itemsize):
                b.emit(ir.Prefetch(access._replace(offset=(first + lane).operand), dtype))

    def _prefetch_by_digits(
        self, value_id: int, op: DigitRead, vector: Vector, axis: int, steps: int
    ) -> None:
        b, here, dtype = self.builder, self.index[axis], self.kernel.values[value_id].dtype
        moves = self.kernel.apparent_offsets()[value_id]
        if moves.stride(vector.axis) != 1 or not moves.stride(axis):
            return
        self.index[axis] = here + steps
        numerals, memory = self.numerals(value_id), self.buffer_pointer(op.buffer)
        first = self.position(op.offset, ("indirect", value_id))
        first += sum_in_lane(b, numerals, 0).convert(I64)
        self.index[axis] = here
        reach = max(combined_pattern([x.progression() for x in numerals], vector.lanes))
        span = vector.lanes if op.offset.stride(vector.axis) else min(reach + 1, vector.lanes)
        if span * _SPARSEST_PREFETCH < vector.lanes:
            return
        for lane in range(0, span, CACHE_LINE // dtype.itemsize):
            b.emit(ir.Prefetch(b.access(memory, first + lane), dtype))

    def transpose(
        self,
        value_id: int,
        across: tuple[int, Term, Term],
        along: tuple[int, Term, Term],
        longest: int,
        destination: Callable[[Term, Term], ir.Access],
        *,
        prefetches: bool = False,
        multiple: int = 1,
    ) -> None:
        """Computes a value in vectors `along` one range, and stores it in vectors `across` another.

        Squares are transposed in registers. A range is an axis, a start and a stop, and `along` is
        at most `longest`. `destination` gives the access for the distances from the two starts, and
        needs room for full vectors both ways. The last position `across` is repeated up to a
        multiple of `multiple`.
        """
        b, dtype = self.builder, self.kernel.values[value_id].dtype
        width = min(self.processor.vector_bytes // dtype.itemsize, _MOST_TRANSPOSED_LANES)
        (row, top, bottom), (column, left, right) = across, along
        strip = self.scratch(("strip", value_id), width * longest * dtype.itemsize)
        pitch = b.size(("strip", value_id), longest)

        def element() -> None:
            self.compute([value_id])
            offset = line * pitch + (self.index[column] - left)
            b.store(b.access(strip, offset), self.terms[value_id].splat(width))
            for source in backward_slice(self.kernel, [value_id]) if prefetches else ():
                self.prefetch(source, row, TRANSPOSE_PREFETCH_ROWS)

        with b.loop(0, (bottom - top + (multiple - 1)) & -multiple, width) as first:
            with b.loop(0, width) as line:
                self.index[row] = (top + first + line).apply("min", bottom - 1)
                self.vector_loop(column, left, right, width, element)
            with b.loop(0, right - left, width) as start:
                accesses = (b.access(strip, pitch * n + start) for n in range(width))
                square = transposed([b.load(access, dtype, width) for access in accesses])
                for n, vector in enumerate(square):
                    b.store(destination(first, start + n), vector)

    def vector_end(self, start: Term, stop: Term, lanes: int) -> Term:
        """Where the full vectors of a range end."""
        return stop if lanes == 1 else start + ((stop - start) & -lanes)

    def main_loop(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], object]
    ) -> None:
        """Emits `body` over a range that is a whole number of vectors."""
        with self.axis_loop(axis, start, stop, lanes) as self.index[axis]:
            self._vectorised(body, Vector(axis, lanes, None))

    def tail(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], object]
    ) -> None:
        """Emits `body`, masked, over a range that is at most one vector."""
        if lanes > 1:
            with self.builder.when(start < stop):
                self.index[axis] = self.builder.pin(start)
                self._vectorised(body, Vector(axis, lanes, stop - start))

    def _vectorised(self, body: Callable[[], object], vector: Vector) -> None:
        outer = self.vector
        self.vector = vector if vector.lanes > 1 else outer
        body()
        self.vector = outer

    def speculative_read(self, value_id: int, op: Read, dtype: DType) -> Term:
        return speculative_read(self, value_id, op, dtype)

    def buffer_access(self, buffer: int, offset: Affine, dtype: DType) -> tuple[ir.Access, int]:
        key, start = self.access_group(buffer, offset)
        pointer = self.builder.argument(key, ir.BufferArgument(buffer, start * dtype.itemsize))
        return self.access(ir.Buffer(pointer), Affine(offset.terms, offset.constant - start))

    def scratch(self, key: Hashable, size: int) -> ir.Scratch:
        """`size` bytes of the thread's scratch, the same ones for the same `key`."""
        if key not in self._scratch:
            start = self.builder.size(("scratch", key), self.scratch_bytes)
            self._scratch[key] = ir.Scratch(start.operand)
            self.scratch_bytes += ceil_div(size, CACHE_LINE) * CACHE_LINE
            if self.scratch_bytes > SCRATCH_BYTES:
                raise AssertionError(f"a kernel needs {self.scratch_bytes} bytes of scratch")
        return self._scratch[key]


def transposed(rows: list[Term]) -> list[Term]:
    """Transposes a square of vectors. Each round swaps off-diagonal blocks of twice the size."""
    lanes = range(size := len(rows))
    for half in (1 << bit for bit in range(size.bit_length() - 1)):
        rows = [
            rows[r & ~half].permute(
                rows[r | half], [(n & ~half | r & half) + size * bool(n & half) for n in lanes]
            )
            for r in lanes
        ]
    return rows
