"""The general emitter: turns any kernel's nest into loop IR, with the lanes and blocks chosen."""

from functools import partial

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.nest import Loop, nest
from gpudsl.compiler.hardware import Processor
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.schedule.cpu import traffic
from gpudsl.compiler.schedule.cpu.context import TaskContext
from gpudsl.compiler.schedule.cpu.lanes import choose_lanes
from gpudsl.compiler.schedule.cpu.scan import Carry
from gpudsl.compiler.schedule.cpu.tasks import choose_blocks
from gpudsl.compiler.schedule.cpu.transposes import emit_transposed
from gpudsl.compiler.schedule.reduction import RUN, Reduction, needs_runs


def emit_general(kernel: k.Kernel, processor: Processor, arithmetic: Arithmetic) -> ir.Routine:
    """The routine for `kernel`."""
    if tiled := emit_transposed(kernel, processor, arithmetic):
        return tiled
    top = nest(kernel)
    emitter = _Emitter(kernel, top, processor, arithmetic)
    emitter.body(top, [])
    return emitter.builder.finish(emitter.tasks, "general")


class _Emitter(TaskContext):
    def __init__(
        self, kernel: k.Kernel, top: Loop, processor: Processor, arithmetic: Arithmetic
    ) -> None:
        super().__init__(kernel, arithmetic)
        self.lanes = choose_lanes(kernel, top, processor)
        self.tasks, self.ranges = self.tile(choose_blocks(kernel, top, self.lanes, processor))
        self.tables: dict[int, tuple[ir.Scratch, int]] = {}  # With the lanes in each element.
        self.carries: dict[int, Carry] = {}
        last = self.lanes.of.get(kernel.grid[-1], 1) if kernel.grid else 1
        self.streams = traffic.streams(kernel, last, processor)
        self.ahead = traffic.prefetched(kernel, top, processor)
        is_ordered = any(isinstance(x.op, k.Scatter | k.Scan) for x in kernel.values)
        programs = kernel.programs(range(len(kernel.values)))
        self.may_repeat = not is_ordered and all(each.is_plain for each in programs)

    def loop(self, loop: Loop) -> None:
        axis, b = loop.axis, self.builder
        assert axis is not None
        start, stop = self.ranges.get(axis) or (b.literal(0), self.extent(axis))
        lanes, scratch_outside = self.lanes.of.get(axis, 1), self.scratch_bytes
        in_runs = needs_runs(self.kernel, loop, lanes)
        width = self.vector.lanes if self.vector else lanes
        reductions = [Reduction(self, at, axis, width, in_runs) for at in loop.folds]
        body = partial(self.body, loop, reductions)
        scans = [at for at in loop.values() if isinstance(self.kernel.values[at].op, k.Scan)]
        self.carries |= {at: Carry(self, at, axis) for at in scans}
        if in_runs:
            whole = self.whole_vectors(start, stop, lanes)
            with b.loop(start, whole, RUN * lanes) as run:
                self.passes(axis, run, (run + RUN * lanes).apply("min", whole), lanes, body)
                for reduction in reductions:
                    reduction.end_run()
            self.last_pass(axis, whole, stop, lanes, body)
        elif self.streams and loop.writes and not scans:
            self.stream(axis, start, stop, lanes, body)
        elif self.may_repeat and not loop.folds and not loop.inner():
            self.cover(axis, start, stop, lanes, body)
        else:
            self.sweep(axis, start, stop, lanes, body)
        self.scratch_bytes = scratch_outside
        for reduction in reductions:
            reduction.finish(reduction.state(lane_step=1 if lanes > 1 else None))

    def body(self, loop: Loop, reductions: list[Reduction]) -> None:
        if loop.axis in self.lanes.of:
            for at in (
                at for each in loop.walk() for at in each.values() if at in self.lanes.packed
            ):
                self.pack(at)
        for item in loop.body:
            if isinstance(item, Loop):
                self.loop(item)
            else:
                self.value(item)
        for at in (at for at in loop.values() if at in self.ahead):
            self.look_ahead(at, *self.ahead[at])
        for reduction in reductions:
            reduction.step()
        if loop.fills is not None:
            access, lanes = self.entry(loop.fills, loop.fills)
            value = self.terms[self.kernel.values[loop.fills].operands[0]]
            self.builder.emit(ir.Store(access, value.spread(lanes).operand))
        self.write(loop.writes)

    def value(self, at: int) -> None:
        op, operands, dtype = self.kernel.values[at]
        if isinstance(op, k.Table):
            self.allocate(at, op.size)
        elif isinstance(op, k.Lookup):
            access, lanes = self.entry(operands[0], at)
            self.terms[at] = self.builder.load(access, dtype, lanes)
        elif isinstance(op, k.Scatter):
            self.update(at, op)
        elif isinstance(op, k.Scan):
            self.terms[at] = self.carries[at].step()
        elif at in self.lanes.packed:
            self.terms[at] = self.builder.load(self.packed(at), dtype, self.tables[at][1])
        else:
            self.terms[at] = self.evaluate(at)

    def allocate(self, at: int, size: int) -> None:
        """Scratch for value `at`. Within a vector loop, each element is a whole vector."""
        lanes = self.vector.lanes if self.vector else 1
        self.tables[at] = (
            self.scratch(at, size * lanes * self.kernel.values[at].dtype.itemsize),
            lanes,
        )

    def entry(self, table: int, at: int) -> tuple[ir.Access, int]:
        """The element of `table` at the offset of value `at`."""
        memory, lanes = self.tables[table]
        op = self.kernel.values[at].op
        assert isinstance(op, k.Table | k.Lookup)
        key = ("lookup", at) if op.offset.constant else None
        if lanes == 1:
            return self.access(memory, op.offset, key)
        assert self.vector is not None
        assert not op.offset.stride(self.vector.axis)
        return self.dense(memory, self.position(op.offset, key) * lanes), lanes

    def packed(self, at: int) -> ir.Access:
        memory, lanes = self.tables[at]
        return self.dense(memory, self.index[self.lanes.packed[at]] * lanes)

    def pack(self, at: int) -> None:
        along = self.lanes.packed[at]
        self.allocate(at, self.kernel.axes[along].extent)
        with self.builder.loop(0, self.extent(along)) as self.index[along]:
            value = self.evaluate(at)
            self.builder.emit(ir.Store(self.packed(at), value.operand))
