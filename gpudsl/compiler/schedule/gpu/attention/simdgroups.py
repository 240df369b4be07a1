"""Attention on Metal's 8 x 8 float32 matrices.

Their layout is opaque, so each warp passes its scores, weights and sums through a shared tile of
its own. The scores are computed transposed, so that the keys need not be.
"""

import itertools
from collections.abc import Iterator, Sequence

from gpudsl.base.dtypes import F32
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.attention import Attention
from gpudsl.compiler.schedule.gpu.attention.warp_tiles import WARPS, WarpTiles


class SimdgroupMatrices(WarpTiles):
    """A thread has one query, every fourth key, and of each 16 columns it has 4."""

    name, height, fewest_rows = "simdgroup attention", 1, 16
    _SIDE, _LANES = 8, 4
    _COLUMNS = 16  # Of the sums that pass through a warp's tile at a time.
    _PADDING = 4  # Of each line of a tile, against bank conflicts.
    _NARROW = 192  # Up to this depth and width together, 32 keys fit shared memory. Else 16 do.

    @classmethod
    def accepts(cls, kernel: k.Kernel, target: CodegenTarget, attn: Attention) -> bool:
        has_unit = target.spec.matrix_unit == "simdgroup" and target.warp_votes
        return has_unit and super().accepts(kernel, target, attn)

    def __init__(self, kernel: k.Kernel, target: CodegenTarget, attn: Attention) -> None:
        super().__init__(kernel, target, attn)
        keys = self.sizes[attn.key] = 32 if self.heads <= self._NARROW else 16
        self.vectors = self.sizes[attn.column] // self._COLUMNS, self._LANES
        self.pitch = keys + self._PADDING
        self.own = self.shared("warps", F32, WARPS * self._SIDE * self.pitch)
        self.own_start = self.warp * (self._SIDE * self.pitch)

    def tile(self, axes: tuple[int, int]) -> tuple[ir.Shared, int, int]:
        """The memory, the start and the pitch of a tile. The queries overlap the other two."""
        pitch, attn = self.sizes[axes[1]] + self._PADDING, self.attn
        is_keys = axes == (attn.key, attn.depth)
        start = self.sizes[attn.key] * (self.sizes[attn.column] + self._PADDING) * is_keys
        return self.shared("tiles", F32, start + self.sizes[axes[0]] * pitch), start, pitch

    def stage(self, value_id: int, axes: tuple[int, int], origin: dict[int, Term]) -> None:
        """Fills the tile whose lines lie along the last of `axes`."""
        (memory, start, pitch), order = self.tile(axes), self.by_contiguity(value_id, axes)
        for local, lines in self.share_of(order, self._LANES):
            local[order[0]] += lines
            vector = self.widened(value_id, self.shifted(local, origin), order[1], self._LANES)
            offset = local[axes[0]] * pitch + local[axes[1]] + start
            access = self.shared_access(memory, offset, 1 if order == axes else pitch)
            self.builder.store(access, vector)

    def matrix(self, axes: tuple[int, int], line: int, column: Term | int) -> Term:
        """Loads a matrix from a tile."""
        memory, start, pitch = self.tile(axes)
        offset = self.builder.literal(start + line * pitch) + column
        return self.builder.load(self.shared_access(memory, offset, pitch), F32, ir.MATRIX)

    def passing(self, offset: Term | int, stride: int = 1) -> ir.Access:
        """An access to this warp's own tile."""
        return self.shared_access(self.own, self.own_start + offset, stride)

    def exchange(self, stores: Sequence[tuple[ir.Access, Term]]) -> None:
        """Stores in this warp's own tile, between two barriers."""
        self.builder.emit(ir.WarpBarrier())
        for access, term in stores:
            self.builder.store(access, term)
        self.builder.emit(ir.WarpBarrier())

    def load_queries(self) -> None:
        if self.attn.left is None or (depth := self.attn.depth) is None:
            return
        self.barrier()
        self.stage(self.attn.left, axes := (depth, self.attn.row), self.origin)
        self.barrier()
        terms = range(0, self.sizes[depth], self._SIDE)
        self.queries = {x: self.matrix(axes, x, self.warp * self._SIDE) for x in terms}
        self.barrier()

    def fetch_keys(self, first: Term) -> None:
        if self.attn.right is not None and self.attn.depth is not None:
            self.stage(self.attn.right, (self.attn.key, self.attn.depth), {self.attn.key: first})

    def fetch_values(self, first: Term) -> None:
        self.stage(self.attn.value, (self.attn.key, self.attn.column), {self.attn.key: first})

    def scores(self, first: Term) -> list[Term]:
        b, attn, keys = self.builder, self.attn, self.sizes[self.attn.key]
        if attn.depth is not None:
            sums = dict.fromkeys(range(0, keys, self._SIDE), b.literal(0, F32, ir.MATRIX))
            for (term, queries), key in itertools.product(self.queries.items(), sums):
                sums[key] = self.matrix((attn.key, attn.depth), key, term).mad(queries, sums[key])
            self.exchange([(self.passing(x * self._SIDE, self._SIDE), y) for x, y in sums.items()])
        scores = []
        for own in (self.member + x for x in range(0, keys, 4)):
            product = b.load(self.passing(own * self._SIDE + self.group), F32, 1)
            at = {attn.row: self.origin[attn.row] + self.rows[0], attn.key: first + own}
            scores.append(self.score(product, at, attn.key, 1))
        return scores

    def weighted_values(self, weights: list[Term]) -> Iterator[tuple[int, int, Term]]:
        b, axes, line = self.builder, (self.attn.key, self.attn.column), self.group * self.pitch
        self.exchange(
            [(self.passing(line + self.member + 4 * n), x) for n, x in enumerate(weights)]
        )
        keys = range(0, self.sizes[self.attn.key], self._SIDE)
        lefts = {key: b.load(self.passing(key, self.pitch), F32, ir.MATRIX) for key in keys}
        for vector in range(self.vectors[0]):
            sums = dict.fromkeys(range(0, self._COLUMNS, self._SIDE), b.literal(0, F32, ir.MATRIX))
            for (key, left), column in itertools.product(lefts.items(), sums):
                right = self.matrix(axes, key, vector * self._COLUMNS + column)
                sums[column] = left.mad(right, sums[column])
            self.exchange([(self.passing(x, self._COLUMNS), y) for x, y in sums.items()])
            yield 0, vector, b.load(self.passing(self.lane * self._LANES), F32, self._LANES)

    def placed(self, means: list[Term]) -> list[tuple[Term, Term]]:
        return [(self.member * self._LANES + n * self._COLUMNS, x) for n, x in enumerate(means)]
