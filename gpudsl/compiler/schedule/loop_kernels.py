"""Emits the loop of a `LoopKernel` for one strip, or one vector of strips, on any device."""

import operator
from contextlib import nullcontext
from functools import reduce

from gpudsl.base.dtypes import BOOL, I64
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion import loop_kernel as lk
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.context import EmitterContext


class StripEmitter:
    """Loads the registers, runs the loop and stores them, at the current point of `context`."""

    def __init__(self, context: EmitterContext, fused: lk.LoopKernel) -> None:
        self.context, self.builder, self.values = context, context.builder, fused.kernel.values
        self.registers: dict[k.Expression, Accumulator] = {}  # By the `Read` of the element.
        self.constants: dict[k.Expression, Term] = {}  # The registers that nothing writes.
        for number, axis in enumerate(fused.outer, fused.scalars - len(fused.outer)):
            made = self.builder.scalar(("counter", axis), ir.ScalarArgument(number), I64)
            context.index[axis] = made.convert(self.builder.index)
        written = lk.written(fused.loop.body, self.values)
        for read, is_loaded, target in fused.registers:
            op, _, dtype = self.values[read]
            assert isinstance(op, k.Read)
            start = context.evaluate(read) if is_loaded else context.zero(dtype)
            if op.buffer in written or target is not None:
                self.registers[op] = self.register(op, start)
            else:
                self.constants[op] = start
        self.outermost(fused)
        for read, _, target in fused.registers:
            if target is not None:
                self.store(read, target, is_shared=bool(fused.kernel.grid))

    def register(self, op: k.Expression, start: Term) -> Accumulator:
        """A register for what `op` reads, with a lane for each strip if strips differ in it."""
        assert isinstance(op, k.Read)
        vector = self.context.vector
        return Accumulator(
            start.splat(vector.lanes if vector and op.offset.stride(vector.axis) else 1)
        )

    def trips(self, loop: lk.Passes) -> Term | None:
        """The most passes of a loop, as an argument of the kernel."""
        if loop.trips is None:
            return None
        return self.builder.scalar(("trips", id(loop)), ir.SizeArgument(loop.trips), I64)

    def outermost(self, fused: lk.LoopKernel) -> None:
        """Emits the whole loop, or else this launch's chunk of its passes."""
        b, first, stop = self.builder, self.builder.literal(0, I64), self.trips(fused.loop)
        if fused.chunk is not None:
            chunk = b.scalar("chunk", ir.SizeArgument(fused.chunk), I64)
            first = b.scalar("launch", ir.ScalarArgument(fused.scalars), I64) * chunk
            stop = first + (chunk if stop is None else (stop - first).apply("min", chunk))
        self.passes(fused.loop, first, stop)

    def passes(self, loop: lk.Passes, first: Term, stop: Term | None) -> None:
        """Emits the passes from number `first` up to `stop`, which is higher."""
        b, count = self.builder, Accumulator(first)
        is_entered = nullcontext() if loop.flag is None else b.when(self.read(loop.flag))
        forwarded = {self.values[v].op: v for _, reads in loop.recurrences for v in reads}
        with is_entered:
            self.count(loop, first)
            for op, value_id in forwarded.items():
                self.registers[op] = self.register(op, self.context.evaluate(value_id))
            with b.repeat() as again:
                self.count(loop, made := count.get())
                self.prefetch(loop)
                self.block(loop.body)
                for stored, reads in loop.recurrences:
                    moved = [self.context.terms[stored], *map(self.read, reads[:-1])]
                    for value_id, term in zip(reads, moved, strict=True):
                        self.registers[self.values[value_id].op].set(term)
                count.set(made + 1)
                tests = [] if stop is None else [made + 1 < stop]
                tests += [] if loop.flag is None else [self.read(loop.flag)]
                again(reduce(operator.and_, tests))
        for op in forwarded:
            del self.registers[op]

    def prefetch(self, loop: lk.Passes) -> None:
        """Asks for data that later passes or strips will need, on a device where that pays."""

    def count(self, loop: lk.Passes, made: Term) -> None:
        """Sets the position on a loop's axis."""
        if loop.axis is not None:
            self.context.index[loop.axis] = made.convert(self.builder.index)

    def block(self, block: lk.Block) -> None:
        """Emits stages and the control flow among them."""
        b = self.builder
        for item in block:
            match item:
                case lk.Stage():
                    self.stage(item)
                case lk.Inlined():
                    self.inline(item)
                case lk.Exchange(one, other):
                    self.exchange(one, other)
                case lk.Passes():
                    first = b.literal(0, I64) if item.first is None else self.read(item.first)
                    self.passes(item, first, self.trips(item))
                case lk.Either(flag, sides):
                    holds = self.read(flag)
                    for condition, side in zip(
                        (holds, holds ^ b.literal(1, BOOL)), sides, strict=True
                    ):
                        with b.when(condition):
                            self.block(side)

    def read(self, value_id: int) -> Term:
        """Evaluates a value, from a register if it is in one."""
        op = self.values[value_id].op
        if op in self.registers:
            return self.registers[op].get()
        known = self.constants.get(op)
        return self.context.evaluate(value_id) if known is None else known

    def stage(self, stage: lk.Stage) -> None:
        """Emits what was one kernel."""
        context = self.context
        for value_id in stage.values:
            if isinstance(op := self.values[value_id].op, k.Scatter):
                context.scatter(value_id, op)
            else:
                context.terms[value_id] = self.read(value_id)
        for write in stage.writes:
            if register := self.registers.get(k.Read(write.buffer, write.offset)):
                register.set(context.terms[write.value])
            else:
                context.write([write])

    def inline(self, item: lk.Inlined) -> None:
        """Emits a whole kernel. Only a device whose limits allow long tasks is given one."""
        raise NotImplementedError

    def exchange(self, one: int, other: int) -> None:
        """Swaps the registers of two buffers."""
        for op, register in self.registers.items():
            if isinstance(op, k.Read) and op.buffer == one:
                partner = self.registers[k.Read(other, op.offset)]
                ours, theirs = register.get(), partner.get()
                register.set(theirs)
                partner.set(ours)

    def store(self, read: int, target: int, *, is_shared: bool) -> None:
        """Stores a register. If all strips have the same value, the first of them does."""
        context, op = self.context, self.values[read].op
        assert isinstance(op, k.Read)
        context.terms[read] = self.registers[op].get()
        if op.offset.terms or not is_shared:
            context.write([k.Write(target, op.offset, read)])
            return
        firsts = [context.index[axis] == 0 for axis in context.kernel.grid]
        with self.builder.when(reduce(operator.and_, firsts)):
            context.write([k.Write(target, op.offset, read)])
