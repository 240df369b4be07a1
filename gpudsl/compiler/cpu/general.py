"""The general emitter: turns any kernel's nest into loop IR, with the lanes and blocks chosen."""

from functools import partial

from gpudsl.compiler.cpu.frame import Frame
from gpudsl.compiler.cpu.lanes import choose_lanes
from gpudsl.compiler.cpu.tasks import choose_blocks
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.nest import Loop, nest
from gpudsl.compiler.hardware import Processor
from gpudsl.compiler.loops import ir, monoids
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.functions import two_sum
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.graph.dtypes import I32, I64, is_float

# A float sum adds at most this many terms in a row. The subtotals are then added without error,
# so the whole error stays near that of one such run, however long the sum is.
_RUN = 32


def emit_general(kernel: k.Kernel, processor: Processor, arithmetic: Arithmetic) -> ir.Routine:
    """The routine for `kernel`."""
    top = nest(kernel)
    emitter = _Emitter(kernel, top, processor, arithmetic)
    emitter.body(top, [])
    return emitter.builder.finish(emitter.tasks, "general")


class _Reduction:
    """The accumulators of one fold."""

    def __init__(self, frame: Frame, at: int, axis: int, lanes: int, in_runs: bool) -> None:
        op, (self.operand,), self.dtype = frame.kernel.values[at]
        assert isinstance(op, k.Fold)
        self.frame, self.at, self.axis, self.monoid = frame, at, axis, op.monoid
        position = I32 if frame.kernel.axes[axis].extent < 2**31 - lanes else I64
        source = frame.kernel.values[self.operand].dtype
        initial = [
            x.spread(lanes) for x in monoids.identity(frame.builder, op.monoid, source, position)
        ]
        self.state = list(map(Accumulator, initial))
        compensated = in_runs and op.monoid == "sum" and is_float(self.dtype)
        self.total = [Accumulator(initial[0]) for _ in range(2 if compensated else 0)]

    def step(self) -> None:
        before = tuple(each.get() for each in self.state)
        after = self.frame.absorb(self.monoid, before, self.operand, self.frame.index[self.axis])
        vector = self.frame.vector
        mask = vector.mask() if vector and vector.axis == self.axis else None
        for accumulator, old, new in zip(self.state, before, after, strict=True):
            accumulator.set(new if mask is None else mask.select(new, old))

    def end_run(self) -> None:
        if self.total:
            high, lost = two_sum(self.total[0].get(), self.state[0].get())
            self.total[0].set(high)
            self.total[1].set(self.total[1].get() + lost)
            self.state[0].set(0.0)

    def result(self, across_lanes: bool) -> Term:
        state = tuple(each.get() for each in self.state)
        if self.total:
            high, lost = (each.get() for each in self.total)
            finite = lost - lost == 0.0  # What an infinite sum has lost is NaN.
            state = (high + (finite.select(lost, 0.0) + state[0]),)
        if across_lanes and len(state) == 2:  # Each lane has kept the position of the first lane.
            state = state[0], state[1] + self.frame.builder.ramp(state[1].lanes, state[1].dtype)
        while across_lanes and state[0].lanes > 1:
            state = monoids.merge(self.monoid, *zip(*(x.halves() for x in state), strict=True))
        return state[-1].convert(self.dtype)


class _Emitter(Frame):
    def __init__(
        self, kernel: k.Kernel, top: Loop, processor: Processor, arithmetic: Arithmetic
    ) -> None:
        super().__init__(kernel, arithmetic)
        self.lanes = choose_lanes(kernel, top, processor)
        self.tasks, self.ranges = self.tile(choose_blocks(kernel, top, self.lanes, processor))
        self.tables: dict[int, tuple[ir.Scratch, int]] = {}  # With the lanes in each element.

    def loop(self, loop: Loop) -> None:
        axis, b = loop.axis, self.builder
        assert axis is not None
        start, stop = self.ranges.get(axis) or (b.literal(0), self.extent(axis))
        lanes, scratch_outside = self.lanes.of.get(axis, 1), self.scratch_bytes
        sums = (self.kernel.values[at] for at in loop.folds)
        in_runs = self.kernel.axes[axis].extent > 2 * _RUN * lanes and any(
            isinstance(op, k.Fold) and op.monoid == "sum" and is_float(dtype)
            for op, _, dtype in sums
        )
        width = self.vector.lanes if self.vector else lanes
        reductions = [_Reduction(self, at, axis, width, in_runs) for at in loop.folds]
        body = partial(self.body, loop, reductions)
        if in_runs:
            whole = self.whole_vectors(start, stop, lanes)
            with b.loop(start, whole, _RUN * lanes) as run:
                self.passes(axis, run, (run + _RUN * lanes).apply("min", whole), lanes, body)
                for reduction in reductions:
                    reduction.end_run()
            self.last_pass(axis, whole, stop, lanes, body)
        else:
            self.sweep(axis, start, stop, lanes, body)
        self.scratch_bytes = scratch_outside
        for reduction in reductions:
            self.terms[reduction.at] = reduction.result(across_lanes=lanes > 1)

    def body(self, loop: Loop, reductions: list[_Reduction]) -> None:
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
        for reduction in reductions:
            reduction.step()
        if loop.fills is not None:
            access, lanes = self.element(loop.fills, loop.fills)
            value = self.terms[self.kernel.values[loop.fills].operands[0]]
            self.builder.emit(ir.Store(access, value.spread(lanes).operand))
        self.write(loop.writes)

    def value(self, at: int) -> None:
        op, operands, dtype = self.kernel.values[at]
        if isinstance(op, k.Table):
            self.allocate(at, op.size)
        elif isinstance(op, k.Lookup):
            access, lanes = self.element(operands[0], at)
            self.terms[at] = self.builder.load(access, dtype, lanes)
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

    def element(self, table: int, at: int) -> tuple[ir.Access, int]:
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
