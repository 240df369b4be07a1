"""Each operation of the scalar table, in JAX, with the meaning in docs/semantics.md."""

import operator
from collections.abc import Sequence

import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from gpudsl.base.dtypes import BOOL, F32, F64, I32, DType, is_float, is_half, is_integer
from gpudsl.interpreters.jax import bits
from gpudsl.interpreters.jax.angles import CIRCULAR
from gpudsl.interpreters.jax.derivatives import Rule, differentiated_as
from gpudsl.interpreters.jax.functions import FUNCTIONS

# On a GPU, XLA's float32 division and square root are approximate too.
_IN_FLOAT64 = {*FUNCTIONS, "pow", "divide", "sqrt"}
_MOVES_BITS = {"cast", "bitcast", "where", "nextafter", "copysign", "signbit"}


def apply(name: str, xs: Sequence[Array], dtype: DType, one: Array | None) -> Array:
    """The scalar operation `name`, whose result has `dtype`.

    `one` is a 1 that XLA does not know until the code runs. An operand that is multiplied by it
    is unchanged, but can be neither contracted with a sum nor folded. Without it, XLA is free to
    do both, and functions work in their operands' own type.
    """
    if xs[0].dtype == BOOL and name in _ON_BOOLS:
        return _ON_BOOLS[name](*xs)
    if is_float(xs[0].dtype) and name not in _MOVES_BITS:
        if one is not None and name in _IN_FLOAT64:
            xs = [cast(x, F64) for x in xs]
        xs = [cast(x, F32) if is_half(x.dtype) else x for x in xs]
        if one is not None and name in ("add", "subtract", "divide", "sqrt"):
            xs = [x * one.astype(x.dtype) for x in xs]
    result = RULES[name](*xs)
    return lax.bitcast_convert_type(result, dtype) if name == "bitcast" else cast(result, dtype)


def _integer_divmod(a: Array, b: Array) -> tuple[Array, Array]:
    """XLA truncates, wraps `MIN // -1`, and never traps."""
    quotient, rest = lax.div(a, b), lax.rem(a, b)
    rounded_up = _crosses_zero(rest, b)
    quotient, rest = quotient - rounded_up.astype(a.dtype), jnp.where(rounded_up, rest + b, rest)
    return jnp.where(b == 0, 0, quotient), jnp.where(b == 0, 0, rest)


def _crosses_zero(rest: Array, b: Array) -> Array:
    return (rest != 0) & ((rest < 0) != (b < 0))


def _floor_divide(a: Array, b: Array) -> Array:
    """For floats it is Python's rule: the quotient is recovered from the exact remainder."""
    if not is_float(a.dtype):
        return _integer_divmod(a, b)[0]
    rest = lax.rem(a, b)
    quotient = (a - rest) / b - _crosses_zero(rest, b).astype(a.dtype)
    whole = lax.floor(quotient)
    whole = jnp.where(quotient - whole > 0.5, whole + 1, whole)
    whole = jnp.where(quotient == 0, _copysign(jnp.zeros_like(a), a / b), whole)
    return jnp.where(b == 0, a / b, whole)


def _remainder(a: Array, b: Array) -> Array:
    if not is_float(a.dtype):
        return _integer_divmod(a, b)[1]
    rest = lax.rem(a, b)
    moved = jnp.where(_crosses_zero(rest, b), rest + b, rest)
    return jnp.where(rest == 0, _copysign(jnp.zeros_like(a), b), moved)


def _power(base: Array, exponent: Array) -> Array:
    if is_float(base.dtype):
        base, exponent = bits.flushed(base), bits.flushed(exponent)
        # Given a constant 0.5, LLVM takes a square root, which differs at -0 and -inf.
        is_edge = (exponent == 0.5) & ((base == 0) | jnp.isinf(base))
        return jnp.where(is_edge, abs(base), lax.pow(base, exponent))
    base, exponent = jnp.broadcast_arrays(base, exponent)

    def next_bit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, square, remaining = state
        result = jnp.where(remaining & 1 != 0, result * square, result)
        return result, square * square, remaining >> 1

    # For 1 and -1 the last bit of a negative exponent gives the answer.
    start = base * 0 + exponent * 0 + 1, base, jnp.where(exponent < 0, exponent & 1, exponent)
    result: Array = lax.while_loop(lambda state: (state[2] != 0).any(), next_bit, start)[0]
    return jnp.where((exponent < 0) & (abs(base) != 1), 0, result)


def _extreme(monoid: str, plain: Rule) -> Rule:
    def rule(a: Array, b: Array) -> Array:
        ordered = plain(bits.to_ordered(a, monoid), bits.to_ordered(b, monoid))
        return bits.from_ordered(ordered, a.dtype)

    return rule


def _copysign(x: Array, sign: Array) -> Array:
    top = bits.signed_bits(sign) ^ bits.magnitude(sign)
    return lax.bitcast_convert_type(bits.magnitude(x) | top, x.dtype)


def _nextafter(x: Array, towards: Array) -> Array:
    here, there = bits.to_ordered(x, "max"), bits.to_ordered(towards, "max")
    is_zero, rises = bits.magnitude(x) == 0, here < there
    start = jnp.where(is_zero, rises.astype(here.dtype) - 1, here)  # The zero on that side.
    moved = bits.from_ordered(jnp.where(rises, start + 1, start - 1), x.dtype)
    arrived = (here == there) | (is_zero & (bits.magnitude(towards) == 0))
    return jnp.where((x != x) | (towards != towards), np.nan, jnp.where(arrived, towards, moved))


def _sign(x: Array) -> Array:
    return jnp.where(x == 0, 0, lax.sign(x))


RULES: dict[str, Rule] = {
    "cast": lambda x: x,
    "bitcast": lambda x: x,
    "where": jnp.where,
    "add": lax.add,
    "subtract": lax.sub,
    "multiply": lax.mul,
    "divide": lax.div,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "pow": _power,
    "negative": lax.neg,
    "abs": jnp.abs,
    "minimum": _extreme("min", lax.min),
    "maximum": _extreme("max", lax.max),
    "equal": lax.eq,
    "not_equal": lax.ne,
    "less": lax.lt,
    "less_equal": lax.le,
    "bitwise_and": lax.bitwise_and,
    "bitwise_or": lax.bitwise_or,
    "bitwise_xor": lax.bitwise_xor,
    "bitwise_invert": lax.bitwise_not,
    "bitwise_left_shift": lax.shift_left,  # XLA too shifts everything out for a count out of range.
    "bitwise_right_shift": jnp.right_shift,
    "sqrt": lax.sqrt,
    "sign": _sign,
    "floor": lax.floor,
    "ceil": lax.ceil,
    "trunc": lambda x: jnp.where(x < 0, lax.ceil(x), lax.floor(x)),
    "round": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "signbit": lambda x: bits.signed_bits(x) < 0,
    "copysign": _copysign,
    "nextafter": _nextafter,
    **FUNCTIONS,
    **CIRCULAR,
}
_ON_BOOLS: dict[str, Rule] = {
    "add": operator.or_,
    "maximum": operator.or_,
    "multiply": operator.and_,
    "minimum": operator.and_,
    "abs": lambda x: x,
}


def cast(x: Array, dtype: DType) -> Array:
    """`x` as `dtype`, rounded once. Into integers it saturates, with 0 for NaN, as XLA's does."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return (bits.magnitude(x) if is_float(x.dtype) else x) != 0
    if is_half(x.dtype):
        return cast(x.astype(F32), dtype)
    if is_half(dtype):
        x = _rounded_to_odd(x) if x.dtype.itemsize >= 4 and x.dtype != F32 else x.astype(F32)
    result = x.astype(dtype)
    if is_float(dtype) and is_float(x.dtype) and dtype.itemsize < x.dtype.itemsize:
        return bits.barrier(result)  # Or a cast back would undo it.
    return result


@differentiated_as(lambda x: x.astype(F32))
def _rounded_to_odd(x: Array) -> Array:
    """A float32 whose last bit is set if it is inexact, so that it cannot pass for a tie."""
    if is_integer(x.dtype):
        if x.dtype.itemsize == 8:  # Bits that float64 cannot hold matter only in breaking a tie.
            sticky = (x | ((x & 0x7FF) + 0x7FF)) >> 11 << 11
            x = jnp.where(abs(x.astype(F32)) >= 2.0**52, sticky, x)
        x = x.astype(F64)
    nearest = bits.barrier(x.astype(F32))
    back = nearest.astype(F64)
    toward_zero = bits.signed_bits(nearest) - (abs(back) > abs(x)).astype(I32)
    return lax.bitcast_convert_type(toward_zero | (back != x).astype(I32), np.float32)
