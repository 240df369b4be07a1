"""The CPU's attention for a few queries, which is bound by how fast keys and values are read.

A task owns up to eight queries that share their keys, such as the heads of a group. It visits the
keys a tile at a time, and each query takes its turn at the tile while that is in the cache. Nothing
is packed: vectors lie along whichever axis the keys, or the values, are contiguous in. The running
result is a weighted mean of values, as in the kernel for many queries.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.attention import Attention, normaliser, running_max, softmax_weight
from gpudsl.compiler.schedule.attention_masks import TileMask
from gpudsl.compiler.schedule.cpu.context import LEAST_TASK_COST, CpuTarget
from gpudsl.compiler.schedule.cpu.tiles import TileContext, even_block, lane_sums
from gpudsl.compiler.schedule.matmul import strides

_KEY_TILE = 64
_MOST_ROWS = 8
_SUMS = 4  # Independent vectors of sums, which hide the latency of a multiply-add.


class _Span(NamedTuple):
    axis: int
    start: Term
    stop: Term


class Decoding(TileContext):
    """In scratch, each query and each mean is a row of `pitch` elements."""

    def __init__(self, kernel: k.Kernel, target: CpuTarget, attn: Attention) -> None:
        super().__init__(kernel, target, kernel.values[attn.result].dtype)
        self.attn, b = attn, self.builder
        *batch, rows, columns = (kernel.axes[axis].extent for axis in kernel.grid)
        depth = 0 if attn.depth is None else kernel.axes[attn.depth].extent
        pitch = even_block(max(depth, columns), 1, _SUMS * self.width)
        count, keys = math.prod(batch), kernel.axes[attn.key].extent
        cost = rows * keys * (depth + columns) // self.width
        # Queries that are split up read their keys again, so that is only done to fill the threads.
        wanted = min(self.processor.threads, cost * count // LEAST_TASK_COST)
        block = even_block(rows, max(ceil_div(rows, _MOST_ROWS), ceil_div(wanted, count)), 1)
        self.partition({attn.row: block, attn.column: columns}, max(1, LEAST_TASK_COST // cost))

        self.pitch = b.size("pitch", pitch)
        self.queries, self.means = (self.array(x, block * pitch) for x in ("queries", "means"))
        self.maxima, self.totals = (self.array(x, block) for x in ("maxima", "totals"))
        self.scores = self.array("scores", _KEY_TILE)
        (top, bottom), end = self.ranges[attn.row], self.extent(attn.key)
        with self.loops_over(kernel.grid[:-2]):
            self.each_row(self.begin)
            mask = TileMask(self, attn, top, bottom - 1)
            with b.loop(0, end, _KEY_TILE) as start:
                tile = _Span(attn.key, start, (start + _KEY_TILE).apply("min", end))
                ends = start, tile.stop - 1
                with b.when((mask.hides(*ends) & mask.has_zero_values(*ends)) ^ 1):
                    self.each_row(lambda row: self.add_tile(row, tile))
                    b.emit(ir.Poll())
            self.each_row(self.finish_row)

    def each_row(self, emit: Callable[[Term], None]) -> None:
        top, bottom = self.ranges[self.attn.row]
        with self.builder.loop(0, bottom - top) as row:
            self.index[self.attn.row] = top + row
            emit(row)

    def whole(self, axis: int) -> _Span:
        return _Span(axis, self.builder.literal(0), self.extent(axis))

    def begin(self, row: Term) -> None:
        b, (left, depth) = self.builder, (self.attn.left, self.attn.depth)
        self.put(self.maxima, row, b.literal(float(np.finfo(self.dtype).min), self.dtype))
        self.put(self.totals, row, b.literal(0, self.dtype))
        with b.loop(0, self.pitch, self.width) as column:
            for memory in (self.queries, self.means):
                self.put(memory, row * self.pitch + column, b.literal(0, self.dtype, self.width))
        if left is not None and depth is not None:
            self.vector_loop(
                *self.whole(depth),
                self.width,
                lambda: self.pack(self.queries, row * self.pitch + self.index[depth], left),
            )

    def add_tile(self, row: Term, tile: _Span) -> None:
        attn, origin = self.attn, row * self.pitch
        if attn.right is not None and attn.depth is not None:
            self.multiply(
                lambda term, lanes: self.get(self.queries, origin + term, lanes),
                attn.right,
                self.whole(attn.depth),
                tile,
                lambda key, products: self.put(self.scores, key, products),
            )
        old_share = self.weigh(row, tile)

        def add(column: Term, added: Term) -> None:
            mean = self.get(self.means, origin + column, added.lanes)
            self.put(self.means, origin + column, mean.mad(old_share, added))

        self.multiply(
            lambda key, lanes: self.get(self.scores, key, lanes),
            attn.value,
            tile,
            self.whole(attn.column),
            add,
        )

    def multiply(
        self,
        factors: Callable[[Term, int], Term],
        matrix: int,
        inner: _Span,
        outer: _Span,
        finish: Callable[[Term, Term], None],
    ) -> None:
        """A vector times the value `matrix`. Both callbacks count from the start of their span.

        `factors` loads so many lanes of the vector, which is padded with zeros. `finish` takes each
        vector of the results.
        """
        b, lanes = self.builder, _SUMS * self.width
        if 2 * lanes <= _KEY_TILE and self.kernel.axes[outer.axis].is_multiple_of(2 * lanes):
            lanes *= 2  # A usual head is then read in one pass.

        def load(lanes: int) -> Term:
            self.compute([matrix])
            return self.zero_inactive(self.terms[matrix].splat(lanes))

        def multiples_of_rows() -> None:
            total = Accumulator(b.literal(0, self.dtype, lanes))
            with b.loop(inner.start, inner.stop) as self.index[inner.axis]:
                factor = factors(self.index[inner.axis] - inner.start, 1)
                total.set(factor.mad(load(lanes), total.get()))
            finish(self.index[outer.axis] - outer.start, total.get())

        def dot_products() -> None:
            vector = factors(self.index[inner.axis] - inner.start, self.width)
            for number, total in enumerate(totals):
                self.index[outer.axis] = (first + number).apply("min", outer.stop - 1)
                total.set(vector.mad(load(self.width), total.get()))

        along, across = (strides(self.kernel, matrix, x.axis) for x in (inner, outer))
        if not 0 < along < across:
            self.vector_loop(*outer, lanes, multiples_of_rows)
            return
        with b.loop(outer.start, outer.stop, _SUMS) as first:
            totals = [Accumulator(b.literal(0, self.dtype, self.width)) for _ in range(_SUMS)]
            self.vector_loop(*inner, self.width, dot_products)
            finish(first - outer.start, lane_sums([x.get() for x in totals], self.width))

    def weigh(self, row: Term, tile: _Span) -> Term:
        """Turns the tile's products into shares of the total weight. Gives earlier tiles' share."""
        b, attn, lanes = self.builder, self.attn, self.width
        old_maximum, old_total = (self.get(x, row, 1) for x in (self.maxima, self.totals))
        maxima = Accumulator(old_maximum.splat(lanes))

        def score() -> None:
            offset = self.index[attn.key] - tile.start
            if attn.product is not None:
                self.terms[attn.product] = self.get(self.scores, offset, lanes)
            self.compute([attn.score])
            scores, active = self.terms[attn.score].splat(lanes), self.mask()
            scores = scores if active is None else active.select(scores, -math.inf)
            self.put(self.scores, offset, scores)
            maxima.set(running_max(maxima.get(), scores))

        self.vector_loop(*tile, lanes, score)
        maximum = _across_lanes(running_max, maxima.get())
        added = Accumulator(b.literal(0, self.dtype, lanes))
        with b.loop(0, tile.stop - tile.start, lanes) as offset:
            weights = softmax_weight(self.get(self.scores, offset, lanes), maximum)
            self.put(self.scores, offset, weights)
            added.set(added.get() + weights)
        earlier = old_total * softmax_weight(old_maximum, maximum)
        total = earlier + _across_lanes(operator.add, added.get())
        self.put(self.maxima, row, maximum)
        self.put(self.totals, row, total)
        scale = normaliser(total)
        with b.loop(0, tile.stop - tile.start, lanes) as offset:
            self.put(self.scores, offset, self.get(self.scores, offset, lanes) * scale)
        return earlier * scale

    def finish_row(self, row: Term) -> None:
        attn = self.attn
        maximum, total = (self.get(memory, row, 1) for memory in (self.maxima, self.totals))

        def element() -> None:
            mean = self.get(self.means, row * self.pitch + self.index[attn.column], self.width)
            self.epilogue(attn.result, attn.final_result(mean, maximum, total))

        self.vector_loop(*self.whole(attn.column), self.width, element)


def _across_lanes(merge: Callable[[Term, Term], Term], vector: Term) -> Term:
    while vector.lanes > 1:
        vector = merge(*vector.halves())
    return vector
