"""Fuses a loop with small kernels into one kernel, which keeps its carry in registers.

    repeat 100:                       launch, for each i < 4096:
      launch, for each i < 4096:  ->    r = x[i]
        x[i] = f(x[i])                  repeat 100: r = f(r)
                                        x[i] = r

Each kernel of the body is unrolled to straight-line code. Or all is but a grid that they share, if
no element that the loop writes is touched from two of its points, the *strips*. The loop then moves
inside that grid (loop interchange), which is how a recurrence runs down many columns at once.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion import loop_kernel as lk
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.indices import ZERO
from gpudsl.compiler.fusion.launches import Launch, Slot, Storage
from gpudsl.compiler.fusion.simplify import coalesce, unroll
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.ops import Counter, ScalarArgument
from gpudsl.compiler.plan.dependence import Access, may_collide
from gpudsl.compiler.plan.execution_plan import Choose, Order, Repeat, Swap, flag_of, walk
from gpudsl.compiler.plan.induction import Induction, recurrences
from gpudsl.graph.graph import Shape

_MOST_POINTS = 16  # Of a kernel's grid, or of one reduction, that are unrolled.
_MOST_TERMS = 256  # The product of all of a kernel's extents that are unrolled.
_MOST_COST = 2000  # Of all the stages, in additions. It bounds the time to compile them.
_MOST_REGISTERS = 2 * _MOST_POINTS  # For one buffer.
_RESIDENT_PER_ROW = 2048  # The strips that each of a GPU's `Limits.rows` units runs at once.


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
    numbers = [item for item in walk(loop.body) if isinstance(item, int)]
    fused = [around.launches[number].kernel for number in numbers]
    kernels = [kernel for kernel in fused if isinstance(kernel, k.Kernel) and _is_plain(kernel)]
    if len(kernels) < len(fused) or sum(len(x.values) for x in kernels) > limits.operations:
        return None
    attempts = [(list(map(coalesce, kernels)), True), (kernels, True), (kernels, False)]
    for forms, has_strips in attempts:
        grids = [tuple(x.axes[a].extent for a in _loops(x)) for x in forms]
        largest = max(grids, key=lambda grid: (math.prod(grid), len(grid)), default=())
        for strips in dict.fromkeys([largest, (max(largest),)] if has_strips and largest else [()]):
            flat = [_straight_line(kernel, strips) for kernel in forms]
            stages = {number: x for number, x in zip(numbers, flat, strict=True) if x is not None}
            if len(stages) == len(numbers) and (
                found := _Fuser(stages, strips, around).fuse(loop, limits)
            ):
                return found
    return None


def _loops(kernel: k.Kernel) -> list[int]:
    return [axis for axis in kernel.grid if not kernel.axes[axis].unrolled]


def _is_plain(kernel: k.Kernel) -> bool:
    ops = [op for op, _, _ in kernel.values]
    if any(
        isinstance(x, k.Table | k.Scan) or (isinstance(x, k.Fold) and x.contraction) for x in ops
    ):
        return False
    prints = any(program.prints for program in kernel.programs(range(len(ops))))
    return not prints and not any(axis.limit for axis in kernel.axes)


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


def _straight_line(kernel: k.Kernel, strips: Shape) -> k.Kernel | None:
    """The kernel with no loops but those over `strips`, if it has them. None if it is too large."""
    kept = _on_strips(kernel, strips)
    extents = {number: axis.extent for number, axis in enumerate(kernel.axes) if number not in kept}
    points = math.prod(extents.get(axis, 1) for axis in kernel.grid)
    if max([points, *extents.values()]) > _MOST_POINTS or math.prod(extents.values()) > _MOST_TERMS:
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
    def __init__(self, stages: Mapping[int, k.Kernel], strips: Shape, around: Surroundings) -> None:
        self.strips, self.around, self.induction = strips, around, Induction(strips)
        self.stages = {
            number: self.induction.rewrite(kernel, around.launches[number].scalars)
            for number, kernel in stages.items()
        }
        counters = self.induction.counters.items()
        self.outer = {counter: axis for counter, axis in counters if counter.depth < around.depth}
        self.accesses: dict[Slot, set[Access]] = defaultdict(set)
        self.written: set[Slot] = set()
        self.written_by_strips: set[Slot] = set()
        self.values: list[k.Value] = []
        self.writes: list[k.Write] = []
        self.scalars: list[ScalarArgument] = []
        self.buffers: dict[Slot, int] = {}
        for number, kernel in self.stages.items():
            self.note_accesses(kernel, around.launches[number].buffers)

    def note_accesses(self, kernel: k.Kernel, slots: Sequence[Slot]) -> None:
        def is_static(offset: Affine) -> bool:
            return all(axis < len(self.strips) for axis, _ in offset.terms)

        written = {slots[write.buffer] for write in kernel.writes}
        for buffer, offset, _ in kernel.writes:
            self.accesses[slots[buffer]].add(Access(offset, is_static=is_static(offset)))
        for op, _, _ in kernel.values:
            if isinstance(op, k.Read):
                is_one = op.size is None and is_static(op.offset)
                self.accesses[slots[op.buffer]].add(Access(op.offset, is_static=is_one))
            elif isinstance(op, k.Gather | k.Scatter):
                self.accesses[slots[op.buffer]].add(Access(op.offset, op.stride, op.length, False))
                written.update([slots[op.buffer]] if isinstance(op, k.Scatter) else [])
            elif isinstance(op, k.Run):
                for slot in (slots[buffer] for buffer, _ in op.tables if buffer is not None):
                    self.accesses[slot].add(Access(ZERO, is_static=False))
        self.written |= written
        self.written_by_strips |= written if kernel.grid else set()

    def fuse(self, loop: Repeat, limits: Limits) -> FusedLoop | None:
        items, around = list(walk((loop,))), self.around
        cost = self.cost(loop.body, is_bounded=limits.launch_work is not None)
        if sum(self.stage_cost(x) for x in self.stages) > _MOST_COST or cost is None:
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
        if not swapped <= whole or not all(self.is_private(x, whole) for x in self.written):
            return None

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
        scalars = (*self.scalars, *self.outer, *([Counter(around.depth, 0)] if chunk else []))
        axes, grid = tuple(self.induction.axes), tuple(range(len(self.strips)))
        kernel = k.Kernel(axes, grid, tuple(self.values), tuple(self.writes))
        steps = sorted({path for number in self.stages for path in around.launches[number].steps})
        count = len(self.scalars) + len(self.outer)
        fused = lk.LoopKernel(
            kernel, passes, registers, cost, count, tuple(self.outer.values()), chunk
        )
        launch = Launch(fused, tuple(slots), scalars, tuple(steps))
        return FusedLoop(
            launch, [Swap(slot.number, targets[slot].number) for slot in uniform], chunk
        )

    def stage_cost(self, number: int) -> int:
        return sum(value.cost for value in self.stages[number].values) + 1

    def cost(self, order: Order, *, is_bounded: bool) -> int | None:
        """Of one run of `order`. None if it `is_bounded`, and has a loop of unknown length."""
        total = 1
        for item in order:
            if isinstance(item, int):
                total += self.stage_cost(item)
            elif isinstance(item, Repeat | Choose):
                trips = 1 if isinstance(item, Choose) else item.trips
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
                    found = () if axis is None else recurrences(inner, axis, self.values)
                    yield lk.Passes(test, trips, axis, inner, tuple(found))
                case Choose(flag, sides):
                    yield lk.Either(
                        self.read(flag, ZERO), tuple(self.block(x, depth) for x in sides)
                    )
                case Swap(one, other):
                    yield lk.Exchange(*(self.buffers[Slot("temporary", x)] for x in (one, other)))
                case number:
                    yield self.stage(self.stages[number], self.around.launches[number])

    def stage(self, kernel: k.Kernel, launch: Launch) -> lk.Stage:
        kernel = kernel.with_buffers([self.buffers.get(slot, -1) for slot in launch.buffers])
        first = len(self.values)
        for op, operands, dtype in kernel.values:
            if isinstance(op, k.Scalar):
                self.scalars.append(launch.scalars[op.number])
                op = k.Scalar(len(self.scalars) - 1)
            self.values.append(k.Value(op, tuple([x + first for x in operands]), dtype))
        writes = tuple(write._replace(value=write.value + first) for write in kernel.writes)
        self.writes += writes
        return lk.Stage(range(first, len(self.values)), writes)

    def read(self, slot: Slot, offset: Affine) -> int:
        dtype = self.around.storage(slot).dtype
        self.values.append(k.Value(k.Read(self.buffers[slot], offset), (), dtype))
        return len(self.values) - 1

    def register(self, slot: Slot, offset: Affine, target: Slot | None) -> lk.Register:
        read = self.read(slot, offset)
        if target is not None:
            self.writes.append(k.Write(self.buffers[target], offset, read))
        return lk.Register(read, slot in self.around.shared, target and self.buffers[target])
