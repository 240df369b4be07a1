"""The chain rule's products as JAX primitives, in which an exact zero wins over infinity and NaN.

The test for zero is not linear, so JAX could not transpose it if it were spelled out. The product
as a whole is linear in each factor, and its transpose is the same product. The ordinary products
are primitives here too, whose derivatives are those others.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
from jax import Array, lax
from jax import numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gpudsl.interpreters.jax.meshes import sharded_as, varying_as
from gpudsl.interpreters.jax.settings import tracing_settings


def times(a: Array, b: Array) -> Array:
    """`a * b`, which is 0 wherever either is."""
    return _bind(_MULTIPLY, a, b)


def over(a: Array, b: Array) -> Array:
    """`a / b`, which is 0 wherever `a` is 0 or `b` is infinite."""
    return _bind(_DIVIDE, a, b)


def _bind(primitive: Any, a: Array, b: Array) -> Array:
    """Gives both operands the type of the result, so that a transpose need not change a type."""
    with tracing_settings():
        pair = varying_as((), jnp.broadcast_arrays(a, b))
        kind = _result_type(*map(jax.typeof, pair))
        return primitive.bind(*(sharded_as(x, kind) for x in pair))  # type: ignore[no-any-return]


def _result_type(a: Any, b: Any) -> Any:
    return lax.div_p.abstract_eval(a, b)[0]


def _primitive(
    name: str, value: Callable[[Array, Array], Array], terms: Sequence[Any]
) -> Primitive:
    """A product that is linear in its first operand.

    `terms` has a function for each operand, from its tangent, the result and the operands, to its
    term in the tangent of the result.
    """
    primitive: Any = Primitive(name)

    def evaluate(a: Array, b: Array) -> Array:
        with tracing_settings():
            return value(a, b)

    def jvp(xs: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        y, pairs = primitive.bind(*xs), zip(terms, tangents, strict=True)
        return y, reduce(lax.add, [term(t, y, *xs) for term, t in pairs if type(t) is not ad.Zero])

    def transpose(cotangent: Any, a: Any, b: Any) -> list[Array | None]:
        if type(cotangent) is ad.Zero:
            return [None, None]
        if type(a) is ad.UndefinedPrimal:
            return [_bind(primitive, cotangent, b), None]
        return [None, _bind(primitive, a, cotangent)]

    def batch(xs: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
        axis = next(k for k in axes if k is not None)
        a, b = (
            jnp.expand_dims(x, axis) if k is None else jnp.moveaxis(x, k, axis)
            for x, k in zip(xs, axes, strict=True)
        )
        return _bind(primitive, a, b), axis

    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(_result_type)
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=False))
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    return primitive  # type: ignore[no-any-return]


def _multiply(a: Array, b: Array) -> Array:
    return jnp.where((a == 0) | (b == 0), 0, a * b)


def _divide(a: Array, b: Array) -> Array:
    """The division comes last. XLA would store a quotient that fed a `where` with two users."""
    vanishes = (a == 0) | jnp.isinf(b)
    return jnp.where(vanishes, 0, a) / jnp.where(vanishes, 1, b)


_OF_PRODUCT = lambda t, y, a, b: times(t, b), lambda t, y, a, b: times(t, a)
_OF_QUOTIENT = lambda t, y, a, b: over(t, b), lambda t, y, a, b: over(times(-t, y), b)
_MULTIPLY = _primitive("multiply_or_zero", _multiply, _OF_PRODUCT)
_DIVIDE = _primitive("divide_or_zero", _divide, _OF_QUOTIENT)

ZERO_WINS = {"multiply": times, "divide": over}
ORDINARY = {
    "multiply": partial(_bind, _primitive("multiply", lax.mul, _OF_PRODUCT)),
    "divide": partial(_bind, _primitive("divide", lax.div, _OF_QUOTIENT)),
}
