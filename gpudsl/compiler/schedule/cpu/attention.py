"""The CPU's attention specialist: flash attention, an online softmax between two tiled products.

A task owns a block of queries, and visits the keys a tile at a time. Each vector lane is one query,
so its running maximum and total weight need no work across lanes. The running result is always
normalised: it is a weighted mean of values, which cannot overflow.
"""

import math
from collections.abc import Callable

import numpy as np

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.floats import at_least
from gpudsl.compiler.schedule.attention import Attention, running_max, softmax_weight
from gpudsl.compiler.schedule.attention_pattern import Heads
from gpudsl.compiler.schedule.cpu.context import LEAST_TASK_COST, CpuTarget
from gpudsl.compiler.schedule.cpu.tiles import TileContext, even_block

HEADS = Heads(widest_bytes=2 << 10, fewest_rows=8)

_KEY_TILE = 96  # Keys packed at a time: a whole number of register tiles on every processor.
_BLOCK_BYTES = 128 << 10  # Of a task's queries and results, so that they stay in L2.
_TASKS_PER_THREAD = 4


def emit_attention(kernel: k.Kernel, target: CpuTarget) -> ir.Routine | None:
    """The routine for a kernel built around an attention, or None for any other."""
    attn = Attention.find(kernel)
    return attn and _Attention(kernel, target, attn).finish("attention")


class _Attention(TileContext):
    """In scratch, queries and results are column-major panels of `tile_lanes` rows each."""

    def __init__(self, kernel: k.Kernel, target: CpuTarget, attn: Attention) -> None:
        super().__init__(kernel, target, kernel.values[attn.result].dtype)
        self.attn, b = attn, self.builder
        *batch, rows, columns = (kernel.axes[axis].extent for axis in kernel.grid)
        depth = 0 if attn.depth is None else kernel.axes[attn.depth].extent
        depth, width = even_block(depth, 1, self.width), even_block(columns, 1, self.tile_rows)
        pitch = even_block(width, 1, self.width)

        cost = rows * kernel.axes[attn.key].extent * (depth + width) // self.width
        count = math.prod(batch)
        wanted = min(_TASKS_PER_THREAD * self.processor.threads, cost * count // LEAST_TASK_COST)
        fitting = ceil_div(rows * (depth + width) * self.dtype.itemsize, _BLOCK_BYTES)
        block = even_block(rows, max(fitting, ceil_div(wanted, count)), self.tile_lanes)
        self.partition({attn.row: block, attn.column: columns})

        self.depth, self.columns = b.size("depth", depth), b.size("columns", width)
        self.pitch = b.size("pitch", pitch)
        self.queries = self.array("queries", block * depth)
        self.means = self.array("means", block * width)
        self.maxima, self.totals = self.array("maxima", block), self.array("totals", block)
        self.keys = self.array("keys", _KEY_TILE * depth)
        self.values = self.array("values", _KEY_TILE * pitch)
        self.scores = self.array("scores", _KEY_TILE * self.tile_lanes)
        with self.loops_over(kernel.grid[:-2]):
            self.block()

    def filled(self, value: float) -> Term:
        return self.builder.literal(value, self.dtype, self.tile_lanes)

    def block(self) -> None:
        b, (top, bottom) = self.builder, self.ranges[self.attn.row]
        keys = self.extent(self.attn.key)
        self.start_rows()
        with b.loop(0, keys, _KEY_TILE) as start:
            stop = (start + _KEY_TILE).apply("min", keys)
            self.pack_keys(start, stop)
            with b.loop(0, bottom - top, self.tile_lanes) as panel:
                self.multiply_keys(panel, stop - start)
                maximum = self.score(panel, start, stop)
                self.add_values(panel, stop - start, self.normalise(panel, stop - start, maximum))
            b.emit(ir.Poll())
        self.finish_rows()

    def start_rows(self) -> None:
        b, attn, lanes = self.builder, self.attn, self.tile_lanes
        top, bottom = self.ranges[attn.row]
        with b.loop(0, bottom - top, lanes) as panel:
            self.put(self.maxima, panel, self.filled(float(np.finfo(self.dtype).min)))
            self.put(self.totals, panel, self.filled(0.0))
            with b.loop(0, self.columns) as column:
                self.put(self.means, panel * self.columns + column * lanes, self.filled(0.0))

        def queries() -> None:
            assert attn.depth is not None
            assert attn.left is not None
            with b.loop(0, self.extent(attn.depth)) as self.index[attn.depth]:
                offset = (self.index[attn.row] - top) * self.depth + self.index[attn.depth] * lanes
                self.pack(self.queries, offset, attn.left)

        if attn.product is not None:
            self.vector_loop(attn.row, top, bottom, lanes, queries)

    def pack_keys(self, start: Term, stop: Term) -> None:
        """Packs a tile of keys and values. The last is repeated to fill a register tile."""
        b, attn = self.builder, self.attn
        with b.loop(0, (stop - start + (self.tile_rows - 1)).apply("min", _KEY_TILE)) as key:
            self.index[attn.key] = (start + key).apply("min", stop - 1)
            if attn.depth is not None and attn.right is not None:
                self.pack_row(self.keys, key * self.depth, attn.depth, attn.right)
            padding = b.literal(0, self.dtype, self.width)
            self.put(self.values, key * self.pitch + (self.pitch - self.width), padding)
            self.pack_row(self.values, key * self.pitch, attn.column, attn.value)

    def pack_row(self, memory: ir.Scratch, start: Term, axis: int, value_id: int) -> None:
        self.along_row(axis, lambda: self.pack(memory, start + self.index[axis], value_id))

    def along_row(self, axis: int, body: Callable[[], None]) -> None:
        self.vector_loop(axis, self.builder.literal(0), self.extent(axis), self.width, body)

    def multiply_keys(self, panel: Term, count: Term) -> None:
        if self.attn.depth is None:
            return
        lanes = self.tile_lanes
        with self.builder.loop(0, count, self.tile_rows) as first:
            tile = self.product(
                self.extent(self.attn.depth),
                lambda row, term: self.get(self.keys, (first + row) * self.depth + term, 1),
                lambda term: self.get(self.queries, panel * self.depth + term * lanes),
            )
            for row, total in enumerate(tile):
                self.put(self.scores, first * lanes + row * lanes, total)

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
        scale = total.like(1.0) / at_least(total, 0.5)  # The total is 0, or at least 1.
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

    def finish_rows(self) -> None:
        b, attn, (top, bottom) = self.builder, self.attn, self.ranges[self.attn.row]
        lanes = self.tile_lanes
        with b.loop(0, bottom - top) as row:
            self.index[attn.row] = top + row
            start = (row & -lanes) * self.columns + (row & lanes - 1)
            maximum, total = (self.get(memory, row, 1) for memory in (self.maxima, self.totals))

            def element() -> None:
                assert self.vector is not None
                offset = start + self.index[attn.column] * lanes
                access = b.access(self.means, offset, lanes, self.vector.count)
                mean = b.load(access, self.dtype, self.width)
                self.epilogue(attn.result, attn.final_result(mean, maximum, total))

            self.along_row(attn.column, element)
