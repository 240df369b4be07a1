"""The CPU's matmul specialist: a packed, register-tiled product, with prologue and epilogue fused.

A task computes one block of the result. For each K-tile of the inner axis it packs the right
operand into panels that stay in L2, packs a few rows of the left operand that stay in L1, and
accumulates a tile of sums in registers. Elementwise work on an operand is done while packing it,
and elementwise work on the product while its rows are still in cache.
"""

import math
from functools import partial

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.cpu.context import LEAST_TASK_COST, CpuTarget
from gpudsl.compiler.schedule.cpu.tiles import TileContext, even_block
from gpudsl.compiler.schedule.matmul import Product, find_product, strides

_K_TILE = 256  # The terms of the inner axis that are packed at a time.
_BLOCK_ROW_BYTES = 1 << 10  # So the packed right operand is 256 KiB.
_BLOCK_ROWS = 600  # The rows of partial sums that fit in scratch beside it.
_PREFETCH_ROWS = 4
_TASKS_PER_THREAD = 4  # Few, since each one packs its operands again.


def emit_matmul(kernel: k.Kernel, target: CpuTarget) -> ir.Routine | None:
    """The routine for a kernel built around one claimed product, or None to decline it."""
    product = find_product(kernel)
    return product and _Matmul(kernel, target, product).finish("matmul")


class _Matmul(TileContext):
    """Scratch holds the packed left operand in `rows`, the right in `panels`, and `sums`."""

    def __init__(self, kernel: k.Kernel, target: CpuTarget, product: Product) -> None:
        super().__init__(kernel, target, kernel.values[product.result].dtype)
        self.result, self.left, self.right, self.row, self.column, self.inner = product

        height, width, batch = self.choose_blocks(self.processor.threads)
        self.partition({self.row: height, self.column: width}, batch)
        one_k_tile = kernel.axes[self.inner].extent <= _K_TILE  # Then no partial sums are kept.
        self.row_pitch, self.term_pitch = _K_TILE, 1
        if self.is_more_contiguous(self.left, self.row, self.inner):
            self.row_pitch, self.term_pitch = 1, 1 << (self.tile_rows - 1).bit_length()
        self.rows = self.array("rows", max(self.tile_rows, self.term_pitch) * _K_TILE)
        self.panels = self.array("panels", _K_TILE * width)
        self.sums = self.array("sums", (self.tile_rows if one_k_tile else height) * width)
        self.sums_row = self.builder.size("sums row", width)
        self.sums_advance = self.builder.size("sums advance", 0 if one_k_tile else width)
        with self.loops_over(kernel.grid[:-2]):
            self.block()

    def choose_blocks(self, threads: int) -> tuple[int, int, int]:
        """A task's rows, columns and matrices, so that it fits the caches and no thread idles."""
        *batch, rows, columns = (self.kernel.axes[axis].extent for axis in self.kernel.grid)
        count, inner = math.prod(batch), self.kernel.axes[self.inner].extent
        cost = rows * ceil_div(columns, self.width) * inner
        most = _TASKS_PER_THREAD * threads if threads > 1 else 1
        wanted = min(most, count * cost // LEAST_TASK_COST)
        # How many blocks there are down the rows of the result, and across its columns.
        down = ceil_div(rows, _BLOCK_ROWS) if inner > _K_TILE else 1
        across = ceil_div(columns * self.dtype.itemsize, _BLOCK_ROW_BYTES)
        while (tasks := count * down * across) < wanted or (wanted > 1 and tasks % threads):
            if rows // down >= max(columns // across, 2 * self.tile_rows):
                down += 1
            elif columns // across >= 2 * self.tile_lanes:
                across += 1
            else:
                break
        height = even_block(rows, down, self.tile_rows)
        width = even_block(columns, across, self.tile_lanes)
        return height, width, max(1, 4 * LEAST_TASK_COST // cost)  # Small products share a task.

    def block(self) -> None:
        b = self.builder
        top, bottom = self.ranges[self.row]
        depth = self.extent(self.inner)
        with b.loop(0, depth, _K_TILE) as start:
            stop = (start + _K_TILE).apply("min", depth)
            self.pack_panels(start, stop)
            with b.loop(top, bottom, self.tile_rows) as first:
                count = (bottom - first).apply("min", self.tile_rows)
                sums = (first - top) * self.sums_advance
                self.pack_rows(first, count, start, stop)
                self.multiply(sums, start, stop)
                with b.when(stop == depth):
                    self.finish_rows(sums, first, count)
                b.emit(ir.Poll())

    def pack_panels(self, start: Term, stop: Term) -> None:
        left, right = self.ranges[self.column]

        def element() -> None:
            panel = (self.index[self.column] - left) * _K_TILE
            offset = panel + (self.index[self.inner] - start) * self.tile_lanes
            self.pack(self.panels, offset, self.right)
            for source in backward_slice(self.kernel, [self.right]):
                self.prefetch(source, self.inner, _PREFETCH_ROWS)

        def transposed(column: Term, term: Term) -> ir.Access:
            panel, within = column & -self.tile_lanes, column & self.tile_lanes - 1
            offset = panel * _K_TILE + within + term * self.tile_lanes
            return self.builder.access(self.panels, offset)

        if self.is_more_contiguous(self.right, self.inner, self.column):
            spans = (self.column, left, right), (self.inner, start, stop)
            self.transpose(self.right, *spans, _K_TILE, transposed, multiple=self.tile_lanes)
        else:
            with self.builder.loop(start, stop) as self.index[self.inner]:
                self.vector_loop(self.column, left, right, self.tile_lanes, element)

    def is_more_contiguous(self, value_id: int, axis: int, other: int) -> bool:
        """Whether the reads behind a value have a smaller stride along `axis` than `other`."""
        return 0 < strides(self.kernel, value_id, axis) < strides(self.kernel, value_id, other)

    def pack_rows(self, first: Term, count: Term, start: Term, stop: Term) -> None:
        """Packs rows of the left operand, and prefetches the rows that come next."""
        b = self.builder

        def element(row: Term) -> None:
            offset = row * self.row_pitch + (self.index[self.inner] - start) * self.term_pitch
            self.pack(self.rows, offset, self.left)
            for source in backward_slice(self.kernel, [self.left]):
                self.prefetch(source, self.row, self.tile_rows + self.term_pitch - 1)

        if self.row_pitch == 1:
            with b.loop(start, stop) as self.index[self.inner]:
                rows = partial(element, b.literal(0))
                self.tail(self.row, first, first + count, self.term_pitch, rows)
            return
        with b.loop(0, self.tile_rows) as row:
            self.index[self.row] = first + row.apply("min", count - 1)  # Padding repeats a row.
            self.vector_loop(self.inner, start, stop, self.tile_lanes, partial(element, row))

    def multiply(self, sums: Term, start: Term, stop: Term) -> None:
        b, lanes, (left, right) = self.builder, self.tile_lanes, self.ranges[self.column]
        row_pitch, term_pitch = self.row_pitch, self.term_pitch
        with b.loop(0, right - left, lanes) as column:
            tile = self.product(
                stop - start,
                lambda row, term: self.get(self.rows, term * term_pitch + row * row_pitch, 1),
                lambda term: self.get(self.panels, column * _K_TILE + term * lanes),
            )
            offsets = [sums + self.sums_row * row + column for row in range(len(tile))]
            with b.when(start == 0):
                for offset, total in zip(offsets, tile, strict=True):
                    self.put(self.sums, offset, total)
            with b.when(start > 0):
                for offset, total in zip(offsets, tile, strict=True):
                    self.put(self.sums, offset, total + self.get(self.sums, offset))

    def finish_rows(self, sums: Term, first: Term, count: Term) -> None:
        b, (left, right) = self.builder, self.ranges[self.column]
        with b.loop(0, count) as row:
            self.index[self.row] = first + row

            def element() -> None:
                offset = sums + row * self.sums_row + (self.index[self.column] - left)
                self.epilogue(self.result, self.get(self.sums, offset))

            self.vector_loop(self.column, left, right, self.tile_lanes, element)
