"""The derivative of a scalar program that runs for each element.

Forward mode is another scalar program. So is reverse mode for the arguments: it gives the slope of
each result by each argument, which are few. Reverse mode for a table needs tensor operations.
"""

from gpudsl.base.errors import InvalidArgument
from gpudsl.base.location import caller
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.transforms.autodiff.duals import with_tangents
from gpudsl.transforms.autodiff.linearising import Active, Dual, or_zeros
from gpudsl.transforms.autodiff.predication import as_tensor_operations
from gpudsl.transforms.autodiff.slopes import total
from gpudsl.transforms.ops.products import times
from gpudsl.transforms.replay import closure


def kernel_rule(step: Active) -> list[Dual]:
    """The results of a `Run`, with their tangents."""
    count = len(step.op.program.functions[0].parameters)
    if 0 in step.visit.shape:
        return list(map(Dual, step.results()))
    if step.mode.is_reverse and any(step.tangents[count:]):
        return _through_tensors(step)
    try:
        return _with_scalar_tangents(step, count)
    except InvalidArgument as error:
        raise error._relocated(caller()) from None


def _through_tensors(step: Active) -> list[Dual]:
    results, program = step.results(), step.op.program
    body, _ = closure(lambda *xs: as_tensor_operations(program, step.visit.shape, xs), step.primals)
    duals = step.mode.linearise(body, list(map(Dual, step.primals, step.tangents)), step.useful)
    return [Dual(x, dual.tangent) for x, dual in zip(results, duals, strict=True)]


def _with_scalar_tangents(step: Active, count: int) -> list[Dual]:
    shape, is_reverse = step.visit.shape, step.mode.is_reverse
    arguments, given = step.primals[:count], step.tangents[:count]
    # In reverse mode, argument `k` varies by 1 in direction `k`.
    directions = tuple((t is not None) << (k if is_reverse else 0) for k, t in enumerate(given))
    tables = step.tangents[count:]
    dual = with_tangents(step.op.program, directions, tuple(int(t is not None) for t in tables))

    def seed(k: int, direction: int) -> Node:
        zero = or_zeros(None, node.full(0, (), arguments[k].dtype))
        if not directions[k] >> direction & 1:
            return zero
        return node.full(1, (), zero.dtype) if is_reverse else given[k] or zero

    seeds = [seed(*pair) for pair in dual.arguments]
    every = node.run(
        dual.program, shape, [*arguments, *seeds], [*step.primals[count:], *filter(None, tables)]
    )
    results = every[: len(every) - len(dual.results)]
    terms: list[list[Node]] = [[] for _ in results]
    for (k, direction), slope in zip(dual.results, every[len(results) :], strict=True):
        if step.useful >> k & 1 and is_reverse:
            t = or_zeros(given[direction], arguments[direction])
            terms[k].append(times(node.cast(node.broadcast(t, shape), slope.dtype), slope))
        elif not is_reverse:
            terms[k].append(slope)
    return list(map(Dual, results, map(total, terms)))
