"""Row kernels on a CPU. Each vector lane has a row, so the routine needs no shuffles.

A task takes a block of as many rows as there are lanes, and keeps element `j` of all of them as
vector `j` of its scratch. Where memory is contiguous along a row, the prologue and the epilogue
have their vectors along it, and squares are transposed on the way in and out.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CACHE_LINE
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.context import Vector
from gpudsl.compiler.schedule.cpu import traffic
from gpudsl.compiler.schedule.cpu.context import LEAST_TASK_COST, CpuTarget, TaskContext, transposed
from gpudsl.compiler.schedule.rows import Phase, RowKernel, lookup_offset, needed_for

_TASKS_PER_THREAD = 16
_MOST_TASK_COST = 1 << 27  # In vector instructions. A cancelled plan stops between tasks.
_PREFETCH_ROWS = 16  # How far ahead a loop down strided memory prefetches.


class RowEmitter(TaskContext):
    """Emits a kernel when it is made. `cost` is that of the routine, in vector instructions."""

    def __init__(self, kernel: k.Kernel, rows: RowKernel, target: CpuTarget, cost: int) -> None:
        super().__init__(kernel, target)
        self.rows, self.has_dead_code, b = rows, True, self.builder
        self.width = target.processor.vector_bytes // rows.dtype.itemsize
        self.across = max(rows.batch, key=self._merit, default=None)
        self.lanes = 1 if self.across is None else self.width
        extents = {axis: kernel.axes[axis].extent for axis in rows.batch}
        self.count = 1 if self.across is None else extents[self.across]
        blocks = {x: ceil_div(n, self.lanes) if x == self.across else n for x, n in extents.items()}
        total, threads = math.prod(blocks.values()), self.processor.threads
        tasks = min(total * cost // LEAST_TASK_COST, _TASKS_PER_THREAD * threads)
        share = ceil_div(total, max(1, tasks, total * cost // _MOST_TASK_COST))
        self.tasks = ceil_div(total, share)
        self.prefetches = sum(kernel.working_sets().values()) > self.processor.tile_bytes
        start = b.let("task", (), b.index, 1) * b.size("share", share)
        stop = (start + b.size("share", share)).apply("min", b.size("blocks", total))
        with b.loop(start, stop) as block:
            for axis in reversed(rows.batch):
                size = b.size(("blocks", axis), blocks[axis])
                self.index[axis], block = block % size, block / size
            if self.across is not None:  # The last block overlaps the one before.
                last = b.size("last block", max(self.count - self.lanes, 0))
                self.first = (self.index[self.across] * self.lanes).apply("min", last)
            for phase in rows.prologues:
                self._prologue(phase)
            self.routine()
            self._epilogue(rows.epilogue)

    @abstractmethod
    def operand_places(self, phase: Phase) -> Sequence[tuple[ir.Scratch, Term]]:
        """The vector of scratch that each root of a prologue goes to, at the current index."""

    @abstractmethod
    def routine(self) -> None:
        """Computes the result from the operands."""

    @abstractmethod
    def result(self) -> ir.Scratch:
        """Where the routine leaves that."""

    def vectors(self, key: object, count: int, itemsize: int | None = None) -> ir.Scratch:
        """Scratch for so many vectors."""
        return self.scratch(key, count * self.lanes * (itemsize or self.rows.dtype.itemsize))

    def at(self, memory: ir.Scratch, vector: Term, lane: Term | int = 0) -> ir.Access:
        """A vector of scratch, from `lane` on."""
        return self.builder.access(memory, vector * self.lanes + lane)

    def _merit(self, axis: int) -> tuple[bool, int, int]:
        """How well an axis of the batch suits the lanes."""
        extent, phases = self.kernel.axes[axis].extent, (*self.rows.prologues, self.rows.epilogue)
        return extent >= self.width, sum(x.contiguity(axis) > 0 for x in phases), extent

    def _axis_along(self, phase: Phase) -> int | None:
        """The axis within a row that the vectors of a phase should lie along, if any."""
        axes = [x for x in phase.axes if self.kernel.axes[x].extent >= self.lanes > 1]
        best = max(reversed(axes), key=phase.contiguity, default=None)
        if best is None or self.across is None or self.count < self.lanes:
            return best
        return best if phase.contiguity(best) > phase.contiguity(self.across) else None

    @contextmanager
    def _loops(self, axes: Sequence[int], along: int | None) -> Iterator[Term]:
        """Loops over `axes`, and last over vectors of `along`, whose first position it gives."""
        b = self.builder
        with ExitStack() as loops:
            for axis in (x for x in axes if x != along):
                self.index[axis] = loops.enter_context(b.loop(0, self.extent(axis)))
            if along is None:
                yield b.literal(0)
            else:
                first = loops.enter_context(b.loop(0, self.extent(along), self.lanes))
                yield first.apply("min", self.extent(along) - self.lanes)

    @contextmanager
    def _each_row(self, *, all_lanes: bool) -> Iterator[Term]:
        """Loops over the rows of the block. With `all_lanes`, the last fills the spare ones."""
        b = self.builder
        if self.across is None:
            yield b.literal(0)
            return
        count = b.size("rows", min(self.count, self.lanes))
        with b.loop(0, self.lanes if all_lanes else count) as lane:
            self.index[self.across] = self.first + lane.apply("min", count - 1)
            yield lane

    def _across_rows(self, body: Callable[[], object]) -> None:
        assert self.across is not None
        self.index[self.across] = self.first
        self._vectorised(body, Vector(self.across, self.lanes, None))

    def _evaluate(self, value_ids: Sequence[int], lane: Term | None = None) -> None:
        """Computes values. A lookup takes every row, or only `lane`."""
        for value_id in value_ids:
            if value_id in self.rows.lookups:
                offset = lookup_offset(self, self.rows, value_id)
                access = self.at(self.result(), offset, 0 if lane is None else lane)
                lanes = self.lanes if lane is None else 1
                self.terms[value_id] = self.builder.load(access, self.rows.dtype, lanes)
            else:
                self.terms[value_id] = self.evaluate(value_id)

    def _prefetch(self, phase: Phase, along: int | None) -> None:
        """Prefetches for the next block or, in a loop down strided memory, for a later element."""
        if not self.prefetches or self.vector is None or self.across is None:
            return
        b, kernel, seen = self.builder, self.kernel, set()
        values = (kernel.values[x] for x in needed_for(kernel, phase.roots))
        accesses = [(op.buffer, op.offset, x) for op, _, x in values if isinstance(op, k.Read)]
        if phase is self.rows.epilogue and not self.non_temporal:
            accesses += [(x, offset, kernel.values[n].dtype) for x, offset, n in kernel.writes]
        axis, steps = self.across, self.lanes
        if along is None and phase.axes:
            axis, steps = phase.axes[-1], _PREFETCH_ROWS
        for buffer, offset, dtype in accesses:
            key, step = self.access_group(buffer, offset)[0], offset.stride(self.vector.axis)
            if key in seen or step not in (1, 2) or not offset.stride(self.across):
                continue
            seen.add(key)
            access, _ = self.buffer_access(buffer, offset, dtype)
            first = b.wrap(access.offset) + self.stride(axis, offset.stride(axis)) * steps
            for lane in range(0, step * self.lanes, CACHE_LINE // dtype.itemsize):
                b.emit(ir.Prefetch(b.access(access.memory, first + lane), dtype))

    def _transpose(self, square: ir.Scratch, value_id: int) -> list[Term]:
        b, dtype = self.builder, self.kernel.values[value_id].dtype
        lines = (self.at(square, b.literal(n)) for n in range(self.lanes))
        return transposed([b.load(line, dtype, self.lanes) for line in lines])

    def _squares(self, value_ids: Sequence[int]) -> dict[int, ir.Scratch]:
        sizes = {x: self.kernel.values[x].dtype.itemsize for x in value_ids}
        return {x: self.vectors(("square", x), self.lanes, size) for x, size in sizes.items()}

    def _prologue(self, phase: Phase) -> None:
        b, along = self.builder, self._axis_along(phase)
        values = needed_for(self.kernel, phase.roots)

        def compute() -> None:
            self._evaluate(values)
            self._prefetch(phase, along)

        def store(lanes: int, lane: Term | int = 0) -> None:
            for root, place in zip(phase.roots, self.operand_places(phase), strict=True):
                b.store(self.at(*place, lane), self.terms[root].splat(lanes))

        with self._loops(phase.axes, along) as first:
            if along is None and self.count >= self.lanes > 1:
                self._across_rows(compute)
                store(self.lanes)
                return
            if along is None:
                with self._each_row(all_lanes=True) as lane:
                    compute()
                    store(1, lane)
                return
            squares, self.index[along] = self._squares(phase.roots), first
            with self._each_row(all_lanes=True) as lane:
                self._vectorised(compute, Vector(along, self.lanes, None))
                for root, square in squares.items():
                    b.store(self.at(square, lane), self.terms[root].splat(self.lanes))
            for number, root in enumerate(phase.roots):
                for column, vector in enumerate(self._transpose(squares[root], root)):
                    self.index[along] = first + column
                    b.store(self.at(*self.operand_places(phase)[number]), vector)

    def _before_transposing(self, values: Sequence[int]) -> list[int]:
        """The values to transpose: the last that depend on the result, but on no row in memory."""
        kernel, derived, late = self.kernel, set(self.rows.lookups), set[int]()
        for value_id in values:
            op, operands, _ = kernel.values[value_id]
            is_memory = isinstance(op, k.Read) and op.offset.stride(self.across)
            if is_memory or isinstance(op, k.Gather | k.Run | k.Digits) or late & set(operands):
                late.add(value_id)
            elif derived & set(operands):
                derived.add(value_id)
        used = {x for value_id in late for x in kernel.values[value_id].operands}
        return sorted(derived & {*used, *self.rows.epilogue.roots})

    def _epilogue(self, phase: Phase) -> None:
        b, along = self.builder, self._axis_along(phase)
        values = needed_for(self.kernel, phase.roots)
        self.non_temporal = self._is_non_temporal(along)

        def finish(value_ids: Sequence[int], lane: Term | None = None) -> None:
            self._evaluate(value_ids, lane)
            self._prefetch(phase, along)
            self.write(self.kernel.writes)

        with self._loops(phase.axes, along) as first:
            if along is None and self.count >= self.lanes > 1:
                self._across_rows(lambda: finish(values))
                return
            if along is None:
                with self._each_row(all_lanes=False) as lane:
                    finish(values, lane)
                return
            squares = self._squares(self._before_transposing(values))
            with b.loop(0, self.lanes) as column:
                self.index[along] = first + column
                self._across_rows(lambda: self._evaluate(needed_for(self.kernel, squares)))
                for value_id, square in squares.items():
                    b.store(self.at(square, column), self.terms[value_id].splat(self.lanes))
            for value_id, square in squares.items():
                for n, vector in enumerate(self._transpose(square, value_id)):
                    b.store(self.at(square, b.literal(n)), vector)
            self.index[along] = first
            with self._each_row(all_lanes=False) as lane:
                for value_id, square in squares.items():
                    dtype = self.kernel.values[value_id].dtype
                    self.terms[value_id] = b.load(self.at(square, lane), dtype, self.lanes)
                rest = needed_for(self.kernel, phase.roots, squares)
                self._vectorised(lambda: finish(rest), Vector(along, self.lanes, None))

    def _is_non_temporal(self, along: int | None) -> bool:
        """Whether the result is large, and each store of the epilogue fills whole cache lines."""
        kernel, axis = self.kernel, self.across if along is None else along
        if axis is None or kernel.axes[axis].extent % self.lanes:
            return False
        for write, partner in self.paired(kernel.writes, axis):
            line = CACHE_LINE // kernel.values[write.value].dtype.itemsize
            others = [write.offset.constant, *(n for x, n in write.offset.terms if x != axis)]
            step = 1 if partner is None else 2
            if write.offset.stride(axis) != step or any(
                n % line for n in (*others, step * self.lanes)
            ):
                return False
        return self.processor.non_temporal_stores and traffic.is_uncached(kernel, self.processor)
