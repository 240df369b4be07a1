"""A loop as one kernel on a CPU: each vector of strips runs all of the passes before the next."""

import itertools
from collections.abc import Sequence
from functools import partial

from gpudsl.base.dtypes import is_float
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.loop_kernel import Inlined, LoopKernel, Passes, Stage
from gpudsl.compiler.fusion.nest import nest
from gpudsl.compiler.hardware import CACHE_LINE
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Builder, Term
from gpudsl.compiler.schedule.cpu.context import LEAST_TASK_COST, CpuTarget, TaskContext
from gpudsl.compiler.schedule.cpu.general import GeneralEmitter
from gpudsl.compiler.schedule.loop_kernels import StripEmitter

# A pass waits for the one before it, so several vectors run side by side to hide that latency.
# Each pair is how many, and the most cost of a pass for it.
_VECTORS_FOR_COST = ((8, 12), (4, 100), (2, 300))
_TASKS_PER_THREAD = 8
_UNKNOWN_TRIPS = 100
_CACHED_BYTES = 4 << 20
_PASSES_AHEAD = 8


def emit_loop(fused: LoopKernel, target: CpuTarget) -> ir.Routine:
    """The routine for `fused`."""
    context = TaskContext(fused.kernel, target)
    if not fused.kernel.grid:
        _SerialEmitter(context, fused, target)
        return context.finish("loop")
    (*outer, last), threads = fused.kernel.grid, target.processor.threads
    lanes, width = _lanes(fused, last, target), fused.kernel.axes[last].extent
    vectors = fused.strips // width * ceil_div(width, lanes)
    worth = vectors * fused.cost * (fused.loop.trips or _UNKNOWN_TRIPS) // LEAST_TASK_COST
    tasks = max(1, min(worth, vectors, _TASKS_PER_THREAD * threads if threads > 1 else 1))
    each = ceil_div(vectors, tasks)
    context.partition({last: each * lanes}, batch=max(1, each // ceil_div(width, lanes)))
    with context.loops_over(outer):
        context.vector_loop(
            last,
            *context.ranges[last],
            lanes,
            partial(
                _PrefetchingEmitter if fused.working_set() > _CACHED_BYTES else StripEmitter,
                context,
                fused,
            ),
        )
    return context.finish("loop")


class _SerialEmitter(StripEmitter):
    """A loop with no strips, which may hold whole kernels."""

    def __init__(self, context: TaskContext, fused: LoopKernel, target: CpuTarget) -> None:
        self.task, self.target, self.numbers = context, target, itertools.count()
        super().__init__(context, fused)

    def inline(self, item: Inlined) -> None:
        self.task.has_dead_code |= _InlinedEmitter(item, self).has_dead_code


class _InlinedEmitter(GeneralEmitter):
    """Emits a kernel as one task, in the routine of a loop and with that loop's registers."""

    def __init__(self, item: Inlined, loop: _SerialEmitter) -> None:
        self.around, kernel = loop, item.kernel
        self.given = {own: loop.context.terms[theirs] for own, theirs in item.given}
        whole = {axis: kernel.axes[axis].extent for axis in kernel.grid}
        super().__init__(kernel, nest(kernel), loop.target, whole)

    def make_builder(self) -> Builder:
        return self.around.builder.scoped(next(self.around.numbers))

    def evaluate(self, value_id: int) -> Term:
        return self.given[value_id] if value_id in self.given else super().evaluate(value_id)

    def write(self, writes: Sequence[k.Write]) -> None:
        for write in writes:
            if register := self.around.registers.get(k.Read(write.buffer, write.offset)):
                register.set(self.terms[write.value])
            else:
                super().write([write])


class _PrefetchingEmitter(StripEmitter):
    """Strips go across the lines of memory or along many at once, which defeats the hardware."""

    def prefetch(self, loop: Passes) -> None:
        context, b, vector = self.context, self.builder, self.context.vector
        if vector is None or vector.count is not None or loop.axis is None:
            return
        stages = [item for item in loop.body if isinstance(item, Stage)]
        accesses = [
            (op.buffer, op.offset, dtype)
            for op, _, dtype in (self.values[x] for stage in stages for x in stage.values)
            if isinstance(op, k.Read)
        ]
        accesses += ((x, at, self.values[v].dtype) for stage in stages for x, at, v in stage.writes)
        for buffer, offset, dtype in {(x[0], x[1].terms): x for x in accesses}.values():
            across, along = offset.stride(vector.axis), offset.stride(loop.axis)
            if across == 1 and abs(along) * dtype.itemsize > CACHE_LINE:
                ahead = context.stride(loop.axis, along) * _PASSES_AHEAD
            elif abs(along) == 1 and 1 < across <= 2 * (loop.trips or 0):
                # The rows of the next vector of strips, as one run of memory.
                moved = context.index[loop.axis] * (vector.lanes - along)
                start = context.stride(vector.axis, across) * (vector.lanes - (along < 0))
                ahead = start + moved
            else:
                continue
            access, _ = context.buffer_access(buffer, offset, dtype)
            for lane in range(0, vector.lanes, CACHE_LINE // dtype.itemsize):
                first = b.wrap(access.offset) + ahead + lane
                b.emit(ir.Prefetch(b.access(access.memory, first), dtype))


def _lanes(fused: LoopKernel, axis: int, target: CpuTarget) -> int:
    values, processor = fused.kernel.values, target.processor
    extent, moving = fused.kernel.axes[axis].extent, set[int]()
    for value_id, (op, operands, _) in enumerate(values):
        moves = isinstance(op, k.ADDRESSED) and op.offset.stride(axis)
        if moves or not moving.isdisjoint(operands):
            moving.add(value_id)
    dtypes = [values[value_id].dtype for value_id in moving]
    itemsize = max((max(x.itemsize, 4 * is_float(x)) for x in dtypes), default=4)
    width = processor.vector_bytes // itemsize
    is_strided = any(
        isinstance(op, k.Gather | k.Scatter)
        and (abs(op.offset.stride(axis)) > 1 or operands[0] in moving)
        for op, operands, _ in values
    )
    kept = {values[register.read].op for register in fused.registers}
    reads = [op for op, _, _ in values if isinstance(op, k.Read)]
    reads += (k.Read(buffer, offset) for buffer, offset, _ in fused.kernel.writes)
    is_strided |= any(abs(op.offset.stride(axis)) > 1 for op in reads if op not in kept)
    carried = sum(x.target is not None and x.read in moving for x in fused.registers)
    for vectors, most_cost in (
        () if is_strided or fused.kernel.programs(moving) else _VECTORS_FOR_COST
    ):
        fits = vectors * carried <= processor.registers // 2 and extent >= 2 * vectors * width
        if fits and fused.cost <= most_cost:
            return vectors * width
    return width
