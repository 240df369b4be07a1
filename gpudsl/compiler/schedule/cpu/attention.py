"""The CPU's attention specialist: flash attention, an online softmax between two tiled products.

A task owns a block of queries, and visits the keys a tile at a time. Each vector lane is one query,
so its running maximum and total weight need no work across lanes. The running result is always
normalised: it is a weighted mean of values, which cannot overflow.

A tile that a mask hides is skipped, unless a value in it is not finite: 0 times that is NaN.

A head too wide for scratch is taken in parts: values by separate tasks, which each compute the
scores, and queries and keys a K-tile at a time, packed again for each tile of scores.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from gpudsl.base.dtypes import F32, F64
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.attention import (
    RUN,
    Attention,
    attention_specialists,
    key_runs,
    merge_runs,
    normaliser,
    running_max,
    softmax_weight,
)
from gpudsl.compiler.schedule.attention_masks import TileMask
from gpudsl.compiler.schedule.attention_pattern import Heads
from gpudsl.compiler.schedule.cpu.context import LEAST_TASK_COST, CpuTarget
from gpudsl.compiler.schedule.cpu.decoding import Decoding
from gpudsl.compiler.schedule.cpu.tiles import TileContext, even_block
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.compiler.schedule.matmul import LONGEST_PRODUCT
from gpudsl.graph.graph import Step

_WIDEST_BYTES = 2 << 10
_FEWEST_ROWS = 8  # Fewer queries would leave most lanes idle, so they have a kernel of their own.
_FEWEST_KEYS = 32  # For few queries. With fewer, general fusion does as well in less code.
# Fewer queries in all cannot occupy the threads. With more keys, separate products share those out.
_FEWEST_SHARED, _MOST_UNSHARED_KEYS = 4, 1 << 14
_KEY_TILE = 96  # Keys packed at a time: a whole number of register tiles on every processor.
_BLOCK_BYTES = 128 << 10  # Of a task's queries and results, so that they stay in L2.
_TASKS_PER_THREAD = 4


class _Heads(Heads):
    """Also takes under `fewest_rows` queries, if their heads are narrow."""

    def fit(self, result: Step, keys: int) -> bool:
        if result.shape[-2] >= self.fewest_rows:
            return super().fit(result, keys)
        is_narrow = result.shape[-1] * result.dtype.itemsize <= self.widest_bytes
        is_shared = math.prod(result.shape[:-1]) >= _FEWEST_SHARED
        most = LONGEST_PRODUCT if is_shared else _MOST_UNSHARED_KEYS
        return result.dtype in (F32, F64) and is_narrow and _FEWEST_KEYS <= keys <= most


def specialists(target: CpuTarget) -> list[Specialist[ir.Routine]]:
    """The attention specialists of a processor."""
    heads = _Heads(_WIDEST_BYTES, _FEWEST_ROWS)
    return attention_specialists(heads, partial(_emit_attention, target=target))


def _emit_attention(kernel: k.Kernel, target: CpuTarget) -> ir.Routine | None:
    """The routine for a kernel built around an attention, or None for any other."""
    if (found := Attention.find(kernel)) is None:
        return None
    kernel, attn = found.with_rows(kernel)
    if attn.contraction(kernel).has_rows and kernel.axes[attn.row].extent >= _FEWEST_ROWS:
        return _Attention(kernel, target, attn).finish("attention")
    return Decoding(kernel, target, attn).finish("decode attention")


class _Softmax(NamedTuple):
    """The state of the online softmax of a task's queries, over some of the keys."""

    means: ir.Scratch
    maxima: ir.Scratch
    totals: ir.Scratch


class _Attention(TileContext):
    """In scratch, queries and results are column-major panels of `tile_lanes` rows each."""

    def __init__(self, kernel: k.Kernel, target: CpuTarget, attn: Attention) -> None:
        super().__init__(kernel, target, kernel.values[attn.result].dtype)
        self.attn, b = attn, self.builder
        *batch, rows, columns = (kernel.axes[axis].extent for axis in kernel.grid)
        depth = 0 if attn.depth is None else kernel.axes[attn.depth].extent
        widest = _WIDEST_BYTES // self.dtype.itemsize
        self.is_deep = depth > widest
        depth = RUN if self.is_deep else even_block(depth, 1, self.width)
        width = even_block(columns, ceil_div(columns, widest), self.tile_rows)
        pitch = even_block(width, 1, self.width)
        runs = key_runs(kernel.axes[attn.key].extent)

        cost = rows * kernel.axes[attn.key].extent * (depth + width) // self.width
        count = math.prod(batch)
        wanted = min(_TASKS_PER_THREAD * self.processor.threads, cost * count // LEAST_TASK_COST)
        row_bytes = (depth + width * (1 + len(runs))) * self.dtype.itemsize
        fitting = ceil_div(rows * row_bytes, _BLOCK_BYTES)
        block = even_block(rows, max(fitting, ceil_div(wanted, count)), self.tile_lanes)
        self.partition({attn.row: block, attn.column: width})

        self.depth, self.columns = b.size("depth", depth), b.size("columns", width)
        self.pitch = b.size("pitch", pitch)
        self.queries = self.array("queries", block * depth)
        self.states = [  # The first takes each tile of keys, and each of the rest the one before.
            _Softmax(
                self.array(f"means {level}", block * width),
                self.array(f"maxima {level}", block),
                self.array(f"totals {level}", block),
            )
            for level in range(1 + len(runs))
        ]
        self.means, self.maxima, self.totals = self.states[0]
        self.keys = self.array("keys", _KEY_TILE * depth)
        self.values = self.array("values", _KEY_TILE * pitch)
        self.scores = self.array("scores", _KEY_TILE * self.tile_lanes)
        with self.loops_over(kernel.grid[:-2]):
            if attn.depth is not None and not self.is_deep:
                self.pack_queries(*self.ranges[attn.row], b.literal(0), self.extent(attn.depth))
            top, bottom = self.ranges[attn.row]
            self.tile_mask = TileMask(self, attn, top, bottom - 1)
            self.finish_rows(self.attend(b.literal(0), self.extent(attn.key), runs))

    def filled(self, value: float) -> Term:
        return self.builder.literal(value, self.dtype, self.tile_lanes)

    def attend(self, begin: Term, end: Term, runs: list[int]) -> _Softmax:
        """The softmax over a range of keys, which is cut into nested `runs`."""
        b = self.builder
        self.clear(state := self.states[len(runs)])
        step = runs[0] if runs else _KEY_TILE
        with b.loop(begin, end, step) as start:
            stop = (start + step).apply("min", end)
            if runs:
                self.merge(state, self.attend(start, stop, runs[1:]))
            elif not self.tile_mask.may_hide:
                self.add_tile(start, stop)
            else:
                mask, ends = self.tile_mask, (start, stop - 1)
                with b.when((mask.hides(*ends) & mask.has_zero_values(*ends)) ^ 1):
                    self.add_tile(start, stop)
        return state

    def add_tile(self, start: Term, stop: Term) -> None:
        """Takes in a tile of keys. A panel skips it if it is hidden, and its values are finite."""
        b, attn, (top, bottom) = self.builder, self.attn, self.ranges[self.attn.row]
        self.pack_tile(start, stop)
        are_finite = self.tile_mask.may_hide and self.are_finite(stop - start)
        with b.loop(0, bottom - top, self.tile_lanes) as panel, ExitStack() as unless_hidden:
            if isinstance(are_finite, Term):
                last = (top + panel + self.tile_lanes).apply("min", bottom) - 1
                is_hidden = TileMask(self, attn, top + panel, last).hides(start, stop - 1)
                unless_hidden.enter_context(b.when((is_hidden & are_finite) ^ 1))
            self.multiply_keys(panel, start, stop)
            maximum, count = self.score(panel, start, stop), stop - start
            self.add_values(panel, count, self.normalise(panel, count, maximum))
        b.emit(ir.Poll())

    def are_finite(self, count: Term) -> Term:
        """Whether the packed values of so many keys all are."""
        b, (left, right) = self.builder, self.ranges[self.attn.column]
        found = Accumulator(b.literal(0, self.dtype, self.width))
        with b.loop(0, count) as key:
            zeros = Accumulator(b.literal(0, self.dtype, self.width))
            with b.loop(0, right - left, self.width) as column:
                values = self.get(self.values, key * self.pitch + column, self.width)
                zeros.set(values.mad(0.0, zeros.get()))
            found.set(found.get() + zeros.get())
        return (found.get() != 0.0).any() ^ 1

    def clear(self, state: _Softmax) -> None:
        b, lanes, (top, bottom) = self.builder, self.tile_lanes, self.ranges[self.attn.row]
        with b.loop(0, bottom - top, lanes) as panel:
            self.put(state.maxima, panel, self.filled(float(np.finfo(self.dtype).min)))
            self.put(state.totals, panel, self.filled(0.0))
            with b.loop(0, self.columns) as column:
                self.put(state.means, panel * self.columns + column * lanes, self.filled(0.0))

    def merge(self, state: _Softmax, run: _Softmax) -> None:
        b, lanes, (top, bottom) = self.builder, self.tile_lanes, self.ranges[self.attn.row]
        with b.loop(0, bottom - top, lanes) as panel:
            pairs = ((self.get(x.maxima, panel), self.get(x.totals, panel)) for x in (state, run))
            maximum, total, old_share, share = merge_runs(*pairs)
            self.put(state.maxima, panel, maximum)
            self.put(state.totals, panel, total)
            with b.loop(0, self.columns) as column:
                offset = panel * self.columns + column * lanes
                added = self.get(run.means, offset) * share
                self.put(state.means, offset, self.get(state.means, offset).mad(old_share, added))

    def pack_queries(self, first: Term, last: Term, start: Term, stop: Term) -> None:
        """Packs the terms from `start` to `stop` of the queries from `first` to `last`."""
        attn, lanes = self.attn, self.tile_lanes

        def queries() -> None:
            assert attn.depth is not None
            assert attn.left is not None
            panel = (self.index[attn.row] - self.ranges[attn.row][0]) * self.depth
            with self.builder.loop(start, stop) as self.index[attn.depth]:
                self.pack(self.queries, panel + (self.index[attn.depth] - start) * lanes, attn.left)

        self.vector_loop(attn.row, first, last, lanes, queries)

    @contextmanager
    def each_key(self, start: Term, stop: Term) -> Iterator[Term]:
        """A loop over a tile of keys. The last is repeated to fill a register tile."""
        count = (stop - start + (self.tile_rows - 1)).apply("min", _KEY_TILE)
        with self.builder.loop(0, count) as key:
            self.index[self.attn.key] = (start + key).apply("min", stop - 1)
            yield key

    def pack_tile(self, start: Term, stop: Term) -> None:
        """Packs a tile of values, and of keys unless they are deep."""
        b, attn = self.builder, self.attn
        with self.each_key(start, stop) as key:
            if attn.depth is not None and not self.is_deep:
                self.pack_key(key, b.literal(0), self.extent(attn.depth))
            padding = b.literal(0, self.dtype, self.width)
            self.put(self.values, key * self.pitch + (self.pitch - self.width), padding)
            columns = self.ranges[attn.column]
            self.pack_row(self.values, key * self.pitch, attn.value, attn.column, *columns)

    def pack_key(self, key: Term, start: Term, stop: Term) -> None:
        assert self.attn.depth is not None
        assert self.attn.right is not None
        self.pack_row(self.keys, key * self.depth, self.attn.right, self.attn.depth, start, stop)

    def pack_row(
        self, memory: ir.Scratch, offset: Term, value_id: int, axis: int, start: Term, stop: Term
    ) -> None:
        def element() -> None:
            self.pack(memory, offset - start + self.index[axis], value_id)

        self.vector_loop(axis, start, stop, self.width, element)

    def multiply_keys(self, panel: Term, start: Term, stop: Term) -> None:
        if self.attn.depth is None:
            return
        b, lanes, depth = self.builder, self.tile_lanes, self.extent(self.attn.depth)
        if not self.is_deep:
            self.multiply_packed(panel, stop - start, depth)
            return
        with b.loop(0, _KEY_TILE * lanes, lanes) as offset:
            self.put(self.scores, offset, self.filled(0.0))
        top, bottom = self.ranges[self.attn.row]
        with b.loop(0, depth, RUN) as first:
            last = (first + RUN).apply("min", depth)
            self.pack_queries(top + panel, (top + panel + lanes).apply("min", bottom), first, last)
            with self.each_key(start, stop) as key:
                self.pack_key(key, first, last)
            self.multiply_packed(panel, stop - start, last - first)

    def multiply_packed(self, panel: Term, count: Term, depth: Term) -> None:
        lanes = self.tile_lanes
        with self.builder.loop(0, count, self.tile_rows) as first:
            tile = self.product(
                depth,
                lambda row, term: self.get(self.keys, (first + row) * self.depth + term, 1),
                lambda term: self.get(self.queries, panel * self.depth + term * lanes),
            )
            for row, part in enumerate(tile):
                offset = first * lanes + row * lanes
                total = self.get(self.scores, offset) + part if self.is_deep else part
                self.put(self.scores, offset, total)

    def score(self, panel: Term, start: Term, stop: Term) -> Term:
        """Turns the tile's products into scores. Gives the running maximum, which is never NaN."""
        b, attn, (top, bottom) = self.builder, self.attn, self.ranges[self.attn.row]
        maximum = Accumulator(self.get(self.maxima, panel))

        def scores() -> None:
            with b.loop(start, stop) as self.index[attn.key]:
                offset = (self.index[attn.key] - start) * self.tile_lanes
                if attn.product is not None:
                    self.terms[attn.product] = self.get(self.scores, offset)
                self.pack(self.scores, offset, attn.score)
                maximum.set(running_max(maximum.get(), self.get(self.scores, offset)))

        end = (top + panel + self.tile_lanes).apply("min", bottom)
        self.vector_loop(attn.row, top + panel, end, self.tile_lanes, scores)
        return maximum.get()

    def normalise(self, panel: Term, count: Term, maximum: Term) -> Term:
        """Turns the scores into shares of the total weight. Gives the share of earlier tiles."""
        b, lanes = self.builder, self.tile_lanes
        added = Accumulator(self.filled(0.0))
        with b.loop(0, count * lanes, lanes) as offset:
            exponential = softmax_weight(self.get(self.scores, offset), maximum)
            self.put(self.scores, offset, exponential)
            added.set(added.get() + exponential)
        old_total, old_maximum = self.get(self.totals, panel), self.get(self.maxima, panel)
        earlier = old_total * softmax_weight(old_maximum, maximum)
        total = earlier + added.get()
        self.put(self.maxima, panel, maximum)
        self.put(self.totals, panel, total)
        scale = normaliser(total)
        with b.loop(0, count * lanes, lanes) as offset:
            self.put(self.scores, offset, self.get(self.scores, offset) * scale)
        return earlier * scale

    def add_values(self, panel: Term, count: Term, old_share: Term) -> None:
        lanes = self.tile_lanes
        with self.builder.loop(0, self.columns, self.tile_rows) as first:
            tile = self.product(
                count,
                lambda column, key: self.get(self.values, first + key * self.pitch + column, 1),
                lambda key: self.get(self.scores, key * lanes),
            )
            for column, total in enumerate(tile):
                offset = panel * self.columns + first * lanes + column * lanes
                self.put(self.means, offset, self.get(self.means, offset).mad(old_share, total))

    def finish_rows(self, state: _Softmax) -> None:
        b, attn, (top, bottom) = self.builder, self.attn, self.ranges[self.attn.row]
        lanes, (left, right) = self.tile_lanes, self.ranges[attn.column]
        with b.loop(0, bottom - top) as row:
            self.index[attn.row] = top + row
            start = (row & -lanes) * self.columns + (row & lanes - 1) - left * lanes
            maximum, total = (self.get(memory, row, 1) for memory in (state.maxima, state.totals))

            def element() -> None:
                assert self.vector is not None
                offset = start + self.index[attn.column] * lanes
                access = b.access(state.means, offset, lanes, self.vector.count)
                mean = b.load(access, self.dtype, self.width)
                self.epilogue(attn.result, attn.final_result(mean, maximum, total))

            self.vector_loop(attn.column, left, right, self.width, element)
