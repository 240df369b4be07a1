"""Computes a specialist's result a second time by its plain body, and fails if the two differ."""

import math
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from gpudsl.base.dtypes import is_float
from gpudsl.graph import node
from gpudsl.graph.expressions import Expr, call, on_nodes
from gpudsl.graph.graph import Step, is_multi_result
from gpudsl.graph.matrices import any_at_all
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Call, Result
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.passes.bounds_checks import FailIf
from gpudsl.passes.calls import inline_call
from gpudsl.passes.complex_numbers import PLANAR

# Two orders of one sum differ by at most this many roundings of the sum of the terms' magnitudes:
# the longest serial runs of a tiled specialist and of the general emitter, added up.
_ROUNDINGS = 600
# A transform's error is at most this many epsilons of the largest element of its row.
_NORMWISE_ROUNDINGS = 64


def cross_check(
    rewriter: Rewriter, step: Step, factors: Collection[int], unchecked_terms: int
) -> Replacement:
    """Replaces a claimed call that has one result by itself with a check.

    Args:
        rewriter: Of the pass.
        step: The call, whose result is a sum of products.
        factors: The numbers of the operands whose elements are signed factors of those products.
        unchecked_terms: How many terms of each sum hardware or a library may add in any way.
    """
    assert isinstance(step.op, Call)
    roundings = _ROUNDINGS + 2 * unchecked_terms  # Truncating counts as two.
    body = Call(f"plain {step.op.name}", step.op.body)  # No specialist claims that name.
    return failing_if(rewriter, step, partial(_differs, body, factors, roundings))


def cross_check_transform(rewriter: Rewriter, step: Step) -> Replacement:
    """Like `cross_check`, for the two parts of a Fourier transform."""
    assert isinstance(step.op, Call)
    body = plain(step.op)

    def differs(re: Expr, im: Expr, *special: Expr) -> list[Expr]:
        general, info = list(map(Expr, node.call(body, [re.node, im.node]))), np.finfo(re.dtype)
        largest = call("maximum", *map(abs, general)).reduce("max", -1)
        allowed = (largest * float(info.eps) + float(info.tiny)) * _NORMWISE_ROUNDINGS
        errors = call("maximum", *(abs(x - y) for x, y in zip(special, general, strict=True)))
        is_safe = (abs(re) + abs(im)).sum(-1) * (2 * re.shape[-1]) < math.inf
        return [any_at_all(~(errors <= allowed) & is_safe)]

    return failing_if(rewriter, step, on_nodes(differs))


def plain(op: Call) -> Call:
    """The same computation, with nothing in it for a specialist to claim."""
    return Call(f"plain {op.name}", rewrite(op.body, [Rule(Call, inline_call)]))


def failing_if(
    rewriter: Rewriter,
    step: Step,
    is_wrong: Callable[..., list[Node]],
    fault: str = "disagrees with the general emitter",
) -> Replacement:
    """The call `step`, which fails if `is_wrong` holds of its operands followed by its results."""
    op, owner = step.op, rewriter.keep(step)
    assert isinstance(op, Call)
    results = [owner]
    if is_multi_result(op):
        results = [rewriter.add(Result(k), [owner], *x) for k, x in enumerate(op.body.output_types)]
    flag = rewriter.expand(is_wrong, *step.operands, *results)
    name, kind = op.name.removeprefix(PLANAR).lstrip("_"), rewriter.steps[results[0]].kind
    failure = FailIf(f"cross_check: the specialist for {name} with result {kind} {fault}")
    checked = [rewriter.add(failure, [x, *flag], *rewriter.steps[x].type) for x in results]
    return checked if is_multi_result(op) else checked[0]


def _differs(plain: Call, factors: Collection[int], roundings: int, *nodes: Node) -> list[Node]:
    *operands, special = nodes
    (general,) = node.call(plain, operands)
    differ = apply("not_equal", special, general)
    if is_float(special.dtype):
        unsigned = [apply("abs", x) if k in factors else x for k, x in enumerate(operands)]
        (magnitudes,), info = node.call(plain, unsigned), np.finfo(special.dtype)
        relative = apply("multiply", magnitudes, roundings * float(info.eps) / 2)
        allowed = apply("add", relative, roundings * float(info.smallest_subnormal))
        close = apply("less_equal", apply("abs", apply("subtract", special, general)), allowed)
        # Where the magnitudes are not finite, the order decides between infinity and NaN.
        differ = apply("less", close, apply("less", magnitudes, math.inf))
    return [node.reshape(node.reduce("max", differ, tuple(range(len(special.shape)))), ())]
