"""Lowers each scalar operation to loop IR, with the meaning that docs/semantics.md gives it."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpudsl.base.dtypes import BOOL, F32, DType, is_float, is_half
from gpudsl.compiler.loops import (
    error_function,
    exponentials,
    logarithms,
    number_parts,
    powers,
    trigonometry,
)
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.casts import cast
from gpudsl.compiler.loops.division import float_divmod, integer_divmod
from gpudsl.graph.scalar_ops import CONSTANT_POWERS


class Arithmetic(NamedTuple):
    """The options that scalar code depends on.

    Attributes:
        converts_half: Whether an instruction converts between float16 and float32.
        fast_math: Whether a scalar program's sums of products are contracted to multiply-adds.
        divides_directly: Whether to use integer division and `fmod`, which a vector unit lacks.
        exact_division: Whether float32 division and square root are correctly rounded.
        has_fma: Whether an instruction does a fused multiply-add.
    """

    converts_half: bool
    fast_math: bool
    divides_directly: bool = False
    exact_division: bool = True
    has_fma: bool = True

    def apply(self, name: str, operands: Sequence[Term], dtype: DType) -> Term:
        """Emits the scalar operation `name`, whose result has `dtype`."""
        if name not in _ON_BITS:
            # Float32 has over twice the bits of a half, so rounding twice changes nothing.
            operands = [
                cast(x, F32, self.converts_half) if is_half(x.dtype) else x for x in operands
            ]
        first = operands[0]
        if first.dtype == F32 and not self.exact_division and name in _DIVIDING_POWERS:
            result = logarithms.power(first, first.like(_DIVIDING_POWERS[name]))
        elif first.dtype == BOOL and name in _ON_BOOLS:
            result = _ON_BOOLS[name](*operands)
        elif name in DIVISIONS:
            result = self._divmod(*operands)[DIVISIONS.index(name)]
        else:
            result = RULES[name](*operands)
        if name == "bitcast":
            return result.bitcast(dtype)
        return cast(result, dtype, self.converts_half)

    def _divmod(self, a: Term, b: Term) -> tuple[Term, Term]:
        if is_float(a.dtype):
            return float_divmod(a, b, directly=self.divides_directly, has_fma=self.has_fma)
        return integer_divmod(a, b, directly=self.divides_directly)


def _power(base: Term, exponent: Term) -> Term:
    if is_float(base.dtype):
        return logarithms.power(base, exponent)
    if exponent.known is not None and exponent.known >= 0:
        return powers.whole_power(base, exponent.known) if exponent.known else base.like(1)
    lanes = max(base.lanes, exponent.lanes)
    state = [Accumulator(term.splat(lanes)) for term in (base.like(1), base, exponent)]
    with base.builder.loop(0, 8 * base.dtype.itemsize):
        result, square, bits = (accumulator.get() for accumulator in state)
        after = (((bits & 1) != 0).select(result * square, result), square * square, bits >> 1)
        for accumulator, value in zip(state, after, strict=True):
            accumulator.set(value)
    # For 1 and -1 the bits of a negative exponent give the right answer too.
    return ((exponent < 0) & (abs(base) != 1)).select(0, state[0].get())


def _shift(operation: str, x: Term, count: Term) -> Term:
    width = 8 * x.dtype.itemsize
    if count.known is not None and 0 <= count.known < width:
        return x.apply(operation, count)
    in_range = count.bitcast(np.dtype(f"u{x.dtype.itemsize}")) < width
    shifted_out = x >> (width - 1) if operation == "shr" and x.dtype.kind == "i" else 0
    return in_range.select(x.apply(operation, count & (width - 1)), shifted_out)


RULES: dict[str, Callable[..., Term]] = {
    "cast": lambda x: x,
    "bitcast": lambda x: x,
    "where": Term.select,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "multiply_add": Term.mad,
    "divide": operator.truediv,
    "multiply_or_zero": lambda a, b: ((a == 0.0) | (b == 0.0)).select(0.0, a * b),
    "divide_or_zero": lambda a, b: ((a == 0.0) | (abs(b) == math.inf)).select(0.0, a / b),
    "pow": _power,
    **{name: partial(powers.constant_power, exponent=y) for y, name in CONSTANT_POWERS.items()},
    "negative": operator.neg,
    "abs": operator.abs,
    "minimum": lambda a, b: a.apply("min", b),
    "maximum": lambda a, b: a.apply("max", b),
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": lambda x, count: _shift("shl", x, count),
    "bitwise_right_shift": lambda x, count: _shift("shr", x, count),
    "sqrt": lambda x: x.apply("sqrt"),
    "sign": number_parts.sign,
    "floor": number_parts.floor,
    "ceil": number_parts.ceil,
    "trunc": number_parts.trunc,
    "round": number_parts.rint,
    "signbit": number_parts.signbit,
    "copysign": number_parts.copysign,
    "nextafter": number_parts.nextafter,
    "mantissa": lambda x: number_parts.frexp(x)[0],
    "exponent": lambda x: number_parts.frexp(x)[1],
    "ldexp": number_parts.ldexp,
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "log": logarithms.log,
    "log1p": logarithms.log1p,
    "log2": logarithms.log2,
    "log10": logarithms.log10,
    "logaddexp": logarithms.logaddexp,
    "asinh": logarithms.asinh,
    "acosh": logarithms.acosh,
    "atanh": logarithms.atanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "hypot": trigonometry.hypot,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
}
_ON_BOOLS: dict[str, Callable[..., Term]] = {
    "add": operator.or_,
    "maximum": operator.or_,
    "multiply": operator.and_,
    "minimum": operator.and_,
    "abs": lambda x: x,
}
# These work on the bits of a half float, without widening it.
_ON_BITS = ("bitcast", "where", "sign", "signbit", "copysign", "nextafter")
# These stay within the bound of `pow` only if division and square root are correctly rounded.
_DIVIDING_POWERS = {name: y for y, name in CONSTANT_POWERS.items() if y < 0 or y % 1}
DIVISIONS = ("floor_divide", "remainder")  # These depend on the options, and are not in `RULES`.
