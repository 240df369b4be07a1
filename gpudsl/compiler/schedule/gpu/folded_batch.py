"""A convolution as a tiled product, with its batch folded into the columns.

The rows are a group's filters, and the columns are the positions of all the images, so that small
images fill tiles too. The classes here and in implicit_gemm.py are mixed with a matrix unit.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.convolution import Windowed, find_convolution
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES
from gpudsl.compiler.schedule.gpu.matmul import TiledProduct
from gpudsl.compiler.schedule.gpu.windows import Windows, with_axes
from gpudsl.compiler.schedule.matmul import NO_ROW, Product

_MOST_HELD = 32  # Registers of sums. With more, two blocks on a unit would have too few left.


class FoldedProduct(TiledProduct):
    """By itself it does a pointwise convolution, whose operands are plain matrices."""

    @classmethod
    def emit(cls, kernel: k.Kernel, target: CodegenTarget) -> ir.Routine | None:
        found = find_convolution(kernel)
        assert found is not None
        if found.column == NO_ROW:
            kernel, (column,) = with_axes(kernel, 1)
            kernel, found = (
                kernel._replace(grid=(*kernel.grid, column)),
                found._replace(column=column),
            )
        plain = Product(
            found.result, found.weight, found.input, found.row, found.column, found.inner
        )
        product = cls.accept(kernel, plain)
        if product is None or not cls.fits(target):
            return None
        return cls(kernel, target, product, found).finish("convolution")

    def __init__(
        self, kernel: k.Kernel, target: CodegenTarget, product: Product, found: Windowed
    ) -> None:
        self.found, self.geometry = found, found.geometry
        self.positions = math.prod(sweep.results for sweep in self.geometry.sweeps)
        kernel = with_extent(kernel, found.column, self.geometry.batch * self.positions)
        grid = tuple(axis for axis in kernel.grid if axis != found.image)
        super().__init__(self.prepare(kernel._replace(grid=grid)), target, product)
        self.layout = f"{self.name}, {self.layout}"

    def finish(self, emitter: str) -> ir.Routine:
        """With no advice on occupancy, the assembler may spill a little to fit one more block."""
        routine = super().finish(emitter)
        sums = self.rows * self.columns // self.threads * ceil_div(self.dtype.itemsize, 4)
        held = sums * (1 + (self.kernel.axes[self.product.inner].extent > self.run))
        return routine._replace(resident=routine.resident or 1 + (held <= _MOST_HELD))

    def prepare(self, kernel: k.Kernel) -> k.Kernel:
        """The kernel in terms of the product's axes."""
        found = self.found
        kernel = substituted(kernel, found.channel, Affine.of(found.inner))
        return substituted(kernel, found.source, Affine.of(found.column))

    @contextmanager
    def tile_loop(self, sizes: Mapping[int, int]) -> Iterator[dict[int, Term]]:
        """All that reads one tile of columns runs together, so that it is read from memory once."""
        found, axes = self.found, self.kernel.axes
        self.windows = Windows(self, found)
        tiles = [ceil_div(axes[axis].extent, sizes[axis]) for axis in (found.column, found.row)]
        phases = [axis.stride for axis in self.geometry.transposed]
        counts = [self.geometry.groups, *tiles, *phases]
        with self.grid_stride_loop(math.prod(counts)) as (task, _):
            self.index[found.group], column, row, *phase = self.windows.unflatten(
                "task", task, counts
            )
            self.start_tile(column * self.columns, phase)
            yield {found.row: row * self.rows, found.column: column * self.columns}

    def start_tile(self, column: Term, phase: Sequence[Term]) -> None:
        """Does what a tile needs before its first term, given its first column and its phase."""

    def locate(self, column: Term) -> list[Term]:
        """The image that a column belongs to, and its flat position there."""
        return self.windows.unflatten("column", column, [self.geometry.batch, self.positions])

    @contextmanager
    def vectorised(
        self, axis: int, first: Term, stop: Term, lanes: int, step: int = 1
    ) -> Iterator[None]:
        if axis == self.found.column:  # No vector crosses from one image to the next.
            self.index[self.found.image], position = self.locate(first)
            first, stop = position, stop - (first - position)
        with super().vectorised(axis, first, stop, lanes, step):
            yield

    def write_fragment(self, value_id: int, position: dict[int, Term], sums: Term) -> None:
        column = self.found.column
        lanes = math.gcd(sums.lanes, self.positions if self.found.image != NO_ROW else 0)
        for lane in range(0, sums.lanes, lanes):
            part = sums.extract(lane, lanes)
            super().write_fragment(value_id, position | {column: position[column] + lane}, part)


def is_pointwise(kernel: k.Kernel, found: Windowed) -> bool:
    """Whether each column reads its own position, and each image is whole vectors of the input."""
    (sweep, *others), values = found.geometry.sweeps, kernel.values
    narrowest = min(values[v].dtype.itemsize for v in backward_slice(kernel, [found.input]))
    is_whole = found.image == NO_ROW or sweep.length * narrowest % ACCESS_BYTES == 0
    return sweep.is_pointwise and is_whole and not others and not found.geometry.transposed


def with_extent(kernel: k.Kernel, axis: int, extent: int) -> k.Kernel:
    """`kernel` with another extent for one axis."""
    axes = list(kernel.axes)
    axes[axis] = axes[axis]._replace(extent=extent)
    return kernel._replace(axes=tuple(axes))


def substituted(kernel: k.Kernel, axis: int, position: Affine) -> k.Kernel:
    """`kernel` with `position` in place of `axis`, in all that its values address."""

    def moved(value: k.Value) -> k.Value:
        if not isinstance(op := value.op, k.ADDRESSED):
            return value
        parts = (op.offset.fixed({axis: 0}), 1), (position, op.offset.stride(axis))
        return value._replace(op=replace(op, offset=Affine.weighted(parts)))

    return kernel._replace(values=tuple(map(moved, kernel.values)))
