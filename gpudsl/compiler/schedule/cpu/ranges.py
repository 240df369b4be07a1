"""Narrows a loop to the range of a mask, where the iterations outside it would change nothing.

    for i < n: total += where(i < k, f(i), 0)    ->    for i < min(n, k): the same

Such an iteration adds a reduction's identity, or stores an element that it has just read from the
same place. The body keeps its mask, so the range only has to include all that the mask selects.
"""

from collections.abc import Iterator, Set
from typing import NamedTuple

import numpy as np

from gpudsl.base.dtypes import I64, extremes, is_float, is_integer
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.context import EmitterContext
from gpudsl.graph.primitives import Constant

_FAR, _NEAR = 1 << 62, 1 << 55  # Beyond any loop; and so small that no mask's sum overflows.
_DEEPEST = 4  # Of the logic in a mask, and of the arithmetic in a position.
_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}


class _Line(NamedTuple):
    """At position `i` of the loop, an integer is `first + step * i`."""

    first: Term
    step: int


def active_range(context: EmitterContext, loop: Loop) -> tuple[Term, Term] | None:
    """The start and the stop outside of which `loop` has no effect, if there are such."""
    values = context.kernel.values
    inside = [values[v].op for nested in loop.walk() for v in nested.values()]
    has_effects = any(isinstance(op, k.Scatter | k.Scan | k.Run) for op in inside)
    if loop.axis is None or has_effects or loop.fills is not None:
        return None
    masks = {_fold_mask(context, fold) for fold in loop.folds}
    masks |= {_write_mask(context, write) for nested in loop.walk() for write in nested.writes}
    if len(masks) != 1 or (mask := masks.pop()) is None:
        return None
    inner = {nested.axis for nested in loop.walk()} - {loop.axis}
    ranges = list(_Ranges(context, loop.axis, inner).of(*mask, 0))
    if not ranges:
        return None
    start, stop = ranges[0]
    for low, high in ranges[1:]:
        start, stop = start.apply("max", low), stop.apply("min", high)
    return start, stop


def _write_mask(context: EmitterContext, write: k.Write) -> tuple[int, bool] | None:
    """A condition, and the value that it must have for `write` to change anything."""
    values = context.kernel.values
    op, operands, _ = values[write.value]
    for number in (1, 2) if op == k.Apply("where") else ():
        if values[operands[number]].op == k.Read(write.buffer, write.offset):
            return operands[0], number == 2
    return None


def _fold_mask(context: EmitterContext, value_id: int) -> tuple[int, bool] | None:
    """The same for a reduction's term."""
    values = context.kernel.values
    fold, (term,), _ = values[value_id]
    op, operands, dtype = values[term]
    assert isinstance(fold, k.Fold)
    least, greatest = (-np.inf, np.inf) if is_float(dtype) else extremes(dtype)
    identity = {"sum": 0, "min": greatest, "max": least}.get(fold.monoid)
    for number in (1, 2) if op == k.Apply("where") and identity is not None else ():
        other = values[operands[number]].op
        if isinstance(other, Constant) and other.value(dtype) == identity:
            return operands[0], number == 2
    return None


class _Ranges:
    """Analyses masks along `axis`, before its loop starts. `inner` has the loops within that."""

    def __init__(self, context: EmitterContext, axis: int, inner: Set[int | None]) -> None:
        self.context, self.values, self.axis = context, context.kernel.values, axis
        self.inner, self.inside = inner, set[int]()
        for value_id, (op, operands, _) in enumerate(self.values):
            moves = {x for x, _ in op.offset.terms} if isinstance(op, k.ADDRESSED) else set()
            moves.update(op.axes if isinstance(op, k.Fold) else ())
            if {axis, *inner} & moves or not self.inside.isdisjoint(operands):
                self.inside.add(value_id)
        self.scalars: list[Term] = []

    def uniform(self, value_id: int) -> Term | None:
        """A value that is known before the loop, and is the same in every lane."""
        term = None if value_id in self.inside else self.context.terms.get(value_id)
        return term if term is not None and term.lanes == 1 else None

    def of(self, mask: int, wanted: bool, depth: int) -> Iterator[tuple[Term, Term]]:
        """Ranges that each include every position where `mask` is `wanted`."""
        b, (op, operands, _) = self.context.builder, self.values[mask]
        if (holds := self.uniform(mask)) is not None:
            yield b.literal(0), holds.select(*map(b.literal, (_FAR, 0) if wanted else (0, _FAR)))
        elif depth < _DEEPEST and op == k.Apply("bitwise_invert"):
            yield from self.of(operands[0], not wanted, depth + 1)
        elif depth < _DEEPEST and op == k.Apply("bitwise_and" if wanted else "bitwise_or"):
            for operand in operands:
                yield from self.of(operand, wanted, depth + 1)
        elif op == k.Lookup(Affine.of(self.axis)):
            table, (element,), _ = self.values[operands[0]]
            assert isinstance(table, k.Table)
            if len(table.axes) == 1:
                along_table = _Ranges(self.context, table.axes[0], {self.axis, *self.inner})
                yield from along_table.of(element, wanted, depth)
        elif op in (k.Apply("less"), k.Apply("less_equal")):
            left, right = operands if wanted else operands[::-1]
            yield from self.below(left, right, is_strict=(op == k.Apply("less")) == wanted)

    def below(self, left: int, right: int, *, is_strict: bool) -> Iterator[tuple[Term, Term]]:
        b, self.scalars = self.context.builder, []
        small, large = self.line(left, 0), self.line(right, 0)
        if small is None or large is None or abs(small.step - large.step) != 1:
            return
        gap = large.first - small.first + (not is_strict)  # It holds if `step * i < gap`.
        start, stop = (b.literal(0), gap) if small.step > large.step else (1 - gap, b.literal(_FAR))
        for part in self.scalars:  # So large a number may wrap, which breaks the order.
            is_near = (part > -_NEAR) & (part < _NEAR)
            start, stop = is_near.select(start, 0), is_near.select(stop, _FAR)
        yield start, stop

    def line(self, value_id: int, depth: int) -> _Line | None:
        context, (op, operands, dtype) = self.context, self.values[value_id]
        if not is_integer(dtype) or (dtype.itemsize == 8 and dtype != I64):
            return None
        if (term := self.uniform(value_id)) is not None:
            self.scalars.append(term.convert(I64))
            return _Line(term.convert(I64), 0)
        if isinstance(op, k.Position):
            moving = {*self.inner} | {context.vector and context.vector.axis}
            if any(axis in moving for axis, _ in op.offset.terms):
                return None
            first = context.position(op.offset.fixed({self.axis: 0}), ("position", value_id))
            return _Line(first, op.offset.stride(self.axis))
        if op == k.Apply("cast") and dtype == I64:
            return self.line(operands[0], depth)
        if op == k.Apply("cast") and isinstance(source := self.values[operands[0]].op, k.Position):
            (low, high), (least, greatest) = (
                source.offset.bounds(context.kernel.axes),
                extremes(dtype),
            )
            return self.line(operands[0], depth) if least <= low and high <= greatest else None
        if not (
            isinstance(op, k.Apply) and op.name in _SIGNS and dtype == I64 and depth < _DEEPEST
        ):
            return None
        first, step = context.builder.literal(0), 0
        for operand, sign in zip(operands, _SIGNS[op.name], strict=True):
            if (line := self.line(operand, depth + 1)) is None:
                return None
            first = first + line.first if sign > 0 else first - line.first
            step += sign * line.step
        return _Line(first, step)
