"""Custom JVPs, so that JAX differentiates the plain form of a rule and not its bit tricks."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from gpudsl.base.dtypes import is_float

Rule = Callable[..., Array]


def differentiated_as(plain: Rule) -> Callable[[Rule], Rule]:
    """Gives a function of arrays the derivatives of `plain`, which it equals but for rounding."""

    def decorate(exact: Rule) -> Rule:
        guarded: Any = jax.custom_jvp(exact)

        def jvp(xs: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
            # A constant operand is left out: 0 times its infinite slope would be NaN.
            varying = [k for k, dx in enumerate(tangents) if type(dx) is not SymbolicZero]

            def of_varying(*values: Array) -> Array:
                given = dict(zip(varying, values, strict=True))
                return plain(*(given.get(k, x) for k, x in enumerate(xs)))

            primals, directions = [xs[k] for k in varying], [tangents[k] for k in varying]
            with jax.enable_x64(True):  # As when it was first traced.
                result = guarded(*xs)
            return result, jax.jvp(of_varying, primals, directions)[1]

        guarded.defjvp(jvp, symbolic_zeros=True)

        @wraps(exact)
        def rule(*xs: Array) -> Array:
            return guarded(*xs) if is_float(xs[0].dtype) else exact(*xs)

        return rule

    return decorate
