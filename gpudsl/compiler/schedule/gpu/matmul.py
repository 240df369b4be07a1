"""The GPU's tiled matmul, with prologue and epilogue fused. Subclasses supply the inner product.

A block computes one tile of the result. For each K-tile of the inner axis it stages both operands
in shared memory, and multiplies them into sums that stay in registers. The next K-tile is fetched
meanwhile, into a second buffer if there is room. Elementwise work on the product is done before
it is stored.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Axis
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.gpu.k_tiles import KTile, KTileContext
from gpudsl.compiler.schedule.matmul import NO_ROW, Product, find_product

_FETCH_COST = 32  # Of staging one element of an operand, in multiply-adds.
_BAND = 8  # Rows of tiles. With more, the blocks that run at once would share little more.


class Fragment(NamedTuple):
    """A thread's sums for adjacent columns, from this row and column of the tile."""

    row: Term
    column: Term
    sums: Term


class TiledProduct(KTileContext):
    """Tiling, staging and the epilogue, for any matrix unit.

    Attributes:
        block: The most threads in a block.
        least_shared: The shared memory, in bytes, below which it declines.
        shapes: The tile sizes to choose from, as rows and columns.
        run: The most terms to add serially, before the sums are added to separate totals.
    """

    name: ClassVar[str]
    block: ClassVar[int]
    least_shared: ClassVar[int] = 0
    shapes: ClassVar[tuple[tuple[int, int], ...]]
    run: ClassVar[int] = 256

    @classmethod
    def emit(cls, kernel: k.Kernel, target: CodegenTarget) -> ir.Routine | None:
        """The routine for a kernel built around one claimed product, or None to decline it."""
        found = find_product(kernel)
        product = found and cls.accept(kernel, found)
        if product is None or not cls.fits(target):
            return None
        if product.row == NO_ROW:
            (*batch, column), row = kernel.grid, len(kernel.axes)
            kernel = kernel._replace(axes=(*kernel.axes, Axis(1, None)), grid=(*batch, row, column))
            product = product._replace(row=row)
        return cls(kernel, target, product).finish(cls.name)

    @classmethod
    def fits(cls, target: CodegenTarget) -> bool:
        """Whether the device has the threads and the shared memory for one block."""
        spec = target.spec
        return cls.block <= spec.most_threads and cls.least_shared <= spec.shared_bytes

    @classmethod
    def accept(cls, kernel: k.Kernel, product: Product) -> Product | None:
        """The product, with the values to stage as its operands, or None to decline it."""
        return product

    @abstractmethod
    def multiply(self, sums: list[Accumulator], step: Term | int = 0) -> None:
        """Adds to `sums` the product of the two K-tiles that are staged for that step."""

    @abstractmethod
    def fragments(self, sums: list[Accumulator]) -> list[Fragment]:
        """This thread's share of the sums of a finished run."""

    @abstractmethod
    def fragment_lanes(self) -> int:
        """The number of lanes in each of `fragments`."""

    def __init__(self, kernel: k.Kernel, target: CodegenTarget, product: Product) -> None:
        super().__init__(kernel, target, self.block)
        self.product, self.dtype = product, kernel.values[product.result].dtype
        self.choose_tile()
        self.layout = f"tiles of {self.rows} x {self.columns} x {self.depth}"
        self.left = self.operand(product.left, product.row, self.rows, is_left=True)
        self.right = self.operand(product.right, product.column, self.columns, is_left=False)
        self.left, self.right = (self.with_stages(tile) for tile in (self.left, self.right))
        with self.tile_loop({product.row: self.rows, product.column: self.columns}) as self.origin:
            for down, across, sums in self.sum_up():
                top, left = self.origin[product.row] + down, self.origin[product.column] + across
                self.write_fragment(product.result, {product.row: top, product.column: left}, sums)

    @contextmanager
    def tile_loop(self, sizes: Mapping[int, int]) -> Iterator[dict[int, Term]]:
        """Goes down the columns of a band of rows, so that blocks share their operands in L2."""
        row, column = self.product.row, self.product.column
        with super().tile_loop(sizes) as origin:
            rows, columns = (
                self.builder.size(("count", x), ceil_div(self.kernel.axes[x].extent, sizes[x]))
                for x in (row, column)
            )
            top = self.index[row] & -_BAND
            height = (rows - top).apply("min", _BAND)
            number = (self.index[row] - top) * columns + self.index[column]
            across = number / height
            down = top + number - across * height
            yield origin | {row: down * sizes[row], column: across * sizes[column]}

    def choose_tile(self) -> None:
        """Sets the size of the block's tile."""
        self.rows, self.columns = min(self.choices(), key=self.time)

    def choices(self) -> Sequence[tuple[int, int]]:
        """The tile sizes that suit the dtype."""
        return self.shapes

    def time(self, shape: tuple[int, int]) -> int:
        """A tile size's cost. Large tiles fetch less; small ones pad less and fill more units."""
        *batch, rows, columns = (self.kernel.axes[axis].extent for axis in self.kernel.grid)
        tasks = math.prod(batch) * ceil_div(rows, shape[0]) * ceil_div(columns, shape[1])
        rounds = ceil_div(tasks, self.target.spec.units)
        return rounds * (shape[0] * shape[1] + _FETCH_COST * sum(shape))

    def zeroed_fragments(self) -> list[Accumulator]:
        """A zeroed accumulator for each of this thread's fragments."""
        zero = self.builder.literal(0, self.dtype, self.fragment_lanes())
        count = self.rows * self.columns // self.threads // zero.lanes
        return [Accumulator(zero) for _ in range(count)]

    def zeros(self) -> list[Accumulator]:
        """Zeroed accumulators for one run, as `multiply` takes them."""
        return self.zeroed_fragments()

    def is_k_inner(self, *, is_left: bool, k_major: bool) -> bool:
        """Whether an operand's tile is contiguous along the inner axis in shared memory."""
        return k_major

    def operand(self, value_id: int, axis: int, size: int, *, is_left: bool) -> KTile:
        """Allocates the K-tile for one operand."""
        k_major = self.is_k_major(value_id, axis, self.product.inner)
        k_inner = self.is_k_inner(is_left=is_left, k_major=k_major)
        return self.k_tile(axis, value_id, (axis, self.product.inner), size, k_inner=k_inner)

    def stage_bytes(self, *tiles: KTile) -> int:
        """The shared memory for one stage of these tiles."""
        return sum(x.length * self.kernel.values[x.value_id].dtype.itemsize for x in tiles)

    def count_stages(self, tile: KTile) -> int:
        """How many K-tiles of an operand are in shared memory at once."""
        return (
            2 if 2 * self.stage_bytes(self.left, self.right) <= self.target.spec.shared_bytes else 1
        )

    def with_stages(self, tile: KTile) -> KTile:
        """`tile`, with room for all its stages."""
        stages, dtype = self.count_stages(tile), self.kernel.values[tile.value_id].dtype
        memory = self.shared(tile.axis, dtype, stages * tile.length)
        return tile._replace(memory=memory, stages=stages)

    def sum_up(self) -> list[Fragment]:
        """Sums over the whole inner axis, in runs."""
        b, inner = self.builder, self.product.inner
        length = self.extent(inner)
        if self.kernel.axes[inner].extent <= self.run:
            return self.sum_run(b.literal(0), length)
        totals = self.zeroed_fragments()
        with b.loop(0, length, self.run, entered=True) as start:
            fragments = self.sum_run(start, (start + self.run).apply("min", length))
            for total, fragment in zip(totals, fragments, strict=True):
                total.set(total.get() + fragment.sums)
        return [x._replace(sums=total.get()) for x, total in zip(fragments, totals, strict=True)]

    def sum_run(self, start: Term, stop: Term) -> list[Fragment]:
        """Sums over a range of the inner axis, which is not empty."""
        sums = self.zeros()
        self.pipeline(sums, start, stop)
        return self.fragments(sums)

    def pipeline(self, sums: list[Accumulator], start: Term, stop: Term) -> None:
        """Adds a range to `sums`. An iteration multiplies what the one before it fetched."""
        b = self.builder
        with b.loop(start, stop + self.depth, self.depth, entered=True) as first:
            step = self.divmod(first - start, self.depth)[0]
            tiles = (tile.stage(step) for tile in (self.left, self.right))
            fetched = [vector for tile in tiles for vector in self.fetch(tile, first, stop)]
            with b.when(start < first):
                self.multiply(sums, step - 1)
            if self.left.stages == 1:
                self.barrier()
            self.store_fetched(fetched)
            self.barrier()
