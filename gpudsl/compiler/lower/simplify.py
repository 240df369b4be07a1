"""Algebraic simplification. No rule changes any result, but for how a power is rounded.

an empty tensor        ->  a broadcast constant
sum or prod of none    ->  0 or 1
x ** 2                 ->  x * x
x ** -1.5              ->  an operation of its own, as for each of `CONSTANT_POWERS`
a * b, 0 if either is  ->  an operation of its own, as for the like quotient
assemble of assembles  ->  one assemble
equal steps            ->  one step
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from gpudsl.base.dtypes import is_float
from gpudsl.graph.graph import Graph, Shape, Step
from gpudsl.graph.primitives import Assemble, Constant, Map, Reduce, Slice
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.graph.scalar_ops import CONSTANT_POWERS

_MOST_MERGED_PARTS = 16  # A longer chain of updates is cut, so that the work stays linear.


def simplify(graph: Graph) -> Graph:
    """`graph` after the rules of this module."""
    rules = [
        Rule(object, _empty_tensor),
        Rule(Reduce, _empty_reduction),
        Rule(Map, _constant_power),
        Rule(Map, _guarded_product),
        Rule(Assemble, _merge_assemblies),
    ]
    return rewrite(graph, rules, cse=True)


def _empty_tensor(rewriter: Rewriter, step: Step) -> Replacement:
    return rewriter.full(0, step.shape, step.dtype) if 0 in step.shape else None


def _empty_reduction(rewriter: Rewriter, step: Step) -> Replacement:
    assert isinstance(step.op, Reduce)
    if 0 not in rewriter.steps[step.operands[0]].shape:
        return None
    return rewriter.full(step.op.monoid == "prod", step.shape, step.dtype)


def _constant_power(rewriter: Rewriter, step: Step) -> Replacement:
    assert isinstance(step.op, Map)
    if step.op.name != "pow":
        return None
    exponent, _, _, dtype = rewriter.steps[step.operands[1]]
    if not isinstance(exponent, Constant):
        return None
    base, y = step.operands[0], exponent.value(dtype).item()
    if y == 2:
        return rewriter.add(Map("multiply"), [base, base], step.shape, step.dtype)
    if is_float(dtype) and y in CONSTANT_POWERS:
        return rewriter.add(Map(CONSTANT_POWERS[y]), [base], step.shape, step.dtype)
    return None


def _guarded_product(rewriter: Rewriter, step: Step) -> Replacement:
    """`where((a == 0) | (b == 0), 0, a * b)`, of which derivatives are made, as one operation.

    In parts, fusion would count the work behind `a` and `b` twice, and might store the tests.
    """
    steps = rewriter.steps
    if step.op != Map("where") or not is_float(step.dtype):
        return None
    (either, tests, _, _), zero, (op, factors, shape, _) = (steps[x] for x in step.operands)
    is_shaped = either == Map("bitwise_or") and shape == step.shape and _is_constant(zero, 0.0)
    if not (is_shaped and isinstance(op, Map) and op.name in ("multiply", "divide")):
        return None
    a, b = (_compared(steps, test, 0.0) for test in tests)
    if op.name == "divide" and (magnitude := _compared(steps, tests[1], math.inf)) is not None:
        b = steps[magnitude].operands[0] if steps[magnitude].op == Map("abs") else None
    elif op.name == "divide":
        return None
    if (a, b) != factors:
        return None
    return rewriter.add(Map(f"{op.name}_or_zero"), factors, step.shape, step.dtype)


def _compared(steps: Sequence[Step], position: int, value: float) -> int | None:
    """The `x` for which a step is `x == value`, if there is one."""
    op, operands, _, _ = steps[position]
    return operands[0] if op == Map("equal") and _is_constant(steps[operands[1]], value) else None


def _is_constant(step: Step, value: float) -> bool:
    return (
        step.op == Constant(np.array(value, step.dtype).tobytes())
        if is_float(step.dtype)
        else False
    )


def _merge_assemblies(rewriter: Rewriter, step: Step) -> Replacement:
    """An assembly with no other use gives its parts to the outer one, which saves a buffer."""
    assert isinstance(step.op, Assemble)
    places, parts = list[Slice](), list[int]()
    for number, (place, operand) in enumerate(zip(step.op.places, step.operands, strict=True)):
        inner, inner_parts, _, _ = rewriter.steps[operand]
        is_small = len(inner_parts) < _MOST_MERGED_PARTS
        if isinstance(inner, Assemble) and is_small and rewriter.is_sole_use(number):
            shapes = (rewriter.steps[part].shape for part in inner_parts)
            places += map(partial(_composed, place), inner.places, shapes)
            parts += inner_parts
        else:
            places.append(place)
            parts.append(operand)
    return rewriter.add(Assemble(tuple(places)), parts, step.shape, step.dtype)


def _composed(outer: Slice, inner: Slice, shape: Shape) -> Slice:
    """The slice `inner`, of this `shape`, of the slice `outer`. An axis of length 1 has step 1."""
    starts = zip(outer.starts, outer.steps, inner.starts, strict=True)
    steps = zip(outer.steps, inner.steps, shape, strict=True)
    return Slice(
        tuple(start + step * offset for start, step, offset in starts),
        tuple(a * b if length > 1 else 1 for a, b, length in steps),
    )
