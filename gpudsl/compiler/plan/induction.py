"""Induction variables in a loop that is one kernel: affine addresses, and recurrences in registers.

    for t: x[clamp(t + 1)] = f(x[clamp(t)])    ->    r = x[0]; for t: x[t + 1] = r = f(r)

Each loop counter becomes an axis of the kernel. An index that is affine in those, and always in
range, then needs no clamp. An element that an earlier pass wrote is passed on in a register
(predictive commoning), which takes a store and a load off the loop's critical path.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from gpudsl.base.dtypes import I64, is_half, is_integer
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion import loop_kernel as lk
from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.lower.ops import Counter, ScalarArgument
from gpudsl.compiler.plan.addresses import affine_form
from gpudsl.graph.graph import Shape
from gpudsl.graph.primitives import OPERATION_OF, Constant

_LONGEST_DISTANCE = 4  # In passes, from the write of an element to a read that is forwarded.
# A mask that is part of the code lets a back end shorten a chain of bit operations.
_WANT_LITERALS = k.Apply("bitwise_and"), k.Apply("bitwise_or"), k.Apply("bitwise_xor")


class Induction:
    """The axes of a loop kernel: those of its strips, and then one for each counter in use."""

    def __init__(self, strips: Shape) -> None:
        self.axes = [Axis(extent, None) for extent in strips]
        self.counters: dict[Counter, int] = {}

    def axis(self, counter: Counter) -> int:
        """The axis that stands for `counter`."""
        if counter not in self.counters:
            self.counters[counter] = len(self.axes)
            self.axes.append(Axis(counter.trips, None))
        return self.counters[counter]

    def located(self, value: k.Value, scalars: Sequence[ScalarArgument]) -> k.Value:
        """A position on its axis if `value` is a counter, and else the same value."""
        if isinstance(value.op, k.Scalar) and isinstance(x := scalars[value.op.number], Counter):
            return value._replace(op=k.Position(Affine.of(self.axis(x))))
        return value

    def rewrite(
        self, stage: k.Kernel, scalars: Sequence[ScalarArgument], held: Mapping[int, Affine]
    ) -> k.Kernel:
        """A straight-line kernel with its counters as positions, and its affine indices folded."""
        offsets = self._offsets(stage, self.forms(stage, scalars, held, on_strips=True))
        scatters = [n for n, x in enumerate(stage.values) if isinstance(x.op, k.Scatter)]
        if not _can_be_writes(stage, scatters, offsets):
            offsets = {n: x for n, x in offsets.items() if n not in scatters}
        live = {*scatters, *(write.value for write in stage.writes)}
        for number, (_, operands, _) in reversed(list(enumerate(stage.values))):
            live.update(
                (operands[1:2] if number in offsets else operands) if number in live else ()
            )

        values, new, writes = k.Values(), dict[int, int](), list[k.Write]()

        def operand(number: int, user: k.Expression) -> int:
            op, _, dtype = stage.values[number]
            scalar = scalars[op.number] if isinstance(op, k.Scalar) else None
            if user in _WANT_LITERALS and isinstance(scalar, Constant) and is_integer(dtype):
                return values.add(scalar, (), dtype)
            return new[number]

        for number in sorted(live):
            op, operands, dtype = self.located(stage.values[number], scalars)
            if isinstance(op, k.Gather) and number in offsets:
                new[number] = values.add(k.Read(op.buffer, offsets[number]), (), dtype)
            elif isinstance(op, k.Scatter) and number in offsets:
                value = new[operands[1]]
                if op.combine != "set":
                    old = values.add(k.Read(op.buffer, offsets[number]), (), dtype)
                    value = values.add(k.Apply(OPERATION_OF[op.combine]), (old, value), dtype)
                writes.append(k.Write(op.buffer, offsets[number], value))
            else:
                new[number] = values.add(op, tuple([operand(x, op) for x in operands]), dtype)
        writes += (write._replace(value=new[write.value]) for write in stage.writes)
        return stage._replace(values=values.done(), writes=tuple(writes))

    def forms(
        self,
        kernel: k.Kernel,
        scalars: Sequence[ScalarArgument],
        held: Mapping[int, Affine],
        *,
        on_strips: bool,
    ) -> dict[int, Affine]:
        """The values that are affine in the axes, given what some scalar buffers hold.

        The kernel's own axes count only if it is `on_strips`.
        """
        forms = dict[int, Affine]()
        for number, (op, operands, dtype) in enumerate(kernel.values):
            known = [forms[x] for x in operands if x in forms]
            if isinstance(op, k.Read) and op.buffer in held:
                forms[number] = held[op.buffer]
            elif isinstance(op, k.Position) and (on_strips or not op.offset.terms):
                forms[number] = op.offset
            elif dtype == I64 and len(known) == len(operands):
                source = scalars[op.number] if isinstance(op, k.Scalar) else op
                if isinstance(source, Counter):
                    forms[number] = Affine.of(self.axis(source))
                elif (form := affine_form(source, known)) is not None:
                    forms[number] = form
        return forms

    def _offsets(self, stage: k.Kernel, forms: Mapping[int, Affine]) -> dict[int, Affine]:
        """The address of each gather and scatter whose index is affine and within its range."""
        offsets = {}
        for number, (op, operands, _) in enumerate(stage.values):
            if isinstance(op, k.Gather | k.Scatter) and operands[0] in forms:
                low, high = (index := forms[operands[0]]).bounds(self.axes)
                if low >= 0 and high < op.length:
                    offsets[number] = Affine.weighted([(op.offset, 1), (index, op.stride)])
        return offsets


def _can_be_writes(stage: k.Kernel, scatters: Sequence[int], offsets: dict[int, Affine]) -> bool:
    """Whether a stage's scatters can all read first, and then write, in the buffer's own dtype."""
    for op, operands, dtype in (stage.values[number] for number in scatters):
        assert isinstance(op, k.Scatter)
        if stage.values[operands[1]].dtype != dtype or (is_half(dtype) and op.combine != "set"):
            return False
    if not all(number in offsets for number in scatters):
        return False
    pairs = itertools.combinations([offsets[number] for number in scatters], 2)
    return all(a.terms == b.terms and a != b for a, b in pairs)


def recurrences(body: lk.Block, axis: int, values: Sequence[k.Value]) -> Iterator[lk.Recurrence]:
    """The writes of a loop's `body` that later passes read back. `axis` is that of its counter."""
    stages = [item for item in body if isinstance(item, lk.Stage)]
    reads = {values[v].op: v for stage in stages for v in stage.values}
    writes = [write for stage in stages for write in stage.writes]
    unseen = lk.written([item for item in body if not isinstance(item, lk.Stage)], values)
    unseen |= {op.buffer for op in reads if isinstance(op, k.Scatter)}
    for write in writes:
        buffer, (terms, constant), _ = write
        if buffer in unseen or not (step := write.offset.stride(axis)):
            continue
        rivals = [other.offset for other in writes if other.buffer == buffer]
        rivals.remove(write.offset)
        if any(x.terms != terms or (x.constant - constant) % step == 0 for x in rivals):
            continue
        distances = range(1, _LONGEST_DISTANCE + 1)
        earlier = (k.Read(buffer, Affine(terms, constant - n * step)) for n in distances)
        if found := tuple(reads[op] for op in itertools.takewhile(reads.__contains__, earlier)):
            yield lk.Recurrence(write.value, found)
