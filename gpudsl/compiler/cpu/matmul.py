"""The matmul specialist: a register-tiled product, with its operands and epilogue fused.

A task owns a block of the result. For each slab of the inner axis it packs the right operand into
panels that stay in the second-level cache, packs a few rows of the left into the first-level one,
and keeps a tile of sums in registers. Whatever elementwise work leads to an operand is done while
packing it, and whatever follows the product is done while its rows are still in cache.
"""

import math
from contextlib import ExitStack

from gpudsl.compiler.cpu.frame import TaskFrame
from gpudsl.compiler.cpu.tasks import LEAST_TASK_COST
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import Processor
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.products import Product, find_product, strides

_SLAB = 256  # Of the inner axis.
_BLOCK_ROW_BYTES = 1 << 10  # So a slab of the right operand is 256 KiB.
_BLOCK_ROWS = 600  # What scratch can hold of unfinished sums, beside that.
_TILE_VECTORS, _MOST_TILE_ROWS = 2, 12
_TASKS_PER_THREAD = 2  # Few, since each one packs its operands again.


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


def _even_block(extent: int, pieces: int, unit: int) -> int:
    return -(-extent // (pieces * unit)) * unit


class _Product(TaskFrame):
    def __init__(
        self, kernel: k.Kernel, processor: Processor, arithmetic: Arithmetic, product: Product
    ) -> None:
        super().__init__(kernel, arithmetic)
        self.at, self.left, self.right, self.row, self.column, self.inner = product
        self.dtype = kernel.values[self.at].dtype
        self.width = processor.vector_bytes // self.dtype.itemsize
        self.tile_columns = _TILE_VECTORS * self.width
        # Besides the sums, registers hold a row of the panel and two broadcast elements.
        spare = processor.registers - _TILE_VECTORS - 2
        self.tile_rows = min(spare // _TILE_VECTORS, _MOST_TILE_ROWS)

        blocks = self.choose_blocks(processor.threads)
        self.tasks, self.ranges = self.tile(blocks)
        one_slab = kernel.axes[self.inner].extent <= _SLAB  # Then no sum waits for another slab.
        size = self.dtype.itemsize
        self.rows = self.scratch("rows", self.tile_rows * _SLAB * size)
        self.panels = self.scratch("panels", _SLAB * blocks[-1] * size)
        self.sums = self.scratch(
            "sums", (self.tile_rows if one_slab else blocks[-2]) * blocks[-1] * size
        )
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
            elif columns // across >= 2 * self.tile_columns:
                across += 1
            else:
                break
        together = max(1, 4 * LEAST_TASK_COST // cost)  # Small products go many to a task.
        outer = []
        for extent in reversed(batch):
            outer.append(min(extent, together))
            together = max(1, together // extent)
        inner_blocks = (
            _even_block(rows, down, self.tile_rows),
            _even_block(columns, across, self.tile_columns),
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

    def store(self, memory: ir.Scratch, offset: Term, at: int) -> None:
        """Packs a vector of an operand. Spare lanes are zero, since stray subnormals are slow."""
        assert self.vector is not None
        self.compute([at])
        value, mask = self.terms[at].spread(self.vector.lanes), self.vector.mask()
        value = value if mask is None else mask.select(value, 0)
        self.builder.emit(ir.Store(self.dense(memory, offset), value.operand))

    def pack_panels(self, start: Term, stop: Term) -> None:
        left, right = self.ranges[self.column]

        def element() -> None:
            panel = (self.index[self.column] - left) * _SLAB
            offset = panel + (self.index[self.inner] - start) * self.tile_columns
            self.store(self.panels, offset, self.right)

        def down_a_panel() -> None:
            self.sweep(self.inner, start, stop, 1, element)

        def along_a_row() -> None:
            self.sweep(self.column, left, right, self.tile_columns, element)

        if strides(self.kernel, self.right, self.inner) < strides(
            self.kernel, self.right, self.column
        ):
            self.sweep(self.column, left, right, self.tile_columns, down_a_panel)
        else:
            self.sweep(self.inner, start, stop, 1, along_a_row)

    def pack_rows(self, first: Term, count: Term, start: Term, stop: Term) -> None:
        with self.builder.loop(0, self.tile_rows) as row:
            self.index[self.row] = first + row.apply(
                "min", count - 1
            )  # Spare rows repeat the last.

            def element() -> None:
                self.store(self.rows, row * _SLAB + (self.index[self.inner] - start), self.left)

            self.sweep(self.inner, start, stop, self.width, element)

    def multiply(self, sums: Term, start: Term, stop: Term) -> None:
        b, lanes, (left, right) = self.builder, self.tile_columns, self.ranges[self.column]
        with b.loop(0, right - left, lanes) as column:
            tile = [
                Accumulator(b.literal(0, self.dtype).spread(lanes)) for _ in range(self.tile_rows)
            ]
            with b.loop(0, stop - start) as term:
                panel = b.load(
                    self.dense(self.panels, column * _SLAB + term * lanes), self.dtype, lanes
                )
                for row, total in enumerate(tile):
                    factor = b.load(self.dense(self.rows, term + row * _SLAB), self.dtype, 1)
                    total.set(factor.mad(panel, total.get()))
            places = [
                self.dense(self.sums, sums + self.sums_row * row + column)
                for row in range(len(tile))
            ]
            with b.when(start > 0):
                for place, total in zip(places, tile, strict=True):
                    total.set(total.get() + b.load(place, self.dtype, lanes))
            for place, total in zip(places, tile, strict=True):
                b.emit(ir.Store(place, total.get().operand))

    def finish_rows(self, sums: Term, first: Term, count: Term) -> None:
        b, (left, right) = self.builder, self.ranges[self.column]
        with b.loop(0, count) as row:
            self.index[self.row] = first + row

            def element() -> None:
                place = sums + row * self.sums_row + (self.index[self.column] - left)
                self.terms[self.at] = b.load(
                    self.dense(self.sums, place), self.dtype, self.tile_columns
                )
                self.compute([write.value for write in self.kernel.writes])
                self.write(self.kernel.writes)

            self.sweep(self.column, left, right, self.tile_columns, element)
