"""Replaces a division by a power of two with a multiplication, which gives the same bits.

    x / 4    ->    x * 0.25

It comes after `fast_math` has contracted products, since a quotient must still be rounded: it may
overflow, or lose bits as a subnormal.
"""

import math

from gpudsl.compiler.lower.facts import behind_reshapes
from gpudsl.compiler.lower.ops import Reduction
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.primitives import Constant, Map
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite

_MOST_EXPONENT = 13  # Such a power of two and its reciprocal are normal numbers in every dtype.


def multiply_by_reciprocals(graph: Graph) -> Graph:
    """`graph` after the rule of this module. Its reductions must be lowered."""
    has_division = any(step.op == Map("divide") for _, step, _ in graph.nested())
    return rewrite(graph, [Rule(Map, _exact_reciprocal)]) if has_division else graph


def _exact_reciprocal(rewriter: Rewriter, step: Step) -> Replacement:
    """A mean keeps its division, which is rare, so that its code suits every length."""
    dividend = rewriter.steps[behind_reshapes(rewriter.steps, step.operands[0])]
    if step.op != Map("divide") or isinstance(dividend.op, Reduction):
        return None
    divisor, _, _, dtype = rewriter.steps[step.operands[1]]
    if not isinstance(divisor, Constant):
        return None
    fraction, exponent = math.frexp(value := float(divisor.value(dtype)))
    if abs(fraction) != 0.5 or abs(exponent) > _MOST_EXPONENT:
        return None
    reciprocal = rewriter.full(1 / value, (), dtype)
    return rewriter.add(Map("multiply"), [step.operands[0], reciprocal], *step.type)
