"""The CPU's general emitter: turns any kernel's loop nest into vectorised loop IR."""

import math
import sys
from dataclasses import replace
from functools import partial

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.launches import Blocked
from gpudsl.compiler.fusion.nest import Loop, nest
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.context import transposed_reads
from gpudsl.compiler.schedule.cpu import traffic
from gpudsl.compiler.schedule.cpu.context import LEAST_TASK_COST, CpuTarget
from gpudsl.compiler.schedule.cpu.interior import Interior, find_interior, split_loop
from gpudsl.compiler.schedule.cpu.lanes import choose_lanes
from gpudsl.compiler.schedule.cpu.neighbours import load_neighbours
from gpudsl.compiler.schedule.cpu.ranges import active_range, loop_mask
from gpudsl.compiler.schedule.cpu.scan import Carry
from gpudsl.compiler.schedule.cpu.scatter_runs import ScatterRuns
from gpudsl.compiler.schedule.cpu.segments import SegmentingContext
from gpudsl.compiler.schedule.cpu.shared_tail import shared_tail_loop, shares_tail
from gpudsl.compiler.schedule.cpu.transposes import TransposingEmitter
from gpudsl.compiler.schedule.masking import Masking
from gpudsl.compiler.schedule.reduction import RUN, Reduction, needs_runs
from gpudsl.compiler.schedule.tasks import choose_blocks

_MOST_TASK_COST = 1 << 27  # In vector instructions. A cancelled plan stops between tasks.
# A task that cannot be cut to under the first cost polls the cancel flag after each of the second.
_LONG_TASK_COST, _POLL_COST = 2 * _MOST_TASK_COST, 1 << 22
_TASKS_PER_THREAD = 16  # Enough to balance the load, and few enough for long contiguous reads.
# Of each thread, for a kernel that is too short to be balanced by stealing.
_STRIPES, _MOST_STRIPED_COST = 4, 1 << 22


def emit_general(kernel: k.Kernel, target: CpuTarget) -> ir.Routine:
    """The routine for `kernel`."""
    if transposed := transposed_reads(kernel):
        return TransposingEmitter(kernel, target, *transposed).finish("general")
    return GeneralEmitter(kernel, nest(kernel), target).finish("general")


def emit_blocked(blocked: Blocked, target: CpuTarget) -> ir.Routine:
    """The routine for a stage of a wavefront, whose data is in the cache however large it is."""
    kernel, processor = blocked.kernel, replace(target.processor, cache_bytes=sys.maxsize)
    blocks = {axis: kernel.axes[axis].extent for axis in kernel.grid}
    blocks |= dict.fromkeys(kernel.grid[:1], blocked.block)
    emitter = GeneralEmitter(kernel, nest(kernel), target._replace(processor=processor), blocks)
    return emitter.finish("general")


def _narrowed(start: Term, stop: Term, low: Term, high: Term, lanes: int) -> tuple[Term, Term]:
    """The vectors of a range that reach from `low` to `high`. Each term keeps its lane."""
    low, high = (x.apply("min", stop).apply("max", start) - start for x in (low, high))
    first, last = start + (low & -lanes), (start + (high + (lanes - 1) & -lanes)).apply("min", stop)
    return first, (low < high).select(last, first)


class GeneralEmitter(SegmentingContext):
    """Emits a kernel when it is made. `blocks`, if given, is the shape of each task."""

    def __init__(
        self, kernel: k.Kernel, root: Loop, target: CpuTarget, blocks: dict[int, int] | None = None
    ) -> None:
        super().__init__(kernel, target)
        processor = target.processor
        self.lanes = choose_lanes(kernel, root, processor)
        given, blocks = blocks, blocks or self.blocks(root)
        if not given and self.is_triangular(blocks):
            first, step = kernel.grid[0], self.lanes.of.get(kernel.grid[0], 1)
            blocks = {axis: kernel.axes[axis].extent for axis in kernel.grid}
            blocks[first] = step * ceil_div(blocks[first], _STRIPES * processor.threads * step)
            self.partition(blocks, stripes=_STRIPES)
        else:
            self.partition(blocks)
        self.strips = self.choose_strips(root, blocks)
        self.tables: dict[int, tuple[ir.Scratch, int]] = {}  # With the lanes in each element.
        self.carries: dict[int, Carry] = {}
        self.runs: ScatterRuns | None = None
        last_lanes = self.lanes.of.get(kernel.grid[-1], 1) if kernel.grid else 1
        self.non_temporal = traffic.is_non_temporal(kernel, last_lanes, processor)
        self.prefetches = traffic.prefetches(kernel, root, processor)
        is_ordered = any(isinstance(x.op, k.Scatter | k.Scan) for x in kernel.values)
        programs = kernel.programs(range(len(kernel.values)))
        self.is_idempotent = not is_ordered and all(program.is_plain for program in programs)
        self.masking = Masking(self, root, {x.axis for x in root.walk() if loop_mask(kernel, x)})
        is_plain = self.is_idempotent and not (self.non_temporal or self.masking.deferred)
        is_plain &= not any(map(kernel.has_digits_along, self.lanes.of))
        self.interior = find_interior(kernel) if is_plain else None
        self.find_segments(root, self.lanes.of)
        self.body(root, [])

    def blocks(self, root: Loop) -> dict[int, int]:
        kernel, (lanes, _, cost), threads = self.kernel, self.lanes, self.processor.threads
        most = _TASKS_PER_THREAD * threads if threads > 1 else 1
        tasks = max(min(cost[None] / LEAST_TASK_COST, most), cost[None] / _MOST_TASK_COST)
        if tasks >= threads or traffic.crosses_rows(kernel):  # Each thread gets an equal share.
            tasks = threads * max(1, round(tasks / threads))
        serial = dict.fromkeys(kernel.serial_axes(k.Scatter) | kernel.serial_axes(k.Scan), 1)
        return choose_blocks(kernel, root, tasks, cost, lambda axis: lanes.get(axis, 1), serial)

    def is_triangular(self, blocks: dict[int, int]) -> bool:
        """Whether a short, shared kernel has a mask along its rows, which makes some cheaper.

        The kernels of a triangular loop tend to share that mask, and so get the same rows.
        """
        kernel = self.kernel
        if not kernel.grid or blocks[kernel.grid[0]] >= kernel.axes[kernel.grid[0]].extent:
            return False
        has_rows = len(kernel.axes) > 1 or traffic.crosses_rows(kernel)
        compared = (x for op, operands, _ in kernel.values if op in k.COMPARISONS for x in operands)
        is_masked = any(x and x.stride(kernel.grid[0]) for x in map(kernel.slope, compared))
        return has_rows and is_masked and self.lanes.cost[None] <= _MOST_STRIPED_COST

    def choose_strips(self, root: Loop, blocks: dict[int, int]) -> dict[int, int]:
        """The positions between polls, for each loop that is long within a task that is too."""
        axes, cost, strips = self.kernel.axes, self.lanes.cost, {}

        def task_cost(loop: Loop) -> float:
            """The cost of running `loop` once, over only one task's block."""
            total = cost[loop.axis]
            extent = 1 if loop.axis is None else max(1, axes[loop.axis].extent)
            lanes = 1 if loop.axis is None else self.lanes.of.get(loop.axis, 1)
            saved = sum(cost[inner.axis] - task_cost(inner) for inner in loop.inner())
            total -= saved * (extent // lanes)
            if loop.axis is None:
                return total
            share = total * min(1, blocks.get(loop.axis, extent) / extent)
            if share > _POLL_COST:
                strips[loop.axis] = math.ceil(extent * _POLL_COST / total)
            return share

        return strips if task_cost(root) > _LONG_TASK_COST else {}

    def loop(self, loop: Loop) -> None:
        axis, b = loop.axis, self.builder
        assert axis is not None
        start, stop = self.ranges.get(axis) or (b.literal(0), self.extent(axis))
        lanes, scratch_outside = self.lanes.of.get(axis, 1), self.scratch_bytes
        in_runs = needs_runs(self.kernel, loop, lanes)
        width = self.vector.lanes if self.vector else lanes
        reductions = [Reduction(self, value_id, axis, width, in_runs) for value_id in loop.folds]
        body = partial(self.body, loop, reductions)
        scans = [v for v in loop.values() if isinstance(self.kernel.values[v].op, k.Scan)]
        self.carries |= {value_id: Carry(self, value_id, axis) for value_id in scans}
        origin = start
        if active := active_range(self, loop):
            start, stop = _narrowed(start, stop, *active, lanes)
        if in_runs:
            vector_end = self.vector_end(start, stop, lanes)
            first = origin + ((start - origin) & -RUN * lanes) if active else start
            with self.axis_loop(axis, first, vector_end, RUN * lanes) as run:
                self.strips.pop(axis, None)  # A run is short, and any inner loop polls for itself.
                low = run.apply("max", start) if active else run
                self.main_loop(axis, low, (run + RUN * lanes).apply("min", vector_end), lanes, body)
                for reduction in reductions:
                    reduction.end_run()
            self.tail(axis, vector_end, stop, lanes, body)
        elif (interior := self.interior) and lanes > 1 and loop.writes and not loop.inner():
            split_loop(self, loop, interior, lanes, partial(self.inside, loop, interior), body)
        elif shares_tail(self, loop, lanes) and not (
            self.masking.deferred or axis in self.segmented
        ):
            shared_tail_loop(self, loop, start, stop, lanes, self.prefetches)
        elif self.non_temporal and loop.writes and not scans:
            self.aligned_loop(axis, start, stop, lanes, body)
        elif self.is_idempotent and not (loop.folds or loop.inner() or axis in self.segmented):
            self.overlapping_loop(axis, start, stop, lanes, body)
        elif lanes == 1 and not self.vector and (runs := ScatterRuns(self, loop)).may_pay():
            self.runs = runs
            runs.emit(start, stop, partial(self.vector_loop, axis, start, stop, 1, body))
        else:
            self.vector_loop(axis, start, stop, lanes, body)
        self.scratch_bytes = scratch_outside
        for reduction in reductions:
            reduction.finish(reduction.state(lane_step=1 if lanes > 1 else None))

    def inside(self, loop: Loop, interior: Interior) -> None:
        """The body of the innermost loop, within the interior."""
        live = [value_id for value_id in loop.values() if value_id in interior.live]
        loaded = load_neighbours(self, live, interior.reads)
        for value_id in live:
            if value_id in interior.chosen:
                self.terms[value_id] = self.terms[interior.chosen[value_id]]
            elif value_id in interior.reads.keys() - loaded:
                read, dtype = interior.reads[value_id], self.kernel.values[value_id].dtype
                access, lanes = self.buffer_access(read.buffer, read.offset, dtype)
                self.terms[value_id] = self.builder.load(access, dtype, lanes)
            elif value_id not in loaded:
                self.value(value_id)
            if value_id in self.prefetches:
                self.prefetch(value_id, *self.prefetches[value_id])
        self.write(loop.writes)

    def body(self, loop: Loop, reductions: list[Reduction]) -> None:
        if loop.axis in self.lanes.of:
            for inner in loop.walk():
                for value_id in inner.values():
                    if value_id in self.lanes.packed:
                        self.pack(value_id)
        eager = [x for x in loop.values() if x not in self.masking.deferred]
        loaded = set() if loop.inner() else load_neighbours(self, eager, {})
        for item in loop.body:
            if isinstance(item, Loop):
                self.loop(item)
            elif item not in self.masking.deferred and item not in loaded:
                self.masking.emit(item, self.value)
        for value_id in loop.values():
            if value_id in self.prefetches and value_id not in self.masking.deferred:
                self.prefetch(value_id, *self.prefetches[value_id])
        for reduction in reductions:
            reduction.step()
        if loop.fills is not None:
            access, lanes = self.table_access(loop.fills, loop.fills)
            value = self.terms[self.kernel.values[loop.fills].operands[0]]
            self.builder.store(access, value.splat(lanes))
        self.write(loop.writes)

    def value(self, value_id: int) -> None:
        op, operands, dtype = self.kernel.values[value_id]
        if value_id in self.known:
            self.terms[value_id] = self.known[value_id]()
        elif isinstance(op, k.Table):
            self.allocate(value_id, op.size)
        elif isinstance(op, k.Lookup):
            access, lanes = self.table_access(operands[0], value_id)
            self.terms[value_id] = self.builder.load(access, dtype, lanes)
        elif isinstance(op, k.Scatter):
            if not (self.runs and self.runs.update(value_id)):
                self.scatter(value_id, op)
        elif isinstance(op, k.Scan):
            self.terms[value_id] = self.carries[value_id].step()
        elif value_id in self.lanes.packed:
            lanes = self.tables[value_id][1]
            self.terms[value_id] = self.builder.load(self.packed(value_id), dtype, lanes)
        else:
            self.terms[value_id] = self.evaluate(value_id)

    def allocate(self, value_id: int, size: int) -> None:
        """Reserves scratch for a value. Within a vector loop, each element is a whole vector."""
        lanes = self.vector.lanes if self.vector else 1
        nbytes = size * lanes * self.kernel.values[value_id].dtype.itemsize
        self.tables[value_id] = self.scratch(value_id, nbytes), lanes

    def table_access(self, table: int, value_id: int) -> tuple[ir.Access, int]:
        """The element of `table` at the offset that the value `value_id` has."""
        memory, lanes = self.tables[table]
        op = self.kernel.values[value_id].op
        assert isinstance(op, k.Table | k.Lookup)
        key = ("lookup", value_id) if op.offset.constant else None
        if lanes == 1:
            return self.access(memory, op.offset, key)
        assert self.vector is not None
        assert not op.offset.stride(self.vector.axis)
        return self.builder.access(memory, self.position(op.offset, key) * lanes), lanes

    def packed(self, value_id: int) -> ir.Access:
        memory, lanes = self.tables[value_id]
        return self.builder.access(memory, self.index[self.lanes.packed[value_id]] * lanes)

    def pack(self, value_id: int) -> None:
        """Copies a strided read to scratch, so that inner loops can load it contiguously."""
        axis = self.lanes.packed[value_id]
        self.allocate(value_id, self.kernel.axes[axis].extent)
        with self.builder.loop(0, self.extent(axis)) as self.index[axis]:
            value = self.evaluate(value_id)
            self.builder.store(self.packed(value_id), value)
