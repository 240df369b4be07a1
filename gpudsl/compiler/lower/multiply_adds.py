"""What `fast_math` does to a graph: it contracts a product and a sum to one multiply-add.

%3 = multiply %0 %1
%4 = add %3 %2       ->  %4 = multiply_add %0 %1 %2

Fusion may compute a value in several loops or kernels, and `x - max(x)` is at most 0 only if they
all agree. So contraction is decided here, once for each value, and never by a code generator.
"""

import math
from collections import Counter

from gpudsl.base.dtypes import F32, F64
from gpudsl.compiler.lower.facts import behind_views, extend_facts
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.primitives import Map
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite

_ADD, _SUBTRACT, _MULTIPLY = Map("add"), Map("subtract"), Map("multiply")


def contract_multiply_adds(graph: Graph) -> Graph:
    """`graph` with its sums of products contracted. Its reductions must be lowered."""
    chosen: dict[Rewriter, dict[int, int]] = {}  # For each body.

    def contract(rewriter: Rewriter, step: Step) -> Replacement:
        if rewriter not in chosen:
            chosen[rewriter] = _contractions(rewriter.source)
        if (side := chosen[rewriter].get(rewriter.position)) is None:
            return None
        operands = [*rewriter.steps[step.operands[side]].operands, step.operands[1 - side]]
        if step.op == _SUBTRACT:
            negated = 0 if side else 2
            x = operands[negated]
            operands[negated] = rewriter.add(Map("negative"), [x], *rewriter.steps[x].type)
        return rewriter.add(Map("multiply_add"), operands, step.shape, step.dtype)

    return rewrite(graph, [Rule(Map, contract)])


def _contractions(graph: Graph) -> dict[int, int]:
    """The sums to contract, each with the number of its operand that is the product.

    A product is contracted into all of its users or none, so that they see the same value. Nor is
    it contracted with a broadcast statistic, such as the mean of a row: that was made of rounded
    values, which the difference is meant to cancel.
    """
    steps, facts = graph.steps, extend_facts([], graph.steps)
    sides = {}
    for position, (op, operands, shape, dtype) in enumerate(steps):
        if op not in (_ADD, _SUBTRACT) or dtype not in (F32, F64) or not graph.use_counts[position]:
            continue
        for side in 1, 0:  # The first operand is preferred.
            product, other = steps[operands[side]], behind_views(steps, operands[1 - side])
            is_statistic = facts[other].level and math.prod(steps[other].shape) < math.prod(shape)
            if product.op == _MULTIPLY and product.shape == shape and not is_statistic:
                sides[position] = side
    products = {position: steps[position].operands[side] for position, side in sides.items()}
    takers = Counter(products.values())
    return {k: sides[k] for k, x in products.items() if takers[x] == graph.use_counts[x]}
