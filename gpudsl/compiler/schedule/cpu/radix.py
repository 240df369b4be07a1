"""One pass of a radix sort. A task counts the digits in a chunk of a row, or moves that chunk."""

from gpudsl.base.dtypes import I64, U32, U64
from gpudsl.compiler.fusion.affine import Axis
from gpudsl.compiler.fusion.kernel import Kernel, RadixPass
from gpudsl.compiler.hardware import Processor
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.schedule.cpu.context import TaskContext

_TASK_WORDS = 1 << 14


def emit_radix(radix: RadixPass, processor: Processor, arithmetic: Arithmetic) -> ir.Routine:
    """The routine for `radix`."""
    grid = Kernel((Axis(radix.rows, None), Axis(radix.chunks, 0)), (0, 1), (), ())
    frame = _Pass(grid, radix, arithmetic, processor.vector_bytes // U32.itemsize)
    tasks, ranges = frame.tile([max(1, _TASK_WORDS // radix.length), 1])
    with frame.builder.loop(*ranges[0]) as row, frame.builder.loop(*ranges[1]) as chunk:
        (frame.move if radix.moves else frame.count)(row, chunk)
    return frame.builder.finish(tasks, "radix")


class _Pass(TaskContext):
    def __init__(self, grid: Kernel, radix: RadixPass, arithmetic: Arithmetic, lanes: int) -> None:
        super().__init__(grid, arithmetic)
        b, self.radix, self.lanes = self.builder, radix, lanes
        self.length, self.digits = b.size("length", radix.length), b.size("digits", 1 << radix.bits)
        self.size = b.size("chunk", -(-radix.length // radix.chunks))

    def at(self, memory: ir.Memory, offset: Term) -> ir.Access:
        return ir.Access(memory, offset.operand, self.builder.literal(1).operand)

    def counts(self, row: Term, chunk: Term, digit: Term) -> ir.Access:
        return self.at(self.whole(1), (row * self.extent(1) + chunk) * self.digits + digit)

    def span(self, row: Term, chunk: Term) -> tuple[Term, Term]:
        stop = (chunk * self.size + self.size).apply("min", self.length)
        return row * self.length + chunk * self.size, row * self.length + stop

    def word_and_digit(self, at: Term) -> tuple[Term, Term]:
        word = self.builder.load(self.at(self.whole(0), at), U64, 1)
        shift = self.builder.size("shift", self.radix.shift).convert(U64)
        return word, (word >> shift).convert(I64) & self.digits - 1

    def advance(self, counter: ir.Access) -> Term:
        before = self.builder.load(counter, U32, 1)
        self.builder.emit(ir.Store(counter, (before + 1).operand))
        return before

    def count(self, row: Term, chunk: Term) -> None:
        b = self.builder
        with b.loop(0, self.digits) as digit:
            b.emit(ir.Store(self.counts(row, chunk, digit), b.literal(0, U32).operand))
        with b.loop(*self.span(row, chunk)) as at:
            self.advance(self.counts(row, chunk, self.word_and_digit(at)[1]))

    def move(self, row: Term, chunk: Term) -> None:
        """A word goes after all with a lower digit, and after earlier ones with its own."""
        b, room = self.builder, U32.itemsize * max(self.lanes, 1 << self.radix.bits)
        cursors, totals = self.scratch("cursors", room), self.scratch("totals", room)

        def add_up() -> None:
            assert self.vector is not None
            active = None if self.vector.count is None else self.vector.count.operand
            total = Accumulator(b.literal(0, U32).spread(self.lanes))
            for memory, span in (
                (cursors, (b.literal(0), chunk)),
                (totals, (chunk, self.extent(1))),
            ):
                with b.loop(*span) as other:
                    counts = self.counts(row, other, self.index[2])._replace(count=active)
                    total.set(total.get() + b.load(counts, U32, self.lanes))
                b.emit(ir.Store(self.at(memory, self.index[2]), total.get().operand))

        self.sweep(2, b.literal(0), self.digits, self.lanes, add_up)
        lower = Accumulator(b.literal(0, U32))
        with b.loop(0, self.digits) as digit:
            cursor = self.at(cursors, digit)
            b.emit(ir.Store(cursor, (b.load(cursor, U32, 1) + lower.get()).operand))
            lower.set(lower.get() + b.load(self.at(totals, digit), U32, 1))
        with b.loop(*self.span(row, chunk)) as at:
            word, digit = self.word_and_digit(at)
            place = row * self.length + self.advance(self.at(cursors, digit)).convert(I64)
            b.emit(ir.Store(self.at(self.whole(2), place), word.operand))
            b.emit(ir.Prefetch(self.at(self.whole(2), place + 8), U64))
