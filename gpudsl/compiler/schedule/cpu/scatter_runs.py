"""Keeps a scatter's running total in a register, for as long as its updates hit the same row.

Through memory, each update of a sum over sorted segments waits for the store of the one before.
The register costs a branch at each new row, so a sample of the positions decides which loop runs.
Both apply the same operations in the same order.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpudsl.base.dtypes import F32, F64, I64, U64
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.loops import ir, monoids
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.cpu.context import TaskContext

_LEAST_UPDATES = 1 << 14  # In one loop. Fewer do not repay the sample, or the second copy of it.
_SAMPLES = 64  # Pairs of consecutive updates, spread evenly over the loop.
_LEAST_REPEATS = 52  # Of those. A mispredicted branch costs what three or four repeats save.


class ScatterRuns:
    """The scatters of an innermost scalar loop. Several are the columns of one row."""

    def __init__(self, context: TaskContext, loop: Loop) -> None:
        self._context, self._loop, values = context, loop, context.kernel.values
        self._scatters = {x: op for x in loop.values() if isinstance(op := values[x].op, k.Scatter)}
        self._positions = {values[x].operands[0] for x in self._scatters}
        self._totals: dict[int, Accumulator] = {}

    def may_pay(self) -> bool:
        """Whether the loop is long, and only combines floats into rows that nothing else reads."""
        kernel, loop = self._context.kernel, self._loop
        if len(self._positions) != 1 or loop.axis is None or loop.inner():
            return False
        read = {op.buffer for op, _, _ in kernel.values if isinstance(op, k.Read | k.Gather)}
        for value_id, op in self._scatters.items():
            _, (_, update, _), dtype = kernel.values[value_id]
            if op.combine == "set" or op.offset.stride(loop.axis) or op.buffer in read:
                return False
            if dtype not in (F32, F64) or kernel.values[update].dtype != dtype:
                return False
        is_plain = not any(isinstance(x.op, k.Run | k.Table) for x in kernel.values)
        is_serial = loop.axis in kernel.serial_axes(k.Scatter)
        return is_plain and is_serial and kernel.axes[loop.axis].extent >= _LEAST_UPDATES

    def emit(self, start: Term, stop: Term, emit_loop: Callable[[], None]) -> None:
        """Emits the loop in both forms. Within `emit_loop`, `update` is offered each scatter."""
        context, b = self._context, self._context.builder
        has_runs = self._repeats(start, stop) >= _LEAST_REPEATS
        with b.when(has_runs):
            self._row = Accumulator(b.literal(-1, I64))
            dtypes = {x: context.kernel.values[x].dtype for x in self._scatters}
            self._totals = {x: Accumulator(context.zero(dtype)) for x, dtype in dtypes.items()}
            emit_loop()
            self._store(self._row.get())
            self._totals = {}
        with b.when(has_runs ^ 1):
            emit_loop()

    def update(self, value_id: int) -> bool:
        """Applies a scatter's update in its register. Gives False if it has none."""
        if value_id not in self._totals:
            return False
        context, b = self._context, self._context.builder
        position, value, _ = (context.terms[x] for x in context.kernel.values[value_id].operands)
        if value_id == min(self._scatters):
            with b.when(position != self._row.get()):
                self._store(self._row.get())
                self._row.set(position)
                with self._accesses(b.pin(position)) as accesses:
                    for total, access in accesses:
                        total.set(b.load(access, value.dtype, 1))
        total, combine = self._totals[value_id], self._scatters[value_id].combine
        assert combine != "set"
        total.set(*monoids.merge(combine, (total.get(),), (value,)))
        return True

    def _store(self, row: Term) -> None:
        with self._accesses(row) as accesses:
            for total, access in accesses:
                self._context.builder.store(access, total.get())

    @contextmanager
    def _accesses(self, row: Term) -> Iterator[list[tuple[Accumulator, ir.Access]]]:
        """Where each total belongs, in a block that runs only if `row` is in range."""
        context, b, (first, op) = self._context, self._context.builder, min(self._scatters.items())
        with b.when(row.bitcast(U64) < b.size(("rows", first), op.length).convert(U64)):
            yield [
                (self._totals[x], context.indirect_access(x, scatter, row)[0])
                for x, scatter in self._scatters.items()
            ]

    def _repeats(self, start: Term, stop: Term) -> Term:
        """How many of the sampled updates have the position of the one before."""
        context, b, axis = self._context, self._context.builder, self._loop.axis
        assert axis is not None
        (position,), within = self._positions, set(self._loop.values())
        needed = [x for x in backward_slice(context.kernel, [position]) if x in within]
        repeats, gap = Accumulator(b.literal(0)), (stop - start) / _SAMPLES
        with b.when(gap > 1), b.loop(0, _SAMPLES) as sample:
            pair = []
            for step in range(2):
                context.index[axis] = start + sample * gap + step
                for value_id in needed:
                    context.terms[value_id] = context.evaluate(value_id)
                pair.append(context.terms[position])
            repeats.set(repeats.get() + (pair[0] == pair[1]).convert(I64))
        return repeats.get()
