"""The attention specialist: an online softmax between two register-tiled products.

A task owns a block of queries, and meets the keys a slab at a time. Each vector lane is one query,
so its largest score and its total weight need no work across lanes. Its result so far is always a
weighted mean of values, which cannot overflow, and a new slab takes its share of the weight.
"""

import math
from contextlib import ExitStack

import numpy as np

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import Processor
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.functions import at_least
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.schedule.attention import (
    Attention,
    Heads,
    find_attention,
    larger,
    settled,
    weight,
)
from gpudsl.compiler.schedule.cpu.tasks import LEAST_TASK_COST
from gpudsl.compiler.schedule.cpu.tiles import TileContext, even_block

HEADS = Heads(widest_bytes=2 << 10, fewest_rows=8)

_SLAB = 96  # Of keys: a whole number of tiles on every processor.
_BLOCK_BYTES = 128 << 10  # Of a task's queries and results, which stay in the second-level cache.
_TASKS_PER_THREAD = 4


def emit_attention(
    kernel: k.Kernel, processor: Processor, arithmetic: Arithmetic
) -> ir.Routine | None:
    """The routine for a kernel built around an attention, or None for any other."""
    if (found := find_attention(kernel)) is None:
        return None
    emitter = _Attention(kernel, processor, arithmetic, found)
    with ExitStack() as batch:
        for axis in kernel.grid[:-2]:
            emitter.index[axis] = batch.enter_context(emitter.builder.loop(*emitter.ranges[axis]))
        emitter.block()
    return emitter.builder.finish(emitter.tasks, "attention")


class _Attention(TileContext):
    """In scratch, queries and results are in panels of `tile_lanes` rows, a column at a time."""

    def __init__(
        self, kernel: k.Kernel, processor: Processor, arithmetic: Arithmetic, found: Attention
    ) -> None:
        super().__init__(kernel, processor, arithmetic, kernel.values[found.at].dtype)
        self.found, b = found, self.builder
        *batch, rows, columns = (kernel.axes[axis].extent for axis in kernel.grid)
        depth = 0 if found.depth is None else kernel.axes[found.depth].extent
        depth, width = even_block(depth, 1, self.width), even_block(columns, 1, self.tile_rows)
        pitch = even_block(width, 1, self.width)

        cost = rows * kernel.axes[found.key].extent * (depth + width) // self.width
        wanted = min(
            _TASKS_PER_THREAD * processor.threads, cost * math.prod(batch) // LEAST_TASK_COST
        )
        fitting = -(-rows * (depth + width) * self.dtype.itemsize // _BLOCK_BYTES)
        block = even_block(rows, max(fitting, -(-wanted // math.prod(batch))), self.tile_lanes)
        self.tasks, self.ranges = self.tile([1] * len(batch) + [block, columns])

        self.depth, self.breadth = b.size("depth", depth), b.size("breadth", width)
        self.pitch = b.size("pitch", pitch)
        self.queries = self.array("queries", block * depth)
        self.means = self.array("means", block * width)
        self.tops, self.totals = self.array("tops", block), self.array("totals", block)
        self.keys, self.values = (
            self.array("keys", _SLAB * depth),
            self.array("values", _SLAB * pitch),
        )
        self.scores = self.array("scores", _SLAB * self.tile_lanes)

    def filled(self, value: float) -> Term:
        return self.builder.literal(value, self.dtype).spread(self.tile_lanes)

    def block(self) -> None:
        b, (top, bottom), keys = (
            self.builder,
            self.ranges[self.found.row],
            self.extent(self.found.key),
        )
        self.start_rows()
        with b.loop(0, keys, _SLAB) as start:
            stop = (start + _SLAB).apply("min", keys)
            self.pack_slab(start, stop)
            with b.loop(0, bottom - top, self.tile_lanes) as panel:
                self.multiply_keys(panel, stop - start)
                highest = self.score(panel, start, stop)
                self.add_values(panel, stop - start, self.weigh(panel, stop - start, highest))
        self.finish_rows()

    def start_rows(self) -> None:
        b, found, lanes = self.builder, self.found, self.tile_lanes
        top, bottom = self.ranges[found.row]
        with b.loop(0, bottom - top, lanes) as panel:
            self.put(self.tops, panel, self.filled(float(np.finfo(self.dtype).min)))
            self.put(self.totals, panel, self.filled(0.0))
            with b.loop(0, self.breadth) as column:
                self.put(self.means, panel * self.breadth + column * lanes, self.filled(0.0))

        def queries() -> None:
            assert found.depth is not None
            assert found.left is not None
            with b.loop(0, self.extent(found.depth)) as self.index[found.depth]:
                place = (self.index[found.row] - top) * self.depth + self.index[found.depth] * lanes
                self.pack(self.queries, place, found.left)

        if found.product is not None:
            self.sweep(found.row, top, bottom, lanes, queries)

    def pack_slab(self, start: Term, stop: Term) -> None:
        """Keys past the last repeat it, to fill a tile."""
        b, found = self.builder, self.found
        with b.loop(0, (stop - start + (self.tile_rows - 1)).apply("min", _SLAB)) as key:
            self.index[found.key] = (start + key).apply("min", stop - 1)
            if found.depth is not None and found.right is not None:
                self.pack_row(self.keys, key * self.depth, found.depth, found.right)
            spare = b.literal(0, self.dtype).spread(self.width)
            self.put(self.values, key * self.pitch + (self.pitch - self.width), spare)
            self.pack_row(self.values, key * self.pitch, found.column, found.value)

    def pack_row(self, memory: ir.Scratch, start: Term, axis: int, at: int) -> None:
        def element() -> None:
            self.pack(memory, start + self.index[axis], at)

        self.sweep(axis, self.builder.literal(0), self.extent(axis), self.width, element)

    def multiply_keys(self, panel: Term, count: Term) -> None:
        if self.found.depth is None:
            return
        lanes = self.tile_lanes
        with self.builder.loop(0, count, self.tile_rows) as first:
            tile = self.product(
                self.extent(self.found.depth),
                lambda row, term: self.get(self.keys, (first + row) * self.depth + term, 1),
                lambda term: self.get(self.queries, panel * self.depth + term * lanes),
            )
            for row, total in enumerate(tile):
                self.put(self.scores, first * lanes + row * lanes, total)

    def score(self, panel: Term, start: Term, stop: Term) -> Term:
        """Turns the slab's products into scores. Gives the largest so far, which is never NaN."""
        b, found, (top, bottom) = self.builder, self.found, self.ranges[self.found.row]
        highest = Accumulator(self.get(self.tops, panel))

        def scores() -> None:
            with b.loop(start, stop) as self.index[found.key]:
                place = (self.index[found.key] - start) * self.tile_lanes
                if found.product is not None:
                    self.terms[found.product] = self.get(self.scores, place)
                self.pack(self.scores, place, found.score)
                highest.set(larger(highest.get(), self.get(self.scores, place)))

        end = (top + panel + self.tile_lanes).apply("min", bottom)
        self.sweep(found.row, top + panel, end, self.tile_lanes, scores)
        return highest.get()

    def weigh(self, panel: Term, count: Term, highest: Term) -> Term:
        """Turns the scores into shares of the weight so far. Gives that of the slabs before."""
        b, lanes = self.builder, self.tile_lanes
        added = Accumulator(self.filled(0.0))
        with b.loop(0, count * lanes, lanes) as place:
            each = weight(self.get(self.scores, place), highest)
            self.put(self.scores, place, each)
            added.set(added.get() + each)
        earlier = self.get(self.totals, panel) * weight(self.get(self.tops, panel), highest)
        total = earlier + added.get()
        self.put(self.tops, panel, highest)
        self.put(self.totals, panel, total)
        share = total.like(1.0) / at_least(total, 0.5)  # It is 1 or more, unless it is 0.
        with b.loop(0, count * lanes, lanes) as place:
            self.put(self.scores, place, self.get(self.scores, place) * share)
        return earlier * share

    def add_values(self, panel: Term, count: Term, kept: Term) -> None:
        lanes = self.tile_lanes
        with self.builder.loop(0, self.breadth, self.tile_rows) as first:
            tile = self.product(
                count,
                lambda column, key: self.get(self.values, first + key * self.pitch + column, 1),
                lambda key: self.get(self.scores, key * lanes),
            )
            for column, total in enumerate(tile):
                place = panel * self.breadth + first * lanes + column * lanes
                self.put(self.means, place, self.get(self.means, place).mad(kept, total))

    def finish_rows(self) -> None:
        b, found, (top, bottom) = self.builder, self.found, self.ranges[self.found.row]
        lanes = self.tile_lanes
        with b.loop(0, bottom - top) as row:
            self.index[found.row] = top + row
            start = (row & -lanes) * self.breadth + (row & lanes - 1)
            highest, total = (self.get(each, row, 1) for each in (self.tops, self.totals))

            def element() -> None:
                assert self.vector is not None
                place = (start + self.index[found.column] * lanes).operand
                count = None if self.vector.count is None else self.vector.count.operand
                access = ir.Access(self.means, place, b.literal(lanes).operand, count)
                result = b.load(access, self.dtype, self.width)
                self.terms[found.at] = settled(found, result, highest, total)
                self.compute([write.value for write in self.kernel.writes])
                self.write(self.kernel.writes)

            self.sweep(found.column, b.literal(0), self.extent(found.column), self.width, element)
