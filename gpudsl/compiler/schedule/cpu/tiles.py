"""The register tile of a product, and the packing of its operands, for the CPU's specialists."""

from collections.abc import Callable

from gpudsl.base.dtypes import DType
from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.hardware import Processor
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.schedule.cpu.context import TaskContext

_TILE_VECTORS, _MOST_TILE_ROWS = 2, 12


def even_block(extent: int, pieces: int, unit: int) -> int:
    """The least multiple of `unit` that cuts `extent` into no more than that many `pieces`."""
    return -(-extent // (pieces * unit)) * unit


class TileContext(TaskContext):
    """A tile has `tile_rows` sums, each of `tile_lanes`. One register has `width` lanes."""

    def __init__(
        self, kernel: Kernel, processor: Processor, arithmetic: Arithmetic, dtype: DType
    ) -> None:
        super().__init__(kernel, arithmetic)
        self.dtype = dtype
        self.width = processor.vector_bytes // dtype.itemsize
        self.tile_lanes = _TILE_VECTORS * self.width
        # Besides the sums, registers hold a row of the panel and two broadcast elements.
        spare = processor.registers - _TILE_VECTORS - 2
        self.tile_rows = min(spare // _TILE_VECTORS, _MOST_TILE_ROWS)

    def array(self, key: str, elements: int) -> ir.Scratch:
        """Scratch for that many elements."""
        return self.scratch(key, elements * self.dtype.itemsize)

    def get(self, memory: ir.Scratch, offset: Term, lanes: int | None = None) -> Term:
        """A row of a tile, unless `lanes` is given."""
        return self.builder.load(self.dense(memory, offset), self.dtype, lanes or self.tile_lanes)

    def put(self, memory: ir.Scratch, offset: Term, value: Term) -> None:
        """Stores all the lanes of `value`."""
        self.builder.emit(ir.Store(self.dense(memory, offset), value.operand))

    def pack(self, memory: ir.Scratch, offset: Term, at: int) -> None:
        """Stores a vector of value `at`. Spare lanes are zero, since stray subnormals are slow."""
        assert self.vector is not None
        self.compute([at])
        value, mask = self.terms[at].spread(self.vector.lanes), self.vector.mask()
        self.put(memory, offset, value if mask is None else mask.select(value, 0))

    def product(
        self, terms: Term, factor: Callable[[int, Term], Term], panel: Callable[[Term], Term]
    ) -> list[Term]:
        """For each row of a tile, the sum over the terms of `factor(row, term) * panel(term)`."""
        zero = self.builder.literal(0, self.dtype).spread(self.tile_lanes)
        tile = [Accumulator(zero) for _ in range(self.tile_rows)]
        with self.builder.loop(0, terms) as term:
            vector = panel(term)
            for row, total in enumerate(tile):
                total.set(factor(row, term).mad(vector, total.get()))
        return [total.get() for total in tile]
