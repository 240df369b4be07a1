"""Contiguous loads for indices that are contiguous nearly everywhere.

An index such as `(i + 1) % n`, or `k - i` with negative values wrapped, is affine but for a few
breaks. A vector that has no break in it can be loaded whole, and only the others lane by lane.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL, I64, U64, DType
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.context import EmitterContext

_COMPARISONS: dict[str, Callable[[Term, Term], Term]] = {
    "less": operator.lt,
    "less_equal": operator.le,
}


class _Line(NamedTuple):
    """Lane `n` of a value is `first + n * step`, provided that all of `conditions` hold."""

    first: Term
    step: int
    conditions: tuple[Term, ...] = ()


def speculative_read(context: EmitterContext, value_id: int, op: k.Read, dtype: DType) -> Term:
    """Loads the lanes that lie within the buffer."""
    b, vector, key = context.builder, context.vector, ("speculative", value_id)
    assert op.size is not None
    memory, first = context.buffer_pointer(op.buffer), context.position(op.offset, key)
    last_element = b.size(("last", op.buffer), op.size - 1)

    def clamped(offset: Term) -> Term:
        inside = offset.bitcast(U64).apply("min", last_element.bitcast(U64)).bitcast(I64)
        return b.load(b.access(memory, inside), dtype, 1)

    if vector is None or not (stride := op.offset.stride(vector.axis)):
        return clamped(first)
    step, count = (
        context.lane_stride(stride),
        b.literal(vector.lanes) if vector.count is None else vector.count,
    )
    ends = first, first + step * (count - 1)
    if step.known is None:
        low, high = ends[0].apply("min", ends[1]), ends[0].apply("max", ends[1])
    else:
        low, high = ends if stride > 0 else ends[::-1]
    # One unsigned comparison tests both ends. What it compares with is the same for each vector.
    room = last_element + 1 - (abs(step) * (count - 1))
    is_inside = low.bitcast(U64) < room.apply("max", 0).bitcast(U64)
    result = Accumulator(context.zero(dtype).splat(vector.lanes))
    with b.when(is_inside):
        result.set(b.load(b.access(memory, first, step, vector.count), dtype, vector.lanes))
    with b.when(_not(is_inside)), b.when((b.pin(high) >= 0) & (b.pin(low) <= last_element)):
        lanes = b.private(dtype, vector.lanes)
        with b.loop(0, count) as lane:
            b.store(b.access(lanes, lane), clamped(first + step * lane))
        result.set(b.load(b.access(lanes, b.literal(0)), dtype, vector.lanes))
    return result.get()


def sliding_gather(
    context: EmitterContext, value_id: int, op: k.Gather, gather: Callable[[], Term]
) -> Term | None:
    """Loads whole vectors where it can, and else calls `gather`. None if it never can."""
    b, vector, (_, (position,), dtype) = (
        context.builder,
        context.vector,
        context.kernel.values[value_id],
    )
    if vector is None or op.stride != 1 or op.offset.stride(vector.axis):
        return None
    slope = context.kernel.slope(position)
    if slope is None or abs(slope.stride(vector.axis)) != 1:
        return None
    last_lane = b.literal(vector.lanes - 1) if vector.count is None else vector.count - 1
    if (line := _line(context, position, last_lane)) is None:
        return None
    length = b.size(("length", value_id), op.length).bitcast(U64)
    ends = line.first, line.first + last_lane * line.step
    is_whole = reduce(
        operator.and_, [*line.conditions, *(end.bitcast(U64) < length for end in ends)]
    )
    result = Accumulator(context.zero(dtype).splat(vector.lanes))
    with b.when(is_whole):
        first = context.position(op.offset, ("indirect", value_id)) + line.first
        access = b.access(context.buffer_pointer(op.buffer), first, line.step, vector.count)
        result.set(b.load(access, dtype, vector.lanes))
    with b.when(_not(is_whole)):
        # The positions are computed again in here, so that the usual case does without them.
        terms, index = dict(context.terms), context.index[vector.axis]
        context.index[vector.axis] = b.pin(index)
        _recompute(context, position)
        positions = context.terms[position]
        varies = (positions != positions.extract(0, 1)).any()
        with b.when(varies):
            context.terms[position] = b.pin(positions)
            result.set(gather())
        with b.when(_not(varies)):  # They have been clipped.
            context.terms[position] = b.pin(positions).extract(0, 1)
            result.set(gather())
        context.terms, context.index[vector.axis] = terms, index
    return result.get()


def _not(condition: Term) -> Term:
    return condition ^ condition.builder.literal(1, BOOL)


def _recompute(context: EmitterContext, value_id: int) -> None:
    if context.terms[value_id].lanes > 1:
        for operand in context.kernel.values[value_id].operands:
            _recompute(context, operand)
        context.terms[value_id] = context.evaluate(value_id)


def _line(context: EmitterContext, value_id: int, last_lane: Term) -> _Line | None:
    """The lanes of a value for which `Kernel.slope` has found a slope."""
    (op, operands, _), vector = context.kernel.values[value_id], context.vector
    assert vector is not None
    if context.terms[value_id].lanes == 1:
        return _Line(context.terms[value_id], 0)
    if isinstance(op, k.Position):
        step = op.offset.stride(vector.axis)
        return (
            _Line(context.position(op.offset, ("position", value_id)), step)
            if abs(step) == 1
            else None
        )
    assert isinstance(op, k.Apply)
    test = context.kernel.values[operands[0]]
    inputs = (*test.operands, *operands[1:]) if op.name == "where" else operands
    if op.name == "where" and context.terms[operands[0]].lanes == 1:
        inputs = operands[1:]
    found = [_line(context, operand, last_lane) for operand in inputs]
    lines = [line for line in found if line is not None]
    if len(lines) < len(found):
        return None
    conditions = tuple(condition for line in lines for condition in line.conditions)
    firsts = [line.first for line in lines]
    if op.name == "negative":
        return _Line(-firsts[0], -lines[0].step, conditions)
    if op.name in ("add", "subtract"):
        combine = operator.add if op.name == "add" else operator.sub
        return _Line(combine(*firsts), combine(lines[0].step, lines[1].step), conditions)
    if len(lines) == 2 and op.name == "where":
        return _Line(context.terms[operands[0]].select(*firsts), lines[0].step, conditions)
    # What follows compares the two ends of a vector, so no lane between them may overflow.
    lasts = [line.first + last_lane * line.step for line in lines[:2]]
    for line, last in zip(lines, lasts, strict=False):
        if line.step:
            conditions += (line.first <= last if line.step > 0 else last <= line.first,)
    if op.name == "where":
        assert isinstance(test.op, k.Apply)
        at_first, at_last = (_COMPARISONS[test.op.name](*ends[:2]) for ends in (firsts, lasts))
        return _Line(
            at_first.select(*firsts[2:]), lines[2].step, (*conditions, _not(at_first ^ at_last))
        )
    (first, bound), last, step = firsts, lasts[0], lines[0].step
    if op.name == "remainder":
        first = context.arithmetic.apply("remainder", firsts, I64)
        last = first + last_lane * step
        return _Line(first, step, (*conditions, bound > 0, last >= 0, last < bound))
    holds = [end <= bound if op.name == "minimum" else end >= bound for end in (first, last)]
    return _Line(first, step, (*conditions, *holds))
