"""The register-tiled micro-kernel and operand packing that CPU matmul and attention share."""

from collections.abc import Callable

from gpudsl.base.dtypes import DType
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.cpu.context import CpuTarget, TaskContext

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

    def get(self, memory: ir.Scratch, offset: Term, lanes: int | None = None) -> Term:
        """Loads `lanes` elements of scratch, by default a row of the tile."""
        access = self.builder.access(memory, offset)
        return self.builder.load(access, self.dtype, lanes or self.tile_lanes)

    def put(self, memory: ir.Scratch, offset: Term, value: Term) -> None:
        """Stores all the lanes of `value` in scratch."""
        self.builder.store(self.builder.access(memory, offset), value)

    def pack(self, memory: ir.Scratch, offset: Term, value_id: int) -> None:
        """Computes a vector into scratch. Inactive lanes get 0, since stray subnormals are slow."""
        assert self.vector is not None
        self.compute([value_id])
        self.put(memory, offset, self.zero_inactive(self.terms[value_id].splat(self.vector.lanes)))

    def product(
        self, depth: Term, factor: Callable[[int, Term], Term], panel: Callable[[Term], Term]
    ) -> list[Term]:
        """The micro-kernel: each row's sum of `factor(row, i) * panel(i)`, for `i < depth`."""
        zero = self.builder.literal(0, self.dtype, self.tile_lanes)
        tile = [Accumulator(zero) for _ in range(self.tile_rows)]
        with self.builder.loop(0, depth) as term:
            vector = panel(term)
            for row, total in enumerate(tile):
                total.set(factor(row, term).mad(vector, total.get()))
        return [total.get() for total in tile]
