"""Attention of half floats on `mma.sync`, whose scores never leave their registers.

A scale of the queries or the keys is applied to their product, so that they stay halves. Each
weight is split into several halves for the second product, which so keeps the accuracy of float32.
"""

import itertools
from collections.abc import Iterator, Sequence

from gpudsl.base.dtypes import BOOL, F16, F32, U16, U32, DType
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.attention import Attention
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.gpu import fragments
from gpudsl.compiler.schedule.gpu.attention.lowering import is_narrowed
from gpudsl.compiler.schedule.gpu.attention.online_softmax import half_behind
from gpudsl.compiler.schedule.gpu.attention.warp_tiles import STEP, WarpTiles
from gpudsl.compiler.schedule.gpu.fragments import CHUNK, SwizzledTile
from gpudsl.compiler.schedule.matmul import strides


def _factored(kernel: k.Kernel, value_id: int, depth: int) -> tuple[int | None, list[int]]:
    """An operand of the first product as a half float, and factors that its terms all share."""
    op, operands, _ = kernel.values[value_id]
    for term, factor in itertools.permutations(operands) if op == k.Apply("multiply") else ():
        if not strides(kernel, factor, depth):
            half, factors = _factored(kernel, term, depth)
            return half, [*factors, factor]
    return half_behind(kernel, value_id), []


def _split_weight(weight: Term, dtype: DType) -> list[Term]:
    """Halves that add up to a weight, to 22 bits or more. The first is 0 only if the weight is."""
    least = 0x33800000 if dtype == F16 else 0x10000  # The float32 bits of the least such half.
    part = ((weight.bitcast(U32) - 1).apply("max", least - 1) + 1).bitcast(F32)
    if dtype == F16:
        high = part.convert(F16)
        return [high, (weight - high.convert(F32)).convert(F16)]
    parts = []
    for _ in range(3):  # A bfloat16 is the upper half of a float32.
        parts.append((part.bitcast(U32) >> 16).convert(U16).bitcast(dtype))
        part = weight = weight - (part.bitcast(U32) & 0xFFFF0000).bitcast(F32)
    return parts


class TensorCores(WarpTiles):
    """A thread has two queries, and of each 8 keys or columns it has 2."""

    name, height, fewest_rows = "mma attention", 2, 5
    _NARROW = 128  # Up to this depth and width together, registers have room for 64 keys. Else 32.
    _SHARED_BYTES = 33 << 10  # The most that it takes.
    _COLUMNS = 32  # Of the second product at a time: four independent chains of instructions.
    _FLOAT16_LIFT = 2.0**15  # Weights down to 2^-39 then do not underflow.

    @classmethod
    def accepts(cls, kernel: k.Kernel, target: CodegenTarget, attn: Attention) -> bool:
        values = half_behind(kernel, attn.value)
        spec = target.spec
        if spec.matrix_unit != "mma" or spec.shared_bytes < cls._SHARED_BYTES or values is None:
            return False
        if kernel.values[values].dtype == F16 and not is_narrowed(kernel, attn):
            return False  # A float32 result could show the weights that underflow.
        halves = [half for half, _ in cls._operands(kernel, attn)]
        dtypes = {kernel.values[half].dtype for half in halves if half is not None}
        return None not in halves and len(dtypes) < 2 and super().accepts(kernel, target, attn)

    @staticmethod
    def _operands(kernel: k.Kernel, attn: Attention) -> list[tuple[int | None, list[int]]]:
        operands = (x for x in (attn.left, attn.right) if x is not None)
        return [] if attn.depth is None else [_factored(kernel, x, attn.depth) for x in operands]

    def __init__(self, kernel: k.Kernel, target: CodegenTarget, attn: Attention) -> None:
        super().__init__(kernel, target, attn)
        self.vectors = self.sizes[attn.column] // fragments.COLUMNS, 2
        operands = self._operands(kernel, attn)
        self.factors = [factor for _, factors in operands for factor in factors]
        halves = [half_behind(kernel, attn.value), *(half for half, _ in operands)]
        self.values, *self.operands = (half for half in halves if half is not None)
        self.lift = self._FLOAT16_LIFT if kernel.values[self.values].dtype == F16 else 1.0
        self.sizes[attn.key] = self.choose_keys()

    def choose_keys(self) -> int:
        """The most keys for a tile that ptxas compiles without spills."""
        values, roots = self.kernel.values, [self.attn.score, *self.factors]
        ops = (values[source].op for source in backward_slice(self.kernel, roots))
        reads = (op for op in ops if isinstance(op, k.Read | k.Gather))
        loads = any(op.offset.stride(self.attn.key) for op in reads)
        is_wide, has_three_parts = self.heads > self._NARROW, values[self.values].dtype != F16
        if self.runs and (loads or (is_wide and has_three_parts)):
            return 16
        return 32 if loads or is_wide else 64

    def tile(self, value_id: int, axes: tuple[int, int]) -> SwizzledTile:
        """The tile for a value, laid out as its source is. The last of `axes` is contracted."""
        fast, dtype = self.by_contiguity(value_id, axes)[1], self.kernel.values[value_id].dtype
        memory = self.shared(axes, dtype, self.sizes[axes[0]] * self.sizes[axes[1]])
        return SwizzledTile(memory, dtype, self.sizes[fast], fast == axes[1])

    def stage(self, value_id: int, axes: tuple[int, int], origin: dict[int, Term]) -> None:
        """Fills a tile: by `cp.async` if the value is an aligned read, and else via registers."""
        b, tile, op = self.builder, self.tile(value_id, axes), self.kernel.values[value_id].op
        slow, fast = axes = self.by_contiguity(value_id, axes)
        for local, lines in self.share_of(axes, CHUNK):
            at, target = self.shifted(local, origin), tile.access(local[slow], local[fast], lines)
            at[slow] += lines
            if isinstance(op, k.Read) and op.size is None:
                self.index[slow] = at[slow]
                with self.vectorised(fast, at[fast], self.extent(fast), CHUNK):
                    source, _ = self.buffer_access(op.buffer, op.offset, tile.dtype)
                if source.aligned and source.count is None:
                    valid = b.literal(1, BOOL)
                    for axis in filter(self.is_ragged, axes):
                        valid &= at[axis] < self.extent(axis)
                    offset = valid.select(b.wrap(source.offset), 0)
                    source = source._replace(offset=offset.operand)
                    b.emit(ir.AsyncCopy(target, source, tile.dtype, valid.operand))
                    continue
            b.store(target, self.bounded(value_id, at, fast, CHUNK))

    def wait(self) -> None:
        self.builder.emit(ir.AsyncCommit())
        self.builder.emit(ir.AsyncWait(0))
        self.barrier()

    def load_queries(self) -> None:
        if self.attn.depth is not None:  # The last task read this tile before its last barrier.
            self.stage(self.operands[0], (self.attn.row, self.attn.depth), self.origin)

    def fetch_keys(self, first: Term) -> None:
        if self.attn.depth is not None:
            self.stage(self.operands[1], (self.attn.key, self.attn.depth), {self.attn.key: first})

    def fetch_values(self, first: Term) -> None:
        self.stage(self.values, (self.attn.column, self.attn.key), {self.attn.key: first})

    def products(self) -> list[Term]:
        """The sums of the instruction for each 8 keys."""
        sums = [self.builder.literal(0, F32, 4)] * (self.sizes[self.attn.key] // fragments.COLUMNS)
        if (depth := self.attn.depth) is None:
            return sums
        queries = self.tile(self.operands[0], (self.attn.row, depth))
        keys = self.tile(self.operands[1], (self.attn.key, depth))
        for term in range(0, self.sizes[depth], fragments.TERMS):
            left = fragments.load_left(queries, self.lane, self.warp * fragments.ROWS, term)
            for first in range(0, len(sums), 2):
                rights = fragments.load_rights(keys, self.lane, first * fragments.COLUMNS, term)
                for own, right in enumerate(rights, first):
                    sums[own] = fragments.mma(left, right, sums[own])
        return sums

    def scores(self, first: Term) -> list[Term]:
        attn, scores = self.attn, []
        for number, sums in enumerate(self.products()):
            key, pairs = first + self.member * 2 + number * fragments.COLUMNS, []
            for row, product in zip(self.rows, sums.halves(), strict=True):
                at = {attn.row: self.origin[attn.row] + row, attn.key: key}
                for factor in self.factors:
                    product *= self.bounded(factor, at, attn.key, 2)
                pairs.append(self.score(product, at, attn.key, 2))
            scores += [pairs[0].permute(pairs[1], (lane, lane + 2)) for lane in (0, 1)]
        return scores

    def weighted_values(self, weights: list[Term]) -> Iterator[tuple[int, int, Term]]:
        tile = self.tile(self.values, (self.attn.column, self.attn.key))
        pairs = [
            _split_weight(x.permute(y, (row, row + 2)), tile.dtype)
            for x, y in zip(weights[::2], weights[1::2], strict=True)
            for row in (0, 1)
        ]
        terms = range(0, self.sizes[self.attn.key], fragments.TERMS)
        # For each part of the weights, the left operand at each of `terms`.
        highs, *lows = (
            [x[n : n + 4] for n in range(0, len(x), 4)] for x in zip(*pairs, strict=True)
        )

        def add(lefts: Sequence[Sequence[Term]], rights: Sequence[list[Term]], sums: Term) -> Term:
            for left, right in zip(lefts, rights, strict=True):
                sums = fragments.mma(left, right, sums)
            return sums

        def multiply(column: int) -> Iterator[tuple[int, int, Term]]:
            loaded = [fragments.load_rights(tile, self.lane, column, term) for term in terms]
            for vector, rights in enumerate(zip(*loaded, strict=True), column // fragments.COLUMNS):
                # Tensor cores truncate, so each tile starts from 0 and is added with rounding.
                rough = exact = add(highs, rights, self.builder.literal(0, F32, 4))
                for lefts in lows:
                    exact = add(lefts, rights, exact)
                # A low part may be 0 or negative, and so make NaN of an infinite value.
                for row, pair in enumerate((exact == exact).select(exact, rough).halves()):
                    yield row, vector, pair

        width = self.sizes[self.attn.column]
        step = STEP if self.runs else self._COLUMNS
        for first in range(0, width, step):
            # Always true. But the assembler would start all the columns at once, and then spill.
            with self.builder.when(self.extent(self.attn.column) > first):
                for column in range(first, min(first + step, width), STEP):
                    yield from multiply(column)

    def placed(self, means: list[Term]) -> list[tuple[Term, Term]]:
        count, placed = 2 if len(means) % 4 else 4, []
        for first in range(0, len(means), count):
            column, run = fragments.gather_columns(self.lane, means[first : first + count])
            placed.append((column + first * fragments.COLUMNS, run))
        return placed
