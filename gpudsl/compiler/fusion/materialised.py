"""Places the operations that are always materialised, since no user can compute one element alone.

They are assemblies, scatters, chunked scans, custom calls, loops and branches. The operands of the
first three still fuse: each is computed by the kernel that writes it into place.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from gpudsl.compiler.fusion.group import Element, FusionGroup
from gpudsl.compiler.fusion.indices import BUFFER, placed
from gpudsl.compiler.fusion.launches import Launch, Nested, Slot
from gpudsl.compiler.fusion.state import FusionState
from gpudsl.compiler.lower.ops import ChunkedScan, CustomCall, PrivatisedScatter
from gpudsl.graph.graph import Shape
from gpudsl.graph.primitives import Assemble, Control, Input, Loop, Scatter, Slice

MaterialisedOp: TypeAlias = Assemble | Scatter | PrivatisedScatter | ChunkedScan | CustomCall
_MakeLaunch: TypeAlias = Callable[[dict[int, Slot]], Launch | Nested]


class OpaqueGroup(FusionGroup):
    """A launch that nothing fuses with. `make` builds it from the buffer of each operand step."""

    def __init__(self, state: FusionState, operands: Sequence[int], make: _MakeLaunch) -> None:
        super().__init__(state.analysis, state.limits, (), len(state.groups))
        self.is_closed, self.make = True, make
        state.groups.append(self)
        state.add_uses(self, *(Element(operand, BUFFER) for operand in operands))


class _Part(NamedTuple):
    """A step that is written to `slot`: as all of it, or as the slice `place` of that `shape`."""

    step_id: int
    slot: Slot
    place: Slice | None = None
    shape: Shape = ()


class Materialiser:
    """Adds their groups to `state`. In a loop's body, the first `carried` inputs are the carry."""

    def __init__(self, state: FusionState, carried: int) -> None:
        self.state, self.steps, self.carried = state, state.steps, carried
        self.results: dict[int, list[Slot]] = {}  # Of each loop and branch that is used.
        self._carry_copies: dict[int, FusionGroup] = {}  # Each copies a carry, to be updated.

    def materialise(self, step_id: int, op: MaterialisedOp, slot: Slot) -> None:
        """Adds the groups that leave a step in `slot`."""
        state, (_, operands, shape, _) = self.state, self.steps[step_id]
        first = len(state.groups)
        if isinstance(op, CustomCall):
            sources = list(map(state.behind_reshapes, operands))
            origins = tuple(sorted(state.analysis.origins([step_id])))
            OpaqueGroup(
                state,
                sources,
                lambda slots: Launch(op, (*map(slots.__getitem__, sources), slot), (), origins),
            )
        elif isinstance(op, ChunkedScan):
            group = state.new_group((*self.steps[operands[1]].shape, op.chunk))
            state.add_uses(group, *group.scan(slot, step_id))
        elif isinstance(op, Scatter | PrivatisedScatter):
            count, width = self.steps[operands[2]].shape
            chunks = (1, count) if isinstance(op, Scatter) else (shape[0], op.chunk)
            group = state.new_group((*chunks, width))
            state.add_uses(group, *group.scatter(slot, step_id))
            self._initialise(step_id, _Part(operands[0], slot), first)
        else:
            places = zip(operands, op.places, strict=True)
            parts = [_Part(operand, slot, place, shape) for operand, place in places]
            if sum(self.steps[x].nbytes for x in operands) == self.steps[step_id].nbytes:
                self._write(parts)
                return
            for part in reversed(parts[1:]):  # They overlap, so they are written in order.
                self._write([part])
            self._initialise(step_id, parts[0], first)

    def _write(self, parts: Sequence[_Part]) -> None:
        """Parts of one shape share a group, since they tend to share their operands too."""
        state, by_shape = self.state, dict[Shape, FusionGroup]()
        for step_id, slot, place, whole in parts:
            group = by_shape.get(shape := self.steps[step_id].shape)
            if group is None or len(group.writes) >= state.limits.buffers // 3:
                group = by_shape[shape] = state.new_group(shape)
            offset = None if place is None else placed(place, group.index, whole)
            state.add_uses(group, group.write(slot, step_id, offset))

    def _initialise(self, step_id: int, base: _Part, first: int) -> None:
        """Writes the tensor that the groups from `first` on update.

        If that only copies a loop's carry to its next value, `in_place` may later drop the copy.
        """
        state, number, source = (
            self.state,
            base.slot.number,
            self.state.behind_reshapes(base.step_id),
        )
        self._write([base])
        step = self.steps[step_id]
        is_carry = (
            self.steps[source].op == Input(number) and self.steps[source].nbytes == step.nbytes
        )
        in_order = base.place is None or set(base.place.steps) <= {1}
        if not (base.slot.kind == "output" and number < self.carried and is_carry and in_order):
            return
        self._carry_copies[number] = state.groups[-1]
        state.groups[-1].is_closed = True
        readers = {source}
        for later in range(source, step_id):
            if not readers.isdisjoint(self.steps[later].operands):
                readers.add(later)
        # Updates that read the old value must be finished before the first of them is written.
        early = readers.intersection(step.operands[1:])
        if early and 2 * sum(self.steps[x].nbytes for x in early) <= step.nbytes:
            state.stored.update(early)
            for group in state.groups[first:]:
                group.is_closed = True

    def in_place(self) -> dict[int, FusionGroup]:
        """The carries that nothing reads after they are copied, each with its needless copy."""
        last_reader: dict[Slot, int] = {}
        for group in reversed(self.state.groups if self._carry_copies else []):
            last_reader |= dict.fromkeys(group.sources().values(), group.number)
        copies = self._carry_copies.items()
        return {k: copy for k, copy in copies if last_reader[Slot("input", k)] == copy.number}

    def result(self, step_id: int, index: int) -> Slot:
        """Where a loop or a branch leaves its `index`th result."""
        if step_id not in self.results:
            op = self.steps[step_id].op
            assert isinstance(op, Control)
            steps, outputs = op.bodies[0].steps, op.bodies[0].outputs
            self.results[step_id] = [self.state.temporary(steps[x].nbytes) for x in outputs]
        return self.results[step_id][index]

    def control(self, step_id: int, op: Control) -> None:
        """Adds a loop or a branch, and before a loop the groups that write its initial carry."""
        operands = list(map(self.state.behind_reshapes, self.steps[step_id].operands))
        results = self.results.pop(step_id)
        carry = results if isinstance(op, Loop) else []
        ops = (step.op for body in op.bodies for step in body.steps if step.nbytes)
        read = {0, *(leaf.index for leaf in ops if isinstance(leaf, Input))}
        captured = {k: x for k, x in enumerate(operands) if k >= len(carry) and k in read}

        def nested(slots: dict[int, Slot]) -> Nested:
            inputs = {number: slots[operand] for number, operand in captured.items()}
            return Nested(op, dict(enumerate(carry)) | inputs, results)

        OpaqueGroup(self.state, list(captured.values()), nested)
        initial = zip(operands, carry, strict=False)
        self._write(
            [_Part(operand, slot) for operand, slot in initial if self.steps[operand].nbytes]
        )
