"""The inner products of the tiled matmul: per-thread FMAs, `mma.sync` and `simdgroup_matrix`."""

import itertools
from collections.abc import Sequence

from gpudsl.base.dtypes import F32, is_half
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.lower.facts import behind_views
from gpudsl.compiler.schedule.gpu.k_tiles import KTile
from gpudsl.compiler.schedule.gpu.matmul import Fragment, TiledProduct
from gpudsl.compiler.schedule.matmul import Product, claims_matmul
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.primitives import Map

_FEWEST_SUMS = 128  # In each result matrix. Below that, most of the smallest tile is padding.
_WARP = 32


def claims_tiled(graph: Graph, step: Step) -> bool:
    """Whether `step` is a product that is large enough to tile."""
    return claims_matmul(graph, step) and step.shape[-2] * step.shape[-1] >= _FEWEST_SUMS


def claims_halves(graph: Graph, step: Step) -> bool:
    """Whether `step` is such a product, of operands that were both cast from one half type."""
    if not claims_tiled(graph, step) or step.dtype != F32:
        return False
    sources = [graph.steps[behind_views(graph.steps, operand)] for operand in step.operands]
    if any(source.op != Map("cast") for source in sources):
        return False
    left, right = (graph.steps[source.operands[0]].dtype for source in sources)
    return left == right and is_half(left)


class ThreadTiles(TiledProduct):
    """16 x 16 threads, each with a small tile of sums. It takes any dtype on any device."""

    name, block, depth = "matmul", 256, 16
    shapes = (128, 64), (64, 64), (32, 32)
    _SIDE, _MOST_LANES = 16, 4

    def choices(self) -> Sequence[tuple[int, int]]:
        return self.shapes[self.dtype.itemsize > 4 :]  # Wide sums take two registers each.

    def is_k_inner(self, *, is_left: bool, k_major: bool) -> bool:
        return False

    def fragment_lanes(self) -> int:
        return self.columns // self._SIDE

    def thread_tile(self) -> tuple[list[Term], int, Term]:
        """Where each group of this thread's rows starts, their height, and its first column."""
        down, across = self.divmod(self.thread, self._SIDE)
        height = min(self._MOST_LANES, self.rows // self._SIDE)
        groups = [down * height + first for first in range(0, self.rows, self._SIDE * height)]
        return groups, height, across * (self.columns // self._SIDE)

    def multiply(self, sums: list[Accumulator]) -> None:
        b, (groups, height, column) = self.builder, self.thread_tile()
        with b.loop(0, self.depth) as term:
            right = self.load_row(self.right, column, term, self.columns // self._SIDE)
            lefts = [self.load_row(self.left, row, term, height) for row in groups]
            factors = [left.extract(lane, 1) for left in lefts for lane in range(height)]
            for total, factor in zip(sums, factors, strict=True):
                total.set(factor.mad(right, total.get()))

    def fragments(self, sums: list[Accumulator]) -> list[Fragment]:
        groups, height, column = self.thread_tile()
        rows = [row + lane for row in groups for lane in range(height)]
        return [Fragment(row, column, total.get()) for row, total in zip(rows, sums, strict=True)]


class _WarpTiles(TiledProduct):
    """Two rows of warps. Each warp's part of the tile is a grid of `instruction_shape`s."""

    instruction_shape: tuple[int, int]
    sum_lanes: int  # Of the register that one instruction accumulates in.

    def origins(self) -> tuple[list[Term], list[Term]]:
        """The rows and the columns at which this warp's matrix instructions start."""
        across = self.threads // _WARP // 2
        warp = self.divmod(self.divmod(self.thread, _WARP)[0], across)
        sizes = self.rows // 2, self.columns // across
        rows, columns = (
            [coordinate * size + offset for offset in range(0, size, step)]
            for coordinate, size, step in zip(warp, sizes, self.instruction_shape, strict=True)
        )
        return rows, columns

    def zeros(self) -> list[Accumulator]:
        zero = self.builder.literal(0, F32, self.sum_lanes)
        return [Accumulator(zero) for _ in itertools.product(*self.origins())]


class TensorCores(_WarpTiles):
    """`mma.sync` on 16 x 8 x 16 halves, whose products are exact in its float32 sums.

    Thread `4g + t` of a warp is member `t` of group `g`. It holds, in pairs along the rows: of the
    left operand, rows `g` and `g + 8` at terms `2t` and then at `2t + 8`; of the right, column `g`
    at those terms; and of the sums, rows `g` and `g + 8` at column `2t`.
    """

    name, block, depth = "mma", 256, 32
    instruction_shape, sum_lanes = (16, 8), 4
    shapes = (128, 128), (64, 64)
    run = 4096  # An instruction adds 16 terms at once.

    @classmethod
    def accept(cls, kernel: k.Kernel, product: Product) -> Product | None:
        casts = [kernel.values[value_id] for value_id in (product.left, product.right)]
        if any(op != k.Apply("cast") or dtype != F32 for op, _, dtype in casts):
            return None
        left, right = (cast.operands[0] for cast in casts)
        dtype = kernel.values[left].dtype
        if not is_half(dtype) or kernel.values[right].dtype != dtype:
            return None
        return product._replace(left=left, right=right)

    def is_k_inner(self, *, is_left: bool, k_major: bool) -> bool:
        return k_major

    def fragment_lanes(self) -> int:
        return 2

    def multiply(self, sums: list[Accumulator]) -> None:
        b, (rows, columns) = self.builder, self.origins()
        group, member = self.divmod(self.divmod(self.thread, _WARP)[1], 4)

        def pair(tile: KTile, position: Term, term: Term) -> Term:
            offset = tile.offset(position + group, term)
            access = self.shared_access(tile.memory, offset, tile.term_pitch)
            return b.load(access, self.kernel.values[tile.value_id].dtype, 2)

        with b.loop(0, self.depth, 16) as first:
            terms = first + member * 2, first + member * 2 + 8
            lefts = [[pair(self.left, x + y, z) for z in terms for y in (0, 8)] for x in rows]
            rights = [[pair(self.right, x, z) for z in terms] for x in columns]
            for total, (left, right) in zip(sums, itertools.product(lefts, rights), strict=True):
                total.set(b.let("mma", (*left, *right, total.get()), F32, 4))

    def fragments(self, sums: list[Accumulator]) -> list[Fragment]:
        group, member = self.divmod(self.divmod(self.thread, _WARP)[1], 4)
        return [
            Fragment(row + group + down, column + member * 2, half)
            for total, (row, column) in zip(sums, itertools.product(*self.origins()), strict=True)
            for down, half in zip((0, 8), total.get().halves(), strict=True)
        ]


class SimdgroupMatrices(_WarpTiles):
    """Metal's 8 x 8 float32 matrices. Their layout is opaque, so sums leave via shared memory."""

    name, block, depth = "simdgroup", 128, 16
    instruction_shape, sum_lanes = (8, 8), ir.MATRIX
    shapes = (64, 64), (32, 32)
    _LANES = 4

    @classmethod
    def accept(cls, kernel: k.Kernel, product: Product) -> Product | None:
        return product if kernel.values[product.result].dtype == F32 else None

    def is_k_inner(self, *, is_left: bool, k_major: bool) -> bool:
        return is_left

    def fragment_lanes(self) -> int:
        return self._LANES

    def multiply(self, sums: list[Accumulator]) -> None:
        b, (rows, columns) = self.builder, self.origins()

        def matrix(tile: KTile, position: Term, term: Term) -> Term:
            pitch = max(tile.pitch, tile.term_pitch)
            access = self.shared_access(tile.memory, tile.offset(position, term), pitch)
            return b.load(access, F32, ir.MATRIX)

        with b.loop(0, self.depth, 8) as term:
            lefts = [matrix(self.left, row, term) for row in rows]
            rights = [matrix(self.right, column, term) for column in columns]
            for total, (left, right) in zip(sums, itertools.product(lefts, rights), strict=True):
                total.set(left.mad(right, total.get()))

    def fragments(self, sums: list[Accumulator]) -> list[Fragment]:
        b, width = self.builder, self.columns
        memory = self.shared("sums", F32, self.rows * width)
        for total, (row, column) in zip(sums, itertools.product(*self.origins()), strict=True):
            b.store(self.shared_access(memory, row * width + column, width), total.get())
        self.barrier()
        first, vector_column = self.divmod(self.thread, width // self._LANES)
        column, fragments = vector_column * self._LANES, []
        for row in (first + x for x in range(0, self.rows, self.threads * self._LANES // width)):
            vector = b.load(self.shared_access(memory, row * width + column), F32, self._LANES)
            fragments.append(Fragment(row, column, vector))
        return fragments
