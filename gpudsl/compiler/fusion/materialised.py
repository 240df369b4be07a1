"""Places what exists only as a whole buffer: assemblies, scatters, scans, sorts and control flow.

Their operands are still fused: each is computed by the kernel that writes it into place.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gpudsl.compiler.fusion.group import Draft, Element
from gpudsl.compiler.fusion.indices import WHOLE, placed
from gpudsl.compiler.fusion.kernel import MergeRuns, RadixPass, SortPass
from gpudsl.compiler.fusion.launches import Launch, Nested, Slot
from gpudsl.compiler.fusion.state import Board
from gpudsl.compiler.lower.scans import Scanning
from gpudsl.compiler.lower.scatters import Spreading
from gpudsl.compiler.lower.sorts import Merge, Radix
from gpudsl.graph.graph import Graph, Shape
from gpudsl.graph.primitives import (
    Assemble,
    Branch,
    Constant,
    Control,
    Input,
    Loop,
    Parameter,
    Primitive,
    Scatter,
    Slice,
)

Whole: TypeAlias = Assemble | Scatter | Scanning | Merge | Radix
_CHUNK_WORDS, _MOST_CHUNKS = 1 << 16, 64
_Make = Callable[[dict[int, Slot]], Launch | Nested]


class _Part(NamedTuple):
    """Step `at` goes to `slot`: all of it, or else the slice `place` of a whole of `shape`."""

    at: int
    slot: Slot
    place: Slice | None = None
    shape: Shape = ()


class _Opaque(Draft):
    """A launch that fusion cannot look into. It is made from the buffer of each step it needs."""

    def __init__(self, board: Board, needs: Sequence[int], make: _Make) -> None:
        super().__init__(board.prepared, board.limits, (), len(board.drafts))
        self.is_closed, self._make = True, make
        board.drafts.append(self)
        board.need(self, *(Element(at, WHOLE) for at in needs))

    def finish(self) -> Launch | Nested:
        return self._make(self.sources())


class Wholes:
    """If the graph is the body of a loop, `carried` is how many values that carries."""

    def __init__(self, board: Board, carried: int) -> None:
        self.board, self.steps, self.carried = board, board.steps, carried
        self.results: dict[int, list[Slot]] = {}  # Of each loop and branch that is needed.
        self._copies: dict[int, Draft] = {}  # Of a carried value, before it is updated.

    def fill(self, at: int, op: Whole, home: Slot) -> None:
        """Adds the launches that leave step `at` in `home`."""
        board, (_, operands, shape, _) = self.board, self.steps[at]
        first = len(board.drafts)
        if isinstance(op, Merge):
            self._sort_pass(at, MergeRuns(shape[0], shape[1], op.width), home)
        elif isinstance(op, Radix):
            chunks = max(1, min(shape[1] // _CHUNK_WORDS, _MOST_CHUNKS))
            counts = board.temporary(4 * shape[0] * chunks << op.bits)
            counting = RadixPass(shape[0], shape[1], op.shift, op.bits, chunks, moves=False)
            self._sort_pass(at, counting._replace(moves=True), counts, home)
            self._sort_pass(at, counting, counts)
        elif isinstance(op, Scanning):
            draft = board.draft_over((*self.steps[operands[1]].shape, op.piece))
            board.need(draft, *draft.scan(home, at))
        elif isinstance(op, Scatter):
            count, width = self.steps[operands[2]].shape
            pieces = (shape[0], op.piece) if isinstance(op, Spreading) else (1, count)
            draft = board.draft_over((*pieces, width))
            board.need(draft, *draft.update(home, at))
            self._start_from(at, _Part(operands[0], home), first)
        else:
            places = zip(operands, op.places, strict=True)
            parts = [_Part(each, home, place, shape) for each, place in places]
            if sum(self.steps[each].nbytes for each in operands) == self.steps[at].nbytes:
                self._write(parts)
                return
            for part in reversed(parts[1:]):  # They overlap, so they are written in order.
                self._write([part])
            self._start_from(at, parts[0], first)

    def _sort_pass(self, at: int, kernel: SortPass, *rest: Slot) -> None:
        source = self.board.unshaped(self.steps[at].operands[0])
        own = self.board.prepared.paths([at])
        _Opaque(self.board, [source], lambda slots: Launch(kernel, (slots[source], *rest), (), own))

    def _write(self, parts: Sequence[_Part]) -> None:
        """Parts of one shape share kernels, since they tend to share their operands too."""
        board, open_for = self.board, dict[Shape, Draft]()
        for at, slot, place, whole in parts:
            draft = open_for.get(self.steps[at].shape)
            if draft is None or len(draft.writes) >= board.limits.buffers // 3:
                draft = open_for[self.steps[at].shape] = board.new_draft(at)
            offset = None if place is None else placed(place, draft.index, whole)
            board.need(draft, draft.write(slot, at, offset))

    def _start_from(self, at: int, base: _Part, first: int) -> None:
        """Writes what the drafts from `first` on then update. A loop may find it there already."""
        board, number, source = self.board, base.slot.number, self.board.unshaped(base.at)
        self._write([base])
        step, changes = self.steps[at], self.steps[at].operands[1:]
        is_same = (
            self.steps[source].op == Input(number) and self.steps[source].nbytes == step.nbytes
        )
        in_order = base.place is None or set(base.place.steps) <= {1}
        if not (base.slot.kind == "output" and number < self.carried and is_same and in_order):
            return
        self._copies[number] = board.drafts[-1]
        board.drafts[-1].is_closed = True
        readers = {source}
        for each in range(source, at):
            if not readers.isdisjoint(self.steps[each].operands):
                readers.add(each)
        # Changes that are made from the old value must be finished before the first is written.
        early = readers.intersection(changes)
        if early and 2 * sum(self.steps[each].nbytes for each in early) <= step.nbytes:
            board.stored.update(early)
            for draft in board.drafts[first:]:
                draft.is_closed = True

    def in_place(self) -> dict[int, Draft]:
        """The carried values that nothing reads once they have been copied, with those copies."""
        last_reader: dict[Slot, int] = {}
        for draft in reversed(self.board.drafts if self._copies else []):
            last_reader |= dict.fromkeys(draft.sources().values(), draft.number)
        copies = self._copies.items()
        return {k: copy for k, copy in copies if last_reader[Slot("input", k)] == copy.number}

    def result(self, control: int, index: int) -> Slot:
        """Where a loop or a branch leaves one of its values."""
        if control not in self.results:
            op = self.steps[control].op
            assert isinstance(op, Control)
            steps, outputs = op.bodies[0].steps, op.bodies[0].outputs
            self.results[control] = [self.board.temporary(steps[at].nbytes) for at in outputs]
        return self.results[control][index]

    def control(self, at: int, op: Control) -> None:
        """Adds a loop or a branch, after the launches that give a loop its first values."""
        operands, results = self.steps[at].operands, self.results.pop(at)
        carried = results if isinstance(op, Loop) else []
        captured = dict(list(enumerate(operands))[len(carried) :])
        scalars = {
            number: self.steps[each].op
            for number, each in captured.items()
            if isinstance(self.steps[each].op, Constant | Parameter)
        }
        bodies = tuple(_with_scalars(body, scalars) for body in op.bodies)
        leaves = (step.op for body in bodies for step in body.steps if step.nbytes)
        read = {0, *(leaf.index for leaf in leaves if isinstance(leaf, Input))}
        wanted = {k: self.board.unshaped(each) for k, each in captured.items() if k in read}
        inner = Loop(bodies[0], op.trips) if isinstance(op, Loop) else Branch(bodies)

        def nested(slots: dict[int, Slot]) -> Nested:
            inputs = {number: slots[each] for number, each in wanted.items()}
            origin = min(self.board.prepared.origins[at])
            return Nested(inner, dict(enumerate(carried)) | inputs, results, origin)

        _Opaque(self.board, list(wanted.values()), nested)
        first = zip(map(self.board.unshaped, operands), carried, strict=False)
        self._write([_Part(each, slot) for each, slot in first if self.steps[each].nbytes])


def _with_scalars(body: Graph, scalars: Mapping[int, Primitive]) -> Graph:
    """`body` with the plan's own constants and parameters in place of some inputs."""
    steps = (
        step._replace(op=scalars.get(step.op.index, step.op))
        if isinstance(step.op, Input)
        else step
        for step in body.steps
    )
    return Graph(tuple(steps), body.outputs)
