"""Index-set splitting: finds the interior of a piecewise kernel, where it need not choose a piece.

A stencil over a padded, rolled or partly updated array tests its position, and reads each piece
that it may need. In one large box of the grid all those tests have known results.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.hardware import TINY
from gpudsl.compiler.schedule.cpu.context import TaskContext

_LEAST_SHARE = 0.7  # Of the grid. The rest runs in masked vectors, which are slower.
_MOST_SCALAR_COST = 200  # A costlier stencil gets no scalar version for its edges.


class Interior(NamedTuple):
    """A box of a kernel's grid, and what the kernel does within it.

    Attributes:
        box: The range of each axis that is tested.
        chosen: For each select that has a known result there, the operand that it takes.
        live: The values that are still needed.
        reads: The speculative reads that stay within their buffers, as plain ones.
    """

    box: dict[int, range]
    chosen: dict[int, int]
    live: set[int]
    reads: dict[int, k.Read]


def find_interior(kernel: k.Kernel) -> Interior | None:
    """The largest box in which no test of a position changes, if that is most of the grid."""
    tests = {
        value_id: (op.offset.terms[0][0], _true_range(op))
        for value_id, (op, _, _) in enumerate(kernel.values)
        if isinstance(op, k.Within) and len(op.offset.terms) == 1
        if op.offset.terms[0][0] in kernel.grid
    }
    box = {}
    for axis in {axis for axis, _ in tests.values()}:
        extent = kernel.axes[axis].extent
        ends = (x for own, span in tests.values() if own == axis for x in (span.start, span.stop))
        breaks = sorted({0, extent, *(x for x in ends if 0 < x < extent)})
        box[axis] = max(itertools.starmap(range, itertools.pairwise(breaks)), key=len)
    share = math.prod(len(span) / kernel.axes[axis].extent for axis, span in box.items())
    if not box or share < _LEAST_SHARE:
        return None
    chosen, live = {}, {write.value for write in kernel.writes}
    for value_id, (op, operands, _) in reversed(list(enumerate(kernel.values))):
        if value_id in live and op == k.Apply("where") and operands[0] in tests:
            axis, span = tests[operands[0]]
            chosen[value_id] = operands[1 if box[axis].start in span else 2]
            live.add(chosen[value_id])
        elif value_id in live:
            live.update(operands)
    axes = [x._replace(extent=len(box[n])) if n in box else x for n, x in enumerate(kernel.axes)]
    reads = {}
    for value_id in live:
        if isinstance(op := kernel.values[value_id].op, k.Read) and op.size is not None:
            corner = sum(op.offset.stride(axis) * span.start for axis, span in box.items())
            moved = Affine(op.offset.terms, op.offset.constant + corner)
            if k.Read(op.buffer, moved, op.size).narrowed(axes).size is None:
                reads[value_id] = k.Read(op.buffer, op.offset)
    return Interior(dict(sorted(box.items())), chosen, live, reads)


def split_loop(
    context: TaskContext,
    loop: Loop,
    interior: Interior,
    lanes: int,
    inside: Callable[[], None],
    anywhere: Callable[[], None],
) -> None:
    """Emits the innermost loop: `inside` for full vectors of the interior, and else `anywhere`."""
    axis, b, kernel = loop.axis, context.builder, context.kernel
    assert axis is not None
    low, high = start, stop = context.ranges[axis]
    for tested, span in interior.box.items():
        first, last = b.size(("inside", tested), span.start), b.size(("past", tested), span.stop)
        if tested == axis:
            low, high = low.apply("max", first), high.apply("min", last)
        else:
            position = context.index[tested]
            high = ((first <= position) & (position < last)).select(high, 0)
    is_long = high - low >= lanes
    low, high = is_long.select(low, start), is_long.select(high, start)
    if kernel.is_in_place():
        high = context.vector_end(low, high, lanes)
        context.main_loop(axis, low, high, lanes, inside)
    else:
        context.overlapping_vectors(axis, low, high, lanes, inside)
    widest = max(value.dtype.itemsize for value in kernel.values)
    narrow = min(lanes, max(context.processor.vector_bytes // widest, 2))
    with b.loop(0, 2) as side:
        first, last = (side == 0).select(start, high), (side == 0).select(low, stop)
        if sum(kernel.values[value_id].cost for value_id in loop.values()) <= _MOST_SCALAR_COST:
            edge = (last - first <= TINY).select(last, first)
            context.main_loop(axis, first, edge, 1, anywhere)
            first = edge
        with context.axis_loop(axis, first, last, narrow) as position:
            context.tail(axis, position, (position + narrow).apply("min", last), narrow, anywhere)


def _true_range(test: k.Within) -> range:
    ((_, stride),), constant = test.offset
    if stride < 0:  # Reflects the range that is tested.
        stride, constant = -stride, test.length - 1 - constant
    return range(ceil_div(-constant, stride), ceil_div(test.length - constant, stride))
