"""The three kernels of one pass of an LSD radix sort, by reduce-then-scan.

A block counts the digits in its partition of a row. A scan down the partitions tells it where its
keys of each digit go. It then takes a tile at a time, and puts that in order in shared memory, so
that neighbouring threads store neighbouring elements. No block waits for another.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from gpudsl.base.dtypes import U32, U64
from gpudsl.base.integers import ceil_div, next_power_of_two
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.lower.gpu_sort_ops import (
    LONGEST_RADIX_TILE,
    RADIX,
    Partitions,
    RadixCount,
    RadixScan,
    RadixScatter,
)
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES, WARP
from gpudsl.compiler.schedule.gpu.digit_ranks import (
    Ranker,
    SortingRanker,
    Tile,
    VotingRanker,
    choose_tile,
    exclusive_sums,
    own_digits,
)
from gpudsl.compiler.schedule.gpu.sort_context import SortContext, each_lane
from gpudsl.compiler.schedule.gpu.sort_keys import Keys

_ROW, _PART = range(2)  # The axes of a grid.
_COUNTED_KEYS = 16  # That a thread loads before it counts any.
_SCANNED_COUNTS = 8  # That a thread loads before it adds any.
_RESIDENT = 2  # Blocks of a scatter on a unit. With registers for three, it spills.
_SECTOR_DIGITS = 8  # Neighbouring counters that fill a sector of memory.


def emit_count(op: RadixCount, target: CodegenTarget) -> ir.Routine:
    """The routine for `op`."""
    return _Count(op, target).finish("radix")


def emit_scatter(op: RadixScatter, target: CodegenTarget) -> ir.Routine:
    """The routine for `op`."""
    return _Scatter(op, target).finish("radix")._replace(resident=_RESIDENT)


def _reach(partitions: Partitions) -> int:
    """A bound on the offsets in a matrix, and in its table of counts."""
    rows, length, span = partitions
    return rows * (length + 2 * RADIX) + span


class _Partitioned(SortContext):
    """Each task is one partition: the elements of a `row` from `start` to `stop`."""

    def __init__(self, op: RadixCount | RadixScatter, target: CodegenTarget, tile: Tile) -> None:
        super().__init__(target, tile.threads, _reach(op.partitions))
        b, self.partitions, self.tile = self.builder, op.partitions, tile
        self.keys = Keys(b, op.order)
        self.shift = b.size("shift", op.shift).convert(self.keys.dtype)

    @contextmanager
    def each_partition(self) -> Iterator[Term]:
        """Gives the number of the partition, among those of all rows."""
        b, (rows, length, span) = self.builder, self.partitions
        grid = {_ROW: rows, _PART: self.partitions.per_row}
        with self.grid_stride_loop(rows * grid[_PART]) as (task, _):
            coordinates = self.unflatten(task, grid)
            self.row, self.start = coordinates[_ROW], coordinates[_PART] * b.size("span", span)
            self.stop = (self.start + b.size("span", span)).apply("min", b.size("length", length))
            self.origin = self.row * b.size("length", length)
            yield task

    def digits(self, bits: Term) -> Term:
        return (self.keys.of(bits) >> self.shift).convert(U32) & RADIX - 1

    def share(self, first: Term, place: Term, stride: int) -> Term:
        """How many places from `place` on, `stride` apart, the tile at `first` has elements for."""
        left = (self.stop - first).apply("min", self.tile.length) + (stride - 1)
        return self.divmod(left.apply("max", place) - place, stride)[0]

    def in_tile(self, buffer: int, ranker: Ranker, first: Term) -> ir.Access:
        """A thread's elements of the tile at `first`, as far as the partition goes."""
        count = self.share(first, ranker.first, ranker.stride)
        return self.at(buffer, self.origin + first + ranker.first, ranker.stride, count)

    def read_tile(self, ranker: Ranker, first: Term, padding: int) -> tuple[Term, Term]:
        """A thread's elements of the tile at `first`, and their digits or else `padding`."""
        b, lanes = self.builder, self.tile.keys
        bits = self.keys.load(self.in_tile(0, ranker, first), lanes)
        inside = b.ramp(lanes, b.index) < self.share(first, ranker.first, ranker.stride)
        return bits, inside.select(self.digits(bits), padding)


class _Count(_Partitioned):
    def __init__(self, op: RadixCount, target: CodegenTarget) -> None:
        super().__init__(op, target, choose_tile(target, U32))
        self.layout = f"counts digits {'with atomics' if target.atomics else 'by sorting them'}"
        with self.each_partition() as partition:
            counts = self.by_atomics(op) if target.atomics else self.by_sorting()
            for digit, count in zip(own_digits(self), counts, strict=True):
                access = self.at(1, partition * RADIX + digit)
                self.builder.store(access, count.convert(op.partitions.counter))

    def by_atomics(self, op: RadixCount) -> list[Term]:
        """Each warp has a histogram. Between a head and a tail, it reads aligned vectors."""
        b, warps, lanes = (
            self.builder,
            self.threads // WARP,
            ACCESS_BYTES // op.order.dtype.itemsize,
        )
        histograms = self.shared("histograms", U32, warps * RADIX)
        own = self.divmod(self.thread, WARP)[0].convert(U32) * RADIX
        columns = [b.access(histograms, digit, RADIX) for digit in own_digits(self)]

        def count(bits: Term) -> None:
            for counter in each_lane(own + self.digits(bits)):
                b.emit(ir.Atomic("add", b.access(histograms, counter), b.literal(1, U32).operand))

        for column in columns:
            b.store(column, b.literal(0, U32, warps))
        self.barrier()
        start, stop = self.origin + self.start, self.origin + self.stop
        head, step = (start + (lanes - 1) & -lanes).apply("min", stop), self.threads * _COUNTED_KEYS
        tail = head + (stop - head & -step)
        with b.loop(head + self.thread * lanes, tail, step) as first:
            accesses = [self.at(0, first + n) for n in range(0, step, self.threads * lanes)]
            for bits in [self.keys.load(x._replace(aligned=True), lanes) for x in accesses]:
                count(bits)
        for first, end in (start, head), (tail, stop):
            with b.loop(first + self.thread, end, self.threads) as offset:
                count(self.keys.load(self.at(0, offset), 1))
        self.barrier()
        return [reduce(Term.__add__, each_lane(b.load(x, U32, warps))) for x in columns]

    def by_sorting(self) -> list[Term]:
        b, ranker = self.builder, SortingRanker(self, self.tile)
        totals = [Accumulator(b.literal(0, U32)) for _ in own_digits(self)]
        with b.loop(self.start, self.stop, self.tile.length, entered=True) as first:
            _, digits = self.read_tile(ranker, first, RADIX)
            self.barrier()  # Other threads may still be searching the previous tile.
            _, counts = ranker.rank(digits)
            for total, count in zip(totals, counts, strict=True):
                total.set(total.get() + count)
        return [total.get() for total in totals]


class _Scatter(_Partitioned):
    def __init__(self, op: RadixScatter, target: CodegenTarget) -> None:
        self.op, self.counter = op, op.partitions.counter
        # Wide offsets take as many registers as wide keys do, so they too get the shorter tile.
        is_wide = op.order.dtype.itemsize > U32.itemsize or _reach(op.partitions) >= 1 << 31
        self.word = U64 if is_wide else U32
        super().__init__(op, target, choose_tile(target, self.word))
        assert LONGEST_RADIX_TILE % self.tile.length == 0
        self.ranker = (VotingRanker if self.tile.votes else SortingRanker)(self, self.tile)
        method = "votes" if self.tile.votes else "sorting"
        self.layout = f"scatters tiles of {self.tile.length}, ranked by {method}"
        with self.each_partition() as partition:
            cursors = list(map(Accumulator, self.first_targets(partition)))
            with self.builder.loop(self.start, self.stop, self.tile.length, entered=True) as first:
                self.scatter_tile(first, cursors)

    def first_targets(self, partition: Term) -> list[Term]:
        """For each of a thread's own digits, the offset for the partition's first such key."""
        b, table = self.builder, len(self.op.operand_types()) - 1
        last = (self.row + 1) * b.size("table rows", self.partitions.per_row + 1) - 1
        earlier, totals = (
            [b.load(self.at(table, n * RADIX + x), self.counter, 1) for x in own_digits(self)]
            for n in (partition + self.row, last)
        )
        lesser = exclusive_sums(self, totals)
        return [
            self.origin + (x + y).convert(b.index) for x, y in zip(lesser, earlier, strict=True)
        ]

    def scatter_tile(self, first: Term, cursors: list[Accumulator]) -> None:
        """Padding has the last digit and the last places, so it gets the last ranks."""
        b, op, ranker, lanes = self.builder, self.op, self.ranker, self.tile.keys
        bits, digits = self.read_tile(ranker, first, RADIX - 1)
        starts, counts = ranker.rank(digits)
        bases = self.shared("bases", b.index, RADIX)  # A key's offset, less its rank.
        for digit, cursor, start, count in zip(
            own_digits(self), cursors, starts, counts, strict=True
        ):
            b.store(b.access(bases, digit), cursor.get() - start.convert(b.index))
            cursor.set(cursor.get() + count.convert(b.index))
        bits = ranker.reordered(bits.convert(self.word)).convert(self.keys.dtype)
        offsets = b.load(b.access(bases, self.digits(bits)), b.index, lanes)
        offsets = self.lanes_from(offsets + self.thread, lanes, self.threads)
        first_result, share = len(op.operand_types()), self.share(first, self.thread, self.threads)

        def write(buffer: int, values: Term) -> None:
            for lane in range(lanes):
                with b.when(share > lane):
                    b.store(self.at(buffer, offsets.extract(lane, 1)), values.extract(lane, 1))

        if op.results.values:
            write(first_result, self.keys.stored(bits))
        if op.results.positions is not None:
            positions = self.lanes_from(first + ranker.first, lanes, ranker.stride)
            if op.carried is not None:
                positions = b.load(self.in_tile(1, ranker, first), op.carried, lanes)
            self.barrier()  # Other threads may still be reading the keys.
            positions = ranker.reordered(positions.convert(self.word))
            write(first_result + op.results.values, positions.convert(op.results.positions))


def emit_scan(op: RadixScan, target: CodegenTarget) -> ir.Routine:
    """The routine for `op`.

    A block takes neighbouring digits of a row, and cuts their columns into slices. Each thread sums
    one slice, adds up the sums of those before it, and goes over its slice again.
    """
    (rows, _, _), parts, counter = op.partitions, op.partitions.per_row, op.partitions.counter
    threads = min(target.threads, RADIX)
    slices = min(threads // _SECTOR_DIGITS, next_power_of_two(ceil_div(parts, _SCANNED_COUNTS)))
    context = SortContext(target, threads, rows * (parts + slices + _SCANNED_COUNTS) * RADIX)
    b, context.layout = context.builder, "scans slices of the counts"
    width, total = b.size("width", threads // slices), b.size("partitions", parts)
    own = context.thread >> b.size("width bits", (threads // slices).bit_length() - 1)
    column, length = context.thread & width - 1, b.size("slice", ceil_div(parts, slices))
    start, stop = own * length, (own * length + length).apply("min", total)
    sums = context.shared("sums", counter, threads)
    with context.grid_stride_loop(rows * RADIX * slices // threads) as (task, _):
        row, digit = context.divmod(task * width + column, RADIX)

        def counts_from(part: Term) -> list[Term]:
            access = context.at(0, (row * total + part) * RADIX + digit, RADIX, stop - part)
            inside = context.lanes_from(part, _SCANNED_COUNTS) < stop
            return each_lane(inside.select(b.load(access, counter, _SCANNED_COUNTS), 0))

        def result(part: Term) -> ir.Access:
            return context.at(1, (row * (total + 1) + part) * RADIX + digit)

        running = Accumulator(b.literal(0, counter))
        with b.loop(start, stop, _SCANNED_COUNTS) as part:
            running.set(reduce(Term.__add__, counts_from(part), running.get()))
        context.barrier()  # Other threads may still be reading the previous sums.
        b.store(b.access(sums, context.thread), running.get())
        context.barrier()
        running.set(0)
        with b.loop(column, context.thread, width) as earlier:
            running.set(running.get() + b.load(b.access(sums, earlier), counter, 1))
        with b.loop(start, stop, _SCANNED_COUNTS) as part:
            for n, count in enumerate(counts_from(part)):
                with b.when(part + n < stop):
                    b.store(result(part + n), running.get())
                running.set(running.get() + count)
        with b.when(context.thread + width >= threads):  # The last slice.
            b.store(result(total), running.get())
    return context.finish("radix")
