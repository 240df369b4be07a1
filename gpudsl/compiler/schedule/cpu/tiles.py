"""The register-tiled micro-kernel and operand packing that the CPU's specialists share."""

from collections.abc import Callable, Sequence

from gpudsl.base.dtypes import DType
from gpudsl.base.integers import ceil_div, next_power_of_two
from gpudsl.compiler.fusion.kernel import Kernel, Read
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.cpu.context import CpuTarget, TaskContext

K_TILE = 256  # The terms of the inner axis that are packed at a time.
_TILE_VECTORS, _MOST_TILE_ROWS = 2, 12  # The registers in a row of the tile, and its rows.


def even_block(extent: int, partitions: int, unit: int) -> int:
    """The least multiple of `unit` that covers `extent` in at most `partitions` blocks."""
    return ceil_div(extent, partitions * unit) * unit


class TileContext(TaskContext):
    """The register tile is `tile_rows` by `tile_lanes` sums. One register has `width` lanes."""

    def __init__(self, kernel: Kernel, target: CpuTarget, dtype: DType) -> None:
        super().__init__(kernel, target)
        self.dtype = dtype
        self.width = self.processor.vector_bytes // dtype.itemsize
        self.tile_lanes = _TILE_VECTORS * self.width
        # Besides the sums, registers hold a row of the panel and two broadcast elements.
        spare = self.processor.registers - _TILE_VECTORS - 2
        self.tile_rows = min(spare // _TILE_VECTORS, _MOST_TILE_ROWS)

    def array(self, key: str, elements: int) -> ir.Scratch:
        """Scratch for that many elements of the tile's dtype."""
        return self.scratch(key, elements * self.dtype.itemsize)

    def get(self, memory: ir.Memory, offset: Term, lanes: int | None = None) -> Term:
        """Loads `lanes` elements of scratch, by default a row of the tile."""
        access = self.builder.access(memory, offset)
        return self.builder.load(access, self.dtype, lanes or self.tile_lanes)

    def put(self, memory: ir.Memory, offset: Term, value: Term) -> None:
        """Stores all the lanes of `value` in scratch."""
        self.builder.store(self.builder.access(memory, offset), value)

    def pack(self, memory: ir.Memory, offset: Term, value_id: int) -> None:
        """Computes a vector into scratch. Inactive lanes get 0, since stray subnormals are slow."""
        assert self.vector is not None
        self.compute([value_id])
        self.put(memory, offset, self.zero_inactive(self.terms[value_id].splat(self.vector.lanes)))

    def product(
        self, depth: Term, factor: Callable[[int, Term], Term], panel: Callable[[Term], Term]
    ) -> list[Term]:
        """The micro-kernel: each row's sum of `factor(row, i) * panel(i)`, for `i < depth`."""
        tile = self.wide_product(depth, factor, lambda term: [panel(term)], 1, self.tile_lanes)
        return [total for (total,) in tile]

    def wide_product(
        self,
        depth: Term,
        factor: Callable[[int, Term], Term],
        panel: Callable[[Term], list[Term]],
        count: int,
        lanes: int | None = None,
    ) -> list[list[Term]]:
        """The same for a panel of `count` vectors, which by default are one register each."""
        zero = self.builder.literal(0, self.dtype, lanes or self.width)
        tile = [[Accumulator(zero) for _ in range(count)] for _ in range(self.tile_rows)]
        with self.builder.loop(0, depth) as term:
            vectors = panel(term)
            for row, totals in enumerate(tile):
                scalar = factor(row, term)
                for vector, total in zip(vectors, totals, strict=True):
                    total.set(scalar.mad(vector, total.get()))
        return [[total.get() for total in totals] for totals in tile]

    def accumulate_tile(
        self, sums: ir.Scratch, tile: Sequence[tuple[Term, Term]], start: Term
    ) -> None:
        """Adds each vector to `sums` at its offset. The K-tile whose `start` is 0 stores it."""
        with self.builder.when(start == 0):
            for offset, total in tile:
                self.put(sums, offset, total)
        with self.builder.when(start > 0):
            for offset, total in tile:
                self.put(sums, offset, total + self.get(sums, offset, total.lanes))

    def pack_left(
        self,
        memory: ir.Scratch,
        value_id: int,
        rows: tuple[int, Term, Term],
        terms: tuple[int, Term, Term],
    ) -> None:
        """Packs `rows` (an axis, first and count) by `terms` (an axis, start and stop)."""
        (row_axis, first, count), (inner, start, stop) = rows, terms

        def element() -> None:
            self.pack(memory, row * K_TILE + (self.index[inner] - start), value_id)

        with self.builder.loop(0, self.tile_rows) as row:
            self.index[row_axis] = first + row.apply("min", count - 1)  # Padding repeats a row.
            self.vector_loop(inner, start, stop, self.tile_lanes, element)

    def prefetch_left(
        self, value_id: int, rows: tuple[int, Term], terms: tuple[int, Term], term: Term
    ) -> None:
        """In step `term` of the micro-kernel, prefetches one line of the next tile's rows."""
        height = next_power_of_two(self.tile_rows)
        self.index[rows[0]] = rows[1] + self.tile_rows + (term & height - 1)
        self.index[terms[0]] = terms[1] + (term & -height)
        for source in backward_slice(self.kernel, [value_id]):
            op, _, dtype = self.kernel.values[source]
            if isinstance(op, Read) and op.offset.stride(terms[0]) == 1:
                access, _ = self.buffer_access(op.buffer, op.offset, dtype)
                self.builder.emit(ir.Prefetch(access, dtype))


def lane_sums(vectors: list[Term], width: int) -> Term:
    """A vector with the sum of the lanes of each of `vectors`, whose number is a power of two."""
    count = len(vectors)
    while vectors[0].lanes > width:
        vectors = [low + high for low, high in (vector.halves() for vector in vectors)]
    while len(vectors) > 1 or vectors[0].lanes > count:
        size, total = vectors[0].lanes, len(vectors) * vectors[0].lanes
        if len(vectors) == 1:
            (vector,), evens = vectors, range(0, size, 2)
            vectors = [
                vector.permute(vector, evens) + vector.permute(vector, [n + 1 for n in evens])
            ]
            continue
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        if total == count:  # They only have to be joined.
            vectors = [a.permute(b, range(2 * size)) for a, b in pairs]
        else:
            evens, odds = range(0, 2 * size, 2), range(1, 2 * size, 2)
            vectors = [a.permute(b, evens) + a.permute(b, odds) for a, b in pairs]
    return vectors[0]
