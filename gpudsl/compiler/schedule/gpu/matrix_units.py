"""The three ways to multiply slabs: in each thread, with `mma.sync`, or with `simdgroup_matrix`."""

import itertools
from collections.abc import Sequence

from gpudsl.base.dtypes import F32, is_half
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.lower.prepare import behind_views
from gpudsl.compiler.schedule.gpu.k_tiles import Slab
from gpudsl.compiler.schedule.gpu.matmul import Piece, TiledProduct
from gpudsl.compiler.schedule.matmul import Product, claims_matmul
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.primitives import Map

_FEWEST_SUMS = 128  # In each matrix of a batch. Below that, most of the smallest tile is idle.
_WARP = 32


def claims_tiled(graph: Graph, step: Step) -> bool:
    """Whether this is a product that is worth a tile."""
    return claims_matmul(graph, step) and step.shape[-2] * step.shape[-1] >= _FEWEST_SUMS


def claims_halves(graph: Graph, step: Step) -> bool:
    """Whether it is such a product, of operands that were both widened from one half type."""
    if not claims_tiled(graph, step) or step.dtype != F32:
        return False
    sources = [graph.steps[behind_views(graph.steps, each)] for each in step.operands]
    if any(each.op != Map("cast") for each in sources):
        return False
    left, right = (graph.steps[each.operands[0]].dtype for each in sources)
    return left == right and is_half(left)


class ThreadTiles(TiledProduct):
    """16 x 16 threads, each with a small tile of sums. It takes any dtype on any device."""

    name, block, depth = "matmul", 256, 16
    shapes = (128, 64), (64, 64), (32, 32)
    _SIDE, _MOST_LANES = 16, 4

    def choices(self) -> Sequence[tuple[int, int]]:
        return self.shapes[self.dtype.itemsize > 4 :]  # Wide sums take two registers each.

    def terms_adjacent(self, *, is_left: bool, by_terms: bool) -> bool:
        return False

    def piece_lanes(self) -> list[int]:
        return [self.columns // self._SIDE] * (self.rows // self._SIDE)

    def zeros(self) -> list[Accumulator]:
        zero = self.builder.literal(0, self.dtype)
        return [Accumulator(zero.spread(lanes)) for lanes in self.piece_lanes()]

    def own(self) -> tuple[list[Term], int, Term]:
        """Where each group of this thread's rows starts, their height, and its first column."""
        down, across = self.split(self.thread, self._SIDE)
        height = min(self._MOST_LANES, self.rows // self._SIDE)
        groups = [down * height + each for each in range(0, self.rows, self._SIDE * height)]
        return groups, height, across * (self.columns // self._SIDE)

    def multiply(self, sums: list[Accumulator]) -> None:
        b, (groups, height, column) = self.builder, self.own()
        with b.loop(0, self.depth) as term:
            right = self.across(self.right, column, term, self.columns // self._SIDE)
            lefts = [self.across(self.left, row, term, height) for row in groups]
            factors = [each.part(lane, 1) for each in lefts for lane in range(height)]
            for total, factor in zip(sums, factors, strict=True):
                total.set(factor.mad(right, total.get()))

    def pieces(self, sums: list[Accumulator]) -> list[Piece]:
        groups, height, column = self.own()
        rows = [row + lane for row in groups for lane in range(height)]
        return [Piece(row, column, total.get()) for row, total in zip(rows, sums, strict=True)]


class _WarpTiles(TiledProduct):
    """Warps in two rows, each with its part of the tile as several of the unit's `fragment`s."""

    fragment: tuple[int, int]

    def corners(self) -> tuple[list[Term], list[Term]]:
        """Where this warp's fragments start: their rows, and their columns."""
        across = self.threads // _WARP // 2
        places = self.split(self.split(self.thread, _WARP)[0], across)
        sizes = self.rows // 2, self.columns // across
        rows, columns = (
            [place * size + each for each in range(0, size, step)]
            for place, size, step in zip(places, sizes, self.fragment, strict=True)
        )
        return rows, columns

    def fragments(self, lanes: int) -> list[Accumulator]:
        zero = self.builder.literal(0, F32).spread(lanes)
        return [Accumulator(zero) for _ in itertools.product(*self.corners())]


class TensorCores(_WarpTiles):
    """`mma.sync` on 16 x 8 x 16 halves, whose products are exact in its float32 sums.

    Thread `4g + t` of a warp holds, in pairs along the rows: of the left operand, rows `g` and
    `g + 8` at terms `2t` and then at `2t + 8`; of the right, column `g` at those terms; and of the
    sums, rows `g` and `g + 8` at column `2t`.
    """

    name, block, depth, fragment = "mma", 256, 32, (16, 8)
    shapes = (128, 128), (64, 64)
    run = 4096  # An instruction adds 16 terms at once.

    @classmethod
    def accept(cls, kernel: k.Kernel, product: Product, profile: DeviceSpec) -> Product | None:
        casts = [kernel.values[at] for at in (product.left, product.right)]
        if any(op != k.Apply("cast") or dtype != F32 for op, _, dtype in casts):
            return None
        left, right = (each.operands[0] for each in casts)
        dtype = kernel.values[left].dtype
        if not is_half(dtype) or kernel.values[right].dtype != dtype:
            return None
        return product._replace(left=left, right=right)

    def terms_adjacent(self, *, is_left: bool, by_terms: bool) -> bool:
        return by_terms

    def piece_lanes(self) -> list[int]:
        return [2] * (self.rows * self.columns // self.threads // 2)

    def zeros(self) -> list[Accumulator]:
        return self.fragments(4)

    def multiply(self, sums: list[Accumulator]) -> None:
        b, (rows, columns) = self.builder, self.corners()
        g, t = self.split(self.split(self.thread, _WARP)[1], 4)

        def pair(slab: Slab, position: Term, term: Term) -> Term:
            place = self.place(slab.memory, slab.offset(position + g, term), slab.term_pitch)
            return b.load(place, self.kernel.values[slab.at].dtype, 2)

        with b.loop(0, self.depth, 16) as first:
            terms = first + t * 2, first + t * 2 + 8
            lefts = [[pair(self.left, x + y, z) for z in terms for y in (0, 8)] for x in rows]
            rights = [[pair(self.right, x, z) for z in terms] for x in columns]
            for total, (left, right) in zip(sums, itertools.product(lefts, rights), strict=True):
                total.set(b.let("mma", (*left, *right, total.get()), F32, 4))

    def pieces(self, sums: list[Accumulator]) -> list[Piece]:
        g, t = self.split(self.split(self.thread, _WARP)[1], 4)
        return [
            Piece(row + g + down, column + t * 2, half)
            for total, (row, column) in zip(sums, itertools.product(*self.corners()), strict=True)
            for down, half in zip((0, 8), total.get().halves(), strict=True)
        ]


class SimdgroupMatrices(_WarpTiles):
    """Metal's 8 x 8 matrices of float32. Their layout is private, so sums leave through memory."""

    name, block, depth, fragment = "simdgroup", 128, 16, (8, 8)
    shapes = (64, 64), (32, 32)
    _LANES = 4

    @classmethod
    def accept(cls, kernel: k.Kernel, product: Product, profile: DeviceSpec) -> Product | None:
        return product if kernel.values[product.at].dtype == F32 else None

    def terms_adjacent(self, *, is_left: bool, by_terms: bool) -> bool:
        return is_left

    def piece_lanes(self) -> list[int]:
        return [self._LANES] * (self.rows * self.columns // self.threads // self._LANES)

    def zeros(self) -> list[Accumulator]:
        return self.fragments(ir.MATRIX)

    def multiply(self, sums: list[Accumulator]) -> None:
        b, (rows, columns) = self.builder, self.corners()

        def matrix(slab: Slab, position: Term, term: Term) -> Term:
            pitch = max(slab.pitch, slab.term_pitch)
            return b.load(
                self.place(slab.memory, slab.offset(position, term), pitch), F32, ir.MATRIX
            )

        with b.loop(0, self.depth, 8) as term:
            lefts = [matrix(self.left, row, term) for row in rows]
            rights = [matrix(self.right, column, term) for column in columns]
            for total, (left, right) in zip(sums, itertools.product(lefts, rights), strict=True):
                total.set(left.mad(right, total.get()))

    def pieces(self, sums: list[Accumulator]) -> list[Piece]:
        b, width = self.builder, self.columns
        memory = self.shared("sums", F32, self.rows * width)
        for total, (row, column) in zip(sums, itertools.product(*self.corners()), strict=True):
            b.emit(ir.Store(self.place(memory, row * width + column, width), total.get().operand))
        self.barrier()
        first, place = self.split(self.thread, width // self._LANES)
        column, pieces = place * self._LANES, []
        for row in (first + x for x in range(0, self.rows, self.threads * self._LANES // width)):
            found = b.load(self.place(memory, row * width + column), F32, self._LANES)
            pieces.append(Piece(row, column, found))
        return pieces
