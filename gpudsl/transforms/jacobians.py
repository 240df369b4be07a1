"""`jacobian` and `hessian`: all derivatives, as `vmap` of a linear function over a basis."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from gpudsl.base.dtypes import accumulator, complex_dtype, is_complex, is_inexact
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.tensor.arguments import flag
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


def jacobian(
    f: Callable[P, Any], argnums: ArgNums = 0, *, holomorphic: bool = False
) -> Callable[P, Any]:
    """The function that gives every first derivative of `f`.

    Its result is a tree like that of `f`. In place of each tensor `y` it has what `grad` would,
    with the shape `y.shape + x.shape` for each tensor `x`. It uses forward mode unless `f` has
    fewer outputs than inputs, or calls a `custom_vjp`. If both its arguments and its results are
    complex, it must be `holomorphic`.
    """
    return _jacobian("jacobian", f, argnums, holomorphic)


def hessian(
    f: Callable[P, Any], argnums: ArgNums = 0, *, holomorphic: bool = False
) -> Callable[P, Any]:
    """The function that gives every second derivative of `f`: the `jacobian` of its `jacobian`."""
    return _jacobian("hessian", _jacobian("hessian", f, argnums, holomorphic), argnums, holomorphic)


def _jacobian(name: str, f: Any, argnums: ArgNums, holomorphic: bool) -> Callable[..., Any]:
    argument_numbers(name, argnums)
    holomorphic = flag(f"{name}: holomorphic", holomorphic)

    @wrapping(name, f)
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        traced = trace_by(name, f, args, kwargs, argument_numbers(name, argnums, len(args)))
        for place, y in traced.result.places():
            if not is_inexact(y.dtype):
                raise InvalidArgument(f"{name}: {place} is {y.dtype}, which has no derivative")
        takes, gives = (
            any(is_complex(x.dtype) for x in xs) for xs in (traced.inputs, traced.result.nodes)
        )
        if holomorphic and not all(
            is_complex(x.dtype) for x in (*traced.inputs, *traced.result.nodes)
        ):
            raise InvalidArgument(f"{name}: holomorphic=True is for complex arguments and results")
        if takes and gives and not holomorphic:
            raise InvalidArgument(
                f"{name}: a complex function of complex arguments has one Jacobian only if it is "
                "holomorphic: pass holomorphic=True, or split it into real and imaginary parts"
            )
        inputs, outputs = (
            sum(math.prod(x.shape) for x in xs) for xs in (traced.inputs, traced.result.nodes)
        )
        is_reverse = outputs < inputs or CustomVJP in traced.function.body.graph.op_types
        is_reverse = is_reverse if takes == gives else takes  # The basis must be the real side's.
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
        dtype = complex_dtype(x.dtype) if is_complex(column.dtype) else x.dtype
        return node.cast(node.transpose(column, (*axes[rank:], *axes[:rank])), dtype)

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
