"""`jacobian` and `hessian`: all derivatives, as `vmap` of a linear function over a basis."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from gpudsl.base.dtypes import accumulator, is_float
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.transforms.batching.lanes import Value
from gpudsl.transforms.functions import wrapping
from gpudsl.transforms.mapping import apply_in_lanes
from gpudsl.transforms.ops.markers import CustomVJP
from gpudsl.transforms.replay import closure
from gpudsl.transforms.traced import (
    ArgNums,
    Traced,
    argument_numbers,
    as_asked,
    failing_too,
    trace_by,
)

P = ParamSpec("P")


def jacobian(f: Callable[P, Any], argnums: ArgNums = 0) -> Callable[P, Any]:
    """The function that gives every first derivative of `f`.

    Its result is a tree like that of `f`. In place of each tensor `y` it has what `grad` would,
    with the shape `y.shape + x.shape` for each tensor `x`. It uses forward mode unless `f` has
    fewer outputs than inputs, or calls a `custom_vjp`.
    """
    return _jacobian("jacobian", f, argnums)


def hessian(f: Callable[P, Any], argnums: ArgNums = 0) -> Callable[P, Any]:
    """The function that gives every second derivative of `f`: the `jacobian` of its `jacobian`."""
    return _jacobian("hessian", _jacobian("hessian", f, argnums), argnums)


def _jacobian(name: str, f: Any, argnums: ArgNums) -> Callable[..., Any]:
    argument_numbers(name, argnums)

    @wrapping(name, f)
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        traced = trace_by(name, f, args, kwargs, argument_numbers(name, argnums, len(args)))
        for place, y in traced.result.places():
            if not is_float(y.dtype):
                raise InvalidArgument(f"{name}: {place} is {y.dtype}, which has no derivative")
        inputs, outputs = (
            sum(math.prod(x.shape) for x in xs) for xs in (traced.inputs, traced.result.nodes)
        )
        is_reverse = outputs < inputs or CustomVJP in traced.function.body.graph.op_types
        rows = (_by_rows if is_reverse else _by_columns)(traced)
        tensors: list[list[AnyTensor]] = [list(map(Tensor, row)) for row in rows]
        return traced.result.of([as_asked(argnums, traced.per_argument(row)) for row in tensors])

    return derivatives


def _by_rows(traced: Traced) -> list[list[Node]]:
    """For each output, its derivatives by each input, in reverse mode."""
    since, tape = node.next_serial(), traced.record()
    rows = _on_bases(lambda cotangents: traced.pull_back(tape, cotangents), tape.outputs)
    return [failing_too(row, tape.outputs, since) for row in rows]


def _by_columns(traced: Traced) -> list[list[Node]]:
    """The same in forward mode."""
    inputs = traced.inputs
    columns = _on_bases(lambda tangents: traced.push_forward(tangents)[1], inputs)

    def block(column: Node, x: Node) -> Node:
        axes, rank = range(len(column.shape)), len(x.shape)
        return node.cast(node.transpose(column, (*axes[rank:], *axes[:rank])), x.dtype)

    outputs = range(len(traced.result.nodes))
    return [
        [block(column[k], x) for column, x in zip(columns, inputs, strict=True)] for k in outputs
    ]


def _on_bases(
    linear: Callable[[list[Node | None]], list[Node]], spaces: Sequence[Node]
) -> list[list[Node]]:
    """For each of `spaces`, a linear function's results at its unit vectors, in its shape."""
    found = []
    for k, x in enumerate(spaces):
        size = math.prod(x.shape)
        ones = apply("equal", node.reshape(node.iota(size), (size, 1)), node.iota(size))
        basis = Value(node.reshape(node.cast(ones, accumulator(x.dtype)), (size, *x.shape)), True)

        def at(vector: Node, k: int = k) -> list[Node]:
            return linear([vector if n == k else None for n in range(len(spaces))])

        if size == 1:
            found.append(
                [
                    node.reshape(y, (*x.shape, *y.shape))
                    for y in at(node.full(1, x.shape, basis.dtype))
                ]
            )
            continue
        results = apply_in_lanes(closure(at, [basis]), [basis], size)
        found.append([node.reshape(y.in_lanes(size), (*x.shape, *y.shape)) for y in results])
    return found
