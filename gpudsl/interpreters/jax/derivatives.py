"""Custom JVPs, so that JAX differentiates what an operation means and not its bit tricks."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from gpudsl.base.dtypes import is_float
from gpudsl.interpreters.jax.settings import tracing_settings

Rule: TypeAlias = Callable[..., Array]
Tangents: TypeAlias = Sequence[Array | None]  # None is known to be zero.


def with_tangent(
    value: Callable[..., Any], tangent: Callable[[Any, Sequence[Array], Tangents], Any]
) -> Callable[..., Any]:
    """`value`, whose JVP is `tangent(result, operands, their tangents)`.

    JAX may call `tangent` after the trace has ended, so it must not hold on to a tracer.
    """
    function: Any = jax.custom_jvp(lambda *xs: value(*xs))

    def jvp(xs: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        given = [
            t if is_float(x.dtype) and type(t) is not SymbolicZero else None
            for x, t in zip(xs, tangents, strict=True)
        ]
        with tracing_settings():
            result = function(*xs)
            return result, tangent(result, xs, given)

    function.defjvp(jvp, symbolic_zeros=True)
    return function  # type: ignore[no-any-return]


def pushed_forward(f: Callable[..., Any], xs: Sequence[Array], tangents: Tangents) -> Any:
    """JAX's own tangent of `f(*xs)`. An operand without a tangent is left out: 0 * inf is NaN."""
    varying = [k for k, t in enumerate(tangents) if t is not None]

    def of_varying(*values: Array) -> Any:
        given = dict(zip(varying, values, strict=True))
        return f(*(given.get(k, x) for k, x in enumerate(xs)))

    return jax.jvp(of_varying, [xs[k] for k in varying], [tangents[k] for k in varying])[1]


def differentiated_as(plain: Rule) -> Callable[[Rule], Rule]:
    """Gives a function of arrays the derivatives of `plain`, which it equals but for rounding."""

    def decorate(exact: Rule) -> Rule:
        guarded = with_tangent(exact, lambda _, xs, tangents: pushed_forward(plain, xs, tangents))
        return lambda *xs: guarded(*xs) if is_float(xs[0].dtype) else exact(*xs)

    return decorate
