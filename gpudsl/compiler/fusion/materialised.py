"""Places the operations that are materialised, since no user computes one element of them alone.

They are scatters, chunked scans, custom calls, loops, branches, and the assemblies that are not
read piecewise. Operands still fuse: each is computed by the kernel that writes it into place.

An update first writes its base into its own buffer, and a loop its initial carry. Each of those is
a kernel of its own, which `plan/ownership.py` drops if it only copies a buffer that is then dead.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from gpudsl.compiler.fusion.block_scans import add_totals, totals_grid
from gpudsl.compiler.fusion.group import Element, FusionGroup
from gpudsl.compiler.fusion.indices import BUFFER, boxes_around, placed, through_slice
from gpudsl.compiler.fusion.launches import Launch, Nested, Slot
from gpudsl.compiler.fusion.state import FusionState
from gpudsl.compiler.fusion.updates import SMALL_BYTES
from gpudsl.compiler.lower.facts import behind_reshapes, is_update
from gpudsl.compiler.lower.ops import (
    AnyScatter,
    BlockCall,
    ChunkedScan,
    CustomCall,
    DynamicUpdate,
    PrivatisedScatter,
    SecondResult,
    Undefined,
)
from gpudsl.compiler.lower.scan_ops import ChunkTotals
from gpudsl.graph.graph import Shape, Step
from gpudsl.graph.primitives import Assemble, Constant, Control, Input, Loop, Slice

MaterialisedOp: TypeAlias = (
    Assemble | AnyScatter | ChunkedScan | ChunkTotals | CustomCall | SecondResult
)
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
    """Adds their groups to `state`."""

    def __init__(self, state: FusionState) -> None:
        self.state, self.steps = state, state.steps
        self.results: dict[int, list[Slot]] = {}  # Of each loop and branch that is used.
        self._second_results: dict[int, Slot] = {}  # By the step of the custom call.

    def materialise(self, step_id: int, op: MaterialisedOp, slot: Slot) -> None:
        """Adds the groups that leave a step in `slot`."""
        state, (_, operands, shape, _) = self.state, self.steps[step_id]
        if isinstance(op, CustomCall):
            self._call(step_id, op, slot)
        elif isinstance(op, SecondResult):
            self._second_results[operands[0]] = slot
            state.uses.setdefault(operands[0], {})  # The call runs, if only for this.
        elif isinstance(op, ChunkedScan):
            group = state.new_group((*self.steps[operands[1]].shape, op.chunk))
            state.add_uses(group, *group.scan(slot, step_id))
        elif isinstance(op, ChunkTotals):
            group = state.new_group(totals_grid(op, shape))
            state.add_uses(group, *add_totals(group, slot, step_id, op))
        elif isinstance(op, Assemble):
            self._assemble(step_id, op, slot)
        else:
            grid = self.steps[operands[2]].shape
            if isinstance(op, DynamicUpdate):
                group = state.new_group(grid)
                state.add_uses(group, *group.update(slot, step_id))
            else:
                chunks = (shape[0], op.chunk) if isinstance(op, PrivatisedScatter) else (1, grid[0])
                group = state.new_group((*chunks, grid[1]))
                state.add_uses(group, *group.scatter(slot, step_id))
            if not isinstance(self.steps[operands[0]].op, Undefined):
                self._initialise(step_id, _Part(operands[0], slot))

    def _call(self, step_id: int, op: CustomCall, slot: Slot) -> None:
        sources = [behind_reshapes(self.steps, x) for x in self.steps[step_id].operands]
        origins, results = tuple(sorted(self.state.analysis.origins([step_id]))), [slot]
        if second := op.second_type():
            if step_id not in self._second_results:  # Nothing reads it.
                unused = Step(SecondResult(op), (step_id,), *second)
                self._second_results[step_id] = self.state.temporary(unused)
            results.append(self._second_results.pop(step_id))

        def launch(slots: dict[int, Slot]) -> Launch:
            return Launch(op, (*map(slots.__getitem__, sources), *results), (), origins)

        OpaqueGroup(self.state, sources, launch)

    def _assemble(self, step_id: int, op: Assemble, slot: Slot) -> None:
        step = self.steps[step_id]
        places = zip(step.operands, op.places, strict=True)
        parts = [_Part(operand, slot, place, step.shape) for operand, place in places]
        if sum(self.steps[x].nbytes for x in step.operands) == step.nbytes:
            self._write(parts, step_id)
            return
        for part in reversed(parts[1:]):  # They overlap, so they are written in order.
            self._write([part], step_id)
        largest = max(parts[1:], key=lambda part: self.steps[part.step_id].nbytes)
        if step_id not in self.state.in_place and self._covers_most(step_id, largest):
            self._write_border(step_id, parts[0], largest)
        else:
            self._initialise(step_id, parts[0])

    def _covers_most(self, step_id: int, part: _Part) -> bool:
        """Whether a part of an update is one box, with at least half of the elements."""
        step = self.steps[step_id]
        is_box = part.place is not None and set(part.place.steps) <= {1}
        is_large = 2 * self.steps[part.step_id].nbytes >= step.nbytes
        return is_box and is_large and is_update(self.steps, step)

    def _write_border(self, step_id: int, base: _Part, inner: _Part) -> None:
        """Writes only those elements of an update's base that lie around the part `inner`."""
        assert inner.place is not None
        by_shape: dict[Shape, FusionGroup] = {}
        for place, shape in boxes_around(inner.place, self.steps[inner.step_id].shape, base.shape):
            group = by_shape.get(shape) or by_shape.setdefault(shape, self.state.new_group(shape))
            group.serves.add(step_id)
            offset, index = (
                placed(place, group.index, base.shape),
                through_slice(place, group.index),
            )
            self.state.add_uses(group, group.write(base.slot, base.step_id, offset, index))

    def _write(self, parts: Sequence[_Part], owner: int) -> None:
        """Parts of one shape share a group, since they tend to share their operands too."""
        state, by_shape = self.state, dict[Shape, FusionGroup]()
        for step_id, slot, place, whole in parts:
            group = by_shape.get(shape := self.steps[step_id].shape)
            if group is None or len(group.writes) >= state.limits.buffers // 3:
                group = by_shape[shape] = state.new_group(shape, step_id)
            group.serves.add(owner)
            offset = None if place is None else placed(place, group.index, whole)
            state.add_uses(group, group.write(slot, step_id, offset))

    def _initialise(self, owner: int, base: _Part) -> None:
        """Writes the tensor that `owner` goes on to overwrite."""
        self._write([base], owner)
        self.state.groups[-1].is_closed |= owner in self.state.in_place

    def result(self, step_id: int, index: int) -> Slot:
        """Where a loop, a branch or a block leaves its `index`th result."""
        if step_id not in self.results:
            op = self.steps[step_id].op
            assert isinstance(op, Control | BlockCall)
            steps, outputs = op.bodies[0].steps, op.bodies[0].outputs
            self.results[step_id] = [self.state.temporary(steps[x]) for x in outputs]
        return self.results[step_id][index]

    def control(self, step_id: int, op: Control | BlockCall) -> None:
        """Adds a loop, a branch or a block, and the groups that write a loop's initial carry."""
        operands = [behind_reshapes(self.steps, x) for x in self.steps[step_id].operands]
        results = self.results.pop(step_id)
        carry = results if isinstance(op, Loop) else []
        steps = (
            x for body in op.bodies for x, n in zip(body.steps, body.use_counts, strict=True) if n
        )
        read = {0, *(step.op.index for step in steps if isinstance(step.op, Input) and step.nbytes)}
        captured = {k: x for k, x in enumerate(operands) if k >= len(carry) and k in read}
        origins = tuple(sorted(self.state.analysis.origins([step_id])))

        has_flag = not (
            isinstance(op, Loop)
            and op.trips is not None
            and self.steps[operands[0]].op == Constant(b"\1")
            and op.body.steps[op.body.outputs[0]].op == Input(0)
            and op.body.use_counts[op.body.outputs[0]] == 1
        )

        def nested(slots: dict[int, Slot]) -> Nested:
            inputs = {number: slots[operand] for number, operand in captured.items()}
            return Nested(op, dict(enumerate(carry)) | inputs, results, has_flag, origins)

        OpaqueGroup(self.state, list(captured.values()), nested)
        parts = [_Part(x, slot) for x, slot in zip(operands, carry, strict=False)][not has_flag :]
        for part in parts:
            if self.steps[part.step_id].nbytes > SMALL_BYTES:
                self._initialise(step_id, part)
        self._write([x for x in parts if 0 < self.steps[x.step_id].nbytes <= SMALL_BYTES], step_id)
