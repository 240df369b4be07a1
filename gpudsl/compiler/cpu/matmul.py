"""The matmul specialist: a register-tiled product, with its operands and epilogue fused.

A task owns a block of the result. For each slab of the inner axis it packs the right operand into
panels that stay in the second-level cache, packs a few rows of the left into the first-level one,
and keeps a tile of sums in registers. Whatever elementwise work leads to an operand is done while
packing it, and whatever follows the product is done while its rows are still in cache.
"""

import math
from collections.abc import Iterable
from contextlib import ExitStack

from gpudsl.compiler.cpu.frame import Frame
from gpudsl.compiler.cpu.tasks import LEAST_TASK_COST
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import TINY, Processor
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.graph.graph import Step
from gpudsl.graph.primitives import Call

_SLAB = 256  # Of the inner axis.
_BLOCK_ROW_BYTES = 1 << 10  # So a slab of the right operand is 256 KiB.
_BLOCK_ROWS = 600  # What scratch can hold of unfinished sums, beside that.
_TILE_VECTORS, _MOST_TILE_ROWS = 2, 12
_TASKS_PER_THREAD = 2  # Few, since each one packs its operands again.


def claims_matmul(step: Step) -> bool:
    """Whether this is a product with enough rows, columns and terms to fill a tile's worth."""
    if not (isinstance(step.op, Call) and step.op.name == "matmul"):
        return False
    inner = step.op.body.steps[0].shape[-1]
    return step.shape[-2] > 1 and min(step.shape[-1], inner) > TINY


def emit_matmul(
    kernel: k.Kernel, processor: Processor, arithmetic: Arithmetic
) -> ir.Routine | None:
    """The routine for a kernel built around one claimed product, or None to decline it."""
    loops = [at for at, value in enumerate(kernel.values) if isinstance(value.op, k.Fold | k.Table)]
    if len(loops) != 1 or len(kernel.grid) < 2:
        return None
    op, (product,), _ = kernel.values[loops[0]]
    if not (
        isinstance(op, k.Fold) and op.claimed and kernel.values[product].op == k.Apply("multiply")
    ):
        return None
    left, right = kernel.values[product].operands
    row, column = kernel.grid[-2:]
    limit = kernel.axes[op.axes[0]].limit
    if limit and (limit.stride(row) or limit.stride(column)):
        return None
    if _strides(kernel, left, column) or _strides(kernel, right, row):
        return None
    emitter = _Product(kernel, processor, arithmetic, loops[0], left, right)
    with ExitStack() as batch:
        for axis in kernel.grid[:-2]:
            emitter.index[axis] = batch.enter_context(emitter.builder.loop(*emitter.ranges[axis]))
        emitter.block()
    return emitter.builder.finish(emitter.tasks, "matmul")


def _cone(kernel: k.Kernel, roots: Iterable[int]) -> list[int]:
    """The values that `roots` need, in order, short of any fold."""
    needed = set(roots)
    for at in range(max(needed), -1, -1):
        if at in needed and not isinstance(kernel.values[at].op, k.Fold):
            needed.update(kernel.values[at].operands)
    return [at for at in sorted(needed) if not isinstance(kernel.values[at].op, k.Fold)]


def _strides(kernel: k.Kernel, at: int, axis: int) -> int:
    """How far the reads behind a value move for a step of `axis`."""
    ops = (kernel.values[each].op for each in _cone(kernel, [at]))
    return sum(abs(op.offset.stride(axis)) for op in ops if isinstance(op, k.ADDRESSED))


def _even_block(extent: int, pieces: int, unit: int) -> int:
    return -(-extent // (pieces * unit)) * unit


class _Product(Frame):
    def __init__(
        self,
        kernel: k.Kernel,
        processor: Processor,
        arithmetic: Arithmetic,
        at: int,
        left: int,
        right: int,
    ) -> None:
        super().__init__(kernel, arithmetic)
        fold, _, self.dtype = kernel.values[at]
        assert isinstance(fold, k.Fold)
        self.at, self.left, self.right = at, left, right
        (self.inner,), (self.row, self.column) = fold.axes, kernel.grid[-2:]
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

    def compute(self, roots: list[int]) -> None:
        for at in _cone(self.kernel, roots):
            self.terms[at] = self.evaluate(at)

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

        if _strides(self.kernel, self.right, self.inner) < _strides(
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
