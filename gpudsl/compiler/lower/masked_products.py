"""Lets a mask on one factor narrow a sum of products, if the other factor is known to be finite.

    sum(a * where(m, x, 0))    ->    sum(where(m | ~all(isfinite(a)), a * where(m, x, 0), 0))

A masked term is `a * 0`, which adds nothing unless `a` is infinite or NaN. In a loop that captures
`a`, the test for that is invariant, and so is made once.
"""

import math
from collections.abc import Sequence
from functools import partial

from gpudsl.base.dtypes import is_float
from gpudsl.compiler.lower.facts import behind_views
from gpudsl.compiler.lower.hoisting import hoist_invariants
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Constant, Input, Iota, Loop, Map, Reduce, View
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite

_LEAST_TERMS = 256  # In a shorter sum there is too little to skip.
_DEEPEST_MASK = 6


def narrow_masked_products(graph: Graph) -> Graph:
    """`graph` after that rule, in each loop. Products must have been inlined."""
    fired: list[int] = []

    def in_loop(rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Loop)
        rule = partial(_narrow, step.op.body, fired)
        body = rewriter.body(0, [Rule(Reduce, rule), Rule(Loop, in_loop)])
        return rewriter.keep(step._replace(op=Loop(body, step.op.trips)))

    narrowed = rewrite(graph, [Rule(Loop, in_loop)])
    return hoist_invariants(narrowed) if fired else graph


def _narrow(body: Graph, fired: list[int], rewriter: Rewriter, step: Step) -> Replacement:
    assert isinstance(step.op, Reduce)
    steps, (terms,) = rewriter.steps, step.operands
    product = steps[terms]
    length = math.prod(product.shape[axis] for axis in step.op.axes)
    is_long = length >= _LEAST_TERMS and product.nbytes > 0
    if step.op.monoid != "sum" or product.op != Map("multiply") or rewriter.source is not body:
        return None
    for masked, other in (product.operands, product.operands[::-1]) if is_long else ():
        select, factor = steps[behind_views(steps, masked)], behind_views(steps, other)
        source = steps[factor].op
        is_captured = isinstance(source, Input) and source.index >= len(body.outputs)
        if is_masked(steps, masked) and (is_captured or not is_float(step.dtype)):
            fired.append(terms)
            mask = _same_views(rewriter, masked, select.operands[0])
            return rewriter.add(step.op, rewriter.expand(_guarded, terms, mask, factor), *step.type)
    return None


def is_masked(steps: Sequence[Step], step_id: int) -> bool:
    """Whether a step is a view of `where(mask, x, 0)`, for a mask that tests positions."""
    op, operands, _, dtype = steps[behind_views(steps, step_id)]
    if op != Map("where") or not _is_range(steps, operands[0], 0):
        return False
    zero = steps[operands[2]].op
    return isinstance(zero, Constant) and bool(zero.value(dtype) == 0)


def _is_range(steps: Sequence[Step], root: int, depth: int) -> bool:
    """Whether a step is computed from positions and scalars alone, and has some position."""
    op, operands, _, _ = steps[root]
    tensors = [x for x in operands if steps[x].shape]
    if not isinstance(op, Map | View) or depth > _DEEPEST_MASK:
        return isinstance(op, Iota)
    return bool(tensors) and all(_is_range(steps, x, depth + 1) for x in tensors)


def _same_views(rewriter: Rewriter, viewed: int, mask: int) -> int:
    """`mask`, seen through the views that `viewed` is."""
    op, operands, shape, _ = rewriter.steps[viewed]
    if not isinstance(op, View):
        return mask
    inner = _same_views(rewriter, operands[0], mask)
    return rewriter.add(op, [inner], shape, rewriter.steps[mask].dtype)


def _guarded(terms: Node, mask: Node, factor: Node) -> list[Node]:
    if is_float(factor.dtype):
        is_wild = apply("not_equal", apply("subtract", factor, factor), 0)
        any_wild = node.reshape(node.reduce("max", is_wild, tuple(range(len(factor.shape)))), ())
        mask = apply("bitwise_or", mask, any_wild)
    return [apply("where", mask, terms, 0)]
