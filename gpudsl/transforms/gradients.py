"""`grad`, `vjp` and `jvp`: the derivatives of pure functions of trees of tensors."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

from gpudsl.base.dtypes import accumulator, is_complex, is_inexact
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.base.trees import describe
from gpudsl.graph import node
from gpudsl.tensor.arguments import flag
from gpudsl.transforms.autodiff.slopes import widened
from gpudsl.transforms.functions import wrapping
from gpudsl.transforms.traced import (
    ArgNums,
    argument_numbers,
    as_asked,
    failing_too,
    trace_by,
)

A = TypeVar("A")
R = TypeVar("R")
P = ParamSpec("P")


def _value_and_grad(
    name: str, f: Any, argnums: ArgNums, has_aux: bool, holomorphic: bool
) -> Callable[..., Any]:
    argument_numbers(name, argnums)
    has_aux = flag(f"{name}: has_aux", has_aux)
    holomorphic = flag(f"{name}: holomorphic", holomorphic)

    @wrapping(name, f)
    def both(*args: Any, **kwargs: Any) -> Any:
        traced = trace_by(
            name, f, args, kwargs, argument_numbers(name, argnums, len(args)), has_aux
        )
        if traced.result.paths != [""]:
            raise InvalidArgument(
                f"{name}: the result must be one scalar, not {describe(traced.result.tree)}: pass "
                "has_aux=True for a pair of a scalar and more, or use gd.jacobian"
            )
        if shape := traced.result.nodes[0].shape:
            raise InvalidShape(
                f"{name}: the result must have shape (), not {shape}: sum it, or use gd.jacobian "
                "for all of its derivatives, or gd.vmap for one gradient of each example"
            )
        if is_complex(dtype := traced.result.nodes[0].dtype) != holomorphic:
            advice = "return a real number such as its abs, or pass holomorphic=True"
            advice = "holomorphic=True is for a complex one" if holomorphic else advice
            raise InvalidArgument(f"{name}: the result is {dtype}: {advice}")
        since, tape = node.next_serial(), traced.record()
        value, *aux = tape.outputs
        cotangents = traced.pull_back(tape, [node.full(1, (), accumulator(value.dtype))])
        gradient = as_asked(argnums, traced.per_argument(failing_too(cotangents, [value], since)))
        result = traced.result.of([value])
        return ((result, traced.aux.of(aux)) if has_aux else result), gradient

    return both


@overload
def value_and_grad(
    f: Callable[Concatenate[A, P], R],
    argnums: Literal[0] = 0,
    *,
    has_aux: Literal[False] = False,
    holomorphic: bool = False,
) -> Callable[Concatenate[A, P], tuple[R, A]]: ...
@overload
def value_and_grad(
    f: Callable[P, Any], argnums: ArgNums = 0, *, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, tuple[Any, Any]]: ...
def value_and_grad(
    f: Callable[..., Any], argnums: ArgNums = 0, *, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but gives `(value, gradient)`, or with `has_aux` `((value, aux), gradient)`."""
    return _value_and_grad("value_and_grad", f, argnums, has_aux, holomorphic)


@overload
def grad(
    f: Callable[Concatenate[A, P], R],
    argnums: Literal[0] = 0,
    *,
    has_aux: Literal[False] = False,
    holomorphic: bool = False,
) -> Callable[Concatenate[A, P], A]: ...
@overload
def grad(
    f: Callable[P, Any], argnums: ArgNums = 0, *, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, Any]: ...
def grad(
    f: Callable[..., Any], argnums: ArgNums = 0, *, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """The function that gives the gradient of `f`, by reverse mode.

    Args:
        f: A pure function of trees of tensors, whose result is a float of shape `()`.
        argnums: The position of the argument to differentiate by, which is a tree of floats. The
            gradient is a tree like it. Several positions give a tuple of gradients.
        has_aux: Whether `f` gives `(result, aux)`. The new function then gives `(gradient, aux)`.
        holomorphic: Promises that `f` is, and has a complex result. The gradient is `df/dz`. That
            of a real result by `z = x + iy` is `df/dx - i df/dy`, as in JAX: descend along its
            conjugate.
    """
    both = _value_and_grad("grad", f, argnums, has_aux, holomorphic)

    @wrapping("grad", f)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def vjp(f: Callable[..., R], *primals: Any) -> tuple[R, Callable[[Any], tuple[Any, ...]]]:
    """`f(*primals)`, and the function that pulls a cotangent of that result back.

    That function takes a tree like the result, in which None is zero, and gives a tuple with a
    cotangent for each of `primals`. It may be called many times, and under `vmap`.
    """
    wrapping("vjp", f)
    traced = trace_by("vjp", f, primals, {}, range(len(primals)))
    since, tape = node.next_serial(), traced.record()

    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        given = traced.result.matching("vjp", cotangent, "the cotangent")
        floats = [widened(x) if x and is_inexact(x.dtype) else None for x in given]
        return traced.per_argument(failing_too(traced.pull_back(tape, floats), tape.outputs, since))

    return traced.result.of(tape.outputs), pull_back


def jvp(f: Callable[..., R], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[R, R]:
    """`f(*primals)`, and its derivative in the direction `tangents`, by forward mode.

    Both are tuples with a tree for each argument. Any integer or bool in the result has None as
    its derivative.
    """
    wrapping("jvp", f)
    if not all(isinstance(x, tuple | list) for x in (primals, tangents)) or len(primals) != len(
        tangents
    ):
        raise InvalidArgument(
            "jvp: primals and tangents must be tuples with an item for each argument, not "
            f"{describe(primals)} and {describe(tangents)}"
        )
    traced = trace_by("jvp", f, primals, {}, range(len(primals)))
    pairs = zip(traced.arguments, tangents, strict=True)
    given = [
        x and widened(x)
        for argument, tree in pairs
        for x in argument.matching("jvp", tree, "its tangent")
    ]
    values, found = traced.push_forward(given)
    rounded = (
        node.cast(t, y.dtype) if is_inexact(y.dtype) else None
        for y, t in zip(values, found, strict=True)
    )
    return traced.result.of(values), traced.result.of(list(rounded))
