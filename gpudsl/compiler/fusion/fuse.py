"""Decides where each value of a graph is computed.

The graph is walked from its outputs back. Each step then knows all of its *uses*: which kernels
need it, and at which index. It is put in the first of these places that suits it:

1. inline, in the outermost loop that binds its index, unless that would repeat real work;
2. in a table, filled once for each row and then looked up;
3. inline after all, where repeating the work costs less than a trip through the device's memory;
4. in a buffer, written by a kernel that it joins or starts.

A reduction is never computed twice, so every user of one sees the same bits.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from gpudsl.compiler.fusion.affine import path
from gpudsl.compiler.fusion.group import Draft, Element
from gpudsl.compiler.fusion.indices import WHOLE, Index, axes_in, is_flat
from gpudsl.compiler.fusion.launches import Fused, Slot
from gpudsl.compiler.fusion.materialised import Whole, Wholes
from gpudsl.compiler.fusion.state import Board, Uses
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.facts import Folding, Picked
from gpudsl.compiler.lower.prepare import Prepared
from gpudsl.graph.primitives import (
    Constant,
    Control,
    Gather,
    Input,
    Iota,
    Map,
    Parameter,
    Primitive,
    Reshape,
    Result,
)

_TABLE_COST = 16  # A trip through scratch, in additions. Less work than this is simply repeated.
_MOST_USES = 32  # Repeated stencils multiply the uses of a value; past this it is stored.
_ROUNDING = 1.001  # Counts of evaluations are floats, since pieces have a mean length.


def fuse(prepared: Prepared, limits: Limits, carried: int) -> Fused:
    """The kernels that compute a prepared graph. The time taken is linear in its size.

    If the graph is the body of a loop, `carried` is how many values that carries.
    """
    fuser = _Fuser(prepared, limits, carried)
    for at in reversed(range(len(prepared.graph.steps))):
        if at in fuser.uses or at in fuser.outputs or at in fuser.wholes.results:
            fuser.place(at)
    in_place = fuser.wholes.in_place()
    needless = set(in_place.values())
    drafts = [draft for draft in reversed(fuser.drafts) if draft not in needless]
    return Fused([draft.finish() for draft in drafts], fuser.temporaries, frozenset(in_place))


class _Fuser(Board):
    def __init__(self, prepared: Prepared, limits: Limits, carried: int) -> None:
        super().__init__(prepared, limits)
        self.wholes = Wholes(self, carried)
        self.bundles: dict[Hashable, Draft] = {}  # The kernel for all of a program's results.
        self.outputs: dict[int, list[Slot]] = defaultdict(list)
        for number, at in enumerate(prepared.graph.outputs):
            if self.steps[at].nbytes:
                self.outputs[self.unshaped(at)].append(Slot("output", number))

    def place(self, at: int) -> None:
        uses: Uses = defaultdict(list)
        for draft, index in self.uses.pop(at, ()):
            uses[draft].append(index)
        slots, step = self.outputs.pop(at, []), self.steps[at]
        op, whole_for = step.op, [draft for draft, indices in uses.items() if WHOLE in indices]
        if isinstance(op, Input):
            self.serve(at, uses, slots, Slot("input", op.index))
        elif isinstance(op, Constant | Parameter | Iota):
            for draft in whole_for:  # Only those who cannot do without get it in memory.
                slots = slots or [self.temporary(step.nbytes)]
                uses[draft].remove(WHOLE)
                draft.read(Element(at, WHOLE), slots[0])
            self.serve(at, uses, slots, None)
        elif isinstance(op, Result):
            self.serve(at, uses, slots, self.wholes.result(step.operands[0], op.index))
        elif isinstance(op, Control):
            self.wholes.control(at, op)
        elif isinstance(op, Whole):
            home = slots.pop() if slots else self.temporary(step.nbytes)
            self.serve(at, uses, slots, home)
            self.wholes.fill(at, op, home)
        elif slots or whole_for or at in self.stored:
            self.store(at, uses, slots)
        elif not (self.inline(at, uses, _TABLE_COST) or self.tabulate(at, uses)):
            # A specialist repeats an operand more often than fusion reckons, so it gets no more.
            feeds_product = any(draft.product is not None for draft in uses)
            waste = 0 if feeds_product else self.limits.store_cost
            # If anything is stored of a widening cast, its operand takes less room.
            widens = op == Map("cast") and self.steps[step.operands[0]].nbytes < step.nbytes
            if not self.inline(at, uses, math.inf if widens else waste):
                self.store(at, uses, slots)

    def inline(self, at: int, uses: Uses, waste: float) -> bool:
        if not self.can_inline(at, uses, waste):
            return False
        for draft, indices in uses.items():
            for index in indices:
                self.compute(draft, Element(at, index))
        return True

    def compute(self, draft: Draft, element: Element) -> None:
        self.need(draft, *draft.compute(element))

    def can_inline(self, at: int, uses: Uses, waste: float) -> bool:
        (op, _, shape, _), facts = self.steps[at], self.facts[at]
        if isinstance(op, Reshape):
            return True
        every = [(draft, index) for draft, indices in uses.items() for index in indices]
        if not facts.reads_flat and any(is_flat(index, shape) for _, index in every):
            return False
        if not isinstance(op, Map | Picked | Gather | Folding):
            return True
        if not all(self.can_run(draft, op) for draft in uses):
            return False
        if facts.work > _TABLE_COST and any(draft.is_closed for draft in uses):
            return False
        repeats = sum(draft.evaluations(index) for draft, index in every) / math.prod(shape)
        if not all(draft.has_room(at, sum(map(draft.copies, uses[draft]))) for draft in uses):
            return False
        if not isinstance(op, Folding):
            return len(every) <= _MOST_USES and facts.work * (repeats - _ROUNDING) <= waste
        draft, index = every[0]
        return (
            len(every) == 1
            and repeats <= _ROUNDING
            and op.piece is None
            and self.can_loop(draft, op, index)
            and not self.starves(at, draft, draft.scope(index))
        )

    def can_run(self, draft: Draft, op: Primitive) -> bool:
        """A specialist's kernel has no room for a program with loops or arrays of its own."""
        return draft.product is None or not isinstance(op, Picked) or op.facts.is_plain

    def can_loop(self, draft: Draft, op: Folding, index: Index) -> bool:
        """A specialist's kernel has one loop, its product, and that product's grid."""
        if not op.claimed:
            return draft.product is None
        if len(draft.grid) < 2 or draft.axes[draft.grid[-1]].unrolled:
            return False
        row, column = draft.grid[-2:]
        if draft.keys is not None and draft.product == draft.keys:
            column = draft.keys  # An attention's kernel also has room for its scores.
            if not op.is_scores:
                return False
        elif draft.loops:
            return False
        moves = [axes_in(part) & {row, column} for part in (index[:-3], index[-3:-2], index[-1:])]
        return moves == [set(), {row}, {column}]

    def starves(self, at: int, draft: Draft, scope: int | None) -> bool:
        """Whether few workers would do much work, which a kernel of its own would spread out."""
        size, rows = math.prod(self.steps[at].shape), draft.rows(scope)
        work = size * self.facts[at].work / rows
        return rows < min(size, self.limits.rows) and work > self.limits.serial_work

    def tabulate(self, at: int, uses: Uses) -> bool:
        op, _, shape, dtype = self.steps[at]
        (draft, indices), *others = uses.items()
        if others or draft.product is not None or draft.is_closed:
            return False
        if any(is_flat(index, shape) for index in indices):
            return False
        if not draft.has_room(at, 1) or (isinstance(op, Folding) and (op.piece or op.claimed)):
            return False
        loops = path(draft.axes, draft.scope(indices[0]))
        for depth in range(len(loops), -1, -1):
            scope = loops[depth - 1] if depth else None
            bound = set(loops[:depth])
            free = _varying(indices, bound)
            size = math.prod(shape[each] for each in free)
            if size * dtype.itemsize + draft.table_bytes > self.limits.table_bytes:
                return False
            # Where a use looks must not depend on the loops that the table is filled within.
            moves = any(axes_in(tuple(i[each] for each in free)) & bound for i in indices)
            on_every_path = all(scope in path(draft.axes, draft.scope(i)) for i in indices)
            repeats = draft.passes(scope) * size > _ROUNDING * math.prod(shape)
            if size > 1 and (scope is None or on_every_path) and not (moves or repeats):
                if self.starves(at, draft, scope):
                    return False
                self.compute(draft, draft.tabulate(at, indices, scope, free))
                return True
        return False

    def store(self, at: int, uses: Uses, slots: list[Slot]) -> None:
        most = self.limits.buffers // 2
        while len(slots) > most:  # One value is many outputs. Later kernels copy it to the rest.
            copy, (slots, rest) = self.new_draft(at), (slots[:-most], slots[-most:])
            for slot in rest:
                copy.write(slot, at)
            uses[copy].append(copy.index)
        draft = self.host_for(at, uses, slots) or self.new_draft(at)
        uses.pop(draft, None)
        slots = slots or [self.temporary(self.steps[at].nbytes)]
        self.serve(at, uses, (), slots[0])
        for slot in slots:
            draft.write(slot, at)
        self.compute(draft, Element(at, draft.index))

    def host_for(self, at: int, uses: Uses, slots: list[Slot]) -> Draft | None:
        """A kernel that can write step `at` as well, and runs before its other users."""
        op, operands, shape, _ = self.steps[at]
        if isinstance(op, Picked) and op.together:
            key = op.flat, operands, shape
            last = self.drafts[-1] if self.drafts else None
            if (
                last is None
                or self.bundles.get(key) is not last
                or len(last.needed) + len(last.writes) >= self.limits.buffers
            ):
                self.bundles[key] = self.new_draft(at)
            return self.bundles[key]
        if isinstance(op, Folding) and at in self.prepared.stored:
            return None
        host = max(uses, key=lambda draft: draft.number, default=None)
        if host is None or uses[host] != [host.index]:
            # Results, and the first stages of split reductions, tend to read the same data.
            is_sibling = slots or (isinstance(op, Folding) and op.piece)
            host = self.drafts[-1] if is_sibling and self.drafts else None
            if host in uses or (host and host.product is not None):
                return None
        if host is None or host.shape != shape or host.is_closed or not self.can_run(host, op):
            return None
        if isinstance(op, Folding) and not self.can_loop(host, op, host.index):
            return None
        return host if host.has_room(at, host.copies(host.index), len(slots) or 1) else None


def _varying(indices: Sequence[Index], bound: set[int]) -> list[int]:
    """The dimensions in which the uses differ, or which move with an axis outside `bound`."""
    return [
        dimension
        for dimension, positions in enumerate(zip(*indices, strict=True))
        if len(set(positions)) > 1 or not axes_in(positions) <= bound
    ]
