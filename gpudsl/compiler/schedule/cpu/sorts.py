"""Sorting on a CPU: one round of a merge sort, and one pass of a radix sort."""

from gpudsl.base.dtypes import I64, U32, U64
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion.affine import Axis
from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.lower.sorts import MergeRuns, RadixPass
from gpudsl.compiler.schedule.cpu.context import CpuTarget, TaskContext
from gpudsl.compiler.schedule.merge_sort import grid_of, merge_partition

_TASK_WORDS = 1 << 14  # The uint64 keys in a task: of a merge, or of short rows that share one.
_PREFETCH_WORDS = 8  # One cache line past where a key is stored.
_DIGIT_AXIS, _KEY_AXIS = 2, 3  # After the grid's rows and chunks.
_POLL_WORDS = 1 << 20  # The keys of a chunk between two polls of the cancel flag.


def emit_merge(merge: MergeRuns, target: CpuTarget) -> ir.Routine:
    """The routine for `merge`. A task merges a few partitions of the output."""
    grid, partition_length = grid_of(merge, _TASK_WORDS)
    context = TaskContext(grid, target)
    context.partition({0: max(1, _TASK_WORDS // merge.length), 1: _TASK_WORDS // partition_length})
    with context.loops_over(grid.grid):
        merge_partition(context, merge, partition_length, context.index[0], context.index[1])
    return context.finish("merge")


def emit_radix(radix: RadixPass, target: CpuTarget) -> ir.Routine:
    """The routine for `radix`. A task counts the digits in a chunk of a row, or moves it."""
    return _RadixPass(radix, target).finish("radix")


class _RadixPass(TaskContext):
    """Buffer 0 holds the keys, buffer 1 each chunk's histogram, and buffer 2 the moved keys."""

    def __init__(self, radix: RadixPass, target: CpuTarget) -> None:
        grid = Kernel((Axis(radix.rows, None), Axis(radix.chunks, 0)), (0, 1), (), ())
        super().__init__(grid, target)
        b, self.radix, self.lanes = self.builder, radix, self.processor.vector_bytes // U32.itemsize
        self.length, self.digits = b.size("length", radix.length), b.size("digits", 1 << radix.bits)
        self.size = b.size("chunk", ceil_div(radix.length, radix.chunks))
        self.partition({0: max(1, _TASK_WORDS // radix.length), 1: 1})
        self.strips[_KEY_AXIS] = _POLL_WORDS
        with self.loops_over(grid.grid):
            (self.distribute if radix.moves else self.histogram)(self.index[0], self.index[1])

    def counts(self, row: Term, chunk: Term, digit: Term) -> ir.Access:
        memory = self.buffer_pointer(1)
        return self.builder.access(memory, (row * self.extent(1) + chunk) * self.digits + digit)

    def span(self, row: Term, chunk: Term) -> tuple[Term, Term]:
        stop = (chunk * self.size + self.size).apply("min", self.length)
        return row * self.length + chunk * self.size, row * self.length + stop

    def key_and_digit(self, position: Term) -> tuple[Term, Term]:
        key = self.builder.load(self.builder.access(self.buffer_pointer(0), position), U64, 1)
        shift = self.builder.size("shift", self.radix.shift).convert(U64)
        return key, (key >> shift).convert(I64) & self.digits - 1

    def increment(self, counter: ir.Access) -> Term:
        before = self.builder.load(counter, U32, 1)
        self.builder.store(counter, before + 1)
        return before

    def histogram(self, row: Term, chunk: Term) -> None:
        b = self.builder
        with b.loop(0, self.digits) as digit:
            b.store(self.counts(row, chunk, digit), b.literal(0, U32))
        with self.axis_loop(_KEY_AXIS, *self.span(row, chunk)) as position:
            self.increment(self.counts(row, chunk, self.key_and_digit(position)[1]))

    def distribute(self, row: Term, chunk: Term) -> None:
        """Moves each key after all with a lower digit, and after earlier ones with its own."""
        b, nbytes = self.builder, U32.itemsize * max(self.lanes, 1 << self.radix.bits)
        cursors, totals = self.scratch("cursors", nbytes), self.scratch("totals", nbytes)

        def sum_histograms() -> None:
            assert self.vector is not None
            active = None if self.vector.count is None else self.vector.count.operand
            total = Accumulator(b.literal(0, U32, self.lanes))
            earlier, later = (b.literal(0), chunk), (chunk, self.extent(1))
            for memory, span in ((cursors, earlier), (totals, later)):
                with b.loop(*span) as other:
                    counts = self.counts(row, other, self.index[_DIGIT_AXIS])._replace(count=active)
                    total.set(total.get() + b.load(counts, U32, self.lanes))
                b.store(b.access(memory, self.index[_DIGIT_AXIS]), total.get())

        self.vector_loop(_DIGIT_AXIS, b.literal(0), self.digits, self.lanes, sum_histograms)
        lower = Accumulator(b.literal(0, U32))
        with b.loop(0, self.digits) as digit:
            cursor = b.access(cursors, digit)
            b.store(cursor, b.load(cursor, U32, 1) + lower.get())
            lower.set(lower.get() + b.load(b.access(totals, digit), U32, 1))
        with self.axis_loop(_KEY_AXIS, *self.span(row, chunk)) as position:
            key, digit = self.key_and_digit(position)
            destination = row * self.length + self.increment(b.access(cursors, digit)).convert(I64)
            moved = self.buffer_pointer(2)
            b.store(b.access(moved, destination), key)
            b.emit(ir.Prefetch(b.access(moved, destination + _PREFETCH_WORDS), U64))
