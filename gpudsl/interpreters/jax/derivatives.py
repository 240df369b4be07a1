"""Keeps guards and bit tricks out of derivatives."""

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
            moving = [k for k, each in enumerate(tangents) if type(each) is not SymbolicZero]

            def of_moving(*some: Array) -> Array:
                return plain(*(dict(enumerate(xs)) | dict(zip(moving, some, strict=True))).values())

            _, tangent = jax.jvp(of_moving, [xs[k] for k in moving], [tangents[k] for k in moving])
            return guarded(*xs), tangent

        guarded.defjvp(jvp, symbolic_zeros=True)

        @wraps(exact)
        def rule(*xs: Array) -> Array:
            return guarded(*xs) if is_float(xs[0].dtype) else exact(*xs)

        return rule

    return decorate
