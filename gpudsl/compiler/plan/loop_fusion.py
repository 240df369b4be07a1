"""Fuses a loop with small kernels into one kernel, which keeps its carry in registers.

    repeat 100:                       launch, for each i < 4096:
      launch, for each i < 4096:  ->    r = x[i]
        x[i] = f(x[i])                  repeat 100: r = f(r)
                                        x[i] = r

Each kernel of the body is unrolled to straight-line code. Or all is but a grid that they share, if
no element that the loop writes is touched from two of its points, the *strips*. The loop then moves
inside that grid (loop interchange), which is how a recurrence runs down many columns at once.

Failing both, a CPU inlines whole the kernels that are too small to share among threads, such as a
short dot product. That saves their launches, and keeps the scalars between them in registers.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from gpudsl.base.dtypes import I64, DType
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion import loop_kernel as lk
from gpudsl.compiler.fusion.affine import Affine, Axis, path
from gpudsl.compiler.fusion.indices import ZERO
from gpudsl.compiler.fusion.launches import Launch, Slot, Storage
from gpudsl.compiler.fusion.nest import nest
from gpudsl.compiler.fusion.simplify import coalesce, simplify_loops, unroll
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.ops import Counter, ScalarArgument
from gpudsl.compiler.plan.dependence import Access, may_collide
from gpudsl.compiler.plan.execution_plan import (
    Choose,
    Order,
    Repeat,
    Swap,
    bodies_of,
    flag_of,
    walk,
)
from gpudsl.compiler.plan.induction import Induction, recurrences
from gpudsl.compiler.plan.variable_bounds import VariableBounds
from gpudsl.graph.graph import Shape

_MOST_POINTS = 16  # Of a kernel's grid, or of one reduction, that are unrolled.
_MOST_TERMS = 256  # The copies that unrolling makes of any one value.
_MOST_COST = 2000  # Of all the stages, in additions. It bounds the time to compile them.
_MOST_REGISTERS = 2 * _MOST_POINTS  # For one buffer.
_RESIDENT_PER_ROW = 2048  # The strips that each of a GPU's `Limits.rows` units runs at once.

# Kernels are inlined if that saves so many launches, and their mean work is so few additions that
# a launch is a few percent of it or more.
_LEAST_LAUNCHES, _MOST_MEAN_WORK = 1000, 1 << 15
_UNKNOWN_TRIPS = 100
_MOST_INLINED = 24  # Kernels in one loop. It bounds the time to compile them.
_MOST_SWAPPED_BYTES = 2 << 10  # Buffers in memory swap their contents, in about a launch's time.


class FusedLoop(NamedTuple):
    """The launch, and the swaps that must follow it. With `chunk` it makes only so many passes."""

    launch: Launch
    swaps: list[Swap]
    chunk: int | None


class Surroundings(NamedTuple):
    """What a loop needs to know of the plan around it.

    Attributes:
        depth: How many loops it lies in.
        shared: The buffers that are used outside it too.
        allocate: Adds a temporary.
    """

    launches: Sequence[Launch]
    storage: Callable[[Slot], Storage]
    depth: int
    shared: Set[Slot]
    allocate: Callable[[Storage], Slot]


def fuse_loop(loop: Repeat, around: Surroundings, limits: Limits) -> FusedLoop | None:
    """`loop` as one launch, or None if its kernels are too large or depend across strips."""
    fused = {x: around.launches[x].kernel for x in walk(loop.body) if isinstance(x, int)}
    kernels = {n: x for n, x in fused.items() if isinstance(x, k.Kernel) and _is_general(x)}
    if (
        len(kernels) < len(fused)
        or sum(len(x.values) for x in kernels.values()) > limits.operations
    ):
        return None
    return _unrolled(loop, kernels, around, limits) or _inlined(loop, kernels, around, limits)


def _unrolled(
    loop: Repeat, kernels: Mapping[int, k.Kernel], around: Surroundings, limits: Limits
) -> FusedLoop | None:
    """The loop with only straight-line stages, on the best strips that there are."""
    kernels = {x: kernels[x] for x in walk(loop.body) if isinstance(x, int)}
    if not all(map(_can_unroll, kernels.values())):
        return None
    coalesced = {number: coalesce(kernel) for number, kernel in kernels.items()}
    for forms, has_strips in [(coalesced, True), (kernels, True), (kernels, False)]:
        grids = [tuple(x.axes[a].extent for a in _loops(x)) for x in forms.values()]
        largest = max(grids, key=lambda grid: (math.prod(grid), len(grid)), default=())
        for strips in dict.fromkeys([largest, (max(largest),)] if has_strips and largest else [()]):
            stages = {n: x for n, form in forms.items() if (x := _straight_line(form, strips))}
            if len(stages) == len(kernels) and (
                found := _Fuser(loop, stages, {}, strips, around).fuse(limits)
            ):
                return found
    return None


def _inlined(
    loop: Repeat, kernels: Mapping[int, k.Kernel], around: Surroundings, limits: Limits
) -> FusedLoop | None:
    """The loop on one thread, with each kernel that is too large to unroll inlined whole."""
    runs = dict(_runs((loop,), _UNKNOWN_TRIPS**around.depth))
    if not limits.long_tasks or sum(runs.values()) < _LEAST_LAUNCHES:
        return None
    simplified = {number: simplify_loops(kernel) for number, kernel in kernels.items()}
    work = {number: _work(kernel) for number, kernel in simplified.items()}
    mean = sum(runs[x] * work[x] for x in runs) / max(1, sum(runs.values()))
    if mean > _MOST_MEAN_WORK or any(x > limits.serial_work for x in work.values()):
        return None
    trial = around._replace(allocate=lambda _: Slot("temporary", -1))
    for inner in (item for item in walk(loop.body) if isinstance(item, Repeat)):
        found = _unrolled(inner, kernels, trial, limits)
        if found and isinstance(alone := found.launch.kernel, lk.LoopKernel) and alone.strips > 1:
            return None  # It is faster by itself.
    stages, budget = {}, _MOST_COST
    for number in sorted(kernels, key=work.__getitem__):
        stage = _can_unroll(kernels[number]) and _straight_line(kernels[number], ())
        if stage and (budget := budget - _stage_cost(stage)) >= 0:
            stages[number] = stage
    whole = {number: kernel for number, kernel in simplified.items() if number not in stages}
    if len(whole) > _MOST_INLINED:
        return None
    return _Fuser(loop, stages, whole, (), around).fuse(limits, swaps_contents=True)


def _runs(order: Order, times: int) -> Iterator[tuple[int, int]]:
    """Each launch of `order`, and about how often it runs if `order` does so many `times`."""
    for item in order:
        if isinstance(item, int):
            yield item, times
        trips = (item.trips or _UNKNOWN_TRIPS) if isinstance(item, Repeat) else 1
        for body in bodies_of(item):
            yield from _runs(body, times * trips)


def _work(kernel: k.Kernel) -> int:
    """Of a whole simplified kernel, in additions."""
    return sum(
        math.prod(kernel.axes[axis].extent for axis in path(kernel.axes, loop.axis))
        * (sum(kernel.values[x].cost for x in loop.values()) + len(loop.folds) + len(loop.writes))
        for loop in nest(kernel).walk()
    )


def _stage_cost(stage: k.Kernel) -> int:
    return sum(value.cost for value in stage.values) + 1


def _loops(kernel: k.Kernel) -> list[int]:
    return [axis for axis in kernel.grid if not kernel.axes[axis].unrolled]


def _is_general(kernel: k.Kernel) -> bool:
    """Whether a kernel needs no specialist, and prints nothing."""
    return not (kernel.needs_specialist() or kernel.prints())


def _can_unroll(kernel: k.Kernel) -> bool:
    has_scan = any(isinstance(op, k.Scan) for op, _, _ in kernel.values)
    return not has_scan and not any(axis.limit for axis in kernel.axes)


def _is_one_element(op: k.Expression) -> bool:
    return isinstance(op, k.Read) and op.size is None and not op.offset.terms


def _swapping(one: int, other: int, storage: Storage) -> k.Kernel:
    """A kernel that exchanges the contents of two buffers."""
    axis, at = Axis(storage.nbytes // storage.dtype.itemsize, None), Affine.of(0)
    values = tuple(k.Value(k.Read(buffer, at), (), storage.dtype) for buffer in (one, other))
    return k.Kernel((axis,), (0,), values, (k.Write(one, at, 1), k.Write(other, at, 0)))


def _on_strips(kernel: k.Kernel, strips: Shape) -> dict[int, Affine]:
    """Some axes of a kernel's grid, in terms of the strips' axes. Each may span several."""
    found, pending = {}, list(enumerate(strips))
    for axis in reversed(_loops(kernel)):
        parts, size = [], 1
        for number, extent in reversed(pending):
            parts.append((Affine.of(number), size))
            if (size := size * extent) == kernel.axes[axis].extent:
                found[axis], pending = Affine.weighted(parts), pending[:number]
                break
    return {} if pending else found


def _most_copies(kernel: k.Kernel, extents: Mapping[int, int]) -> int:
    """Of any value, if the axes with these `extents` are unrolled."""
    moves: list[set[int]] = []
    for op, operands, _ in kernel.values:
        axes = {axis for axis, _ in op.offset.terms} if isinstance(op, k.ADDRESSED) else set()
        axes.update(*(moves[x] - _bound_by(kernel.values[x].op) for x in operands), _bound_by(op))
        moves.append(axes)
    return max((math.prod(extents.get(axis, 1) for axis in axes) for axes in moves), default=1)


def _bound_by(op: k.Expression) -> set[int]:
    return set(op.axes if isinstance(op, k.Fold | k.Table) else ())


def _straight_line(kernel: k.Kernel, strips: Shape) -> k.Kernel | None:
    """The kernel with no loops but those over `strips`, if it has them. None if it is too large."""
    kept = _on_strips(kernel, strips)
    in_tables = (op.offset for op, _, _ in kernel.values if isinstance(op, k.Table | k.Lookup))
    if any(axis in kept for offset in in_tables for axis, _ in offset.terms):
        return None
    extents = {number: axis.extent for number, axis in enumerate(kernel.axes) if number not in kept}
    points = math.prod(extents.get(axis, 1) for axis in kernel.grid)
    if (
        max([points, *extents.values()]) > _MOST_POINTS
        or _most_copies(kernel, extents) > _MOST_TERMS
    ):
        return None
    axes = (axis._replace(unrolled=number not in kept) for number, axis in enumerate(kernel.axes))
    flat = unroll(kernel._replace(axes=tuple(axes)))

    def on_strip(offset: Affine) -> Affine:
        return Affine.weighted(((kept[axis], by) for axis, by in offset.terms), offset.constant)

    values = tuple(
        x._replace(op=replace(x.op, offset=on_strip(x.op.offset)))
        if isinstance(x.op, k.ADDRESSED)
        else x
        for x in flat.values
    )
    writes = tuple(write._replace(offset=on_strip(write.offset)) for write in flat.writes)
    return k.Kernel((), tuple(range(len(strips))) if kept else (), values, writes)


class _Fuser:
    """Joins straight-line `stages` and `whole` kernels, each by the number of its launch."""

    def __init__(
        self,
        loop: Repeat,
        stages: Mapping[int, k.Kernel],
        whole: Mapping[int, k.Kernel],
        strips: Shape,
        around: Surroundings,
    ) -> None:
        self.strips, self.around, self.induction = strips, around, Induction(strips)
        self.loop, self.whole = loop, whole
        bounds = VariableBounds(
            loop, {**stages, **whole}, around.launches, around.storage, self.induction
        )
        self.spans = bounds.spans
        for scalar in (x for number in whole for x in around.launches[number].scalars):
            if isinstance(scalar, Counter):
                self.induction.axis(scalar)
        self.stages = {
            number: self.induction.rewrite(
                kernel, around.launches[number].scalars, bounds.held.get(number, {})
            )
            for number, kernel in stages.items()
        }
        counters = self.induction.counters.items()
        self.outer = {counter: axis for counter, axis in counters if counter.depth < around.depth}
        self.accesses: dict[Slot, set[Access]] = defaultdict(set)
        self.written: set[Slot] = set()
        self.written_by_strips: set[Slot] = set()
        self.values: list[k.Value] = []
        self.writes: list[k.Write] = []
        self.scalars: dict[tuple[ScalarArgument, DType], int] = {}
        self.buffers: dict[Slot, int] = {}
        self.in_registers: set[Slot] = set()
        for number, kernel in {**self.stages, **whole}.items():
            self.note_accesses(kernel, around.launches[number].buffers)

    def note_accesses(self, kernel: k.Kernel, slots: Sequence[Slot]) -> None:
        def is_static(offset: Affine) -> bool:
            return all(axis < len(self.strips) for axis, _ in offset.terms)

        written = {slots[buffer] for buffer in kernel.written()}
        for buffer, offset, _ in kernel.writes:
            self.accesses[slots[buffer]].add(Access(offset, is_static=is_static(offset)))
        for op, _, _ in kernel.values:
            if isinstance(op, k.Read):
                is_one = op.size is None and is_static(op.offset)
                self.accesses[slots[op.buffer]].add(Access(op.offset, is_static=is_one))
            elif isinstance(op, k.Gather | k.Scatter):
                self.accesses[slots[op.buffer]].add(Access(op.offset, op.stride, op.length, False))
            elif isinstance(op, k.Run):
                for slot in (slots[buffer] for buffer, _ in op.tables if buffer is not None):
                    self.accesses[slot].add(Access(ZERO, is_static=False))
        self.written |= written
        self.written_by_strips |= written if kernel.grid else set()

    def fuse(self, limits: Limits, *, swaps_contents: bool = False) -> FusedLoop | None:
        loop, around = self.loop, self.around
        items = list(walk((loop,)))
        cost = self.cost(loop.body, is_bounded=limits.launch_work is not None)
        if sum(map(_stage_cost, self.stages.values())) > _MOST_COST or cost is None:
            return None
        chunk = None
        if limits.launch_work is not None:
            waves = math.ceil(math.prod(self.strips) / (limits.rows * _RESIDENT_PER_ROW))
            if cost > limits.launch_work:
                return None
            chunk = max(1, limits.launch_work // (cost * waves))
            chunk = None if loop.trips is not None and loop.trips <= chunk else chunk
        for flag in (flag for item in items for flag in flag_of(item)):
            self.accesses[flag].add(Access(ZERO))
        swapped = self.merge_swapped([item for item in items if isinstance(item, Swap)])
        in_registers = {slot for slot in self.accesses if self.fits_registers(slot)}
        whole = {slot for slot in in_registers if self.is_covered(slot)}
        for slot in swapped - whole:
            if not swaps_contents or around.storage(slot).nbytes > _MOST_SWAPPED_BYTES:
                return None
            in_registers.discard(slot)
        if not all(self.is_private(x, whole) for x in self.written):
            return None
        self.in_registers = in_registers

        # All strips compute a uniform carry, and start from its old value, so one of them stores
        # the new value elsewhere.
        kept = [slot for slot in self.accesses if slot in self.written and slot in around.shared]
        uniform = [slot for slot in kept if self.strips and slot not in self.written_by_strips]
        targets = {
            slot: around.allocate(around.storage(slot)) if slot in uniform else slot
            for slot in kept
        }
        in_memory = [x for x in self.accesses if x in around.shared or x not in in_registers]
        slots = list(dict.fromkeys([*in_memory, *targets.values()]))
        self.buffers = {x: n for n, x in enumerate(dict.fromkeys([*slots, *self.accesses]))}
        (passes,) = self.block((loop,), around.depth)
        assert isinstance(passes, lk.Passes)
        registers = tuple(
            self.register(slot, access.offset, targets.get(slot))
            for slot, accesses in self.accesses.items()
            for access in (sorted(accesses) if slot in in_registers else ())
        )
        own = (scalar for scalar, _ in self.scalars)
        scalars = (*own, *self.outer, *([Counter(around.depth, 0)] if chunk else []))
        axes, grid = tuple(self.induction.axes), tuple(range(len(self.strips)))
        kernel = k.Kernel(axes, grid, tuple(self.values), tuple(self.writes))
        steps = sorted({x for n in items if isinstance(n, int) for x in around.launches[n].steps})
        count = len(self.scalars) + len(self.outer)
        fused = lk.LoopKernel(
            kernel, passes, registers, cost, count, tuple(self.outer.values()), chunk
        )
        launch = Launch(fused, tuple(slots), scalars, tuple(steps))
        return FusedLoop(
            launch, [Swap(slot.number, targets[slot].number) for slot in uniform], chunk
        )

    def cost(self, order: Order, *, is_bounded: bool) -> int | None:
        """Of one run of `order`. None if it `is_bounded`, and has a loop of unknown length."""
        total = 1
        for item in order:
            if isinstance(item, int):
                total += (
                    _work(self.whole[item])
                    if item in self.whole
                    else _stage_cost(self.stages[item])
                )
            elif isinstance(item, Repeat | Choose):
                trips = 1 if isinstance(item, Choose) else item.trips
                if isinstance(item, Repeat) and item in self.spans:
                    trips = self.induction.axes[self.spans[item].axis].extent
                for body in item.sides if isinstance(item, Choose) else [item.body]:
                    inner = self.cost(body, is_bounded=is_bounded)
                    if inner is None or (is_bounded and trips is None):
                        return None
                    total += inner * (trips or 1)
        return total

    def merge_swapped(self, swaps: Sequence[Swap]) -> set[Slot]:
        """Gives buffers that are swapped all of each other's accesses, and returns them."""
        pairs = [(Slot("temporary", one), Slot("temporary", other)) for one, other in swaps]
        for one, other in pairs * len(pairs):
            self.accesses[one] = self.accesses[other] = self.accesses[one] | self.accesses[other]
            self.written |= {one, other}
            if not self.written_by_strips.isdisjoint((one, other)):
                self.written_by_strips |= {one, other}
        return {slot for pair in pairs for slot in pair}

    def fits_registers(self, slot: Slot) -> bool:
        accesses = self.accesses[slot]
        return len(accesses) <= _MOST_REGISTERS and all(access.is_static for access in accesses)

    def is_covered(self, slot: Slot) -> bool:
        """Whether the static accesses of a written buffer reach all of its elements."""
        nbytes, dtype = self.around.storage(slot)
        copies = math.prod(self.strips) if slot in self.written_by_strips else 1
        return len(self.accesses[slot]) * copies * dtype.itemsize == nbytes

    def is_private(self, slot: Slot, whole: Set[Slot]) -> bool:
        """Whether no strip touches an element of a written buffer that another one does."""
        accesses = self.accesses[slot]
        if not self.strips:
            return True
        if slot not in self.written_by_strips:  # Each strip has all of it, in registers.
            return slot in whole and not any(access.offset.terms for access in accesses)
        space = self.induction.axes, len(self.strips), set(self.outer.values())
        pairs = itertools.combinations_with_replacement(accesses, 2)
        return not any(may_collide(a, b, *space) for a, b in pairs)

    def block(self, order: Order, depth: int) -> lk.Block:
        return tuple(self.items(order, depth))

    def items(self, order: Order, depth: int) -> Iterator[lk.Item]:
        for item in order:
            match item:
                case Repeat(flag, trips, body):
                    inner, test = self.block(body, depth + 1), flag and self.read(flag, ZERO)
                    axis = self.induction.counters.get(Counter(depth, trips or 0))
                    first = None
                    if item in self.spans:
                        (axis, start), first = self.spans[item], len(self.values)
                        self.values.append(k.Value(k.Position(start), (), I64))
                    found = () if axis is None else recurrences(inner, axis, self.values)
                    yield lk.Passes(test, trips, axis, inner, tuple(found), first)
                case Choose(flag, sides):
                    yield lk.Either(
                        self.read(flag, ZERO), tuple(self.block(x, depth) for x in sides)
                    )
                case Swap():
                    slots = [Slot("temporary", number) for number in item]
                    one, other = (self.buffers[slot] for slot in slots)
                    if slots[0] in self.in_registers:
                        yield lk.Exchange(one, other)
                    else:
                        yield lk.Inlined(_swapping(one, other, self.around.storage(slots[0])))
                case number if number in self.whole:
                    yield from self.inlined(self.whole[number], self.around.launches[number])
                case number:
                    yield self.stage(self.stages[number], self.around.launches[number])

    def stage(self, kernel: k.Kernel, launch: Launch) -> lk.Stage:
        kernel = kernel.with_buffers([self.buffers.get(slot, -1) for slot in launch.buffers])
        first = len(self.values)
        for op, operands, dtype in kernel.values:
            if isinstance(op, k.Scalar):
                key = launch.scalars[op.number], dtype
                op = k.Scalar(self.scalars.setdefault(key, len(self.scalars)))
            self.values.append(k.Value(op, tuple([x + first for x in operands]), dtype))
        writes = tuple(write._replace(value=write.value + first) for write in kernel.writes)
        self.writes += writes
        return lk.Stage(range(first, len(self.values)), writes)

    def inlined(self, kernel: k.Kernel, launch: Launch) -> Iterator[lk.Item]:
        """A stage that evaluates what a kernel takes from the loop, and then that kernel."""
        given = {
            n: x
            for n, x in enumerate(kernel.values)
            if isinstance(x.op, k.Scalar) or _is_one_element(x.op)
        }
        values = tuple(self.induction.located(x, launch.scalars) for x in given.values())
        yield (stage := self.stage(k.Kernel((), (), values, ()), launch))
        kernel = kernel.with_buffers([self.buffers.get(slot, -1) for slot in launch.buffers])
        yield lk.Inlined(kernel, tuple(zip(given, stage.values, strict=True)))

    def read(self, slot: Slot, offset: Affine) -> int:
        dtype = self.around.storage(slot).dtype
        self.values.append(k.Value(k.Read(self.buffers[slot], offset), (), dtype))
        return len(self.values) - 1

    def register(self, slot: Slot, offset: Affine, target: Slot | None) -> lk.Register:
        read = self.read(slot, offset)
        if target is not None:
            self.writes.append(k.Write(self.buffers[target], offset, read))
        return lk.Register(read, slot in self.around.shared, target and self.buffers[target])
