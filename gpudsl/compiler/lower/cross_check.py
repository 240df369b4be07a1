"""Computes a specialist's result a second time, and compares the two."""

import math
from functools import partial

import numpy as np

from gpudsl.base.dtypes import is_float
from gpudsl.compiler.lower.facts import ATTENTION
from gpudsl.graph import node
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Call


def disagreement(graph: Graph, step: Step, roundings: int) -> Graph:
    """From the result and the operands of a `Call` in `graph`, to whether the result is wrong.

    It may be off by that many `roundings` of the sum of the terms' sizes.
    """
    assert isinstance(step.op, Call)
    plain = Call(f"plain {step.op.name}", step.op.body)  # No specialist claims that name.
    operands = [graph.steps[each] for each in step.operands]
    return define(partial(_differs, plain, roundings), step, *operands)


def _differs(plain: Call, roundings: int, special: Node, *operands: Node) -> list[Node]:
    shape, dtype = special.shape, special.dtype
    general = Node(plain, operands, shape, dtype)
    differ = apply("not_equal", special, general)
    if is_float(dtype):
        kept = int(plain.name.endswith(ATTENTION))  # Scores give positive weights as they are.
        sized = (*operands[:kept], *(apply("abs", x) for x in operands[kept:]))
        sizes = Node(plain, sized, shape, dtype)
        form = np.finfo(dtype)
        relative = apply("multiply", sizes, roundings * float(form.eps) / 2)
        allowed = apply("add", relative, roundings * float(form.smallest_subnormal))
        close = apply("less_equal", apply("abs", apply("subtract", special, general)), allowed)
        # Where the sizes are not finite, the order decides between infinity and NaN.
        differ = apply("less", close, apply("less", sizes, math.inf))
    return [node.reshape(node.reduce("max", differ, tuple(range(len(shape)))), ())]
