"""The CPU's matmul specialist: a packed, register-tiled product, with prologue and epilogue fused.

A task computes one block of the result. For each K-tile of the inner axis it packs the right
operand into panels that stay in L2, packs a few rows of the left operand that stay in L1, and
accumulates a tile of sums in registers. Elementwise work on an operand is done while packing it,
and elementwise work on the product while its rows are still in cache.

If the right operand is just a view of a buffer, the runtime may give the kernel all of its panels,
which an earlier launch of the same kernel has packed.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from gpudsl.base.dtypes import I64
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import LARGE_BYTES
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.lower.facts import is_expanded
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.cpu.context import LEAST_TASK_COST, CpuTarget
from gpudsl.compiler.schedule.cpu.split_reductions import split_k
from gpudsl.compiler.schedule.cpu.thin_products import MOST_ROWS, emit_thin
from gpudsl.compiler.schedule.cpu.tiles import K_TILE, TileContext, even_block
from gpudsl.compiler.schedule.cpu.triangles import (
    is_symmetric,
    mirrored,
    needed_columns,
    triangle_mask,
)
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.compiler.schedule.matmul import (
    Product,
    claims_matmul,
    find_product,
    lower_matmul,
    strides,
)
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step, is_call
from gpudsl.graph.node import Node
from gpudsl.graph.rewrite import Rewriter

_BLOCK_ROW_BYTES = 1 << 10  # So the packed right operand is 256 KiB.
_BLOCK_ROWS = 600  # The rows of partial sums that fit in scratch beside it.
_PREFETCH_ROWS = 4
# So few multiplications get a smaller register tile, which takes less time to compile.
_SMALL_PRODUCT, _SMALL_TILE_ROWS = 1 << 21, 4
# A smaller matrix times a vector is left to general fusion, which can merge it with other work,
# and in a loop gives each core the rows that are in its cache.
_LEAST_STREAMED, _LEAST_STREAMED_SIDE = 1 << 20, 128
_LEAST_UNPACKED = 1 << 14  # But general fusion takes twice as long over quantised weights.
_MOST_THIN_COLUMNS = 8  # A product with no more is transposed, so that it has few rows.
_LEAST_UNSPLIT_COLUMNS = 512  # These are enough to share out, however few the rows.
_MOST_PREPACKED_ROWS = 1024  # With more, packing is too little of the work to spend memory on.
_TASKS_PER_THREAD = 4  # Few, since each one packs its operands again.


def matmul_specialist(target: CpuTarget) -> Specialist[ir.Routine]:
    """It takes what is worth tiling, and a vector's product with a large matrix."""
    return Specialist(_claims, _lower, partial(emit_matmul, target=target))


def _claims(graph: Graph, step: Step) -> bool:
    if not is_call(step, "matmul") or step.dtype.itemsize < 4:
        return claims_matmul(graph, step)
    inner, longer = graph.steps[step.operands[0]].shape[-1], max(step.shape[-2:])
    matrix = step.operands[step.shape[-1] > step.shape[-2]]
    least = _LEAST_UNPACKED if is_expanded(graph.steps, matrix) else _LEAST_STREAMED
    is_large = min(inner, longer) >= _LEAST_STREAMED_SIDE and inner * longer >= least
    return is_large or claims_matmul(graph, step)


def _lower(rewriter: Rewriter, step: Step) -> int:
    *batch, rows, columns = step.shape
    if columns <= _MOST_THIN_COLUMNS and rows >= _LEAST_STREAMED_SIDE:
        swap = partial(_transposed, rewriter)
        operands = tuple(map(swap, reversed(step.operands)))
        return swap(
            _lower(rewriter, step._replace(operands=operands, shape=(*batch, columns, rows)))
        )
    is_thin = rows <= MOST_ROWS and columns >= _LEAST_UNSPLIT_COLUMNS
    # A large left operand is better computed again than stored, however many blocks read it.
    is_small = rows > MOST_ROWS and rewriter.steps[step.operands[0]].nbytes <= LARGE_BYTES
    blocks = ceil_div(columns * step.dtype.itemsize, _BLOCK_ROW_BYTES) if is_small else 1
    split = (lambda _, length: length) if is_thin else split_k
    product = lower_matmul(split, rewriter, step, blocks)
    return rewriter.expand(mirrored, product)[0] if is_symmetric(rewriter.steps, step) else product


def _transposed(rewriter: Rewriter, matrices: int) -> int:
    def swap(x: Node) -> list[Node]:
        *batch, rows, columns = x.shape
        if 1 in (rows, columns):
            return [node.reshape(x, (*batch, columns, rows))]
        return [node.transpose(x, (*range(len(batch)), len(batch) + 1, len(batch)))]

    return rewriter.expand(swap, matrices)[0]


def emit_matmul(kernel: k.Kernel, target: CpuTarget) -> ir.Routine | None:
    """The routine for a kernel built around one claimed product, or None to decline it."""
    if (product := find_product(kernel)) is None:
        return None
    return emit_thin(kernel, target, product) or _Matmul(kernel, target, product).finish("matmul")


class _Prepacked(NamedTuple):
    """A packed copy at `address`, or none at 0. The current matrix starts at the element `origin`.

    In a launch that `is_filling` it, the task that `is_first` to use a panel writes that.
    """

    address: Term
    origin: Term
    columns: Term
    is_filling: Term
    is_first: Term

    def needs_packing(self) -> Term:
        return (self.address == 0) | self.is_filling & self.is_first


class _Matmul(TileContext):
    """Scratch holds the packed left operand in `rows`, the right in `own_panels`, and `sums`."""

    def __init__(self, kernel: k.Kernel, target: CpuTarget, product: Product) -> None:
        super().__init__(kernel, target, kernel.values[product.result].dtype)
        self.result, self.left, self.right, self.row, self.column, self.inner = product
        self.triangle = triangle_mask(kernel, self.result)

        points = math.prod(kernel.axes[axis].extent for axis in (*kernel.grid, self.inner))
        if points <= _SMALL_PRODUCT or kernel.axes[self.row].extent <= 2 * _SMALL_TILE_ROWS:
            self.tile_rows = _SMALL_TILE_ROWS
        height, width, batch = self.choose_blocks(self.processor.threads)
        self.partition({self.row: height, self.column: width}, batch)
        one_k_tile = kernel.axes[self.inner].extent <= K_TILE  # Then no partial sums are kept.
        self.row_pitch, self.term_pitch = K_TILE, 1
        if self.is_more_contiguous(self.left, self.row, self.inner):
            self.row_pitch, self.term_pitch = 1, 1 << (self.tile_rows - 1).bit_length()
        self.rows = self.array("rows", max(self.tile_rows, self.term_pitch) * K_TILE)
        self.own_panels = self.array("panels", K_TILE * width)
        self.sums = self.array("sums", (self.tile_rows if one_k_tile else height) * width)
        self.sums_row = self.builder.size("sums row", width)
        self.sums_advance = self.builder.size("sums advance", 0 if one_k_tile else width)
        with self.loops_over(kernel.grid[:-2]):
            self.block(self.prepacked())

    def choose_blocks(self, threads: int) -> tuple[int, int, int]:
        """A task's rows, columns and matrices, so that it fits the caches and no thread idles."""
        *batch, rows, columns = (self.kernel.axes[axis].extent for axis in self.kernel.grid)
        count, inner = math.prod(batch), self.kernel.axes[self.inner].extent
        cost = rows * ceil_div(columns, self.width) * inner
        most = _TASKS_PER_THREAD * threads if threads > 1 else 1
        wanted = min(most, count * cost // LEAST_TASK_COST)
        # How many blocks there are down the rows of the result, and across its columns.
        down = ceil_div(rows, _BLOCK_ROWS) if inner > K_TILE else 1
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

    def prepacked(self) -> _Prepacked | None:
        """The packed copy of the right operand that there may be, if that is a view of a buffer.

        For each matrix it has the K-tiles one after another, each with the panels of all columns.
        """
        b, read, axes = self.builder, self.kernel.values[self.right].op, self.kernel.axes
        if not isinstance(read, k.Read) or self.triangle or any(x.limit for x in axes):
            return None
        columns = even_block(axes[self.column].extent, 1, self.tile_lanes)
        size = area = columns * even_block(axes[self.inner].extent, 1, self.width)
        matrix, is_first = b.literal(0), self.ranges[self.row][0] == 0
        layout = [self.dtype.itemsize, self.tile_lanes, read.offset.constant]
        for axis in (*self.kernel.grid[:-2], self.inner, self.column):
            if (stride := read.offset.stride(axis)) or axis in (self.inner, self.column):
                layout += [axes[axis].extent, stride]
        for axis in self.kernel.grid[:-2]:
            if read.offset.stride(axis):
                matrix, size = (
                    matrix * self.extent(axis) + self.index[axis],
                    size * axes[axis].extent,
                )
            else:
                is_first &= self.index[axis] == 0
        nbytes = size * self.dtype.itemsize * (axes[self.row].extent <= _MOST_PREPACKED_ROWS)
        address = b.scalar("packed", ir.PackedArgument(read.buffer, tuple(layout), nbytes), I64)
        is_filling = b.scalar("packing", ir.PackingArgument(), I64) > 0
        origin = matrix * b.size("packed area", area)
        return _Prepacked(address, origin, b.size("packed columns", columns), is_filling, is_first)

    def locate_panels(self, copy: _Prepacked | None, start: Term, stop: Term) -> None:
        """Sets the task's `panels` for one K-tile, and the `terms_room` that each has."""
        b = self.builder
        self.terms_room = (stop - start + (self.width - 1)) & -self.width
        address = b.let("scratch", (), I64, 1) + b.wrap(self.own_panels.start)
        if copy:
            offset = (
                copy.origin + start * copy.columns + self.ranges[self.column][0] * self.terms_room
            )
            address = (copy.address == 0).select(
                address, copy.address + offset * self.dtype.itemsize
            )
        self.panels = ir.Pointer(address.operand)

    def block(self, copy: _Prepacked | None) -> None:
        b = self.builder
        top, bottom = self.ranges[self.row]
        depth, end = (
            self.extent(self.inner),
            copy.is_filling.select(top, bottom) if copy else bottom,
        )
        with b.loop(0, depth, K_TILE) as start:
            stop = (start + K_TILE).apply("min", depth)
            self.locate_panels(copy, start, stop)
            with b.when(copy.needs_packing()) if copy else self.needed(top, bottom):
                self.pack_panels(start, stop)
            with b.loop(top, end, self.tile_rows) as first:
                count = (bottom - first).apply("min", self.tile_rows)
                sums = (first - top) * self.sums_advance
                with self.needed(first, first + count) as columns:
                    self.pack_rows(first, count, start, stop)
                    self.multiply(first, sums, start, stop, columns)
                with b.when(stop == depth):
                    self.finish_rows(sums, first, count)
                b.emit(ir.Poll())

    @contextmanager
    def needed(self, top: Term, bottom: Term) -> Iterator[tuple[Term, Term]]:
        """The task's columns that those rows need, from its first. With none, it skips a block."""
        (left, right), rows = self.ranges[self.column], (top, bottom - 1)
        found = self.triangle and needed_columns(self, self.triangle, self.row, self.column, rows)
        if not found:
            yield self.builder.literal(0), right - left
            return
        low, high = (end.apply("max", left).apply("min", right) - left for end in found)
        with self.builder.when(low < high):
            yield low & -self.tile_lanes, high

    def pack_panels(self, start: Term, stop: Term) -> None:
        left, right = self.ranges[self.column]

        def element() -> None:
            panel = (self.index[self.column] - left) * self.terms_room
            offset = panel + (self.index[self.inner] - start) * self.tile_lanes
            self.pack(self.panels, offset, self.right)
            for source in backward_slice(self.kernel, [self.right]):
                self.prefetch(source, self.inner, _PREFETCH_ROWS)

        def transposed(column: Term, term: Term) -> ir.Access:
            panel, within = column & -self.tile_lanes, column & self.tile_lanes - 1
            offset = panel * self.terms_room + within + term * self.tile_lanes
            return self.builder.access(self.panels, offset)

        if self.is_more_contiguous(self.right, self.inner, self.column):
            spans = (self.column, left, right), (self.inner, start, stop)
            self.transpose(self.right, *spans, K_TILE, transposed, multiple=self.tile_lanes)
        else:
            with self.builder.loop(start, stop) as self.index[self.inner]:
                self.vector_loop(self.column, left, right, self.tile_lanes, element)

    def is_more_contiguous(self, value_id: int, axis: int, other: int) -> bool:
        """Whether the reads behind a value have a smaller stride along `axis` than `other`."""
        return 0 < strides(self.kernel, value_id, axis) < strides(self.kernel, value_id, other)

    def pack_rows(self, first: Term, count: Term, start: Term, stop: Term) -> None:
        """Packs rows of the left operand, along whichever axis it is contiguous in."""
        if self.row_pitch > 1:
            self.pack_left(
                self.rows, self.left, (self.row, first, count), (self.inner, start, stop)
            )
            return

        def element() -> None:
            self.pack(self.rows, (self.index[self.inner] - start) * self.term_pitch, self.left)
            for source in backward_slice(self.kernel, [self.left]):
                self.prefetch(source, self.row, self.tile_rows + self.term_pitch - 1)

        with self.builder.loop(start, stop) as self.index[self.inner]:
            self.tail(self.row, first, first + count, self.term_pitch, element)

    def multiply(
        self, first: Term, sums: Term, start: Term, stop: Term, columns: tuple[Term, Term]
    ) -> None:
        lanes, row_pitch, term_pitch = self.tile_lanes, self.row_pitch, self.term_pitch

        def panel(term: Term) -> Term:
            self.prefetch_left(self.left, (self.row, first), (self.inner, start), term)
            return self.get(self.panels, column * self.terms_room + term * lanes)

        with self.builder.loop(*columns, lanes) as column:
            tile = self.product(
                stop - start,
                lambda row, term: self.get(self.rows, term * term_pitch + row * row_pitch, 1),
                panel,
            )
            places = [(sums + self.sums_row * row + column, x) for row, x in enumerate(tile)]
            self.accumulate_tile(self.sums, places, start)

    def finish_rows(self, sums: Term, first: Term, count: Term) -> None:
        b, (left, right) = self.builder, self.ranges[self.column]
        with b.loop(0, count) as row:
            self.index[self.row] = first + row

            def element() -> None:
                offset = sums + row * self.sums_row + (self.index[self.column] - left)
                self.epilogue(self.result, self.get(self.sums, offset))

            self.vector_loop(self.column, left, right, self.tile_lanes, element)
