"""The table of scalar operations, and the dtypes in which each one works."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base import dtypes
from gpudsl.base.dtypes import DType, Promotable
from gpudsl.base.errors import InvalidArgument


class ScalarOp(NamedTuple):
    """One row of the table.

    Attributes:
        ufunc: Decides the dtypes. None where they are not NumPy's to decide.
        cost: Rough time, in additions. Fusion weighs recomputing against storing with it.
            For a function it is about the number of operations on its usual float32 path, with a
            division as 5 and a square root as 8.
    """

    ufunc: np.ufunc | None
    cost: int = 1


SCALAR_OPS: dict[str, ScalarOp] = {
    "cast": ScalarOp(None),
    "bitcast": ScalarOp(None),  # Between a float and an integer of its width.
    "where": ScalarOp(None),
    "add": ScalarOp(np.add),
    "subtract": ScalarOp(np.subtract),
    "multiply": ScalarOp(np.multiply),
    "divide": ScalarOp(np.divide, 5),
    "floor_divide": ScalarOp(np.floor_divide, 60),
    "remainder": ScalarOp(np.remainder, 60),
    "pow": ScalarOp(np.power, 100),
    "negative": ScalarOp(np.negative),
    "abs": ScalarOp(np.absolute),
    "minimum": ScalarOp(np.minimum, 3),
    "maximum": ScalarOp(np.maximum, 3),
    "equal": ScalarOp(np.equal),
    "not_equal": ScalarOp(np.not_equal),
    "less": ScalarOp(np.less),
    "less_equal": ScalarOp(np.less_equal),
    "bitwise_and": ScalarOp(np.bitwise_and),
    "bitwise_or": ScalarOp(np.bitwise_or),
    "bitwise_xor": ScalarOp(np.bitwise_xor),
    "bitwise_invert": ScalarOp(np.invert),
    "bitwise_left_shift": ScalarOp(np.left_shift, 2),
    "bitwise_right_shift": ScalarOp(np.right_shift, 2),
    "sqrt": ScalarOp(np.sqrt, 8),
    "sign": ScalarOp(np.sign, 6),
    # The graph has these only for floats.
    "floor": ScalarOp(np.floor),
    "ceil": ScalarOp(np.ceil, 3),
    "trunc": ScalarOp(np.trunc, 4),
    "round": ScalarOp(np.rint, 7),
    "signbit": ScalarOp(np.signbit, 2),
    "copysign": ScalarOp(np.copysign, 3),
    "nextafter": ScalarOp(np.nextafter, 20),
    "hypot": ScalarOp(np.hypot, 26),
    "exp": ScalarOp(np.exp, 20),
    "expm1": ScalarOp(np.expm1, 22),
    "log": ScalarOp(np.log, 28),
    "log1p": ScalarOp(np.log1p, 38),
    "log2": ScalarOp(np.log2, 30),
    "log10": ScalarOp(np.log10, 32),
    "logaddexp": ScalarOp(np.logaddexp, 78),
    "sin": ScalarOp(np.sin, 34),
    "cos": ScalarOp(np.cos, 34),
    "tan": ScalarOp(np.tan, 36),
    "asin": ScalarOp(np.arcsin, 26),
    "acos": ScalarOp(np.arccos, 30),
    "atan": ScalarOp(np.arctan, 24),
    "atan2": ScalarOp(np.arctan2, 36),
    "sinh": ScalarOp(np.sinh, 36),
    "cosh": ScalarOp(np.cosh, 28),
    "tanh": ScalarOp(np.tanh, 28),
    "asinh": ScalarOp(np.arcsinh, 56),
    "acosh": ScalarOp(np.arccosh, 50),
    "atanh": ScalarOp(np.arctanh, 46),
    "erf": ScalarOp(np.exp, 46),  # NumPy has neither. Their dtypes are those of `exp`.
    "erfc": ScalarOp(np.exp, 64),
}
# The operations that take a complex number apart and make one. Only a tensor has them.
PART_OPS = ("real", "imag", "complex")
# All that take complex operands.
COMPLEX_OPS = frozenset(
    {*PART_OPS, "cast", "where", "equal", "not_equal", "add", "subtract", "multiply", "divide"}
    | {"pow", "negative", "abs", "sign", "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10"}
    | {f"{a}{name}{h}" for name in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")}
)
# The exponents that need no general `pow` when they are constants, and the operation for each.
CONSTANT_POWERS = {n / 2: f"x^{n / 2:g}" for n in range(-32, 33)}
# The operations that only the compiler's lowering makes, with their costs.
LOWERED_OPS = {"multiply_add": 1, "mantissa": 6, "exponent": 6, "ldexp": 18}
LOWERED_OPS |= {"multiply_or_zero": 4, "divide_or_zero": 8}
LOWERED_OPS |= {
    name: 1 + int(abs(y)) + 10 * (y % 1 != 0) + 8 * (y < 0) + 10 * (abs(y) > 4)
    for y, name in CONSTANT_POWERS.items()
}
COSTS = {name: op.cost for name, op in SCALAR_OPS.items()} | LOWERED_OPS
COSTS |= dict.fromkeys(PART_OPS, 0)


def needs_reals(name: str, dtype: DType) -> InvalidArgument:
    """The error for an operation that has no meaning for the complex type `dtype`."""
    return InvalidArgument(
        f"{name} is not defined for {dtype}: apply it to gd.real(x), gd.imag(x) or abs(x)"
    )


# `_typed` is part of the key because NumPy's float64 compares equal to Python's `float`.
@cache
def _resolve(name: str, operands: tuple[Any, ...], _typed: object) -> tuple[DType, ...]:
    ufunc = SCALAR_OPS[name].ufunc
    assert ufunc is not None
    if not any(isinstance(x, np.dtype) for x in operands):
        operands = tuple(np.dtype(x) for x in operands)
    if dtypes.is_complex(common := dtypes.promote(*operands)) and name not in COMPLEX_OPS:
        raise needs_reals(name, common)
    substitutes, half = dtypes.without_bfloat16(operands)
    try:
        resolved = ufunc.resolve_dtypes((*substitutes, None))
    except TypeError:
        names = " and ".join(getattr(x, "__name__", str(x)) for x in operands)
        raise InvalidArgument(f"{name} is not defined for {names}: use astype first") from None
    return tuple(half if x == dtypes.F16 else dtypes.as_dtype(x) for x in resolved)


def signature(name: str, operands: tuple[Promotable, ...]) -> tuple[DType, ...]:
    """The dtype each operand is converted to, followed by the dtype of the result."""
    given: tuple[Any, ...] = operands  # mypy does not take a `type` for hashable.
    return _resolve(name, given, tuple(map(type, given)))
