"""Emits a costly elementwise loop once, for its full vectors and its masked ones alike.

Only the loads and the stores have two versions. That halves the code, and so the time to compile,
for a few predictable branches in each iteration.
"""

from collections.abc import Iterator, Mapping

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.context import Vector
from gpudsl.compiler.schedule.cpu.context import TaskContext

# The least instructions in an iteration: in all, and for each of its loads and stores.
_LEAST_COST, _LEAST_COST_PER_ACCESS = 112, 32


def shares_tail(context: TaskContext, loop: Loop, lanes: int) -> bool:
    """Whether `loop` is elementwise, with enough arithmetic to hide the branches."""
    values = [context.kernel.values[x] for x in loop.values()]
    reads = [op for op, _, _ in values if isinstance(op, k.Read) and op.size is None]
    others = sum(isinstance(op, k.Apply | k.Position | k.Combine) for op, _, _ in values)
    if lanes == 1 or loop.inner() or not loop.writes or len(reads) + others < len(values):
        return False
    widest = max((x.dtype.itemsize for x in values), default=1)
    cost = sum(x.cost for x in values) * max(1, lanes * widest // context.processor.vector_bytes)
    return cost >= max(_LEAST_COST, _LEAST_COST_PER_ACCESS * (len(reads) + len(loop.writes)))


def shared_tail_loop(
    context: TaskContext,
    loop: Loop,
    start: Term,
    stop: Term,
    lanes: int,
    prefetches: Mapping[int, tuple[int, int]],
) -> None:
    """Emits `loop` over a range. Its vectors lie as in `aligned_loop` or `overlapping_loop`."""
    axis, origin = loop.axis, start
    assert axis is not None
    if context.non_temporal:
        aligned = context.aligned_start(axis, start, stop)
        origin = (start < aligned).select(aligned - lanes, start)
    with context.axis_loop(axis, origin, stop, lanes) as first:
        if context.non_temporal or context.kernel.is_in_place():
            context.index[axis] = first.apply("max", start)
            count = (first + lanes).apply("min", stop) - context.index[axis]
        else:
            context.index[axis] = first.apply("min", stop - lanes).apply("max", start)
            count = (stop - start).apply("min", lanes)
        _iteration(context, loop, Vector(axis, lanes, count), prefetches)
    context.vector = None


def _iteration(
    context: TaskContext, loop: Loop, masked: Vector, prefetches: Mapping[int, tuple[int, int]]
) -> None:
    values, full = context.kernel.values, masked._replace(count=None)

    def versions() -> Iterator[None]:
        assert masked.count is not None
        is_full = masked.count == masked.lanes
        for condition, context.vector in ((is_full ^ 1, masked), (is_full, full)):
            with context.builder.when(condition):
                yield

    loaded = {
        x: Accumulator(context.zero(values[x].dtype).splat(full.lanes))
        for x in loop.values()
        if isinstance(values[x].op, k.Read)
    }
    for _ in versions():
        for value_id, accumulator in loaded.items():
            accumulator.set(context.evaluate(value_id))
    for x in loop.values():
        context.terms[x] = loaded[x].get() if x in loaded else context.evaluate(x)
        if x in prefetches:
            context.prefetch(x, *prefetches[x])
    for _ in versions():
        context.write(loop.writes)
