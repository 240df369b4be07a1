"""The matmul specialist: a register-tiled product, with its operands and epilogue fused.

A task owns a block of the result. For each slab of the inner axis it packs the right operand into
panels that stay in the second-level cache, packs a few rows of the left into the first-level one,
and keeps a tile of sums in registers. Whatever elementwise work leads to an operand is done while
packing it, and whatever follows the product is done while its rows are still in cache.
"""

import math
from contextlib import ExitStack
from functools import partial

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import Processor
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.cpu.tasks import LEAST_TASK_COST
from gpudsl.compiler.schedule.cpu.tiles import TileContext, even_block
from gpudsl.compiler.schedule.matmul import Product, find_product, strides

_SLAB = 256  # Of the inner axis.
_BLOCK_ROW_BYTES = 1 << 10  # So a slab of the right operand is 256 KiB.
_BLOCK_ROWS = 600  # What scratch can hold of unfinished sums, beside that.
_ROWS_AHEAD = 4
_TASKS_PER_THREAD = 4  # Few, since each one packs its operands again.


def emit_matmul(
    kernel: k.Kernel, processor: Processor, arithmetic: Arithmetic
) -> ir.Routine | None:
    """The routine for a kernel built around one claimed product, or None to decline it."""
    if (product := find_product(kernel)) is None:
        return None
    emitter = _Product(kernel, processor, arithmetic, product)
    with ExitStack() as batch:
        for axis in kernel.grid[:-2]:
            emitter.index[axis] = batch.enter_context(emitter.builder.loop(*emitter.ranges[axis]))
        emitter.block()
    return emitter.builder.finish(emitter.tasks, "matmul")


class _Product(TileContext):
    def __init__(
        self, kernel: k.Kernel, processor: Processor, arithmetic: Arithmetic, product: Product
    ) -> None:
        super().__init__(kernel, processor, arithmetic, kernel.values[product.at].dtype)
        self.at, self.left, self.right, self.row, self.column, self.inner = product

        self.processor = processor
        blocks = self.choose_blocks(processor.threads)
        self.tasks, self.ranges = self.tile(blocks)
        one_slab = kernel.axes[self.inner].extent <= _SLAB  # Then no sum waits for another slab.
        self.row_pitch, self.term_pitch = _SLAB, 1
        if self.is_nearer(self.left, self.row, self.inner):
            self.row_pitch, self.term_pitch = 1, 1 << (self.tile_rows - 1).bit_length()
        self.rows = self.array("rows", max(self.tile_rows, self.term_pitch) * _SLAB)
        self.panels = self.array("panels", _SLAB * blocks[-1])
        self.sums = self.array("sums", (self.tile_rows if one_slab else blocks[-2]) * blocks[-1])
        self.sums_row = self.builder.size("sums row", blocks[-1])
        self.sums_advance = self.builder.size("sums advance", 0 if one_slab else blocks[-1])

    def choose_blocks(self, threads: int) -> list[int]:
        *batch, rows, columns = (self.kernel.axes[axis].extent for axis in self.kernel.grid)
        count, inner = math.prod(batch), self.kernel.axes[self.inner].extent
        cost = rows * -(-columns // self.width) * inner
        wanted = (
            min(_TASKS_PER_THREAD * threads, count * cost // LEAST_TASK_COST) if threads > 1 else 1
        )
        down = -(-rows // _BLOCK_ROWS) if inner > _SLAB else 1
        across = -(-columns * self.dtype.itemsize // _BLOCK_ROW_BYTES)
        while count * down * across < wanted or (wanted > 1 and count * down * across % threads):
            if rows // down >= max(columns // across, 2 * self.tile_rows):
                down += 1
            elif columns // across >= 2 * self.tile_lanes:
                across += 1
            else:
                break
        together = max(1, 4 * LEAST_TASK_COST // cost)  # Small products go many to a task.
        outer = []
        for extent in reversed(batch):
            outer.append(min(extent, together))
            together = max(1, together // extent)
        inner_blocks = (
            even_block(rows, down, self.tile_rows),
            even_block(columns, across, self.tile_lanes),
        )
        return [*reversed(outer), *inner_blocks]

    def block(self) -> None:
        b = self.builder
        top, bottom = self.ranges[self.row]
        terms = self.extent(self.inner)
        with b.loop(0, terms, _SLAB) as start:
            stop = (start + _SLAB).apply("min", terms)
            self.pack_panels(start, stop)
            with b.loop(top, bottom, self.tile_rows) as first:
                count = (bottom - first).apply("min", self.tile_rows)
                sums = (first - top) * self.sums_advance
                self.pack_rows(first, count, start, stop)
                self.multiply(sums, start, stop)
                with b.when(stop == terms):
                    self.finish_rows(sums, first, count)

    def pack_panels(self, start: Term, stop: Term) -> None:
        left, right = self.ranges[self.column]

        def element() -> None:
            panel = (self.index[self.column] - left) * _SLAB
            offset = panel + (self.index[self.inner] - start) * self.tile_lanes
            self.pack(self.panels, offset, self.right)
            for at in backward_slice(self.kernel, [self.right]):
                self.look_ahead(at, self.inner, _ROWS_AHEAD)

        def turned(column: Term, term: Term) -> ir.Access:
            panel, within = column & -self.tile_lanes, column & self.tile_lanes - 1
            return self.dense(self.panels, panel * _SLAB + within + term * self.tile_lanes)

        def along_a_row() -> None:
            self.sweep(self.column, left, right, self.tile_lanes, element)

        if self.is_nearer(self.right, self.inner, self.column):
            spans = (self.column, left, right), (self.inner, start, stop)
            self.turn_over(self.right, *spans, _SLAB, turned, self.processor, whole=self.tile_lanes)
        else:
            self.sweep(self.inner, start, stop, 1, along_a_row)

    def is_nearer(self, at: int, axis: int, other: int) -> bool:
        """Whether the data behind value `at` runs along `axis`, more nearly than along `other`."""
        return 0 < strides(self.kernel, at, axis) < strides(self.kernel, at, other)

    def pack_rows(self, first: Term, count: Term, start: Term, stop: Term) -> None:
        """Asks for the next rows too, which then arrive while these are multiplied."""
        b = self.builder

        def element(row: Term) -> None:
            place = row * self.row_pitch + (self.index[self.inner] - start) * self.term_pitch
            self.pack(self.rows, place, self.left)
            for at in backward_slice(self.kernel, [self.left]):
                self.look_ahead(at, self.row, self.tile_rows + self.term_pitch - 1)

        if self.row_pitch == 1:
            with b.loop(start, stop) as self.index[self.inner]:
                rows = partial(element, b.literal(0))
                self.last_pass(self.row, first, first + count, self.term_pitch, rows)
            return
        with b.loop(0, self.tile_rows) as row:
            self.index[self.row] = first + row.apply("min", count - 1)  # Spare rows repeat one.
            self.sweep(self.inner, start, stop, self.tile_lanes, partial(element, row))

    def multiply(self, sums: Term, start: Term, stop: Term) -> None:
        b, lanes, (left, right) = self.builder, self.tile_lanes, self.ranges[self.column]
        with b.loop(0, right - left, lanes) as column:
            tile = self.product(
                stop - start,
                lambda row, term: self.get(
                    self.rows, term * self.term_pitch + row * self.row_pitch, 1
                ),
                lambda term: self.get(self.panels, column * _SLAB + term * lanes),
            )
            places = [sums + self.sums_row * row + column for row in range(len(tile))]
            with b.when(start == 0):
                for place, total in zip(places, tile, strict=True):
                    self.put(self.sums, place, total)
            with b.when(start > 0):
                for place, total in zip(places, tile, strict=True):
                    self.put(self.sums, place, total + self.get(self.sums, place))

    def finish_rows(self, sums: Term, first: Term, count: Term) -> None:
        b, (left, right) = self.builder, self.ranges[self.column]
        with b.loop(0, count) as row:
            self.index[self.row] = first + row

            def element() -> None:
                place = sums + row * self.sums_row + (self.index[self.column] - left)
                self.terms[self.at] = self.get(self.sums, place)
                self.compute([write.value for write in self.kernel.writes])
                self.write(self.kernel.writes)

            self.sweep(self.column, left, right, self.tile_lanes, element)
