"""Dead store elimination: a fill leaves out the box that a loop kernel goes on to overwrite.

    x[0:n] = 0                                 x[0] = 0
    for t < n - 1: x[t + 1] = f(x[t])    ->    for t < n - 1: x[t + 1] = f(x[t])

A pure loop builds its result in a tensor of zeros, as `scan_loop` does. That would be one more pass
over the memory than a loop that mutates makes.
"""

import itertools
from collections.abc import Iterator, Sequence

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion import loop_kernel as lk
from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.fusion.indices import ZERO, boxes_around, placed
from gpudsl.compiler.fusion.launches import Launch
from gpudsl.compiler.plan.buffers import Buffers
from gpudsl.compiler.plan.execution_plan import Item, Order
from gpudsl.compiler.plan.ownership import reads_of
from gpudsl.graph.graph import Shape
from gpudsl.graph.primitives import Slice

_LEAST_BYTES = 64 << 10  # A smaller fill takes no longer than the launches for its border would.
_FURTHEST = 16  # In launches, from a fill to its loop.


def trim_fills(order: Sequence[Item], buffers: Buffers) -> Order:
    """`order` with its fills cut down. It does not enter loops and branches."""
    items: list[Item] = []
    for position, item in enumerate(order):
        rest = None
        if isinstance(item, int) and _is_fill(fill := buffers.launches[item], buffers):
            rest = _trimmed(fill, order[position + 1 : position + _FURTHEST], buffers)
        items += [item] if rest is None else map(buffers.add, rest)
    return tuple(items)


def _is_fill(launch: Launch, buffers: Buffers) -> bool:
    kernel = launch.kernel
    if not isinstance(kernel, k.Kernel) or (len(kernel.values), len(kernel.writes)) != (1, 1):
        return False
    nbytes = buffers.storage(launch.buffers[0]).nbytes
    return (
        isinstance(kernel.values[0].op, k.Scalar) and kernel.footprint() == nbytes >= _LEAST_BYTES
    )


def _trimmed(fill: Launch, later: Sequence[Item], buffers: Buffers) -> list[Launch] | None:
    (slot,), kernel = fill.buffers, fill.kernel
    assert isinstance(kernel, k.Kernel)
    nbytes, dtype = buffers.storage(slot)
    for item in later:
        if slot not in buffers.used_by((item,)):
            continue
        if not isinstance(item, int):
            break
        launch = buffers.launches[item]
        if isinstance(launch.kernel, lk.LoopKernel):
            written = _overwritten(launch.kernel, launch.buffers.index(slot))
            box = written and _as_box(*written, nbytes // dtype.itemsize)
            return [fill._replace(kernel=x) for x in _border(kernel, *box)] if box else None
        if slot in reads_of(launch):
            break
    return None


def _overwritten(fused: lk.LoopKernel, buffer: int) -> tuple[int, list[tuple[int, int]]] | None:
    """The elements of a buffer that a loop always writes before it reads them.

    It gives the lowest of them, and strides with their counts.
    """
    loop, values = fused.loop, fused.kernel.values
    writes = [x for item in loop.body if isinstance(item, lk.Stage) for x in item.writes]
    offsets = sorted(write.offset for write in writes if write.buffer == buffer)
    if loop.flag is not None or fused.chunk is not None or not offsets:
        return None
    terms, first = offsets[0]
    step = offsets[0].stride(loop.axis)
    if not step or any(axis != loop.axis and axis not in fused.kernel.grid for axis, _ in terms):
        return None
    if offsets != [Affine(terms, first + n) for n in range(len(offsets))]:
        return None
    forwarded = {values[read].op for _, reads in loop.recurrences for read in reads}
    ops = [op for op, _, _ in values if op not in forwarded]
    ops += (op for kernel in fused.inlined for op, _, _ in kernel.values)
    used = {op.buffer for op in ops if isinstance(op, k.Read | k.Gather | k.Scatter)}
    used.update(x for op in ops if isinstance(op, k.Run) for x, _ in op.tables if x is not None)
    spans = [(abs(stride), fused.kernel.axes[axis].extent) for axis, stride in terms]
    low, _ = offsets[0].bounds(fused.kernel.axes)
    return None if buffer in used else (low, sorted([*spans, (1, len(offsets))], reverse=True))


def _as_box(low: int, spans: list[tuple[int, int]], size: int) -> tuple[Slice, Shape, Shape] | None:
    """The place and the shape of those elements, and the shape of the whole buffer around them."""
    pitches = [size, *(stride for stride, _ in spans)]
    if any(outer % inner for outer, inner in itertools.pairwise(pitches)):
        return None
    shape = tuple(outer // inner for outer, inner in itertools.pairwise(pitches))
    starts = tuple(low % outer // inner for outer, inner in itertools.pairwise(pitches))
    lengths = tuple(extent for _, extent in spans)
    if any(start + n > whole for start, n, whole in zip(starts, lengths, shape, strict=True)):
        return None
    return Slice(starts, (1,) * len(shape)), lengths, shape


def _border(fill: k.Kernel, inner: Slice, lengths: Shape, shape: Shape) -> Iterator[k.Kernel]:
    for place, extents in boxes_around(inner, lengths, shape):
        long = [extent for extent in extents if extent > 1]
        axes = tuple(Axis(extent, n - 1 if n else None) for n, extent in enumerate(long))
        positions = map(Affine.of, itertools.count())
        index = tuple(next(positions) if extent > 1 else ZERO for extent in extents)
        write = k.Write(0, placed(place, index, shape), 0)
        yield k.Kernel(axes, tuple(range(len(long))), fill.values, (write,))
