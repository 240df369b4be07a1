"""Extends a graph to compute each specialist's result a second time, and to compare the two."""

from collections.abc import Callable

import numpy as np

from gpudsl.graph.dtypes import BOOL, DType, is_float
from gpudsl.graph.errors import KernelFailed
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.primitives import Call, Constant, Map, Primitive, Reduce


def with_cross_check(graph: Graph, roundings: Callable[[Step], int]) -> tuple[Graph, list[int]]:
    """`graph` with an extra output, true on a disagreement, for each of the steps returned.

    `roundings` is 0 for a step that no specialist claims. For any other, the two results may differ
    by that many roundings of the sum of the terms' sizes.
    """
    steps = list(graph.steps)
    checked = [at for at, step in enumerate(steps) if step.nbytes and roundings(step)]
    flags = [_append_check(steps, at, roundings(steps[at])) for at in checked]
    return Graph(tuple(steps), (*graph.outputs, *flags)), checked


def disagreement(graph: Graph, at: int) -> KernelFailed:
    """The failure for a checked step whose flag is set."""
    call, _, shape, dtype = graph.steps[at]
    assert isinstance(call, Call)
    return KernelFailed(
        f"cross_check: the specialist for {call.name} with result {dtype}{list(shape)} "
        "disagrees with the general emitter"
    ).at_step(at)


def _append_check(steps: list[Step], special: int, roundings: int) -> int:
    call, operands, shape, dtype = steps[special]
    assert isinstance(call, Call)

    def add(op: Primitive, *of: int, dtype: DType = dtype, shape: tuple[int, ...] = shape) -> int:
        steps.append(Step(op, of, shape, dtype))
        return len(steps) - 1

    plain = Call(f"plain {call.name}", call.body)  # No specialist claims that name.
    general = add(plain, *operands)
    differ = add(Map("not_equal"), special, general, dtype=BOOL)
    if is_float(dtype):
        sizes = add(plain, *(add(Map("abs"), x, shape=steps[x].shape) for x in operands))
        form = np.finfo(dtype)
        relative, absolute, infinity = (
            add(Constant(np.array(roundings * each, dtype).tobytes()), shape=())
            for each in (float(form.eps) / 2, float(form.smallest_subnormal), np.inf)
        )
        allowed = add(Map("add"), add(Map("multiply"), sizes, relative), absolute)
        error = add(Map("abs"), add(Map("subtract"), special, general))
        close = add(Map("less_equal"), error, allowed, dtype=BOOL)
        # Where the sizes are not finite, the order decides between infinity and NaN.
        bounded = add(Map("less"), sizes, infinity, dtype=BOOL)
        differ = add(Map("less"), close, bounded, dtype=BOOL)
    return add(Reduce("max", tuple(range(len(shape)))), differ, dtype=BOOL, shape=(1,) * len(shape))
