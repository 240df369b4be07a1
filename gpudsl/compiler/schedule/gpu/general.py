"""The GPU's general emitter: turns any kernel's loop nest into loop IR for teams of threads."""

import math
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import reduce

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.nest import Loop, nest
from gpudsl.compiler.fusion.rereads import reread_bytes
from gpudsl.compiler.hardware import CodegenTarget, PastLimitError
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.gpu.choice import choose_teams
from gpudsl.compiler.schedule.gpu.combine import combine
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES, BlockContext
from gpudsl.compiler.schedule.gpu.costs import cache_share
from gpudsl.compiler.schedule.gpu.held_rows import holding_emitter
from gpudsl.compiler.schedule.gpu.stencils import stencil_emitter
from gpudsl.compiler.schedule.gpu.teams import table_length
from gpudsl.compiler.schedule.gpu.transposes import transposing_emitter
from gpudsl.compiler.schedule.masking import Masking
from gpudsl.compiler.schedule.reduction import RUN, Reduction, needs_runs


def emit_general(kernel: k.Kernel, target: CodegenTarget) -> ir.Routine:
    """The routine for `kernel`: in tiles, or with a row in registers, if it has such a form."""
    if tiled := transposing_emitter(kernel, target):
        return tiled.finish("general")
    if tiled := stencil_emitter(kernel, target):
        with suppress(PastLimitError):  # Tiles take more arguments than teams do.
            return tiled.finish("general")
    if held := holding_emitter(kernel, root := nest(kernel), target):
        return held.finish("general")
    emitter = _Emitter(kernel, root, target)
    reread = reread_bytes(kernel, cache_share(emitter.teams.size))
    return emitter.finish("general")._replace(reread_bytes=reread)


class _Emitter(BlockContext):
    """Emits the nest for the chosen teams. Every thread of a block must reach the same barriers.

    So a team that has run out of tasks, or of positions on an axis that is not distributed, repeats
    its last one and discards the result. The work counts only where all of `guards` hold.
    """

    def __init__(self, kernel: k.Kernel, root: Loop, target: CodegenTarget) -> None:
        super().__init__(kernel, target, target.threads)
        self.teams = teams = choose_teams(kernel, root, target)
        self.layout = str(teams)
        self.teams_per_block = self.threads // teams.size
        if teams.by_columns:
            self.member, self.team = self.divmod(self.thread, self.teams_per_block)
        elif self.teams_per_block > 1:
            self.team, self.member = self.divmod(self.thread, teams.size)
        else:
            self.team, self.member = self.thread.like(0), self.thread
        self.lockstep = teams.size > 1  # Whether all members run this code together.
        self.has_barriers = any(isinstance(x.op, k.Fold | k.Table) for x in kernel.values)
        self.guards: list[Term] = []
        self.masking = Masking(self, root)

        counts = {x: ceil_div(kernel.axes[x].extent, teams.blocks[x]) for x in kernel.grid}
        per_block = self.teams_per_block
        with (
            self.grid_stride_loop(math.prod(counts.values()), per_block) as (first, total),
            self.guarded(first + self.team, total, may_exceed=per_block > 1) as task,
        ):
            self.coordinates = self.unflatten(task, counts)
            self.body(root, [], None)

    @contextmanager
    def guarded(self, x: Term, stop: Term, *, may_exceed: bool = True) -> Iterator[Term]:
        """A bounds check of `x < stop`: a branch, or in lockstep a clamp and a guard."""
        if not may_exceed:
            yield x
        elif self.lockstep and self.has_barriers:
            self.guards.append(x < stop)
            yield x.apply("min", stop - 1)
            self.guards.pop()
        else:
            with self.builder.when(x < stop):
                yield x

    def loop(self, loop: Loop) -> None:
        axis, teams = loop.axis, self.teams
        assert axis is not None
        lanes, step = teams.lanes.get(axis, (1, 1))
        in_runs = needs_runs(self.kernel, loop, teams.loop_step(axis))
        width = self.vector.lanes if self.vector else lanes
        reductions = [Reduction(self, value_id, axis, width, in_runs) for value_id in loop.folds]
        was_lockstep, outer_guards = self.lockstep, len(self.guards)
        self.lockstep &= axis not in teams.distributed
        with self.thread_loop(axis, reductions if in_runs else []) as (first, stop):
            own_guards = self.guards[outer_guards:]
            with self.vectorised(axis, first, stop, lanes, step), self.unless_repeated(loop):
                self.body(loop, reductions, own_guards[0] if own_guards else None)
        self.lockstep = was_lockstep

        states = [reduction.state(step if lanes > 1 else None) for reduction in reductions]
        if reductions and axis in teams.distributed:
            partials = [(r.monoid, state) for r, state in zip(reductions, states, strict=True)]
            first_bit = self.teams_per_block.bit_length() - 1 if teams.by_columns else 0
            states = combine(self, partials, first_bit, teams.size.bit_length() - 1)
        for reduction, state in zip(reductions, states, strict=True):
            reduction.finish(state)

    @contextmanager
    def unless_repeated(self, loop: Loop) -> Iterator[None]:
        """Skips discarded work in place, which would read what another team is writing."""
        is_last = loop.axis in self.kernel.grid and not loop.inner()
        is_skipped = self.guards and is_last and self.kernel.is_in_place()
        with self.builder.when(reduce(operator.and_, self.guards)) if is_skipped else nullcontext():
            yield

    @contextmanager
    def thread_loop(self, axis: int, in_runs: list[Reduction]) -> Iterator[tuple[Term, Term]]:
        """The loop over this thread's positions of `axis`. Gives the position and the end."""
        b, teams, stop = self.builder, self.teams, self.extent(axis)
        (lanes, step), length = teams.lanes.get(axis, (1, 1)), teams.loop_step(axis)
        member = self.member if axis in teams.distributed else b.literal(0)
        member_start = member * (lanes if step == 1 else 1)
        if teams.blocks.get(axis) == length:
            start = self.coordinates[axis] * length
            may_exceed = axis in teams.distributed and teams.size > 1
            with self.guarded(start + member_start, stop, may_exceed=may_exceed) as first:
                yield first, stop
            return
        start, extent, _, _, _, limit = b.literal(0), *self.kernel.axes[axis]
        bound = b.size(("extent", axis), extent)
        if axis in teams.blocks:
            bound = b.size(("block", axis), teams.blocks[axis])
            start = self.coordinates[axis] * bound
            stop = (start + bound).apply("min", stop)
        may_differ = axis in teams.blocks or bool(limit)  # Between the teams of a block.
        is_padded = self.lockstep and self.teams_per_block > 1 and may_differ
        low, high = member_start, bound if is_padded else stop - start
        entered = self.lockstep and extent > 0
        with ExitStack() as loops:
            if in_runs:
                low = loops.enter_context(b.loop(low, high, RUN * length, entered=entered))
                high = (low + RUN * length).apply("min", high)
            with (
                b.loop(low, high, length, entered=entered) as offset,
                self.guarded(start + offset, stop, may_exceed=is_padded) as first,
            ):
                yield first, stop
            for reduction in in_runs:
                reduction.end_run()

    def body(self, loop: Loop, reductions: list[Reduction], guard: Term | None) -> None:
        filled, vectors = set(), self.vector_reads(loop)
        for item in loop.body:
            if isinstance(item, Loop):
                self.loop(item)
                if item.axis in filled:
                    self.team_barrier()
                continue
            op, operands, dtype = self.kernel.values[item]
            if isinstance(op, k.Table):
                filled.add(op.axes[0])
                self.team_barrier()  # Other threads may still be reading the table.
            elif isinstance(op, k.Lookup):
                access, lanes = self.table_access(operands[0], item)
                self.terms[item] = self.builder.load(access, dtype, lanes)
            elif isinstance(op, k.Scatter):
                self.finish_reads(loop)
                with self.in_one_member(self.guards):
                    self.scatter(item, op)
            elif item in self.masking.deferred:
                continue
            elif item not in vectors:
                self.masking.emit(item, self.value)
            elif item == min(vectors[item]):
                self.read_vector(vectors[item])
        for reduction in reductions:
            reduction.step(guard)
        if loop.fills is not None:
            with self.in_one_member([]):
                access, lanes = self.table_access(loop.fills, loop.fills)
                value = self.terms[self.kernel.values[loop.fills].operands[0]]
                self.builder.store(access, value.splat(lanes))
        if loop.writes:
            self.finish_reads(loop)
            with self.in_one_member(self.guards):
                self.write(loop.writes)

    def finish_reads(self, loop: Loop) -> None:
        """All threads work on a grid of one point, and one then overwrites what they have read."""
        if loop.axis is None and self.lockstep and self.has_barriers and self.kernel.is_in_place():
            self.builder.emit(ir.Barrier(covers_buffers=True))

    def value(self, value_id: int) -> None:
        self.terms[value_id] = self.evaluate(value_id)

    def vector_reads(self, loop: Loop) -> dict[int, list[int]]:
        """Groups of scalar reads, left by unrolling, that fill one aligned vector, by value id."""
        eager = (v for v in loop.values() if v not in self.masking.deferred)
        reads = {op: v for v in eager if isinstance(op := self.kernel.values[v].op, k.Read)}
        groups: dict[int, list[int]] = {}
        for first, value_id in reads.items():
            terms, constant = first.offset
            lanes = ACCESS_BYTES // self.kernel.values[value_id].dtype.itemsize
            has_lanes = self.vector is not None and first.offset.stride(self.vector.axis)
            if not (has_lanes or constant % lanes or any(stride % lanes for _, stride in terms)):
                rest = (k.Read(first.buffer, Affine(terms, constant + n)) for n in range(lanes))
                if len(group := [reads[read] for read in rest if read in reads]) == lanes:
                    groups |= dict.fromkeys(group, group)
        return groups

    def read_vector(self, group: list[int]) -> None:
        op, _, dtype = self.kernel.values[group[0]]
        assert isinstance(op, k.Read)
        access, _ = self.buffer_access(op.buffer, op.offset, dtype)
        vector = self.builder.load(access._replace(aligned=True), dtype, len(group))
        self.terms |= {value_id: vector.extract(lane, 1) for lane, value_id in enumerate(group)}

    def team_barrier(self) -> None:
        if self.teams.size > 1:
            self.barrier()

    def owns_work(self) -> Term | None:
        return self.elect(self.guards)

    def elect(self, conditions: list[Term]) -> Term | None:
        """Whether `conditions` hold, and in lockstep whether this is the team's first member."""
        conditions = [*conditions, self.member == 0] if self.lockstep else conditions
        return reduce(operator.and_, conditions) if conditions else None

    @contextmanager
    def in_one_member(self, conditions: list[Term]) -> Iterator[None]:
        elected = self.elect(conditions)
        with nullcontext() if elected is None else self.builder.when(elected):
            yield

    def table_access(self, table: int, value_id: int) -> tuple[ir.Access, int]:
        """The element of this team's `table` at the offset that the value `value_id` has."""
        (declared, _, dtype), op = self.kernel.values[table], self.kernel.values[value_id].op
        assert isinstance(declared, k.Table)
        assert isinstance(op, k.Table | k.Lookup)
        length, constant = table_length(declared.size), op.offset.constant
        memory, base = self.shared(table, dtype, self.teams_per_block * length), self.team * length
        if constant:
            base += self.builder.size(("lookup", value_id), constant)
        return self.based_access(memory, op.offset, base, constant)
