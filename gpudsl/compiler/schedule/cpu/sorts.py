"""One pass of a merge sort on a CPU, in which each piece of the result is sorted in the cache.

A piece is made from a part of each of several runs. Their keys are copied to scratch memory, merged
in pairs, and written out as elements. The first pass has no runs yet, and makes short ones with a
sorting network, one in each lane. Later passes first search for the parts. The work is the same for
any order of the data.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from gpudsl.base.dtypes import I64
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion.affine import Axis
from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.lower.sort_ops import SortPass
from gpudsl.compiler.schedule.cpu.context import CpuTarget, TaskContext, transposed
from gpudsl.compiler.schedule.cpu.sort_keys import Keys
from gpudsl.compiler.schedule.cpu.sorting_networks import RADIX, sort_bitonic, sort_columns

_LONGEST_NETWORK = 256  # A longer run is made by merging. So many vectors stay in L1.
_MERGE_KEYS, _MERGE_VECTORS = 64, 8  # The most that a step of a merge gives. Fewer wait on latency.
_TASK_KEYS = 1 << 14  # Of short rows that share a task.
_TASK_PIECES, _LEAST_TASKS = 4, 4  # Pieces in one task share a search, if each thread has tasks.
_ROW, _GROUP, _PIECE, _KEY = range(4)  # The axes. A group is what becomes one run of the result.


def emit_sort(sort: SortPass, target: CpuTarget) -> ir.Routine:
    """The routine for `sort`. All passes over long rows have the same code."""
    return _SortPass(sort, target).finish("sort")


class _SortPass(TaskContext):
    """In scratch memory, each run is followed by `gap` sentinels, which hold the largest key."""

    def __init__(self, sort: SortPass, target: CpuTarget) -> None:
        groups, pieces = ceil_div(sort.length, sort.span), ceil_div(sort.span, sort.piece)
        axes = Axis(sort.rows, None), Axis(groups, _ROW), Axis(pieces, _GROUP)
        self.searches = sort.piece < sort.length
        self.merges = self.searches or sort.length > _LONGEST_NETWORK
        grid = (_ROW, _GROUP, _PIECE) if self.searches else (_ROW,)
        super().__init__(Kernel(axes, grid, (), ()), target)
        b = self.builder
        self.keys = Keys(b, sort.order, self.processor.vector_bytes)
        self.gap = min(_MERGE_KEYS, _MERGE_VECTORS * self.keys.lanes) if self.merges else 0
        self.length = b.size("length", sort.length)
        self.is_first = b.size("first", int(sort.width == 1)) if self.searches else b.literal(1)
        batch = self.allocate(sort)
        self.pad(self.tile + self.height * self.keys.lanes, self.tile_end)
        if self.searches:
            self.sort_pieces(sort, sort.rows * groups * pieces)
        else:
            self.sort_rows(sort, batch)

    def allocate(self, sort: SortPass) -> int:
        """Lays out scratch memory: two halves to merge between, and the network's tile.

        Gives the number of rows whose runs fill the lanes of the network.
        """
        b, lanes = self.builder, self.keys.lanes
        if sort.width == 1:
            runs = 1 << (ceil_div(sort.span, _LONGEST_NETWORK) - 1).bit_length()
            width, batch = ceil_div(sort.span, runs * lanes) * lanes, max(1, lanes // runs)
            height, half = min(width, sort.span), batch * runs * (width + self.gap) + lanes
        else:
            width, runs, batch = sort.width, ceil_div(sort.span, sort.width), 1
            height, half = lanes, (ceil_div(sort.piece, lanes) + 1) * lanes + runs * self.gap
        levels, tile = (height - 1).bit_length(), half * (1 + self.merges)
        end = tile + max(1 << levels, RADIX, lanes) * lanes
        self.memory = self.scratch("keys", end * self.keys.dtype.itemsize)
        self.width, self.half = b.size("width", width), b.size("half", half)
        self.height, self.network_levels = b.size("height", height), b.size("network", levels)
        self.tile, self.tile_end = b.size("tile", tile), b.size("tile end", end)
        self.merge_levels = b.size("merges", (runs - 1).bit_length())
        if self.searches:  # For each run: its part's bounds, and the keys in the parts before it.
            nbytes = (runs + 1) * I64.itemsize
            self.starts, self.stops, self.sums = (self.scratch(n, nbytes) for n in range(3))
            self.search_levels = b.size("search", width.bit_length())
        return batch

    def entry(self, table: ir.Scratch, run: Term) -> Term:
        return self.builder.load(self.builder.access(table, run), I64, 1)

    def at(self, offset: Term, stride: int = 1) -> ir.Access:
        return self.builder.access(self.memory, offset, stride)

    def source(self, offset: Term, count: Term | None = None) -> ir.Access:
        return self.builder.access(self.buffer_pointer(0), self.origin + offset, 1, count)

    def run_end(self, run: Term) -> Term:
        return (run * self.width + self.width).apply("min", self.total)

    def part(self, run: Term) -> tuple[Term, Term]:
        """Where in the group the piece's part of a run starts and stops."""
        if self.searches:
            return self.entry(self.starts, run), self.entry(self.stops, run)
        return run * self.width, self.run_end(run)

    def before(self, run: Term) -> Term:
        """How many of the piece's keys come from earlier runs."""
        if self.searches:
            return self.entry(self.sums, run)
        return (run * self.width).apply("min", self.total)

    def each(self, count: Term) -> AbstractContextManager[Term]:
        """Opens a loop of `count` iterations, unless that is known to be one."""
        b = self.builder
        return nullcontext(b.literal(0)) if count.known == 1 else b.loop(0, count)

    def enter_group(self, origin: Term, total: Term, rows: Term) -> None:
        """Turns to the `total` elements from `origin` on, and the same ones of the next rows."""
        self.origin, self.total, self.rows = origin, total, rows
        self.runs = (
            (total + self.width - 1) / self.width if self.merges else self.builder.literal(1)
        )

    def sort_rows(self, sort: SortPass, batch: int) -> None:
        """Emits a task that sorts whole rows, `batch` at a time."""
        b, batch_keys = self.builder, batch * max(sort.length, self.keys.lanes)
        self.partition({_ROW: batch * max(1, _TASK_KEYS // batch_keys)})
        (first, stop), step = self.ranges[_ROW], b.size("batch", batch)
        with b.loop(first, stop, step) as row:
            self.enter_group(row * self.length, self.length, step.apply("min", stop - row))
            self.sort_piece(b.literal(0), self.length)

    def sort_pieces(self, sort: SortPass, count: int) -> None:
        """Emits a task that sorts neighbouring pieces of one group. The pass has `count` in all."""
        b, share = self.builder, count // (_LEAST_TASKS * self.processor.threads)
        self.partition({_ROW: 1, _GROUP: 1, _PIECE: max(1, min(share, _TASK_PIECES))})
        (row, _), (group, _), (first, last) = (self.ranges[axis] for axis in self.kernel.grid)
        span, size = b.size("span", sort.span), b.size("piece", sort.piece)
        total = span.apply("min", self.length - group * span)
        self.enter_group(row * self.length + group * span, total, b.literal(1))
        with b.loop(0, self.runs) as run:
            b.store(b.access(self.stops, run), run * self.width)
        reached = Accumulator(b.literal(0))
        with b.loop(first, last + 1) as boundary:  # The first one only finds where to start.
            start, stop = reached.get(), (boundary * size).apply("min", total)
            reached.set(stop)
            with b.loop(0, self.runs) as run:
                position = self.entry(self.stops, run)
                b.store(b.access(self.starts, run), position)
                end = (stop == total).select(self.run_end(run), position)
                b.store(b.access(self.stops, run), end)
            with b.when(stop < total):
                self.advance(stop - start)
            with b.when((boundary > first) & (start < stop)):
                before = Accumulator(b.literal(0))
                b.store(b.access(self.sums, b.literal(0)), b.literal(0))
                with b.loop(0, self.runs) as run:
                    low, high = self.part(run)
                    before.set(before.get() + (high - low))
                    b.store(b.access(self.sums, run + 1), before.get())
                self.sort_piece(start, stop - start)

    def advance(self, count: Term) -> None:
        """Moves `stops` past the next `count` keys of the stable merge of the runs.

        Of the runs' next blocks of `step` keys, take the one that ends lowest. Fewer than `step`
        keys of each other run come before its end, so all of it is wanted while enough remain.
        """
        b, keys, wanted = self.builder, self.keys, Accumulator(count)
        with b.loop(0, self.search_levels) as level:
            step = b.literal(1) << self.search_levels - 1 - level
            with b.loop(self.runs * (step - 1), wanted.get(), step):
                least, best = Accumulator(b.literal(keys.last, keys.dtype)), Accumulator(step)
                with b.loop(0, self.runs) as number:
                    run = self.runs - 1 - number  # The first run wins a tie.
                    probe, end = self.entry(self.stops, run) + step, self.run_end(run)
                    key = keys.of(keys.load(self.source(probe.apply("min", end) - 1), 1))
                    wins = (probe <= end) & (key <= least.get())
                    least.set(wins.select(key, least.get()))
                    best.set(wins.select(run, best.get()))
                run = best.get()
                b.store(b.access(self.stops, run), self.entry(self.stops, run) + step)
                wanted.set(wanted.get() - step)

    def sort_piece(self, start: Term, count: Term) -> None:
        """Writes `count` elements of the group from `start` on, in each row of the batch."""
        b, keys, pitch = self.builder, self.keys, self.width + self.gap
        is_inexact = self.read_keys(self.runs * pitch)
        with b.loop(0, self.is_first * self.rows * self.runs, keys.lanes) as run:
            self.form_runs(run * pitch, pitch)
        with self.each(self.rows) as row:
            base = row * (self.runs * pitch)
            if self.merges:
                self.merge_runs(base)
                base += (self.merge_levels & 1) * self.half
            if is_inexact is not None:
                with b.when(is_inexact):
                    self.restore_ties(row, base, count)
            first = self.origin + start + row * self.length

            def write(offset: Term, active: Term | None) -> None:
                vector = b.load(self.at(base + offset), keys.dtype, keys.lanes)
                b.store(
                    b.access(self.buffer_pointer(1), first + offset, 1, active),
                    keys.elements(vector),
                )

            self.each_vector(count, write)

    def each_vector(self, count: Term, body: Callable[[Term, Term | None], None]) -> None:
        """Emits `body` for the offset and the active lanes of each vector of `count` keys."""

        def step() -> None:
            assert self.vector is not None
            body(self.index[_KEY], self.vector.count)

        self.vector_loop(_KEY, self.builder.literal(0), count, self.keys.lanes, step)

    def pad(self, start: Term, stop: Term) -> None:
        """Stores sentinels in a range, and in up to a vector past it."""
        b, keys = self.builder, self.keys
        with b.loop(start, stop, keys.lanes) as offset:
            b.store(self.at(offset), b.literal(keys.last, keys.dtype, keys.lanes))

    def read_keys(self, row_pitch: Term) -> Term | None:
        """Copies the parts to scratch memory. For floats, gives whether they hold -0 or NaN."""
        b, keys = self.builder, self.keys
        least, largest = (Accumulator(b.literal(0, keys.dtype, keys.lanes)) for _ in range(2))
        with self.each(self.rows) as row, self.each(self.runs) as run:
            start, stop = self.part(run)
            first, base = (
                row * self.length + start,
                row * row_pitch + self.before(run) + run * self.gap,
            )

            def read(offset: Term, active: Term | None) -> None:
                bits = keys.load(self.source(first + offset, active), keys.lanes)
                b.store(self.at(base + offset), keys.of(bits))
                if keys.is_float:
                    least.set(least.get().apply("min", bits))
                    largest.set(largest.get().apply("max", keys.magnitude(bits)))

            self.each_vector(count := stop - start, read)
            self.pad(base + count, base + count.apply("max", self.is_first * self.width) + self.gap)
        if not keys.is_float:
            return None
        return (keys.is_negative_zero(least.get()) | keys.is_nan(largest.get())).any()

    def form_runs(self, base: Term, pitch: Term) -> None:
        """Sorts one run for each lane, by transposing them to the tile and back."""
        b, dtype, lanes = self.builder, self.keys.dtype, self.keys.lanes
        with b.loop(0, 2) as phase:
            inward = phase == 0
            down, up = inward.select(pitch, lanes), inward.select(lanes, pitch)
            with b.loop(0, self.width, lanes) as column:
                in_runs, in_tile = base + column, self.tile + column * lanes
                source, target = inward.select(in_runs, in_tile), inward.select(in_tile, in_runs)
                square = [b.load(self.at(source + down * n), dtype, lanes) for n in range(lanes)]
                for n, vector in enumerate(transposed(square)):
                    b.store(self.at(target + up * n), vector)
            with b.when(inward):
                sort_columns(
                    lambda row: self.at(self.tile + row * lanes),
                    dtype,
                    lanes,
                    self.height,
                    self.network_levels,
                )

    def merge_runs(self, base: Term) -> None:
        """Merges neighbouring runs until one is left, from each half of scratch to the other."""
        b = self.builder
        with b.loop(0, self.merge_levels) as level:
            reach, side = b.literal(1) << level, (level & 1) * self.half
            with b.loop(0, self.runs, reach + reach) as run:
                other, end = ((run + reach * n).apply("min", self.runs) for n in (1, 2))
                low, middle, high = map(self.before, (run, other, end))
                first = base + run * self.gap
                # A run with no neighbour is merged with its own sentinels.
                second = (other < self.runs).select(base + other * self.gap, first)
                left = first + side + low, first + side + middle
                right = second + side + middle, second + side + high
                self.merge(left, right, first + (self.half - side) + low, high - low)

    def merge(
        self, left: tuple[Term, Term], right: tuple[Term, Term], target: Term, count: Term
    ) -> None:
        """Merges two ranges of `count` keys in all, `gap` at a time.

        The lesser of one's next keys and the other's, reversed, are the next of both, and bitonic.
        """
        b, dtype, lanes, step = self.builder, self.keys.dtype, self.keys.lanes, self.gap
        cursors = Accumulator(left[0]), Accumulator(right[0])
        with b.loop(target, target + count, step) as offset:
            i, j = (cursor.get() for cursor in cursors)
            x = b.load(self.at(i), dtype, step)
            y = b.load(self.at(j + (step - 1), -1), dtype, step)
            taken, lesser = (y < x).first(), x.apply("min", y)
            cursors[0].set((i + taken).apply("min", left[1]))
            cursors[1].set((j + step - taken).apply("min", right[1]))
            vectors = [lesser.extract(lane, lanes) for lane in range(0, step, lanes)]
            for n, vector in enumerate(sort_bitonic(vectors)):
                b.store(self.at(offset + n * lanes), vector)
        self.pad(target + count, target + count + step)

    def restore_ties(self, row: Term, base: Term, count: Term) -> None:
        """Replaces the sorted keys of zeros, and of NaNs, with exact ones in the source's order."""
        b, keys = self.builder, self.keys
        with b.loop(0, 2) as kind:
            tie = (kind == 0).select(b.literal(keys.zero, keys.dtype), keys.nan)
            cursor, size = Accumulator(base), Accumulator(count)
            with b.repeat() as again:  # A binary search, for the first key that is not less.
                half = (size.get() + 1) >> 1
                is_less = b.load(self.at(cursor.get() + half - 1), keys.dtype, 1) < tie
                cursor.set(cursor.get() + is_less.select(half, 0))
                size.set(size.get() - half)
                again(size.get() > 0)
            found = b.load(self.at(first := cursor.get()), keys.dtype, 1)
            is_present = (first < base + count) & (found == tie)
            with (
                b.when(is_present),
                self.each(self.runs) as run,
                b.loop(*self.part(run)) as position,
            ):
                bits = keys.load(self.source(row * self.length + position), 1)
                is_tie = (keys.of(bits) == tie).convert(I64)
                # With no branch to mispredict: any other key goes to the tile, which is idle.
                b.store(self.at(self.tile + (cursor.get() - self.tile) * is_tie), keys.exact(bits))
                cursor.set(cursor.get() + is_tie)
