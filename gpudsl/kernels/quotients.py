"""Rounds a quotient of integers to an integer exactly, as in `int(i / 2)` or `floor(i * 0.5)`.

In a kernel of narrow floats the quotient is a float32, which holds the integers only up to 2 ** 24.
A float64 would hold more, but some devices have none. Integer division needs neither.
"""

from __future__ import annotations

import functools

from gpudsl.base.dtypes import F32, I64, U64, is_integer
from gpudsl.graph import scalar_ir as s
from gpudsl.kernels.arithmetic import binary, compare, select
from gpudsl.kernels.values import INT, Scalar, ScalarType
from gpudsl.kernels.writer import Writer

_MAX_EXACT = 2**24  # A larger float32 constant may have been rounded.


def rounded_exactly(w: Writer, name: str, x: Scalar, rough: Scalar) -> Scalar:
    """`floor`, `ceil`, `trunc` or `round` of `x` if that is a quotient, and otherwise `rough`."""
    if x.dtype != F32 or not x.type.weak or (terms := _quotient(w, x.operand)) is None:
        return rough
    (a, b), zero = terms, w.constant(0)
    apply, test = functools.partial(binary, w), functools.partial(compare, w)
    result = floor = apply("floor_divide", a, b)
    if name != "floor":
        rest = apply("remainder", a, b)  # It has the sign of `b`.
        goes_up = test("not_equal", rest, zero)
        if name == "trunc":
            goes_up = apply("bitwise_and", goes_up, test("less", floor, zero))
        elif name == "round":
            other = apply("subtract", b, rest)
            is_nearer = test("equal", test("greater", rest, other), test("greater", b, zero))
            is_odd = test("not_equal", apply("bitwise_and", floor, w.constant(1)), zero)
            goes_up = select(w, test("equal", rest, other), is_odd, is_nearer)
        result = apply("add", floor, goes_up)
    return select(w, test("equal", b, zero), rough, result)


def _quotient(w: Writer, x: object) -> tuple[Scalar, Scalar] | None:
    """The integers whose quotient the float `x` was computed as."""
    a = b = None
    match w.definitions.get(x):
        case s.Let(_, "divide", (left, right)):
            a, b = _integer(w, left), _integer(w, right)
        case s.Let(_, "multiply", (left, s.Literal() as by) | (s.Literal() as by, left)):
            factor = float(by.value)
            if 1 / _MAX_EXACT <= abs(factor) <= 1 and abs(factor.as_integer_ratio()[0]) == 1:
                a, b = _integer(w, left), w.constant(int(1 / factor))
    return None if a is None or b is None or (a.known, b.known).count(None) == 0 else (a, b)


def _integer(w: Writer, x: s.Operand) -> Scalar | None:
    """The integer that the float `x` was converted from."""
    if isinstance(x, s.Literal):
        value = float(x.value)
        is_exact = value.is_integer() and abs(value) < _MAX_EXACT
        return Scalar(INT, s.Literal.of(int(value), I64)) if is_exact else None
    match w.definitions.get(x):
        case s.Let(_, "cast", (source,)) if is_integer(source.dtype) and source.dtype != U64:
            return Scalar(INT, w.cast(Scalar(ScalarType(source.dtype), source), I64))
    return None
