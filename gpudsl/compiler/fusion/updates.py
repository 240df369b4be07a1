"""Orders a graph so that updates can be done in place: reads of the old value go first.

    %1 = update %0            %2 = %0[j]      (stored)
    %2 = %0[j]          ->    %1 = update %0
    %3 = %1 + %2              %3 = %1 + %2

A *consumer* is a step that could take over the memory of an operand, its *base*: an update, a loop
for each carry, a branch or a repeated block. Fusion would compute a read of the base inside its
user, perhaps after the base has been overwritten. So the values that cross the consumer are stored
before it, where that is cheaper than a copy of the base.

Elementwise work on a whole carry, as in `m - outer(m[:, k], m[k])`, can be in place too. The few
elements that it reads from elsewhere in the carry are stored first.

This only makes it possible. `plan/ownership.py` decides, from the accesses of the finished kernels.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from gpudsl.compiler.hardware import CACHE_LINE
from gpudsl.compiler.lower.facts import behind_reshapes, is_update, squeezed
from gpudsl.compiler.lower.ops import (
    BlockCall,
    Contraction,
    DigitView,
    ProgramResult,
    Reduction,
    Rowwise,
)
from gpudsl.compiler.lower.scan_ops import BlockScan
from gpudsl.graph.graph import Graph, Shape, Step
from gpudsl.graph.primitives import (
    Assemble,
    Branch,
    Broadcast,
    Gather,
    Input,
    Loop,
    Map,
    Reshape,
    Result,
    Slice,
    View,
)

# Carries and results of no more bytes are copied, by kernels that they share.
SMALL_BYTES = CACHE_LINE // 8
# An update that reads each element that it replaces only in its own place is done by one kernel, if
# it replaces at least one in so many. Should that have to copy its base after all, little is lost.
_LARGE_PART = 8
# A kernel with a reduction is never in place. A scalar sum is stored to spare a carry this large.
_LEAST_SPARED_BYTES = 32 << 10
_REDUCED = -1  # Among the buffers that a step is computed from, it stands for such a sum.

_FUSES = (
    Map | View | DigitView | Gather | Reduction | Contraction | ProgramResult | Assemble | BlockScan
) | Rowwise


class Updates(NamedTuple):
    """A graph in its new order, and what fusion must do to keep to that.

    Attributes:
        in_place: The consumers that may take their base.
        stored: The steps that must go to a buffer.
        before: For each step that reads a base, the first consumer that it must run before.
    """

    graph: Graph
    in_place: set[int]
    stored: set[int]
    before: dict[int, int]


def order_updates(graph: Graph, owned: Set[int]) -> Updates:
    """Prepares a lowered graph, which may overwrite the inputs whose numbers are `owned`."""
    steps = graph.steps
    bases = {
        step_id: found
        for step_id, step in enumerate(steps)
        if graph.use_counts[step_id] and (found := _bases(steps, step, owned))
    }
    spread = _spread_reads(graph, owned)
    if not bases:
        return Updates(graph, set(), spread, {})
    analysis = _Readers(graph, set(bases))
    readers, stored, in_place = defaultdict[int, list[int]](list), spread, set[int]()
    for consumer, base in ((consumer, x) for consumer, found in bases.items() for x in found):
        early, crossing = analysis.of(consumer, base)
        if crossing is not None:
            in_place.add(consumer)
            readers[consumer] += early
            stored |= crossing
    order = analysis.order(readers)
    new = {old: position for position, old in enumerate(order)}
    before: dict[int, int] = {}
    for consumer in sorted(readers, key=new.__getitem__, reverse=True):
        before |= {new[x]: new[consumer] for x in readers[consumer] if new[x] < new[consumer]}
    assert graph.origins is not None
    ordered = Graph(
        tuple(
            steps[x]._replace(operands=tuple([new[y] for y in steps[x].operands])) for x in order
        ),
        tuple(new[x] for x in graph.outputs),
        origins=[graph.origins[x] for x in order],
    )
    return Updates(ordered, {new[x] for x in in_place}, {new[x] for x in stored}, before)


def _spread_reads(graph: Graph, owned: Set[int]) -> set[int]:
    """The small parts of a body's own buffer that are broadcast, and combined with all of it."""
    steps, found = graph.steps, set[int]()
    # For each step, the buffers whose elements it reads in their own places, and those that it is
    # computed from a part of.
    whole: list[frozenset[int]] = []
    part: list[frozenset[int]] = []
    spreads: list[frozenset[int]] = []  # The steps that a broadcast within it repeats.
    nothing = frozenset[int]()
    for step_id, (op, operands, _, _) in enumerate(steps if owned else ()):
        wholes = nothing.union(*(whole[x] for x in operands))
        parts = nothing.union(*(part[x] for x in operands))
        repeated = nothing.union(*(spreads[x] for x in operands))
        if isinstance(op, Input):
            wholes = frozenset([step_id] if op.index in owned else [])
        elif isinstance(op, Map | Reshape):
            scalars = (
                x for x in operands if part[x] and not steps[x].shape and steps[step_id].shape
            )
            repeated = repeated.union(scalars)
            is_large = wholes and steps[step_id].nbytes >= _LEAST_SPARED_BYTES
            spoiling = wholes | {_REDUCED} if is_large else wholes
            found.update(x for x in repeated if not part[x].isdisjoint(spoiling))
        elif isinstance(op, Broadcast):
            wholes, repeated = nothing, frozenset(operands if parts else ())
        elif isinstance(op, Gather | Slice):
            limit = steps[step_id].nbytes * _LARGE_PART
            parts |= {x for x in whole[operands[0]] if steps[x].nbytes >= limit}
            wholes = repeated = nothing
        else:
            wholes = repeated = nothing
            parts = parts if isinstance(op, _FUSES) else nothing
            if isinstance(op, Reduction) and not squeezed(steps[step_id].shape):
                parts |= {_REDUCED}
            if isinstance(op, Result) or is_update(steps, steps[step_id]):
                wholes, parts = frozenset([step_id]), nothing
        whole.append(wholes)
        part.append(parts)
        spreads.append(repeated)
    return {behind_reshapes(steps, x) for x in found}


def _bases(steps: Sequence[Step], step: Step, owned: Set[int]) -> list[int]:
    op, operands = step.op, step.operands
    if isinstance(op, Loop):
        operands = operands[: len(op.body.outputs)]
    elif isinstance(op, Branch | BlockCall):
        sizes = {
            (op.bodies[0].steps[x].nbytes, op.bodies[0].steps[x].dtype)
            for x in op.bodies[0].outputs[isinstance(op, BlockCall) :]  # A block's first is new.
        }
        operands = tuple(x for x in operands if (steps[x].nbytes, steps[x].dtype) in sizes)
    else:
        operands = operands[:1] if is_update(steps, step) else ()
    least = SMALL_BYTES if isinstance(op, Loop | Branch | BlockCall) else 0
    found = []
    for base in dict.fromkeys(behind_reshapes(steps, x) for x in operands):
        source = steps[base].op
        is_data = bool(steps[base].operands) and not isinstance(source, View)
        if (source.index in owned if isinstance(source, Input) else is_data) and steps[
            base
        ].nbytes > least:
            found.append(base)
    return found


class _Readers:
    """`follows` has a bit for each consumer that a step is, or depends on."""

    def __init__(self, graph: Graph, consumers: set[int]) -> None:
        self.steps, self.outputs = graph.steps, set(graph.outputs)
        self.bit = {consumer: 1 << number for number, consumer in enumerate(sorted(consumers))}
        self.users: list[list[int]] = [[] for _ in graph.steps]
        self.follows: list[int] = []
        for step_id, step in enumerate(graph.steps):
            mask = self.bit.get(step_id, 0)
            for operand in step.operands:
                mask |= self.follows[operand]
            self.follows.append(mask)
            for operand in set(step.operands) if graph.use_counts[step_id] else ():
                self.users[operand].append(step_id)

    def fuses(self, step_id: int) -> bool:
        return isinstance(self.steps[step_id].op, _FUSES) and step_id not in self.bit

    def of(self, consumer: int, base: int) -> tuple[list[int], set[int] | None]:
        """The steps that may read `base` when fused, and those of them to store.

        None in place of the second says that a copy of `base` is cheaper.
        """
        steps, bit, readers, seen = self.steps, self.bit[consumer], [base], {base}
        for step_id in readers:
            if step_id == base or self.fuses(step_id):
                new = [
                    x for x in self.users[step_id] if x not in seen and not self.follows[x] & bit
                ]
                readers += new
                seen.update(new)
        readers.sort()
        taken = set(self.taken(consumer, base, readers))
        # For each reader, the smallest set of steps to store in order to compute it without `base`.
        cuts: dict[int, frozenset[int]] = {}
        crossing: set[int] = set()
        early = readers[1:]
        for step_id in readers:
            own = frozenset([step_id])
            further = frozenset().union(*(cuts.get(x, ()) for x in steps[step_id].operands))
            if step_id != base and not self.fuses(step_id):
                # Two updates may each read the other's base, so a later one stays later if it can.
                is_small = _LARGE_PART * self.nbytes(further) <= steps[base].nbytes
                if step_id in self.bit and step_id > consumer and is_small:
                    early.remove(step_id)
                    crossing |= further
                continue
            is_smaller = base not in further and self.nbytes(further) < steps[step_id].nbytes
            is_same = isinstance(steps[step_id].op, Reshape)
            cuts[step_id] = further if step_id != base and (is_smaller or is_same) else own
            late = {x for x in self.users[step_id] if self.follows[x] & bit}
            if late - ({consumer} if step_id in taken else set()):
                crossing |= cuts[step_id]
        is_kept = any(behind_reshapes(steps, x) == base for x in self.outputs.intersection(readers))
        if is_kept or 2 * self.nbytes(crossing - self.outputs) > steps[base].nbytes:
            return [], None
        return early, crossing

    def nbytes(self, step_ids: Set[int]) -> int:
        return sum(self.steps[x].nbytes for x in step_ids)

    def taken(self, consumer: int, base: int, readers: Sequence[int]) -> Iterator[int]:
        """The operands of `consumer` that it can read while it overwrites `base`."""
        steps, (op, operands, _, _) = self.steps, self.steps[consumer]
        whole = [x for x in operands if behind_reshapes(steps, x) == base]
        yield from whole if len(whole) == 1 else ()
        if not isinstance(op, Assemble):
            return
        boxes = [(place, steps[x].shape) for place, x in zip(op.places, operands, strict=True)]
        for (place, shape), part in zip(boxes, operands, strict=True):
            if part == operands[0] or steps[part].nbytes * _LARGE_PART < steps[base].nbytes:
                continue
            # The steps that read the base only in their own places, and only outside of the update.
            aligned, apart, others = set[int](), set[int](), {base}
            for step_id in readers[1:]:
                own, sources, own_shape, _ = steps[step_id]
                if isinstance(own, Slice) and sources == operands[:1]:
                    is_apart = all(_are_disjoint(own, own_shape, *box) for box in boxes[1:])
                    is_aligned = (own, own_shape) == (place, shape)
                else:
                    is_safe = others.isdisjoint(sources)
                    is_apart = (
                        is_safe and aligned.isdisjoint(sources) and isinstance(own, Map | View)
                    )
                    is_aligned = is_safe and isinstance(own, Map | Reshape)
                (apart if is_apart else aligned if is_aligned else others).add(step_id)
            yield from (aligned | apart) & {part}

    def order(self, readers: dict[int, list[int]]) -> list[int]:
        """The steps in their order, but with `readers` before their consumer where they can be."""
        order, seen, waiting = [], set[int](), 0
        stack = [(step_id, False) for step_id in reversed(range(len(self.steps)))]
        while stack:
            step_id, is_ready = stack.pop()
            if is_ready:
                order.append(step_id)
                waiting &= ~self.bit.get(step_id, 0)
            elif step_id not in seen:
                seen.add(step_id)
                waiting |= self.bit.get(step_id, 0)
                free = [x for x in readers.get(step_id, ()) if not self.follows[x] & waiting]
                stack.append((step_id, True))
                stack += [(x, False) for x in reversed([*self.steps[step_id].operands, *free])]
        return order


def _are_disjoint(a: Slice, a_shape: Shape, b: Slice, b_shape: Shape) -> bool:
    """Whether two slices lie apart on some axis, or interleave there as odd and even places do."""
    for ours, theirs in zip(_ranges(a, a_shape), _ranges(b, b_shape), strict=True):
        if not ours or not theirs or ours[-1] < theirs[0] or theirs[-1] < ours[0]:
            return True
        if (ours.start - theirs.start) % math.gcd(ours.step, theirs.step):
            return True
    return False


def _ranges(place: Slice, shape: Shape) -> Iterator[range]:
    """The positions of a slice on each axis, in ascending order."""
    for start, by, size in zip(place.starts, place.steps, shape, strict=True):
        by = by if size > 1 else 1
        yield range(start, start + by * size, by)[:: 1 if by > 0 else -1]
