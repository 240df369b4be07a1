"""Computes a specialist's result a second time by its plain body, and fails if the two differ."""

import math
from collections.abc import Collection
from functools import partial

import numpy as np

from gpudsl.base.dtypes import is_float
from gpudsl.graph import node
from gpudsl.graph.graph import Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Call
from gpudsl.graph.rewrite import Rewriter
from gpudsl.passes.bounds_checks import FailIf

# Two orders of one sum differ by at most this many roundings of the sum of the terms' magnitudes:
# the longest serial runs of a tiled specialist and of the general emitter, added up.
_ROUNDINGS = 600


def cross_check(
    rewriter: Rewriter, step: Step, factors: Collection[int], unchecked_terms: int
) -> int:
    """Replaces a claimed call that has one result by itself with a check.

    Args:
        rewriter: Of the pass.
        step: The call, whose result is a sum of products.
        factors: The numbers of the operands whose elements are signed factors of those products.
        unchecked_terms: How many terms of each sum hardware or a library may add in any way.
    """
    op = step.op
    assert isinstance(op, Call)
    roundings = _ROUNDINGS + 2 * unchecked_terms  # Truncating counts as two.
    plain = Call(f"plain {op.name}", op.body)  # No specialist claims that name.
    result = rewriter.keep(step)
    differs = rewriter.expand(partial(_differs, plain, factors, roundings), result, *step.operands)
    message = (
        f"cross_check: the specialist for {op.name.lstrip('_')} with result {step.kind} "
        "disagrees with the general emitter"
    )
    return rewriter.add(FailIf(message), [result, *differs], step.shape, step.dtype)


def _differs(
    plain: Call, factors: Collection[int], roundings: int, special: Node, *operands: Node
) -> list[Node]:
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
