"""Dead store elimination: a fill leaves out the box that a loop goes on to overwrite.

    x[0:n] = 0                                 x[0] = 0
    for t < n - 1: x[t + 1] = f(x[t])    ->    for t < n - 1: x[t + 1] = f(x[t])

A pure loop builds its result in a tensor of zeros, as `scan_loop` does. That would be one more pass
over the memory than a loop that mutates makes.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion import loop_kernel as lk
from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.fusion.indices import ZERO, boxes_around, placed
from gpudsl.compiler.fusion.launches import Launch, Slot
from gpudsl.compiler.lower.ops import Counter
from gpudsl.compiler.plan.addresses import uniform_forms
from gpudsl.compiler.plan.buffers import Buffers
from gpudsl.compiler.plan.execution_plan import Item, Order, Repeat
from gpudsl.compiler.plan.ownership import reads_of
from gpudsl.graph.graph import Shape
from gpudsl.graph.primitives import Slice

_LEAST_BYTES = 64 << 10  # A smaller fill takes no longer than the launches for a border would.
_FURTHEST = 16  # In launches, from a fill to its loop.


class _Elements(NamedTuple):
    """Some elements of a buffer: the lowest of them, and strides with their counts."""

    low: int
    spans: list[tuple[int, int]]


def trim_fills(order: Sequence[Item], buffers: Buffers, depth: int) -> Order:
    """`order`, which is in `depth` loops, with its own fills cut down."""
    items: list[Item] = []
    for position, item in enumerate(order):
        rest = None
        if isinstance(item, int) and _is_fill(fill := buffers.launches[item], buffers):
            rest = _trimmed(fill, order[position + 1 : position + _FURTHEST], buffers, depth)
        items += [item] if rest is None else map(buffers.add, rest)
    return tuple(items)


def _is_fill(launch: Launch, buffers: Buffers) -> bool:
    kernel = launch.kernel
    if not isinstance(kernel, k.Kernel) or (len(kernel.values), len(kernel.writes)) != (1, 1):
        return False
    nbytes = buffers.storage(launch.buffers[0]).nbytes
    return isinstance(kernel.values[0].op, k.Scalar) and kernel.footprint() == nbytes


def _trimmed(
    fill: Launch, later: Sequence[Item], buffers: Buffers, depth: int
) -> list[Launch] | None:
    (slot,), kernel = fill.buffers, fill.kernel
    assert isinstance(kernel, k.Kernel)
    nbytes, dtype = buffers.storage(slot)
    for item in later:
        if slot not in buffers.used_by((item,)):
            continue
        if isinstance(item, Repeat):
            written = _stacked(item, slot, buffers, depth)
        elif not isinstance(item, int):
            break
        elif isinstance((launch := buffers.launches[item]).kernel, lk.LoopKernel):
            written = _overwritten(launch.kernel, launch.buffers.index(slot))
        elif slot in reads_of(launch):
            break
        else:
            continue
        if box := written and _as_box(*written, nbytes // dtype.itemsize):
            border = [fill._replace(kernel=x) for x in _border(kernel, *box)]
            return border if nbytes >= _LEAST_BYTES or not border else None
        break
    return None


def _stacked(loop: Repeat, slot: Slot, buffers: Buffers, depth: int) -> _Elements | None:
    """The elements of a buffer that a loop sets, if that is its only use of it."""
    if loop.flag is not None or not loop.trips or list(buffers.used_by((loop,))).count(slot) != 1:
        return None
    launches = (buffers.launches[x] for x in loop.body if isinstance(x, int))
    launch = next((x for x in launches if slot in x.buffers), None)
    if launch is None or not isinstance(kernel := launch.kernel, k.Kernel):
        return None
    if slot in reads_of(launch):
        return None
    forms, buffer = uniform_forms(launch), launch.buffers.index(slot)
    for op, operands, _ in kernel.values:
        if not isinstance(op, k.Scatter) or op.buffer != buffer or operands[0] not in forms:
            continue
        terms, first = forms[operands[0]]
        if len(terms) != 1 or not isinstance(source := kernel.values[terms[0][0]].op, k.Scalar):
            continue
        if launch.scalars[source.number] != Counter(depth, loop.trips):
            continue
        position = Affine(((len(kernel.axes), terms[0][1]),), first)
        axes = (*kernel.axes, Axis(loop.trips, None))
        low, high = position.bounds(axes)
        if low >= 0 and high < op.length and not any(axis.limit for axis in axes):
            return _elements(Affine.weighted([(op.offset, 1), (position, op.stride)]), axes, 1)
    return None


def _elements(offset: Affine, axes: Sequence[Axis], run: int) -> _Elements:
    """Those at `offset`, each as the first of a `run`."""
    spans = [(abs(stride), axes[axis].extent) for axis, stride in offset.terms]
    return _Elements(offset.bounds(axes)[0], sorted([*spans, (1, run)], reverse=True))


def _overwritten(fused: lk.LoopKernel, buffer: int) -> _Elements | None:
    """The elements of a buffer that a loop kernel always writes before it reads them."""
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
    return None if buffer in used else _elements(offsets[0], fused.kernel.axes, len(offsets))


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
