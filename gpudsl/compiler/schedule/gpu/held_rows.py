"""Holds a row in a block's registers, so that a kernel with several passes over it loads it once.

    for i: m <- max(x[i])                  r0, r1 = x[t], x[t + threads]
    for i: y[i] = x[i] - m       ->        m = max over the block of r0, r1
                                           y[t], y[t + threads] = r0 - m, r1 - m

Every pass is unrolled and gives a thread the same positions, so value numbering across the passes
keeps whatever a later one needs again: the row itself, or what was computed from it.
"""

import itertools
import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from gpudsl.base.integers import ceil_div, next_power_of_two
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.hardware import TINY, CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.lower.long_rows import FEWEST_WORDS, HELD_WORDS, USUAL_WORDS, largest_block
from gpudsl.compiler.schedule.context import Vector
from gpudsl.compiler.schedule.gpu.combine import combine
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES, BlockContext, is_aligned
from gpudsl.compiler.schedule.gpu.costs import WAVE
from gpudsl.compiler.schedule.reduction import Reduction

_MOST_LANES = 8  # Each has an accumulator of its own for every reduction.
_MOST_UNROLLED_COST = 6000  # In additions. A unit's instruction cache holds about twice as many.


class _Row(NamedTuple):
    """How a block holds a row.

    Attributes:
        loops: The nest from its root down to the loop whose body has the passes.
        numbers: For each value of a pass, the first value of any pass that equals it.
        step: How far apart a thread's `lanes` positions are.
    """

    loops: list[Loop]
    numbers: dict[int, int]
    threads: int
    lanes: int
    step: int


def holding_emitter(kernel: k.Kernel, root: Loop, target: CodegenTarget) -> BlockContext | None:
    """The kernel emitted with a row in registers, or None if it rereads none that fits them."""
    loops = [root]
    while len(inner := loops[-1].inner()) == 1 and inner[0].axis in kernel.grid:
        loops += inner
    passes = {_axis(loop): loop for loop in loops[-1].inner()}
    if len(passes) < 2 or any(loop.inner() for loop in passes.values()) or not _is_plain(kernel):
        return None
    length = max(kernel.axes[axis].extent for axis in passes)
    if length < FEWEST_WORDS * target.threads:
        return None
    if (numbers := _number_values(kernel, passes)) is None:
        return None
    words = length * _live_words(kernel, passes, numbers)
    fewest = target.threads if target.exact_threads else WAVE
    threads = min(max(fewest, next_power_of_two(ceil_div(words, USUAL_WORDS))), target.threads)
    threads = max(threads, next_power_of_two(ceil_div(words, HELD_WORDS)))
    cost = sum(kernel.values[value_id].cost for value_id in {*numbers.values()})
    if (
        not words
        or threads > largest_block(target)
        or cost * length > _MOST_UNROLLED_COST * threads
    ):
        return None
    layout = _lanes(kernel, passes, threads)
    return layout and _HeldRows(kernel, target, _Row(loops, numbers, threads, *layout))


def _axis(loop: Loop) -> int:
    assert loop.axis is not None
    return loop.axis


def _is_plain(kernel: k.Kernel) -> bool:
    """Whether any thread may take any position, and each loop has one length."""
    return (
        not any(isinstance(op, k.Scatter | k.Scan) for op, _, _ in kernel.values)
        and all(program.is_plain for program in kernel.programs(range(len(kernel.values))))
        and all(x.limit in (None, Affine((), x.extent)) for x in kernel.axes)
        and not kernel.ordered_axes()
    )


def _number_values(kernel: k.Kernel, passes: dict[int, Loop]) -> dict[int, int] | None:
    """`_Row.numbers`, or None if a table is read at another position than it was filled at."""
    numbers: dict[int, int] = {}
    firsts: dict[Hashable, int] = {}
    for axis, loop in passes.items():
        extent = kernel.axes[axis].extent
        for value_id in loop.values():
            op, operands, dtype = kernel.values[value_id]
            if isinstance(op, k.Lookup):
                table, (filled,), _ = kernel.values[operands[0]]
                assert isinstance(table, k.Table)
                if (op.offset, table.size) != (Affine.of(axis), extent) or filled not in numbers:
                    return None
                numbers[value_id] = numbers[filled]
                continue
            stride = op.offset.stride(axis) if isinstance(op, k.ADDRESSED) else 0
            op = (
                replace(op, offset=op.offset.fixed({axis: 0}))
                if isinstance(op, k.ADDRESSED)
                else op
            )
            key = op, stride, extent, dtype, *(numbers.get(x, x) for x in operands)
            numbers[value_id] = firsts.setdefault(key, value_id)
    lookups = (n for n, value in enumerate(kernel.values) if isinstance(value.op, k.Lookup))
    return numbers if all(value_id in numbers for value_id in lookups) else None


def _live_words(kernel: k.Kernel, passes: dict[int, Loop], numbers: dict[int, int]) -> int:
    """The most registers that one position of the row takes between two passes."""
    made: dict[int, int] = {}
    last_used: dict[int, int] = {}
    for turn, loop in enumerate(passes.values()):
        new = [value_id for value_id in loop.values() if numbers[value_id] == value_id]
        made |= dict.fromkeys(new, turn)
        used = [x for value_id in (*new, *loop.folds) for x in kernel.values[value_id].operands]
        used += (write.value for write in loop.writes)
        last_used |= {numbers[x]: turn for x in used if x in numbers}
    words = [0] * len(passes)
    for value_id, last in last_used.items():
        for turn in range(made[value_id], last):
            words[turn] += ceil_div(kernel.values[value_id].dtype.itemsize, 4)
    return max(words)


def _lanes(kernel: k.Kernel, passes: dict[int, Loop], threads: int) -> tuple[int, int] | None:
    """A thread's lanes and their step, or None if no read runs along the row in memory."""
    reads = [(op.offset, x) for op, _, x in kernel.values if isinstance(op, k.Read | k.Gather)]
    if not any(0 < abs(offset.stride(axis)) <= TINY for offset, _ in reads for axis in passes):
        return None
    writes = ((write.offset, kernel.values[write.value].dtype) for write in kernel.writes)
    moving = [
        (offset, axis, dtype.itemsize)
        for (offset, dtype), axis in itertools.product([*reads, *writes], passes)
        if offset.stride(axis)
    ]
    lanes = min(_MOST_LANES, ACCESS_BYTES // max(itemsize for _, _, itemsize in moving))
    is_vector = all(is_aligned(offset, axis, lanes) for offset, axis, _ in moving)
    return lanes, 1 if is_vector else threads


class _HeldRows(BlockContext):
    """A block takes one row at a time.

    `held` has each value so far, with its results if it is a program, by number and iteration.
    """

    def __init__(self, kernel: k.Kernel, target: CodegenTarget, row: _Row) -> None:
        super().__init__(kernel, target, row.threads)
        self.row, self.held = row, dict[tuple[int, int], tuple[Term, list[Term]]]()
        spacing = "adjacent" if row.step == 1 else "interleaved"
        self.layout = f"teams of {row.threads}, {row.lanes} {spacing} lanes, the row in registers"
        counts = {_axis(loop): kernel.axes[_axis(loop)].extent for loop in row.loops[1:]}
        with self.block_each(math.prod(counts.values())) as (task, _):
            self.index |= self.unflatten(task, counts)
            *outer, scope = row.loops
            for item in (*(x for loop in outer for x in loop.values()), *scope.body):
                if isinstance(item, Loop):
                    self.unrolled_pass(item)
                elif not isinstance(kernel.values[item].op, k.Table):
                    self.terms[item] = self.evaluate(item)
            if scope.writes:
                self.finish_reads()
                with self.builder.when(self.thread == 0):
                    self.write(scope.writes)

    def finish_reads(self) -> None:
        """In place, waits until no other thread has yet to read what all of them need."""
        if self.kernel.is_in_place():
            self.builder.emit(ir.Barrier(covers_buffers=True))

    def unrolled_pass(self, loop: Loop) -> None:
        axis, (_, numbers, threads, lanes, step) = _axis(loop), self.row
        reductions = [Reduction(self, x, axis, lanes, in_runs=False) for x in loop.folds]
        if loop.writes:
            self.finish_reads()
        for iteration in range(ceil_div(self.kernel.axes[axis].extent, threads * lanes)):
            with self.iteration(axis, iteration):
                for value_id in loop.values():
                    if (key := (numbers[value_id], iteration)) not in self.held:
                        self.held[key] = self.evaluate(value_id), self.results.get(value_id, [])
                    self.terms[value_id], self.results[value_id] = self.held[key]
                for reduction in reductions:
                    reduction.step()
                self.write(loop.writes)
        partials = [(reduction.monoid, reduction.state(step)) for reduction in reductions]
        states = combine(self, partials, 0, threads.bit_length() - 1) if partials else []
        for reduction, state in zip(reductions, states, strict=True):
            reduction.finish(state)

    @contextmanager
    def iteration(self, axis: int, number: int) -> Iterator[None]:
        """Sets `axis` to this thread's positions. In the last iteration it may have none."""
        _, _, threads, lanes, step = self.row
        first = self.thread * (lanes if step == 1 else 1) + number * threads * lanes
        count, extent = None, self.kernel.axes[axis].extent
        if (number + 1) * threads * lanes > extent:
            left = self.builder.size(("row", extent), extent).apply("max", first) - first
            count = self.divmod(left + (step - 1), step)[0].apply("min", lanes)
        self.index[axis], self.vector = first, Vector(axis, lanes, count, step)
        yield
        self.vector = None
