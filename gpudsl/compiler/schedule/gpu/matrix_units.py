"""The inner products of the tiled matmul: per-thread FMAs, `mma.sync` and `simdgroup_matrix`."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import F32, is_half
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.lower.facts import half_operands, is_expanded
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.gpu import fragments as mma
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES, WARP
from gpudsl.compiler.schedule.gpu.k_tiles import KTile
from gpudsl.compiler.schedule.gpu.matmul import Fragment, TiledProduct
from gpudsl.compiler.schedule.matmul import Product, claims_matmul
from gpudsl.graph.graph import Graph, Step, is_call

_FEWEST_SUMS = 128  # In each result matrix. Below that, most of the smallest tile is padding.
# Even one row gains from a tile's wide loads of a packed matrix, if that is worth a second launch.
_SHORTEST_PACKED_SIDE, _FEWEST_PACKED = 128, 1 << 20


def claims_tiled(graph: Graph, step: Step) -> bool:
    """Whether `step` is a product that is large enough to tile."""
    return claims_matmul(graph, step) and step.shape[-2] * step.shape[-1] >= _FEWEST_SUMS


def claims_halves(graph: Graph, step: Step) -> bool:
    """Whether `step` is a product to tile, of operands that were both cast from one half type."""
    steps = graph.steps
    if not (is_call(step, "matmul") and (halves := half_operands(steps, step))):
        return False
    if step.shape[-2] > 1:
        return claims_tiled(graph, step)
    sides = steps[step.operands[1]].shape[-2:]
    is_large = min(sides) >= _SHORTEST_PACKED_SIDE and math.prod(sides) >= _FEWEST_PACKED
    return is_large and is_expanded(steps, halves[1])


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

    def multiply(self, sums: list[Accumulator], step: Term | int = 0) -> None:
        b, (groups, height, column) = self.builder, self.thread_tile()
        with b.loop(0, self.depth) as term:
            right = self.load_row(self.right.stage(step), column, term, self.fragment_lanes())
            lefts = [self.load_row(self.left.stage(step), row, term, height) for row in groups]
            factors = [left.extract(lane, 1) for left in lefts for lane in range(height)]
            for total, factor in zip(sums, factors, strict=True):
                total.set(factor.mad(right, total.get()))

    def fragments(self, sums: list[Accumulator]) -> list[Fragment]:
        groups, height, column = self.thread_tile()
        rows = [row + lane for row in groups for lane in range(height)]
        return [Fragment(row, column, total.get()) for row, total in zip(rows, sums, strict=True)]


class _WarpTiles(TiledProduct):
    """A grid of `warps`. Each one's part of the tile is a grid of `instruction_shape`s."""

    warps: tuple[int, int]
    instruction_shape: tuple[int, int]
    sum_lanes: int  # Of the register that one instruction accumulates in.

    def origins(self) -> tuple[list[Term], list[Term]]:
        """The rows and the columns at which this warp's matrix instructions start."""
        down, across = self.warps
        warp = self.divmod(self.divmod(self.thread, WARP)[0], across)
        sizes = self.rows // down, self.columns // across
        rows, columns = (
            [coordinate * size + offset for offset in range(0, size, step)]
            for coordinate, size, step in zip(warp, sizes, self.instruction_shape, strict=True)
        )
        return rows, columns

    def zeros(self) -> list[Accumulator]:
        zero = self.builder.literal(0, F32, self.sum_lanes)
        return [Accumulator(zero) for _ in itertools.product(*self.origins())]


class _Tiling(NamedTuple):
    depth: int
    warps: tuple[int, int]


# A thin tile's time goes in reading its large operand, so it is deep, to have more in flight.
_TILINGS = {
    (128, 128): _Tiling(32, (2, 4)),
    (64, 128): _Tiling(32, (2, 4)),
    (64, 64): _Tiling(32, (2, 2)),
    (16, 64): _Tiling(128, (1, 4)),
    (64, 16): _Tiling(128, (4, 1)),
}
_TWO_STAGES = {shape: 2 * 2 * sum(shape) * x.depth for shape, x in _TILINGS.items()}  # In bytes.
_MOST_STAGES = 4
_CHEAP_EPILOGUE = 16  # In additions: a bias, a residual and a ReLU, but no exponential.
# Two blocks of 256 threads have 128 registers each. By ptxas's reports, at most this many can hold
# sums and loads, and a costly epilogue takes a few of those. Fragments and addresses take the rest.
_RESIDENT, _MOST_HELD, _EPILOGUE_HELD = 2, 76, 6


class TensorCores(_WarpTiles):
    """`mma.sync` on halves from swizzled tiles, with one barrier for each K-tile.

    A plain operand is copied by `cp.async`, up to three K-tiles ahead. Any other is fetched into
    registers one K-tile ahead, and is computed and stored after the products of the current one.
    """

    name, block, least_shared = "mma", 256, min(_TWO_STAGES.values())
    instruction_shape, sum_lanes = (mma.ROWS, mma.COLUMNS), 4
    shapes = tuple(_TILINGS)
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

    def finish(self, emitter: str) -> ir.Routine:
        staged = [tile for tile in (self.left, self.right) if not self.is_plain(tile)]
        has_totals = self.kernel.axes[self.product.inner].extent > self.run
        sums = self.rows * self.columns // self.threads * (1 + has_totals)
        held = sums + sum(map(self.loaded_registers, staged))
        held += _EPILOGUE_HELD * self.has_costly_epilogue()
        return super().finish(emitter)._replace(resident=_RESIDENT if held <= _MOST_HELD else 1)

    def choices(self) -> Sequence[tuple[int, int]]:
        return [x for x in self.shapes if _TWO_STAGES[x] <= self.target.spec.shared_bytes]

    def time(self, shape: tuple[int, int]) -> int:
        depth, terms = _TILINGS[shape].depth, self.kernel.axes[self.product.inner].extent
        return super().time(shape) * ceil_div(terms, depth) * depth

    def choose_tile(self) -> None:
        super().choose_tile()
        self.depth, self.warps = _TILINGS[self.rows, self.columns]
        self.threads = self.warps[0] * self.warps[1] * WARP

    def operand(self, value_id: int, axis: int, size: int, *, is_left: bool) -> KTile:
        return self.swizzled_tile(axis, value_id, (axis, self.product.inner), size)

    def count_stages(self, tile: KTile) -> int:
        if not self.is_plain(tile):
            return 2
        spare = self.target.spec.shared_bytes - 2 * self.stage_bytes(self.left, self.right)
        copied = self.stage_bytes(*filter(self.is_plain, (self.left, self.right)))
        return min(2 + spare // copied, _MOST_STAGES)

    def pipeline(self, sums: list[Accumulator], start: Term, stop: Term) -> None:
        b, tiles = self.builder, (self.left, self.right)
        copied = [tile for tile in tiles if self.is_plain(tile)]
        staged = [tile for tile in tiles if not self.is_plain(tile)]
        ahead = copied[0].stages - 1 if copied else 0
        steps = self.divmod(stop - start + (self.depth - 1), self.depth)[0]

        def copy(step: Term) -> None:
            for tile in copied:
                self.copy(tile.stage(step), start + step * self.depth, stop)
            b.emit(ir.AsyncCommit())

        def advance(step: Term) -> None:
            if copied:
                b.emit(ir.AsyncWait(ahead - 1))
            self.barrier()
            if copied:
                copy(step + ahead)  # Into the stage that the previous step has finished with.
            self.multiply(sums, step)

        self.barrier()  # Other warps may still be multiplying the previous run or tile.
        for early in range(ahead):
            copy(b.literal(early))
        with b.loop(0, steps + 1 if staged else steps, entered=True) as step:
            if staged:
                first = start + step * self.depth
                fetched = [x for tile in staged for x in self.fetch(tile.stage(step), first, stop)]
                # These branches also keep the assembler from moving the loads down to their uses.
                with b.when(step > 0):
                    advance(step - 1)
                with b.when(step < steps):
                    self.store_fetched(fetched)
            else:
                advance(step)
        if copied:
            b.emit(ir.AsyncWait(0))

    def multiply(self, sums: list[Accumulator], step: Term | int = 0) -> None:
        (rows, columns), dtype = self.origins(), self.kernel.values[self.left.value_id].dtype
        left, right = (
            mma.SwizzledTile(x.memory, dtype, max(x.pitch, x.term_pitch), x.k_major, x.start)
            for x in (self.left.stage(step), self.right.stage(step))
        )
        for term in range(0, self.depth, mma.TERMS):
            rights = [x for y in columns[::2] for x in mma.load_rights(right, self.thread, y, term)]
            totals = iter(sums)
            for row in rows:
                pairs = mma.load_left(left, self.thread, row, term)
                for operand, total in zip(rights, totals, strict=False):
                    total.set(mma.mma(pairs, operand, total.get()))

    def has_costly_epilogue(self) -> bool:
        """Whether the work on the sums needs many registers of its own."""
        epilogue = backward_slice(self.kernel, [write.value for write in self.kernel.writes])
        return sum(self.kernel.values[x].cost for x in epilogue) > _CHEAP_EPILOGUE

    def fragment_lanes(self) -> int:
        """As many as make a 16-byte store. With only four, a group still stores whole sectors."""
        widest = max(self.kernel.values[x.value].dtype.itemsize for x in self.kernel.writes)
        most = 4 if self.has_costly_epilogue() else mma.CHUNK
        return min(ACCESS_BYTES // widest, most, 2 * len(self.origins()[1]))

    def fragments(self, sums: list[Accumulator]) -> list[Fragment]:
        (rows, columns), together = self.origins(), self.fragment_lanes() // 2
        group, totals, fragments = mma.sums_origin(self.thread)[0], iter(sums), []
        for row, column in itertools.product(rows, columns[::together]):
            halves = [total.get().halves() for total in itertools.islice(totals, together)]
            for down, pairs in zip((0, 8), zip(*halves, strict=True), strict=True):
                across, vector = mma.gather_columns(self.thread, pairs)
                fragments.append(Fragment(row + group + down, column + across, vector))
        return fragments


class SimdgroupMatrices(_WarpTiles):
    """Metal's 8 x 8 float32 matrices. Their layout is opaque, so sums leave via shared memory."""

    name, block, depth = "simdgroup", 128, 16
    warps, instruction_shape, sum_lanes = (2, 2), (8, 8), ir.MATRIX
    shapes = (64, 64), (32, 32)
    _LANES = 4

    @classmethod
    def accept(cls, kernel: k.Kernel, product: Product) -> Product | None:
        return product if kernel.values[product.result].dtype == F32 else None

    def is_k_inner(self, *, is_left: bool, k_major: bool) -> bool:
        return is_left

    def fragment_lanes(self) -> int:
        return self._LANES

    def multiply(self, sums: list[Accumulator], step: Term | int = 0) -> None:
        b, (rows, columns) = self.builder, self.origins()

        def matrix(tile: KTile, position: Term, term: Term) -> Term:
            pitch = max(tile.pitch, tile.term_pitch)
            access = self.shared_access(tile.memory, tile.stage(step).offset(position, term), pitch)
            return b.load(access, F32, ir.MATRIX)

        with b.loop(0, self.depth, 8) as term:
            lefts = [matrix(self.left, row, term) for row in rows]
            rights = [matrix(self.right, column, term) for column in columns]
            for total, (left, right) in zip(sums, itertools.product(lefts, rights), strict=True):
                total.set(left.mad(right, total.get()))

    def fragments(self, sums: list[Accumulator]) -> list[Fragment]:
        b, width = self.builder, self.columns
        memory = self.shared(self.left.axis, F32, self.rows * width)  # The K-tiles are spent.
        for total, (row, column) in zip(sums, itertools.product(*self.origins()), strict=True):
            b.store(self.shared_access(memory, row * width + column, width), total.get())
        self.barrier()
        first, vector_column = self.divmod(self.thread, width // self._LANES)
        column, fragments = vector_column * self._LANES, []
        for row in (first + x for x in range(0, self.rows, self.threads * self._LANES // width)):
            vector = b.load(self.shared_access(memory, row * width + column), F32, self._LANES)
            fragments.append(Fragment(row, column, vector))
        self.barrier()
        return fragments
