"""Custom JVPs, so that JAX differentiates what an operation means and not its bit tricks.

JAX drops the rule of a `jax.custom_jvp` when it linearises a `lax.scan` around it, and a second
derivative then goes through the function's body. So a rule is attached by a primitive instead: one
that gives its first operands as they are, and whose JVP is the rule.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gpudsl.base.dtypes import is_float, is_inexact
from gpudsl.interpreters.jax.meshes import sharded_as, varying_as, with_fallback
from gpudsl.interpreters.jax.settings import tracing_settings

Rule: TypeAlias = Callable[..., Array]
Tangents: TypeAlias = list[Array | None]  # None is known to be zero.
# From the results, the operands and their tangents, to the tangents of the results.
TangentRule: TypeAlias = Callable[[list[Array], list[Array], Tangents], Tangents]


def attach(rule: TangentRule, results: Sequence[Array], xs: Sequence[Array]) -> list[Array]:
    """Float `results`, made from `stopped(xs)`, with `rule` as their derivative by `xs`.

    JAX may call `rule` after the trace has ended, so it must not hold on to a tracer.
    """
    return list(_ATTACH.bind(*varying_as(xs, results), *xs, rule=rule, count=len(results)))


def stopped(xs: Sequence[Array]) -> list[Array]:
    """`xs`, with no derivative passing through them."""
    return list(map(lax.stop_gradient, xs))


def pushed_forward(f: Callable[..., Any], xs: Sequence[Array], tangents: Tangents) -> Any:
    """JAX's own tangent of `f(*xs)`. An operand without a tangent is left out: 0 * inf is NaN."""
    varying = [k for k, t in enumerate(tangents) if t is not None]

    def of_varying(*values: Array) -> Any:
        given = dict(zip(varying, values, strict=True))
        return f(*(given.get(k, x) for k, x in enumerate(xs)))

    return jax.jvp(of_varying, [xs[k] for k in varying], [tangents[k] for k in varying])[1]


def differentiated_as(plain: Rule) -> Callable[[Rule], Rule]:
    """Gives a function of arrays the derivatives of `plain`, which it equals but for rounding."""

    def tangent(_: list[Array], xs: list[Array], tangents: Tangents) -> Tangents:
        return [pushed_forward(plain, xs, tangents)]

    def decorate(exact: Rule) -> Rule:
        def rule(*xs: Array) -> Array:
            result = exact(*stopped(xs))
            return attach(tangent, [result], xs)[0] if is_float(xs[0].dtype) else result

        return rule

    return decorate


def faster_to_differentiate_as(plain: Rule) -> Callable[[Rule], Rule]:
    """Like `differentiated_as`, for a linear function of floats whose own derivative is right.

    JAX can still transpose the function itself.
    """

    def decorate(exact: Rule) -> Rule:
        function: Any = jax.custom_jvp(exact)

        def jvp(xs: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
            given = [None if type(t) is SymbolicZero else t for t in tangents]
            with tracing_settings():
                return function(*xs), pushed_forward(plain, xs, given)

        function.defjvp(jvp, symbolic_zeros=True)
        return function  # type: ignore[no-any-return]

    return decorate


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, rule: TangentRule, count: int
) -> Any:
    results, xs = _ATTACH.bind(*operands, rule=rule, count=count), list(operands[count:])
    given = [
        t if is_inexact(x.dtype) and type(t) is not ad.Zero else None
        for x, t in zip(xs, tangents[count:], strict=True)
    ]

    def typed_as(y: Array, t: Array | None) -> Any:
        kind = jax.typeof(y)
        return (
            ad.Zero(kind.to_tangent_aval()) if t is None else sharded_as(varying_as([y], t), kind)
        )

    with tracing_settings():
        found: Tangents = [None] * count
        if any(t is not None for t in given):
            shardings = [jax.typeof(y).sharding for y in results]
            found = with_fallback(rule, shardings, list(results), xs, given)
        return results, list(map(typed_as, results, found))


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, rule: TangentRule, count: int
) -> Any:
    size = next(x.shape[k] for x, k in zip(operands, axes, strict=True) if k is not None)
    results = [
        batching.broadcast(y, size, 0, None) if k is None else y  # type: ignore[no-untyped-call]
        for y, k in zip(operands[:count], axes, strict=False)
    ]
    out_axes, in_axes = [k or 0 for k in axes[:count]], list(axes[count:])
    mapped = jax.vmap(rule, (out_axes, in_axes, in_axes), out_axes)
    return _ATTACH.bind(*results, *operands[count:], rule=mapped, count=count), out_axes


def _primitive() -> Any:
    def results(*operands: Any, rule: TangentRule, count: int) -> list[Any]:
        return list(operands[:count])

    primitive: Any = Primitive("with_tangent")
    primitive.multiple_results = True
    primitive.def_impl(results)
    primitive.def_abstract_eval(results)
    mlir.register_lowering(primitive, lambda _, *operands, **options: results(*operands, **options))
    ad.primitive_jvps[primitive] = _jvp
    batching.primitive_batchers[primitive] = _batch
    return primitive


_ATTACH = _primitive()
