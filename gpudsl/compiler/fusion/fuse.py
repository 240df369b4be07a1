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
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpudsl.compiler.expansions.sorts import Merge
from gpudsl.compiler.fusion.affine import path
from gpudsl.compiler.fusion.draft import Draft, Element
from gpudsl.compiler.fusion.facts import Folding
from gpudsl.compiler.fusion.indices import WHOLE, Index, axes_in, is_flat, placed
from gpudsl.compiler.fusion.kernel import MergeRuns
from gpudsl.compiler.fusion.launches import Fused, Launch, Nested, Slot
from gpudsl.compiler.fusion.prepare import Prepared
from gpudsl.compiler.hardware import Limits
from gpudsl.graph.graph import Graph, Shape
from gpudsl.graph.primitives import (
    Assemble,
    Branch,
    Constant,
    Control,
    Gather,
    Input,
    Iota,
    Loop,
    Map,
    Parameter,
    Reshape,
    Result,
    Scatter,
    Slice,
)

_TABLE_COST = 16  # A trip through scratch, in additions. Less work than this is simply repeated.
_MOST_USES = 32  # Repeated stencils multiply the uses of a value; past this it is stored.
_ROUNDING = 1.001  # Counts of evaluations are floats, since pieces have a mean length.

_Uses = dict[Draft, list[Index]]


class _Part(NamedTuple):
    """Step `at` goes to `slot`: all of it, or else the slice `place` of a whole of `shape`."""

    at: int
    slot: Slot
    place: Slice | None = None
    shape: Shape = ()


def fuse(prepared: Prepared, limits: Limits) -> Fused:
    """The kernels that compute a prepared graph. The time taken is linear in its size."""
    fuser = _Fuser(prepared, limits)
    for at in reversed(range(len(prepared.graph.steps))):
        if at in fuser.uses or at in fuser.outputs or at in fuser.results:
            fuser.place(at)
    return Fused([draft.finish() for draft in reversed(fuser.drafts)], fuser.temporaries)


class _Opaque(Draft):
    """A launch that fusion cannot look into. It takes whole buffers, and hosts nothing."""

    def __init__(self, fuser: "_Fuser", make: Callable[[dict[int, Slot]], Launch | Nested]) -> None:
        super().__init__(fuser.prepared, fuser.limits, (), len(fuser.drafts))
        self.is_serial, self._make = True, make

    def finish(self) -> Launch | Nested:
        slots = {x.element.at: x.how for x in self.entries if isinstance(x.how, Slot)}
        return self._make(slots)


class _Fuser:
    def __init__(self, prepared: Prepared, limits: Limits) -> None:
        self.prepared, self.limits = prepared, limits
        self.steps, self.facts = prepared.graph.steps, prepared.facts
        self.drafts: list[Draft] = []  # The last to run comes first.
        self.temporaries: list[int] = []
        self.uses: dict[int, dict[tuple[Draft, Index], None]] = defaultdict(dict)
        self.outputs: dict[int, list[Slot]] = defaultdict(list)
        self.results: dict[int, list[Slot]] = {}  # Of each loop and branch that is needed.
        for number, at in enumerate(prepared.graph.outputs):
            if self.steps[at].nbytes:
                self.outputs[self.unshaped(at)].append(Slot("output", number))

    def unshaped(self, at: int) -> int:
        """The step behind any reshapes, which move no data."""
        while isinstance(self.steps[at].op, Reshape):
            (at,) = self.steps[at].operands
        return at

    def place(self, at: int) -> None:
        uses: _Uses = defaultdict(list)
        for draft, index in self.uses.pop(at, ()):
            uses[draft].append(index)
        slots, op = self.outputs.pop(at, []), self.steps[at].op
        is_wanted_whole = any(WHOLE in indices for indices in uses.values())
        if isinstance(op, Control):
            self.place_control(at, op)
        elif isinstance(op, Input | Result):
            self.serve(at, uses, slots, self.home_of(at, op))
        elif isinstance(op, Constant | Parameter | Iota):
            self.place_leaf(at, uses, slots, is_wanted_whole)
        elif isinstance(op, Assemble | Scatter | Merge):
            home = slots.pop() if slots else self.temporary(self.steps[at].nbytes)
            self.serve(at, uses, slots, home)
            self.fill(at, op, home)
        elif slots or is_wanted_whole or at in self.prepared.stored:
            self.store(at, uses, slots)
        elif not (self.inline(at, uses, _TABLE_COST) or self.tabulate(at, uses)):
            # A specialist repeats an operand more often than fusion reckons, so it gets no more.
            feeds_product = any(draft.product is not None for draft in uses)
            if feeds_product or not self.inline(at, uses, self.limits.store_cost):
                self.store(at, uses, slots)

    def inline(self, at: int, uses: _Uses, waste: int) -> bool:
        if not self.can_inline(at, uses, waste):
            return False
        for draft, indices in uses.items():
            for index in indices:
                self.compute(draft, Element(at, index))
        return True

    def compute(self, draft: Draft, element: Element) -> None:
        self.need(draft, *draft.compute(element))

    def need(self, draft: Draft, *elements: Element) -> None:
        for at, index in elements:
            self.uses[at][draft, index] = None

    def new_draft(self, at: int) -> Draft:
        self.drafts.append(
            Draft(self.prepared, self.limits, self.steps[at].shape, len(self.drafts))
        )
        return self.drafts[-1]

    def temporary(self, nbytes: int) -> Slot:
        self.temporaries.append(nbytes)
        return Slot("temporary", len(self.temporaries) - 1)

    def serve(self, at: int, uses: _Uses, copies: Sequence[Slot], home: Slot | None) -> None:
        """Meets the uses of a step from where it already is, and copies it to `copies`."""
        for slot in copies:
            draft = self.new_draft(at)
            uses[draft].append(draft.write(slot, at).index)
        for draft, indices in uses.items():
            for index in indices:
                draft.read(Element(at, index), home)

    def place_leaf(self, at: int, uses: _Uses, slots: list[Slot], is_wanted_whole: bool) -> None:
        """A value that needs no memory gets some only for those who cannot do without."""
        if is_wanted_whole:
            slots = slots or [self.temporary(self.steps[at].nbytes)]
            for draft in [draft for draft, indices in uses.items() if WHOLE in indices]:
                uses[draft].remove(WHOLE)
                draft.read(Element(at, WHOLE), slots[0])
        self.serve(at, uses, slots, None)

    def home_of(self, at: int, op: Input | Result) -> Slot:
        if isinstance(op, Input):
            return Slot("input", op.index)
        (control,) = self.steps[at].operands
        if control not in self.results:
            whole = self.steps[control].op
            assert isinstance(whole, Control)
            steps, outputs = whole.bodies[0].steps, whole.bodies[0].outputs
            self.results[control] = [self.temporary(steps[each].nbytes) for each in outputs]
        return self.results[control][op.index]

    def fill(self, at: int, op: Assemble | Scatter | Merge, home: Slot) -> None:
        """Adds the launches for a step that only exists as a whole buffer."""
        _, operands, shape, _ = self.steps[at]
        if isinstance(op, Merge):
            kernel, source = MergeRuns(shape[0], shape[1], op.width), self.unshaped(operands[0])
            self.opaque([source], lambda slots: Launch(kernel, (slots[source], home), ()))
        elif isinstance(op, Scatter):
            draft = self.new_draft(operands[2])
            self.need(draft, *draft.update(home, at))
            self.write_parts([_Part(operands[0], home)])
        else:
            parts = [
                _Part(x, home, place, shape) for x, place in zip(operands, op.places, strict=True)
            ]
            if sum(self.steps[each].nbytes for each in operands) == self.steps[at].nbytes:
                self.write_parts(parts)
            else:  # They overlap, so each is a launch of its own, in order.
                for part in reversed(parts):
                    self.write_parts([part])

    def write_parts(self, parts: Sequence[_Part]) -> None:
        """Parts of one shape share kernels, since they tend to share their operands too."""
        open_for: dict[Shape, Draft] = {}
        for at, slot, place, whole in parts:
            draft = open_for.get(self.steps[at].shape)
            if draft is None or len(draft.writes) >= self.limits.buffers // 3:
                draft = open_for[self.steps[at].shape] = self.new_draft(at)
            self.need(draft, draft.write(slot, at, place and placed(place, draft.index, whole)))

    def opaque(
        self, needs: Sequence[int], make: Callable[[dict[int, Slot]], Launch | Nested]
    ) -> None:
        self.drafts.append(_Opaque(self, make))
        self.need(self.drafts[-1], *(Element(at, WHOLE) for at in needs))

    def place_control(self, at: int, op: Control) -> None:
        operands, results = list(map(self.unshaped, self.steps[at].operands)), self.results.pop(at)
        carried = results if isinstance(op, Loop) else []
        scalars = {
            Input(number): self.steps[each].op
            for number, each in enumerate(self.steps[at].operands)
            if number >= len(carried) and isinstance(self.steps[each].op, Constant | Parameter)
        }
        bodies = tuple(
            Graph(
                tuple(
                    x if x.operands else x._replace(op=scalars.get(x.op, x.op)) for x in body.steps
                ),  # type: ignore[call-overload]
                body.outputs,
            )
            for body in op.bodies
        )
        read = [x for body in bodies for x in body.steps if x.nbytes]
        numbers = sorted({0, *(x.op.index for x in read if isinstance(x.op, Input))})
        wanted = {number: operands[number] for number in numbers if number >= len(carried)}
        inner = Loop(bodies[0], op.trips) if isinstance(op, Loop) else Branch(bodies)

        def nested(slots: dict[int, Slot]) -> Nested:
            captured = {number: slots[each] for number, each in wanted.items()}
            return Nested(inner, dict(enumerate(carried)) | captured, results)

        self.opaque(list(wanted.values()), nested)
        first = zip(operands, carried, strict=False)
        self.write_parts([_Part(each, slot) for each, slot in first if self.steps[each].nbytes])

    def can_inline(self, at: int, uses: _Uses, waste: int) -> bool:
        (op, _, shape, _), facts = self.steps[at], self.facts[at]
        if isinstance(op, Reshape):
            return True
        every = [(draft, index) for draft, indices in uses.items() for index in indices]
        if not facts.reads_flat and any(is_flat(index, shape) for _, index in every):
            return False
        if not isinstance(op, Map | Gather | Folding):
            return True
        if facts.work > _TABLE_COST and any(draft.is_serial for draft in uses):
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

    def can_loop(self, draft: Draft, op: Folding, index: Index) -> bool:
        """A specialist's kernel has one loop, its product, and that product's grid."""
        if not op.claimed:
            return draft.product is None
        if draft.loops or len(draft.grid) < 2 or draft.axes[draft.grid[-1]].unrolled:
            return False
        row, column = draft.grid[-2:]
        moves = [axes_in(part) & {row, column} for part in (index[:-3], index[-3:-2], index[-1:])]
        return moves == [set(), {row}, {column}]

    def starves(self, at: int, draft: Draft, scope: int | None) -> bool:
        """Whether few workers would do much work, which a kernel of its own would spread out."""
        size, rows = math.prod(self.steps[at].shape), draft.rows(scope)
        work = size * self.facts[at].work / rows
        return rows < min(size, self.limits.rows) and work > self.limits.serial_work

    def tabulate(self, at: int, uses: _Uses) -> bool:
        op, _, shape, dtype = self.steps[at]
        (draft, indices), *others = uses.items()
        if others or draft.product is not None or draft.is_serial:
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

    def store(self, at: int, uses: _Uses, slots: list[Slot]) -> None:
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

    def host_for(self, at: int, uses: _Uses, slots: list[Slot]) -> Draft | None:
        """A kernel that can write step `at` as well, and runs before its other users."""
        op, _, shape, _ = self.steps[at]
        if isinstance(op, Folding) and at in self.prepared.stored:
            return None
        host = max(uses, key=lambda draft: draft.number, default=None)
        if host is None or uses[host] != [host.index]:
            # Results, and the first stages of split reductions, tend to read the same data.
            is_sibling = slots or (isinstance(op, Folding) and op.piece)
            host = self.drafts[-1] if is_sibling and self.drafts else None
            if host in uses or (host and host.product is not None):
                return None
        if host is None or host.shape != shape or host.is_serial:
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
