"""The tiled matmul, with its operands and epilogue fused.

A block owns a tile of the result. For each slab of the inner axis, it computes its part of both
operands into shared memory, and its *unit* multiplies them into sums that stay in registers. The
next slab is fetched while that goes on. Whatever follows the product is done before it is stored.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from gpudsl.compiler.frame import cone
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.gpu.frame import ACCESS_BYTES, BlockFrame, Target
from gpudsl.compiler.hardware import Profile
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.products import Product, find_product, strides

_FETCH_COST = 32  # Of one element of an operand, in multiply-adds.


class Slab(NamedTuple):
    """An operand in shared memory. `[position, term]` is at the sum of those times their pitches.

    Attributes:
        at: The kernel's value.
        axis: The row axis for the left operand, and the column axis for the right.
        size: How many positions of that axis the tile has.
        by_terms: Whether the data behind it is contiguous along the inner axis.
    """

    at: int
    axis: int
    size: int
    by_terms: bool
    memory: ir.Shared
    pitch: int
    term_pitch: int

    def offset(self, position: Term, term: Term) -> Term:
        """Where an element is."""
        return position * self.pitch + term * self.term_pitch


class Piece(NamedTuple):
    """A thread's sums for adjacent columns, from this place in the tile."""

    row: Term
    column: Term
    sums: Term


class TiledProduct(BlockFrame):
    """All but the multiplying, which a subclass does.

    Attributes:
        block: The threads that it needs.
        shapes: The tiles that it has, as rows and columns.
        depth: The length of a slab.
        run: The most terms to add in a row, before the sums move to totals.
    """

    name: ClassVar[str]
    block: ClassVar[int]
    shapes: ClassVar[tuple[tuple[int, int], ...]]
    depth: ClassVar[int]
    run: ClassVar[int] = 256

    @classmethod
    def emit(cls, kernel: k.Kernel, target: Target) -> ir.Routine | None:
        """The routine for a kernel built around one claimed product, or None to decline it."""
        found = find_product(kernel)
        product = found and cls.accept(kernel, found, target.profile)
        if product is None or cls.block > target.profile.most_threads:
            return None
        return cls(kernel, target, product).finish(cls.name)

    @classmethod
    def accept(cls, kernel: k.Kernel, product: Product, profile: Profile) -> Product | None:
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

    def __init__(self, kernel: k.Kernel, target: Target, product: Product) -> None:
        super().__init__(kernel, target, self.block)
        self.product, self.dtype = product, kernel.values[product.at].dtype
        self.rows, self.columns = min(self.choices(), key=self.time)
        self.layout = f"tiles of {self.rows} x {self.columns} x {self.depth}"
        self.left = self.slab(product.left, product.row, self.rows, is_left=True)
        self.right = self.slab(product.right, product.column, self.columns, is_left=False)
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

    def slab(self, at: int, axis: int, size: int, *, is_left: bool) -> Slab:
        """Lines are padded by one access, which spreads a column over the banks."""
        along, across = (strides(self.kernel, at, each) for each in (self.product.inner, axis))
        by_terms, dtype = not across or 0 < along <= across, self.kernel.values[at].dtype
        padding = ACCESS_BYTES // min(dtype.itemsize, 4)
        if self.terms_adjacent(is_left=is_left, by_terms=by_terms):
            pitches, length = (self.depth + padding, 1), size * (self.depth + padding)
        else:
            pitches, length = (1, size + padding), self.depth * (size + padding)
        return Slab(at, axis, size, by_terms, self.shared(axis, dtype, length), *pitches)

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
            fetched = [x for slab in (self.left, self.right) for x in self.fetch(slab, first, stop)]
            with b.when(start < first):
                self.multiply(sums)
            self.barrier()
            for access, held in fetched:
                b.emit(ir.Store(access, held.get().operand))
            self.barrier()
        return self.pieces(sums)

    def fetch(self, slab: Slab, first: Term, stop: Term) -> list[tuple[ir.Access, Accumulator]]:
        """This thread's part of a slab, and where it goes. All that is past an end is zero."""
        b, values, inner = self.builder, self.kernel.values, self.product.inner
        reads = [at for at in cone(self.kernel, [slab.at]) if isinstance(values[at].op, k.Read)]
        widest = max(values[at].dtype.itemsize for at in (slab.at, *reads))
        lanes = min(ACCESS_BYTES // widest, slab.size * self.depth // self.threads)
        starts = {slab.axis: self.corner[slab.axis], inner: first}
        stops = {slab.axis: self.extent(slab.axis), inner: stop}
        sizes = {slab.axis: slab.size, inner: self.depth}
        slow, fast = (slab.axis, inner) if slab.by_terms else (inner, slab.axis)
        line, place = self.split(self.thread, sizes[fast] // lanes)
        fetched = []
        for more in range(0, sizes[slow], self.threads * lanes // sizes[fast]):
            local = {slow: line + more, fast: place * lanes}
            self.index[slow], position = (starts[each] + local[each] for each in (slow, fast))
            held = Accumulator(b.literal(0, values[slab.at].dtype).spread(lanes))
            with (
                b.when((self.index[slow] < stops[slow]) & (position < stops[fast])),
                self.lanes(fast, position, stops[fast], lanes),
            ):
                self.compute([slab.at])
                mask, value = self.vector and self.vector.mask(), self.terms[slab.at]
                held.set(value if mask is None else mask.select(value, 0))
            offset = slab.offset(local[slab.axis], local[inner])
            stride = slab.term_pitch if slab.by_terms else slab.pitch
            fetched.append((self.place(slab.memory, offset, stride), held))
        return fetched

    def epilogue(self, pieces: list[Piece]) -> None:
        """Computes and stores all that follows from the sums."""
        at, _, _, row, column, _ = self.product
        stop = self.extent(column)
        for piece in pieces:
            self.index[row], first = (
                self.corner[row] + piece.row,
                self.corner[column] + piece.column,
            )
            with (
                self.builder.when((self.index[row] < self.extent(row)) & (first < stop)),
                self.lanes(column, first, stop, piece.sums.lanes),
            ):
                self.terms[at] = self.builder.here(piece.sums)
                self.compute([write.value for write in self.kernel.writes])
                self.write(self.kernel.writes)
