"""The tiled matmul, with its operands and epilogue fused.

A block owns a tile of the result. For each slab of the inner axis, it computes its part of both
operands into shared memory, and its *unit* multiplies them into sums that stay in registers. The
next slab is fetched while that goes on. Whatever follows the product is done before it is stored.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.gpu.context import CodegenTarget
from gpudsl.compiler.schedule.gpu.k_tiles import KTileContext, Slab
from gpudsl.compiler.schedule.matmul import Product, find_product

_FETCH_COST = 32  # Of one element of an operand, in multiply-adds.


class Piece(NamedTuple):
    """A thread's sums for adjacent columns, from this place in the tile."""

    row: Term
    column: Term
    sums: Term


class TiledProduct(KTileContext):
    """All but the multiplying, which a subclass does.

    Attributes:
        block: The threads that it needs.
        shapes: The tiles that it has, as rows and columns.
        run: The most terms to add in a row, before the sums move to totals.
    """

    name: ClassVar[str]
    block: ClassVar[int]
    shapes: ClassVar[tuple[tuple[int, int], ...]]
    run: ClassVar[int] = 256

    @classmethod
    def emit(cls, kernel: k.Kernel, target: CodegenTarget) -> ir.Routine | None:
        """The routine for a kernel built around one claimed product, or None to decline it."""
        found = find_product(kernel)
        product = found and cls.accept(kernel, found, target.profile)
        if product is None or cls.block > target.profile.most_threads:
            return None
        return cls(kernel, target, product).finish(cls.name)

    @classmethod
    def accept(cls, kernel: k.Kernel, product: Product, profile: DeviceSpec) -> Product | None:
        """The product, with the values to put in shared memory as its operands."""
        return product

    @abstractmethod
    def terms_adjacent(self, *, is_left: bool, by_terms: bool) -> bool:
        """Whether an operand's slab has its terms next to each other, or else its positions."""

    @abstractmethod
    def zeros(self) -> list[Accumulator]:
        """The sums of a run."""

    @abstractmethod
    def multiply(self, sums: list[Accumulator]) -> None:
        """Adds the product of the slabs."""

    @abstractmethod
    def pieces(self, sums: list[Accumulator]) -> list[Piece]:
        """This thread's share of a finished run."""

    @abstractmethod
    def piece_lanes(self) -> list[int]:
        """The lanes of each of those pieces."""

    def __init__(self, kernel: k.Kernel, target: CodegenTarget, product: Product) -> None:
        super().__init__(kernel, target, self.block)
        self.product, self.dtype = product, kernel.values[product.at].dtype
        self.rows, self.columns = min(self.choices(), key=self.time)
        self.layout = f"tiles of {self.rows} x {self.columns} x {self.depth}"
        self.left = self.operand(product.left, product.row, self.rows, is_left=True)
        self.right = self.operand(product.right, product.column, self.columns, is_left=False)
        with self.tiles({product.row: self.rows, product.column: self.columns}) as self.corner:
            self.epilogue(self.sum_up())

    def choices(self) -> Sequence[tuple[int, int]]:
        """The tiles that suit the dtype."""
        return self.shapes

    def time(self, shape: tuple[int, int]) -> int:
        """Large tiles fetch less for each sum, and small ones waste less and fill more units."""
        *batch, rows, columns = (self.kernel.axes[axis].extent for axis in self.kernel.grid)
        tasks = math.prod(batch) * -(-rows // shape[0]) * -(-columns // shape[1])
        rounds = -(-tasks // self.target.profile.units)
        return rounds * (shape[0] * shape[1] + _FETCH_COST * sum(shape))

    def operand(self, at: int, axis: int, size: int, *, is_left: bool) -> Slab:
        """The slab for one side of the product."""
        by_terms = self.runs_by_terms(at, axis, self.product.inner)
        adjacent = self.terms_adjacent(is_left=is_left, by_terms=by_terms)
        return self.slab(axis, at, (axis, self.product.inner), size, terms_adjacent=adjacent)

    def sum_up(self) -> list[Piece]:
        """The whole inner axis."""
        b, inner = self.builder, self.product.inner
        length = self.extent(inner)
        if self.kernel.axes[inner].extent <= self.run:
            return self.sum_run(b.literal(0), length)
        zero = b.literal(0, self.dtype)
        totals = [Accumulator(zero.spread(lanes)) for lanes in self.piece_lanes()]
        with b.loop(0, length, self.run, entered=True) as start:
            pieces = self.sum_run(start, (start + self.run).apply("min", length))
            for total, piece in zip(totals, pieces, strict=True):
                total.set(total.get() + piece.sums)
        return [x._replace(sums=total.get()) for x, total in zip(pieces, totals, strict=True)]

    def sum_run(self, start: Term, stop: Term) -> list[Piece]:
        """Each pass multiplies the slab that the pass before it fetched."""
        b, sums = self.builder, self.zeros()
        with b.loop(start, stop + self.depth, self.depth, entered=True) as first:
            fetched = self.fetch(self.left, first, stop) + self.fetch(self.right, first, stop)
            with b.when(start < first):
                self.multiply(sums)
            self.publish(fetched)
        return self.pieces(sums)

    def epilogue(self, pieces: list[Piece]) -> None:
        """Computes and stores all that follows from the sums."""
        at, _, _, row, column, _ = self.product
        for piece in pieces:
            first = {row: self.corner[row] + piece.row, column: self.corner[column] + piece.column}
            self.write_piece(at, first, piece.sums)
