"""The general emitter: turns any kernel's nest into loop IR, with the teams chosen."""

import math
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import reduce

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.nest import Loop, nest
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.gpu.choice import choose_teams
from gpudsl.compiler.schedule.gpu.combine import combine
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES, BlockContext, CodegenTarget
from gpudsl.compiler.schedule.gpu.teams import table_length
from gpudsl.compiler.schedule.gpu.transposes import emit_transposed
from gpudsl.compiler.schedule.reduction import RUN, Reduction, needs_runs


def emit_general(kernel: k.Kernel, target: CodegenTarget) -> ir.Routine:
    """The routine for `kernel`."""
    return emit_transposed(kernel, target) or _Emitter(kernel, nest(kernel), target).finish(
        "general"
    )


class _Emitter(BlockContext):
    """Every team of a block must meet the same barriers.

    So a team that has run out of tasks, or of positions on an axis that is not spread, does its
    last one again and keeps the result to itself. `counts` holds the conditions for that.
    """

    def __init__(self, kernel: k.Kernel, top: Loop, target: CodegenTarget) -> None:
        super().__init__(kernel, target, target.threads)
        self.teams = teams = choose_teams(kernel, top, target)
        self.layout = str(teams)
        self.together = self.threads // teams.size
        if teams.apart:
            self.member, self.slot = self.split(self.thread, self.together)
        elif self.together > 1:
            self.slot, self.member = self.split(self.thread, teams.size)
        else:
            self.slot, self.member = self.thread.like(0), self.thread
        self.in_step = teams.size > 1  # Whether all members are at the same point of the nest.
        self.counts: list[Term] = []

        counts = {x: -(-kernel.axes[x].extent // teams.blocks[x]) for x in kernel.grid}
        with (
            self.tasks(math.prod(counts.values()), self.together) as (first, total),
            self.below(first + self.slot, total, may_pass=self.together > 1) as task,
        ):
            self.numbers = self.locate(task, counts)
            self.body(top, [], None)

    @contextmanager
    def below(self, x: Term, stop: Term, *, may_pass: bool = True) -> Iterator[Term]:
        """Runs code for `x` if it is below `stop`."""
        if not may_pass:
            yield x
        elif self.in_step:
            self.counts.append(x < stop)
            yield x.apply("min", stop - 1)
            self.counts.pop()
        else:
            with self.builder.when(x < stop):
                yield x

    def loop(self, loop: Loop) -> None:
        axis, teams = loop.axis, self.teams
        assert axis is not None
        lanes, step = teams.lanes.get(axis, (1, 1))
        in_runs = needs_runs(self.kernel, loop, teams.pass_length(axis))
        width = self.vector.lanes if self.vector else lanes
        reductions = [Reduction(self, at, axis, width, in_runs) for at in loop.folds]
        was_in_step, outer_counts = self.in_step, len(self.counts)
        self.in_step &= axis not in teams.spread
        with self.passes(axis, reductions if in_runs else []) as (first, stop):
            own = self.counts[outer_counts:]
            with self.lanes(axis, first, stop, lanes, step):
                self.body(loop, reductions, own[0] if own else None)
        self.in_step = was_in_step

        states = [each.state(step if lanes > 1 else None) for each in reductions]
        if reductions and axis in teams.spread:
            parts = [(each.monoid, x) for each, x in zip(reductions, states, strict=True)]
            first_bit = self.together.bit_length() - 1 if teams.apart else 0
            states = combine(self, parts, first_bit, teams.size.bit_length() - 1)
        for reduction, state in zip(reductions, states, strict=True):
            reduction.finish(state)

    @contextmanager
    def passes(self, axis: int, in_runs: list[Reduction]) -> Iterator[tuple[Term, Term]]:
        """The loop over this thread's positions of `axis`. Gives the position and the end."""
        b, teams, stop = self.builder, self.teams, self.extent(axis)
        (lanes, step), length = teams.lanes.get(axis, (1, 1)), teams.pass_length(axis)
        own = self.member * (lanes if step == 1 else 1) if axis in teams.spread else b.literal(0)
        if teams.blocks.get(axis) == length:
            start = self.numbers[axis] * length
            may_pass = axis in teams.spread and teams.size > 1
            with self.below(start + own, stop, may_pass=may_pass) as first:
                yield first, stop
            return
        start, extent, _, _, _, limit = b.literal(0), *self.kernel.axes[axis]
        most = b.size(("extent", axis), extent)
        if axis in teams.blocks:
            most = b.size(("block", axis), teams.blocks[axis])
            start = self.numbers[axis] * most
            stop = (start + most).apply("min", stop)
        is_padded = self.in_step and self.together > 1 and (axis in teams.blocks or bool(limit))
        low, high = own, most if is_padded else stop - start
        entered = self.in_step and extent > 0
        with ExitStack() as loops:
            if in_runs:
                low = loops.enter_context(b.loop(low, high, RUN * length, entered=entered))
                high = (low + RUN * length).apply("min", high)
            with (
                b.loop(low, high, length, entered=entered) as at,
                self.below(start + at, stop, may_pass=is_padded) as first,
            ):
                yield first, stop
            for reduction in in_runs:
                reduction.end_run()

    def body(self, loop: Loop, reductions: list[Reduction], counts: Term | None) -> None:
        filled, vectors = set(), self.neighbours(loop)
        for item in loop.body:
            if isinstance(item, Loop):
                self.loop(item)
                if item.axis in filled:
                    self.meet()
                continue
            op, operands, dtype = self.kernel.values[item]
            if isinstance(op, k.Table):
                filled.add(op.axes[0])
                self.meet()  # For those who still read its last contents.
            elif isinstance(op, k.Lookup):
                access, lanes = self.entry(operands[0], item)
                self.terms[item] = self.builder.load(access, dtype, lanes)
            elif isinstance(op, k.Scatter):
                with self.once(self.counts):
                    self.update(item, op)
            elif item not in vectors:
                self.terms[item] = self.evaluate(item)
            elif item == min(vectors[item]):
                self.read_together(vectors[item])
        for reduction in reductions:
            reduction.step(counts)
        if loop.fills is not None:
            with self.once([]):
                access, lanes = self.entry(loop.fills, loop.fills)
                value = self.terms[self.kernel.values[loop.fills].operands[0]]
                self.builder.emit(ir.Store(access, value.spread(lanes).operand))
        if loop.writes:
            with self.once(self.counts):
                self.write(loop.writes)

    def neighbours(self, loop: Loop) -> dict[int, list[int]]:
        """For each read that an unrolled axis has left beside others, all that fill its vector."""
        reads = {
            x.op: at for at in loop.values() if isinstance((x := self.kernel.values[at]).op, k.Read)
        }
        found: dict[int, list[int]] = {}
        for op, at in reads.items():
            assert isinstance(op, k.Read)
            terms, constant = op.offset
            lanes = ACCESS_BYTES // self.kernel.values[at].dtype.itemsize
            has_lanes = self.vector is not None and op.offset.stride(self.vector.axis)
            if not (has_lanes or constant % lanes or any(stride % lanes for _, stride in terms)):
                rest = (k.Read(op.buffer, Affine(terms, constant + lane)) for lane in range(lanes))
                if len(group := [reads[each] for each in rest if each in reads]) == lanes:
                    found |= dict.fromkeys(group, group)
        return found

    def read_together(self, group: list[int]) -> None:
        op, _, dtype = self.kernel.values[group[0]]
        assert isinstance(op, k.Read)
        access, _ = self.element(op.buffer, op.offset, dtype)
        vector = self.builder.load(access._replace(aligned=True), dtype, len(group))
        self.terms |= {at: vector.part(lane, 1) for lane, at in enumerate(group)}

    def meet(self) -> None:
        if self.teams.size > 1:
            self.barrier()

    def counted(self) -> Term | None:
        return self.one_if(self.counts)

    def one_if(self, conditions: list[Term]) -> Term | None:
        """True where `conditions` hold, and in one member if all have the same values."""
        conditions = [*conditions, self.member == 0] if self.in_step else conditions
        return reduce(operator.and_, conditions) if conditions else None

    @contextmanager
    def once(self, conditions: list[Term]) -> Iterator[None]:
        every = self.one_if(conditions)
        with nullcontext() if every is None else self.builder.when(every):
            yield

    def entry(self, table: int, at: int) -> tuple[ir.Access, int]:
        """The element of this team's `table` at the offset of value `at`."""
        (whole, _, dtype), op = self.kernel.values[table], self.kernel.values[at].op
        assert isinstance(whole, k.Table)
        assert isinstance(op, k.Table | k.Lookup)
        length, constant = table_length(whole.size), op.offset.constant
        memory, base = self.shared(table, dtype, self.together * length), self.slot * length
        if constant:
            base += self.builder.size(("lookup", at), constant)
        return self.shifted(memory, op.offset, base, constant)
