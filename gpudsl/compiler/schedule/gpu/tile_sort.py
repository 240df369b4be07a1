"""Sorts, or selects from, the chunks of rows that fit a block's shared memory.

Each element becomes a word with its key above its position in the chunk. No two words are equal, so
a sorting network is stable. A chunk is padded to a segment whose length is a power of two, and a
block takes the segments of as many rows as fill its tile.
"""

from gpudsl.base.integers import ceil_div, next_power_of_two
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.lower.gpu_sort_ops import TileSort, longest_tile, word_dtypes
from gpudsl.compiler.schedule.gpu.sort_context import SortContext
from gpudsl.compiler.schedule.gpu.sort_keys import Keys
from gpudsl.compiler.schedule.gpu.sorting_network import GROUP, Network, Word

_ROWS, _CHUNKS = range(2)  # The axes of the grid.


def emit_tile_sort(op: TileSort, target: CodegenTarget) -> ir.Routine:
    """The routine for `op`."""
    return _TileSort(op, target).finish("sort" if op.count == op.chunk else "select")


class _TileSort(SortContext):
    def __init__(self, op: TileSort, target: CodegenTarget) -> None:
        threads = min(
            target.threads, longest_tile(op.order.dtype, target.spec.shared_bytes) // GROUP
        )
        segment, run = (max(GROUP, next_power_of_two(n)) for n in (op.chunk, op.count))
        tile = max(segment, threads * GROUP)
        batch = min(op.rows, tile // segment)
        super().__init__(target, threads, (op.rows + batch) * op.length + tile)
        b, self.op, self.layout = self.builder, op, f"a bitonic network on tiles of {tile}"
        self.keys, self.parts = Keys(b, op.order), word_dtypes(op.order.dtype)
        self.network = Network(self, self.parts, tile)
        self.rows, self.length = b.size("rows", op.rows), b.size("length", op.length)
        self.batch, chunk = b.size("batch", batch), b.size("chunk", op.chunk)
        self.segment_bits = b.size("segment bits", segment.bit_length() - 1)
        self.run_bits = b.size("run bits", run.bit_length() - 1)
        size = self.batch << self.segment_bits
        grid = {_ROWS: ceil_div(op.rows, batch), _CHUNKS: ceil_div(op.length, op.chunk)}
        with self.grid_stride_loop(grid[_ROWS] * grid[_CHUNKS]) as (task, _):
            coordinates = self.unflatten(task, grid)
            self.first_row = coordinates[_ROWS] * self.batch
            self.start = coordinates[_CHUNKS] * chunk
            self.filled = chunk.apply("min", self.length - self.start)
            self.barrier()  # Other threads may still be reading the previous tile.
            self.read(size)
            self.network.sort(size, self.run_bits, merges=run > GROUP)
            if run < segment:
                self.network.keep_first_run(size, self.run_bits, self.segment_bits)
            self.write_results(coordinates[_CHUNKS])

    def split(self, number: Term, bits: Term) -> tuple[Term, Term]:
        """The row and the column of the tile's `number`th element, in rows of `1 << bits`."""
        return self.first_row + (number >> bits), number & (number.like(1) << bits) - 1

    def read(self, size: Term) -> None:
        """Fills the tile. Padding has the last key, and a later position than any element."""
        with self.builder.loop(self.thread, size, self.threads * GROUP) as first:
            places = self.lanes_from(first, GROUP, self.threads)
            rows, columns = self.split(places, self.segment_bits)
            inside = (rows < self.rows) & (columns < self.filled)
            offsets = inside.select(rows * self.length + self.start + columns, 0)
            keys = self.keys.of(self.keys.load(self.at(0, offsets), GROUP))
            self.network.store(places, self.packed(inside.select(keys, self.keys.last), columns))

    def packed(self, key: Term, column: Term) -> Word:
        dtype = self.parts[-1]
        if len(self.parts) > 1:
            return key, column.convert(dtype)
        return (key.convert(dtype) << 4 * dtype.itemsize | column.convert(dtype),)

    def unpacked(self, word: Word) -> tuple[Term, Term]:
        half = 4 * word[0].dtype.itemsize
        key, column = word if len(word) > 1 else (word[0] >> half, word[0] & (1 << half) - 1)
        return key.convert(self.keys.dtype), column.convert(self.builder.index)

    def write_results(self, chunk: Term) -> None:
        """Writes the start of each segment, as the `chunk`th part of its row of each result."""
        b, op = self.builder, self.op
        count, kept = b.size("count", op.count), b.size("kept", op.kept)
        first_result = len(op.operand_types())
        with b.loop(self.thread, self.batch << self.run_bits, self.threads) as number:
            row, rank = self.split(number, self.run_bits)
            with b.when((row < self.rows) & (rank < count.apply("min", self.filled))):
                place = (number >> self.run_bits << self.segment_bits) + rank
                key, column = self.unpacked(self.network.load(place))
                position, offset = self.start + column, row * kept + chunk * count + rank
                source = row * self.length + position
                if op.results.values:
                    b.store(self.at(first_result, offset), self.element(key, source))
                if op.results.positions is not None:
                    if op.carried is not None:
                        position = b.load(self.at(1, source), op.carried, 1)
                    access = self.at(first_result + op.results.values, offset)
                    b.store(access, position.convert(op.results.positions))

    def element(self, key: Term, source: Term) -> Term:
        """The element that has `key`. A zero or a NaN is read again, from the offset `source`."""
        bits = Accumulator(self.keys.elements(key))
        if (is_ambiguous := self.keys.is_ambiguous(key)) is not None:
            with self.builder.when(is_ambiguous):
                bits.set(self.keys.load(self.at(0, source), 1))
        return self.keys.stored(bits.get())
