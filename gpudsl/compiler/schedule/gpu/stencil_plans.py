"""Plans a stencil's register tile: the outputs that a thread takes, and the window that it loads.

    y[i, j] = x[i, j] + x[i + 1, j] + x[i, j + 1]   ->   4 x 4 outputs from 5 vectors and 4 scalars

A tile starts at a multiple of its size, so each address is an aligned base plus a constant. A
window is therefore a set of constants, and is loaded as the aligned vectors that cover it.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.simplify import unroll
from gpudsl.compiler.hardware import TINY, CodegenTarget
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES
from gpudsl.compiler.schedule.reduction import RUN

_ROWS, _LANES = (8, 4, 2, 1), (8, 4, 2, 1)  # The sizes to try.
_MOST_POINTS = 16  # Of a tile: more would leave too few threads resident.
_MOST_WORDS = 128  # Of windows, in a thread's registers. It can have 255.
_BLOCK_WORDS = 32 << 10  # The same for a whole block, which has 64K registers.
_MOST_COST = 4000  # Of a tile, in additions. Each point is a copy of the code.
_MOST_TERMS = 128  # Of a reduction over a window, which is unrolled.


class Tile(NamedTuple):
    """A thread's outputs: `rows` positions of `row_axis`, by `lanes` of the grid's last axis.

    Each row starts `shifts[row]` lanes early, so that its first store is aligned.
    """

    row_axis: int | None
    last: int
    lanes: int
    shifts: tuple[int, ...]

    @property
    def rows(self) -> int:
        """How many there are."""
        return len(self.shifts)

    @property
    def points(self) -> list[tuple[int, int]]:
        """The row and the lane of each output."""
        return list(itertools.product(range(self.rows), range(self.lanes)))

    def element(self, offset: Affine, row: int, lane: int) -> int:
        """Where an access is at one point, from the base that its terms give the tile's corner."""
        along = (lane - self.shifts[row]) * offset.stride(self.last)
        return offset.constant + row * offset.stride(self.row_axis) + along

    def alignment(self, offset: Affine) -> int:
        """A divisor of `lanes` that divides that base, for every tile."""
        sizes = {self.row_axis: self.rows, self.last: self.lanes}
        return math.gcd(self.lanes, *(stride * sizes.get(x, 1) for x, stride in offset.terms))


class Window(NamedTuple):
    """What a tile needs of one buffer, by reads whose offsets differ only in their constants.

    Attributes:
        loads: The start and the length of each aligned vector, in order.
    """

    reads: list[int]
    elements: frozenset[int]
    loads: list[tuple[int, int]]


class Stencil(NamedTuple):
    """A kernel with no loop but its grid, its tile, and the windows of what it does not write."""

    kernel: k.Kernel
    tile: Tile
    windows: list[Window]

    @property
    def loads(self) -> float:
        """The loads of the windows, for each output."""
        return sum(len(window.loads) for window in self.windows) / len(self.tile.points)


def plan_stencil(kernel: k.Kernel, target: CodegenTarget) -> Stencil | None:
    """The tiling with the fewest loads, or None unless neighbouring points read the same data."""
    points = math.prod(kernel.axes[axis].extent for axis in kernel.grid)
    if points < target.spec.units * target.threads or not (flat := _without_folds(kernel)):
        return None
    groups, written = defaultdict[object, list[int]](list), flat.written()
    for value_id, (op, _, _) in enumerate(flat.values):
        if isinstance(op, k.Read) and op.offset.terms and op.buffer not in written:
            groups[op.buffer, op.offset.terms].append(value_id)
    if all(len(reads) == 1 for reads in groups.values()) or not _can_tile(flat):
        return None
    most_words, found = min(_MOST_WORDS, _BLOCK_WORDS // target.threads), []
    for tile in _tiles(flat):
        windows = [_window(flat, tile, reads) for reads in groups.values()]
        words = sum(
            len(x.elements) * max(4, flat.values[x.reads[0]].dtype.itemsize) for x in windows
        )
        if words <= 4 * most_words and any(_is_shared(flat, tile, x) for x in windows):
            found.append(Stencil(flat, tile, windows))
    return min(found, key=lambda stencil: stencil.loads, default=None)


def offset_of(kernel: k.Kernel, read: int) -> Affine:
    """That of a value which is a `Read`."""
    op = kernel.values[read].op
    assert isinstance(op, k.Read)
    return op.offset


def _without_folds(kernel: k.Kernel) -> k.Kernel | None:
    """`kernel` with its reductions unrolled, if they are all short and it has no other loop."""
    if any(isinstance(op, k.Table | k.Scatter | k.Scan) for op, _, _ in kernel.values):
        return None
    folded = {x for op, _, _ in kernel.values if isinstance(op, k.Fold) for x in op.axes}
    extents = [kernel.axes[axis].extent for axis in folded]
    if math.prod(extents) > _MOST_TERMS or max(extents, default=0) > 2 * RUN:
        return None
    if any(axis.limit for axis in kernel.axes):
        return None
    axes = (axis._replace(unrolled=n in folded) for n, axis in enumerate(kernel.axes))
    return unroll(kernel._replace(axes=tuple(axes))) if folded else kernel


def _can_tile(kernel: k.Kernel) -> bool:
    """Whether its accesses run along the last axis, and a point past the edge does no harm."""
    last, written = kernel.grid[-1], kernel.written()
    for op, _, _ in kernel.values:
        if isinstance(op, k.Read) and op.buffer in written:
            if op.size is not None or op.offset.stride(last) != 1:
                return False
        elif isinstance(op, k.Read):
            if abs(op.offset.stride(last)) > TINY:
                return False
        elif isinstance(op, k.DigitRead) or (
            isinstance(op, k.Gather) and (op.offset.terms or op.buffer in written)
        ):
            return False
    is_plain = all(program.is_plain for program in kernel.programs(range(len(kernel.values))))
    has_tables = any(isinstance(op, k.Run) and op.tables for op, _, _ in kernel.values)
    return is_plain and not has_tables and all(x.offset.stride(last) == 1 for x in kernel.writes)


def _tiles(kernel: k.Kernel) -> Iterator[Tile]:
    """The tiles that fit the grid, and in which all that moves along the lanes is aligned."""
    *outer, last = kernel.grid
    accesses = [(op.offset, x) for op, _, x in kernel.values if isinstance(op, k.Read)]
    accesses += ((write.offset, kernel.values[write.value].dtype) for write in kernel.writes)
    moving = [(offset, dtype) for offset, dtype in accesses if offset.stride(last)]
    most_lanes = min(ACCESS_BYTES // max(x.itemsize for _, x in moving), kernel.axes[last].extent)
    most_points = min(_MOST_POINTS, _MOST_COST // sum(value.cost for value in kernel.values))
    shapes = [(x, n) for x in reversed(outer) for n in _ROWS if 1 < n <= kernel.axes[x].extent]
    stored = kernel.writes[0].offset
    for (axis, rows), lanes in itertools.product([*shapes, (None, 1)], _LANES):
        if lanes <= most_lanes and rows * lanes <= most_points:
            starts = (stored.constant + row * stored.stride(axis) for row in range(rows))
            tile = Tile(axis, last, lanes, tuple(start % lanes for start in starts))
            if all(tile.alignment(offset) == lanes for offset, _ in moving):
                yield tile


def _elements(kernel: k.Kernel, tile: Tile, reads: Iterable[int]) -> frozenset[int]:
    offsets, points = (offset_of(kernel, read) for read in reads), tile.points
    return frozenset(tile.element(offset, *point) for offset in offsets for point in points)


def _window(kernel: k.Kernel, tile: Tile, reads: list[int]) -> Window:
    elements, loads = _elements(kernel, tile, reads), []
    width = tile.alignment(offset_of(kernel, reads[0]))
    for _, group in itertools.groupby(sorted(elements), lambda element: element // width):
        needed = list(group)
        length = 1 << (needed[0] ^ needed[-1]).bit_length()
        loads.append((needed[0] - needed[0] % length, length))
    return Window(reads, elements, loads)


def _is_shared(kernel: k.Kernel, tile: Tile, window: Window) -> bool:
    """Whether different reads of a window that moves with the lanes need the same element."""
    apart = sum(len(_elements(kernel, tile, [read])) for read in window.reads)
    moves = offset_of(kernel, window.reads[0]).stride(tile.last) != 0
    return moves and len(window.elements) < apart
