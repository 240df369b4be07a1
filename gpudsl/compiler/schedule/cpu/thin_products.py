"""Products of a few rows by a large matrix, which is streamed once and never packed.

Such a product is bound by memory. Each vector of the matrix is loaded, or unpacked from a narrower
type, straight into a register, and multiplied there by all of the rows. Vectors lie along whichever
axis the matrix is contiguous in.
"""

import math
import operator
from abc import abstractmethod
from functools import cache, partial, reduce

from gpudsl.base.integers import ceil_div, next_power_of_two, previous_power_of_two
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.cpu.context import LEAST_TASK_COST, CpuTarget
from gpudsl.compiler.schedule.cpu.tiles import K_TILE, TileContext, even_block, lane_sums
from gpudsl.compiler.schedule.cpu.triangles import needed_columns, triangle_mask
from gpudsl.compiler.schedule.matmul import NO_ROW, Product, strides

MOST_ROWS = 16
_LEAST_ELEMENTS = 1 << 12  # Of the matrix. A smaller one is as quick to pack.
_ROWS_BYTES = 32 << 10  # Of the packed rows, or of the running sums, so that they stay in L1.
_MOST_COLUMNS = 2048  # Of one task.
_STREAMS = 16  # The rows of the matrix that are read side by side, if it is contiguous in those.
_MOST_DOT_STREAMS = 4  # The same for its columns.
_UNPACKED_VECTORS = 4  # Of a column of quantised weights, in each step.
_GROUP_LANES = 64  # The same for very few rows, so that one scale serves them all.
_TASK_BYTES = 4 << 20  # Of the matrix. Smaller tasks break its streams, and larger ones its reuse.


def emit_thin(kernel: k.Kernel, target: CpuTarget, product: Product) -> ir.Routine | None:
    """The routine for `product`, or None if it has many rows or a small matrix."""
    columns, depth = (kernel.axes[axis].extent for axis in (product.column, product.inner))
    if product.row != NO_ROW and (
        kernel.axes[product.row].extent > MOST_ROWS or columns * depth < _LEAST_ELEMENTS
    ):
        return None
    along, across = (strides(kernel, product.right, x) for x in (product.inner, product.column))
    emitter = _Dots if 0 < along < across else _Updates
    return emitter(kernel, target, product).finish("matmul")


class _Thin(TileContext):
    """A task has a block of the columns. Scratch holds a K-tile of the `rows`, and the `sums`.

    Attributes:
        group: How many rows are multiplied at a time. They are padded to a multiple, `height`.
        depth: The terms in a K-tile.
    """

    group: int
    depth: int
    most_tasks_per_thread = 1  # Wider blocks are longer runs of memory.

    def __init__(self, kernel: k.Kernel, target: CpuTarget, product: Product) -> None:
        super().__init__(kernel, target, kernel.values[product.result].dtype)
        self.result, self.left, self.right, self.row, self.column, self.inner = product
        rows, b = 1 if self.row == NO_ROW else kernel.axes[self.row].extent, self.builder
        widest = self.choose_tile(rows)
        height, columns = even_block(rows, 1, self.group), kernel.axes[self.column].extent
        batch = [axis for axis in kernel.grid if axis not in (self.row, self.column)]
        count, threads = math.prod(kernel.axes[x].extent for x in batch), self.processor.threads
        cost = (height + 1) * ceil_div(columns, self.width) * kernel.axes[self.inner].extent
        nbytes = count * columns * kernel.axes[self.inner].extent * self.dtype.itemsize
        each = min(self.most_tasks_per_thread, ceil_div(nbytes, threads * _TASK_BYTES))
        wanted = min(each * threads if threads > 1 else 1, count * cost // LEAST_TASK_COST)
        across = even_block(ceil_div(columns, widest), 1, ceil_div(max(1, wanted), count))
        width = even_block(columns, across, unit := max(self.tile_lanes, _MOST_DOT_STREAMS))
        blocks = {self.column: width} | ({} if self.row == NO_ROW else {self.row: rows})
        self.partition(blocks, max(1, 4 * LEAST_TASK_COST // cost))

        self.count = b.literal(1) if self.row == NO_ROW else self.extent(self.row)
        self.height, self.pitch = b.size("height", height), b.size("pitch", width)
        self.rows = self.array("rows", height * self.depth)
        self.sums = self.array("sums", 2 * height * width)
        with self.loops_over(batch):
            (left, right), depth = self.ranges[self.column], self.extent(self.inner)
            with b.loop(0, self.height * self.pitch, self.tile_lanes) as offset:
                self.put(self.sums, offset, b.literal(0, self.dtype, self.tile_lanes))
            low, high = self.needed(left, right, unit)
            with b.loop(0, depth, self.depth) as start:
                stop = (start + self.depth).apply("min", depth)
                self.pack_rows(start, stop)
                self.multiply(start, stop, low, high)
                b.emit(ir.Poll())
            with b.loop(0, self.count) as row:
                self.at_row(row)
                finish = partial(self.finish_vector, row * self.pitch - left)
                self.vector_loop(self.column, left, right, self.width, finish)

    @abstractmethod
    def choose_tile(self, rows: int) -> int:
        """Sets `group`, `depth` and `tile_lanes`, and gives the most columns of a task."""

    @abstractmethod
    def multiply(self, start: Term, stop: Term, left: Term, right: Term) -> None:
        """Adds one K-tile to `sums`, for the columns from `left` to `right`."""

    def needed(self, left: Term, right: Term, unit: int) -> tuple[Term, Term]:
        """Those of the task's columns that a mask on the result does not drop."""
        mask, rows = triangle_mask(self.kernel, self.result), (left.like(0), self.count - 1)
        found = mask and needed_columns(self, mask, self.row, self.column, rows)
        if not found:
            return left, right
        low, high = (end.apply("max", left).apply("min", right) for end in found)
        return left + ((low - left) & -unit), high

    def at_row(self, row: Term) -> None:
        if self.row != NO_ROW:
            self.index[self.row] = row.apply("min", self.count - 1)  # Padding repeats a row.

    def pack_rows(self, start: Term, stop: Term) -> None:
        with self.builder.loop(0, self.height) as row:
            self.at_row(row)

            def element() -> None:
                self.pack(self.rows, row * self.depth + (self.index[self.inner] - start), self.left)

            self.vector_loop(self.inner, start, stop, self.tile_lanes, element)

    def stream(self, axis: int, ahead: int) -> Term:
        """The current vector of the matrix. What lies `ahead` on `axis` is prefetched."""
        assert self.vector is not None
        self.compute([self.right])
        for source in backward_slice(self.kernel, [self.right]) if ahead else ():
            self.prefetch(source, axis, ahead)
        return self.zero_inactive(self.terms[self.right].splat(self.vector.lanes))

    def finish_vector(self, offset: Term) -> None:
        self.epilogue(
            self.result, self.get(self.sums, offset + self.index[self.column], self.width)
        )


class _Updates(_Thin):
    """Adds a multiple of each row of the matrix to each row of sums, a few rows at a time."""

    def choose_tile(self, rows: int) -> int:
        most = self.processor.registers * 3 // 4
        self.group = ceil_div(rows, ceil_div(rows, most))
        self.group = even_block(self.group, 1, 2 if self.group > 2 else 1)
        self.tile_lanes = self.width * min(4, next_power_of_two(most // self.group + 1) // 2)
        self.depth = K_TILE
        return max(self.tile_lanes, min(_MOST_COLUMNS, _ROWS_BYTES // (rows * self.dtype.itemsize)))

    def multiply(self, start: Term, stop: Term, left: Term, right: Term) -> None:
        b, run = self.builder, self.height * self.pitch  # This K-tile's sums follow the totals.
        with b.loop(0, run, self.tile_lanes) as offset:
            self.put(self.sums, run + offset, b.literal(0, self.dtype, self.tile_lanes))

        def update() -> None:
            with b.loop(0, self.height, self.group) as top:
                origin = (
                    run + top * self.pitch + (self.index[self.column] - self.ranges[self.column][0])
                )
                offsets = [origin + self.pitch * row for row in range(self.group)]
                tile = [Accumulator(self.get(self.sums, offset)) for offset in offsets]
                with b.loop(first, (first + _STREAMS).apply("min", stop)) as self.index[self.inner]:
                    vector = self.stream(self.inner, _STREAMS)
                    term = top * self.depth + (self.index[self.inner] - start)
                    for row, total in enumerate(tile):
                        factor = self.get(self.rows, term + row * self.depth, 1)
                        total.set(factor.mad(vector, total.get()))
                for offset, total in zip(offsets, tile, strict=True):
                    self.put(self.sums, offset, total.get())

        with b.loop(start, stop, _STREAMS) as first:
            self.vector_loop(self.column, left, right, self.tile_lanes, update)
        with b.loop(0, run, self.tile_lanes) as offset:
            total = self.get(self.sums, offset) + self.get(self.sums, run + offset)
            self.put(self.sums, offset, total)


class _Dots(_Thin):
    """Takes the dot products of a few rows with a few columns, in vectors of sums for each pair.

    The columns are far apart, so that each is part of a long stream for the hardware to prefetch.
    Weights that are unpacked are taken one column at a time, for as many rows as possible.
    """

    most_tasks_per_thread = 4

    def choose_tile(self, rows: int) -> int:
        sources = [self.kernel.values[x].op for x in backward_slice(self.kernel, [self.right])]
        is_unpacked = any(isinstance(op, k.DigitRead) for op in sources)
        sums = self.processor.registers // 2
        self.group = ceil_div(rows, ceil_div(rows, sums if is_unpacked else sums // 2))
        self.streams = (
            1 if is_unpacked else min(_MOST_DOT_STREAMS, sums // next_power_of_two(self.group))
        )
        self.tile_lanes = self.width
        vectors = _UNPACKED_VECTORS if is_unpacked else max(1, sums // self.group // self.streams)
        self.step = max(vectors * self.width, _GROUP_LANES * (is_unpacked and rows < vectors))
        # So many sums for each pair hide the latency of a multiply-add.
        self.chains = min(vectors, previous_power_of_two(max(1, _UNPACKED_VECTORS // self.group)))
        fitting = _ROWS_BYTES // (next_power_of_two(rows) * self.dtype.itemsize)
        self.depth = min(K_TILE * self.chains * self.width, max(fitting, 4 * K_TILE))
        return _MOST_COLUMNS

    def multiply(self, start: Term, stop: Term, left: Term, right: Term) -> None:
        b, width, zero = self.builder, self.width, self.builder.literal(0, self.dtype, self.width)
        span = (right - left + (self.streams - 1)) >> self.streams.bit_length() - 1

        def step() -> None:
            origin = top * self.depth + (self.index[self.inner] - start)
            factors = cache(
                lambda row, lane: self.get(self.rows, origin + (row * self.depth + lane))
            )
            for column, pairs in zip(columns, tile, strict=True):
                self.index[self.column] = column.apply("min", right - 1)
                vector = self.stream(self.column, 0)
                for number, lane in enumerate(range(0, vector.lanes, width)):
                    part = vector.extract(lane, width) if vector.lanes > width else vector
                    for row, total in enumerate(totals[number % self.chains] for totals in pairs):
                        total.set(factors(row, lane).mad(part, total.get()))

        with b.loop(left, left + span) as first, b.loop(0, self.height, self.group) as top:
            columns = [first + span * stream for stream in range(self.streams)]
            tile = [
                [[Accumulator(zero) for _ in range(self.chains)] for _ in range(self.group)]
                for _ in columns
            ]
            rest = self.vector_end(start, stop, self.step) if self.step > width else start
            if self.step > width:
                self.main_loop(self.inner, start, rest, self.step, step)
            self.vector_loop(self.inner, rest, stop, width, step)
            sums = [reduce(operator.add, (x.get() for x in own)) for pairs in tile for own in pairs]
            offsets = [  # A column past the last has padding for its sum.
                (top + row) * self.pitch + (column - self.ranges[self.column][0])
                for column in columns
                for row in range(self.group)
            ]
            for some in range(0, len(sums), width):
                self.add_sums(offsets[some : some + width], sums[some : some + width])

    def add_sums(self, offsets: list[Term], vectors: list[Term]) -> None:
        """Adds the lanes of each vector to `sums` at its offset."""
        zero = self.builder.literal(0, self.dtype, self.width)
        padding = [zero] * (max(2, next_power_of_two(len(vectors))) - len(vectors))
        found = lane_sums([*vectors, *padding], self.width)
        for lane, offset in enumerate(offsets):
            self.put(self.sums, offset, found.extract(lane, 1) + self.get(self.sums, offset, 1))
