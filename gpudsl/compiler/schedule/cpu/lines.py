"""Integers that are piecewise linear along a loop, such as `clip(k - i, 0, n)` or `(i + 1) % n`.

From a given position, scalar code finds each one's value, its slope, and how far those hold. Over
that *segment* a comparison of them has one result, and a gather at one reads consecutive elements.
"""

import operator
from collections.abc import Set
from functools import reduce
from typing import NamedTuple

from gpudsl.base.dtypes import I64, U64, extremes, is_integer
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.context import EmitterContext

FAR = 1 << 62  # Beyond any loop.
_NEAR = 1 << 60  # Numbers below this can be subtracted, and moved along a loop, with no overflow.


class Slopes:
    """The static analysis, along `axis`. Values that move with the loops `inner` are unknown.

    So are those that have lanes `across` an outer axis, among which are all of `wide`.

    Attributes:
        of: For each integer that is piecewise linear, its slope where it is not flat: 0, 1 or -1.
        moving: The values that change within the loop.
        varying: Those, and the wide ones: all that are not one scalar before the loop.
        tests: The comparisons of such integers that change along the loop.
        gathers: The gathers that move by at most one element at each step.
    """

    def __init__(
        self,
        kernel: k.Kernel,
        axis: int,
        inner: Set[int | None] = frozenset(),
        across: int | None = None,
        wide: Set[int] = frozenset(),
    ) -> None:
        self.kernel, self.axis, self.inner = kernel, axis, inner | {across}
        self.of, self.moving, self.varying = dict[int, int](), set[int](), set[int]()
        self.tests, self.gathers = set[int](), set[int]()
        for value_id, (op, operands, dtype) in enumerate(kernel.values):
            moves = {x for x, _ in op.offset.terms} if isinstance(op, k.ADDRESSED) else set()
            moves.update(op.axes if isinstance(op, k.Fold) else ())
            if {axis, *inner} & moves or not self.moving.isdisjoint(operands):
                self.moving.add(value_id)
            is_wide = value_id in wide or across in moves
            if value_id in self.moving or is_wide or not self.varying.isdisjoint(operands):
                self.varying.add(value_id)
            slopes = [self.of[x] for x in operands if x in self.of]
            if value_id not in self.varying:
                self.of |= {value_id: 0} if is_integer(dtype) and dtype != U64 else {}
            elif op in k.COMPARISONS and len(slopes) == 2 and 0 in slopes:
                self.tests.add(value_id)
            elif isinstance(op, k.Gather) and slopes and op.stride == 1:
                self.gathers.update([] if {axis, *self.inner} & moves else [value_id])
            elif (slope := self._slope(value_id, slopes)) in (0, 1, -1):
                self.of[value_id] = slope or 0

    def _slope(self, value_id: int, slopes: list[int]) -> int | None:
        op, operands, dtype = self.kernel.values[value_id]
        if isinstance(op, k.Position):
            is_known = self.inner.isdisjoint(axis for axis, _ in op.offset.terms)
            return op.offset.stride(self.axis) if is_known else None
        if not isinstance(op, k.Apply) or len(slopes) != len(operands) - (op.name == "where"):
            return None
        if op.name == "cast" and dtype != I64:
            source = self.kernel.values[operands[0]].op
            if not (isinstance(source, k.Position) and is_integer(dtype) and dtype != U64):
                return None
            (low, high), (least, most) = source.offset.bounds(self.kernel.axes), extremes(dtype)
            return slopes[0] if least <= low and high <= most else None
        if dtype != I64:
            return None
        if op.name == "where":
            is_decided = operands[0] in self.tests or operands[0] not in self.varying
            return (slopes[0] or slopes[1]) if is_decided and slopes[0] != -slopes[1] else None
        if sum(x in self.varying for x in operands) > 1:
            return None
        if op.name in k.SIGNS:
            return sum(map(operator.mul, k.SIGNS[op.name], slopes))
        is_cut = op.name in ("cast", "minimum", "maximum")
        return sum(slopes) if is_cut or (op.name == "remainder" and slopes[0]) else None


class Line(NamedTuple):
    """At `n` steps into a segment an integer is `first + n * step`. Both are int64 scalars."""

    first: Term
    step: Term


class Segment:
    """The stretch of a loop from `start` on, over which all that is asked of it holds."""

    def __init__(self, context: EmitterContext, slopes: Slopes, start: Term) -> None:
        self.context, self.builder, self.slopes, self.start = (
            context,
            context.builder,
            slopes,
            start,
        )
        self._lines, self._tests = dict[int, Line](), dict[int, Term]()
        self._limits = [self.builder.literal(FAR)]

    def length(self) -> Term:
        """For how many positions the answers so far hold. It may be 0."""
        return reduce(lambda a, b: a.apply("min", b), self._limits)

    def line(self, value_id: int) -> Line:
        """One of `slopes.of`."""
        if value_id not in self._lines:
            self._lines[value_id] = self._line(value_id)
        return self._lines[value_id]

    def holds(self, value_id: int) -> Term:
        """One of `slopes.tests`, or a bool that does not vary."""
        if value_id not in self.slopes.varying:
            return self.context.terms[value_id]
        if value_id not in self._tests:
            op, operands, _ = self.slopes.kernel.values[value_id]
            left, right = map(self.line, operands)
            self._tests[value_id] = self._is_below(left, right, is_strict=op == k.COMPARISONS[0])
        return self._tests[value_id]

    def positions(self, value_id: int) -> Line:
        """Where one of `slopes.gathers` reads, after clamping."""
        b, (op, (position,), _) = self.builder, self.slopes.kernel.values[value_id]
        assert isinstance(op, k.Gather)
        last = Line(b.size(("last", op.buffer, op.stride, op.length), op.length - 1), b.literal(0))
        below = self._extreme("minimum", self.line(position), last)
        return self._extreme("maximum", below, Line(b.literal(0), b.literal(0)))

    def load(self, value_id: int, positions: Line) -> Term:
        """That gather, for the current vector, which lies within the segment."""
        context, b = self.context, self.builder
        (op, (position,), dtype), vector = self.slopes.kernel.values[value_id], context.vector
        assert isinstance(op, k.Gather)
        assert vector is not None
        memory, slope = context.buffer_pointer(op.buffer), self.slopes.of[position]
        first = context.position(op.offset, ("indirect", value_id)) + positions.first
        result, index = (
            Accumulator(context.zero(dtype).splat(vector.lanes)),
            context.index[vector.axis],
        )
        with b.when(positions.step != 0):
            here = first - self.start * slope + index * slope
            result.set(
                b.load(b.access(memory, here, slope or 1, vector.count), dtype, vector.lanes)
            )
        with b.when(positions.step == 0):
            result.set(b.load(b.access(memory, first), dtype, 1))
        return result.get()

    def _line(self, value_id: int) -> Line:
        context, b = self.context, self.builder
        op, operands, _ = self.slopes.kernel.values[value_id]
        if value_id not in self.slopes.varying:
            return Line(context.terms[value_id].convert(I64), b.literal(0))
        if isinstance(op, k.Position):
            axis, key = self.slopes.axis, ("position", value_id)
            step = op.offset.stride(axis)
            first = context.position(op.offset.fixed({axis: 0}), key) + self.start * step
            return Line(first, b.literal(step))
        assert isinstance(op, k.Apply)
        if op.name == "where":
            return _select(self.holds(operands[0]), *map(self.line, operands[1:]))
        lines = list(map(self.line, operands))
        if op.name == "cast":
            return lines[0]
        if op.name == "negative":
            return Line(-lines[0].first, _negated(lines[0].step))
        one, other = lines
        if op.name == "add":
            return Line(one.first + other.first, one.step + other.step)
        if op.name == "subtract":
            return Line(one.first - other.first, one.step + _negated(other.step))
        if op.name != "remainder":
            return self._extreme(op.name, one, other)
        first = context.arithmetic.apply("remainder", [one.first, other.first], I64)
        room = (one.step > 0).select(other.first - first, (one.step < 0).select(first + 1, FAR))
        self._limits.append(((other.first > 0) & is_near(one.first)).select(room, 0))
        return Line(first, one.step)

    def _extreme(self, name: str, one: Line, other: Line) -> Line:
        """Of two that are equal for now, it takes the one that then stays ahead."""
        pair = (one, other) if name == "minimum" else (other, one)
        return _select(self._is_below(*pair, is_strict=None), one, other)

    def _is_below(self, left: Line, right: Line, *, is_strict: bool | None) -> Term:
        """One of the two is flat. If `is_strict` is None, a tie goes as the next step will."""
        closing = left.step + _negated(right.step)
        tie = (closing < 0).convert(I64) if is_strict is None else int(not is_strict)
        gap = right.first - left.first + tie  # It holds while `n * closing < gap`.
        holds = gap > 0
        flips = holds.select((closing > 0).select(gap, FAR), (closing < 0).select(1 - gap, FAR))
        flips = flips + 1 if is_strict is None else flips  # Either will do at the tie.
        self._limits.append((is_near(left.first) & is_near(right.first)).select(flips, 0))
        return holds


def _negated(step: Term) -> Term:
    return -step if step.known is None else step.like(-step.known)


def is_near(x: Term) -> Term:
    """Whether an int64 is so far from the ends of its range that it cannot wrap in a loop."""
    return (x + _NEAR).bitcast(U64) < 2 * _NEAR


def _select(holds: Term, one: Line, other: Line) -> Line:
    is_same = one.step.known is not None and one.step.known == other.step.known
    step = one.step if is_same else holds.select(one.step, other.step)
    return Line(holds.select(one.first, other.first), step)
