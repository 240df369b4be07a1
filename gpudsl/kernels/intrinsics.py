"""Intrinsics: the built-ins, `math` functions, casts and `gd` functions that a kernel can call.

Each has a rule that emits its IR. A rule takes the writer, then the function's own arguments.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from gpudsl.base.accumulators import is_narrow
from gpudsl.base.dtypes import I64, DType, is_float, of_type
from gpudsl.graph import scalar_ir as s
from gpudsl.kernels import arithmetic, arrays
from gpudsl.kernels.arithmetic import binary, compare, float_op, select, truth, unary
from gpudsl.kernels.coercion import as_number
from gpudsl.kernels.decorators import debug_print
from gpudsl.kernels.quotients import rounded_exactly
from gpudsl.kernels.values import BOOLEAN, NONE, Scalar, ScalarType, Static, Value, describe
from gpudsl.kernels.writer import Writer
from gpudsl.tensor import elementwise, number_parts, transcendental

Rule = Callable[..., Value]

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def _float_unary(name: str, w: Writer, x: Value, /) -> Scalar:
    return float_op(w, name, w.as_scalar(x))


def _float_binary(name: str, w: Writer, x: Value, y: Value, /) -> Scalar:
    return float_op(w, name, w.as_scalar(x), w.as_scalar(y))


def _operator(name: str, w: Writer, x: Value, y: Value, /) -> Scalar:
    return (compare if name in _COMPARISONS else binary)(w, name, w.as_scalar(x), w.as_scalar(y))


def _cast(dtype: DType, w: Writer, x: Value, /) -> Scalar:
    return Scalar(ScalarType(dtype), w.cast(w.as_scalar(x), dtype))


def _float(w: Writer, x: Value, /) -> Scalar:
    if isinstance(x, Static) and isinstance(x.value, str):  # Such as `float("inf")`.
        try:
            return w.constant(float(x.value))
        except ValueError:
            raise w.error(f"{x.value!r} is not a number", "write a literal") from None
    return as_number(w, w.as_scalar(x), None)


def _int(w: Writer, x: Value, /) -> Scalar:
    return rounded_exactly(w, "trunc", w.as_scalar(x), _cast(I64, w, x))


def _to_integer(name: str, w: Writer, x: Value, /) -> Scalar:
    number = w.as_scalar(x)
    if number.dtype.itemsize == 8 and not is_float(number.dtype):
        return number
    rough = _cast(I64, w, float_op(w, name, number) if is_float(number.dtype) else number)
    return rounded_exactly(w, name, number, rough)


def _round(w: Writer, /, number: Value, ndigits: Value = NONE) -> Scalar:
    if ndigits == NONE:
        return _to_integer("round", w, number)
    return _elementwise(number_parts.round, w, number, ndigits)


def _log(w: Writer, x: Value, base: Value | None = None, /) -> Scalar:
    if base is None:
        return _float_unary("log", w, x)
    return float_op(w, "divide", _float_unary("log", w, x), _float_unary("log", w, base))


def _hypot(w: Writer, /, *xs: Value) -> Scalar:
    first = _float_unary("abs", w, xs[0]) if len(xs) == 1 else xs[0] if xs else w.constant(0.0)
    return w.as_scalar(functools.reduce(partial(_float_binary, "hypot", w), xs[1:], first))


def _dist(w: Writer, p: Value, q: Value, /) -> Scalar:
    ps, qs = arrays.items(w, p), arrays.items(w, q)
    if len(ps) != len(qs):
        raise w.error(f"the points have {len(ps)} and {len(qs)} coordinates", "make them agree")
    return _hypot(w, *map(partial(_float_binary, "subtract", w), ps, qs))


def _fmod(w: Writer, x: Value, y: Value, /) -> Scalar:
    operands = map(w.as_scalar, (x, y))
    sizes = ((float_op if is_float(a.dtype) else unary)(w, "abs", a) for a in operands)
    return _float_binary("copysign", w, float_op(w, "remainder", *sizes), x)


def _modf(w: Writer, x: Value, /) -> Value:
    integral = _float_unary("trunc", w, x)
    is_integral = compare(w, "equal", integral, w.as_scalar(x))
    rest = select(w, is_integral, w.constant(0.0), _float_binary("subtract", w, x, integral))
    return _float_binary("copysign", w, rest, x), integral


def _cbrt(w: Writer, x: Value, /) -> Scalar:
    """`pow(x, 1 / 3)` is off by many ulp, as a third is inexact. One Newton step corrects it."""
    size, apply = _float_unary("abs", w, x), partial(float_op, w)
    rough = apply("pow", size, w.constant(1 / 3))
    error = apply("subtract", rough, apply("divide", size, apply("multiply", rough, rough)))
    better = apply("subtract", rough, apply("divide", error, w.constant(3.0)))
    root = select(w, compare(w, "equal", better, better), better, rough)
    return _float_binary("copysign", w, root, x)


def _isclose(
    w: Writer, /, a: Value, b: Value, *, rel_tol: Value | None = None, abs_tol: Value | None = None
) -> Scalar:
    gap = _float_unary("abs", w, _float_binary("subtract", w, a, b))
    size = float_op(w, "maximum", _float_unary("abs", w, a), _float_unary("abs", w, b))
    relative = _float_binary("multiply", w, size, w.constant(1e-9) if rel_tol is None else rel_tol)
    limit = relative if abs_tol is None else _float_binary("maximum", w, relative, abs_tol)
    is_finite = compare(w, "less", size, w.constant(math.inf))
    is_near = binary(w, "bitwise_and", compare(w, "less_equal", gap, limit), is_finite)
    return binary(w, "bitwise_or", is_near, _operator("equal", w, a, b))


def _extreme(name: str, w: Writer, first: Value, /, *rest: Value) -> Scalar:
    """Python's `min` or `max`: a later item wins only if strictly better, which NaN never is."""
    xs = [w.as_scalar(item) for item in ((first, *rest) if rest else arrays.items(w, first))]
    if not xs:
        raise w.error("an empty tuple has no least or greatest item", "give it one")
    return functools.reduce(lambda best, x: select(w, compare(w, name, x, best), x, best), xs)


def _total(name: str, unit: int, w: Writer, xs: Value, /, start: Value | None = None) -> Value:
    first = w.constant(unit) if start is None else start
    return functools.reduce(partial(_operator, name, w), arrays.items(w, xs), first)


def _accumulated(
    builtin: str, name: str, unit: int, w: Writer, xs: Value, /, start: Value | None = None
) -> Value:
    """`sum` or `math.prod`, noted for a warning if it takes a Python int into a narrow dtype."""
    total = _total(name, unit, w, xs, start)
    from_int = start is None or (
        isinstance(start, Scalar) and start.type.weak and start.dtype == I64
    )
    if from_int and isinstance(total, Scalar) and is_narrow(total.dtype):
        w.inference.narrow_accumulators[w.reason().where] = f"the total of `{builtin}`", total.dtype
    return total


def _quantifier(name: str, unit: bool, w: Writer, xs: Value, /) -> Value:
    return _total(name, unit, w, tuple(truth(w, w.as_scalar(x)) for x in arrays.items(w, xs)))


def bind_arguments(
    w: Writer, callee: Any, signature: inspect.Signature, args: Sequence[object], kwargs: Any
) -> inspect.BoundArguments:
    """`signature.bind`, with a mismatch reported as an error in the call of `callee`."""
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise w.error(f"{callee.__name__}: {error}", "mend the arguments") from None


def _elementwise(function: Any, w: Writer, /, *args: Value, **kwargs: Value) -> Scalar:
    """An elementwise `gd` function, with a kernel's promotion of integers and floats."""
    bound = bind_arguments(w, function, inspect.signature(function), args, kwargs)
    given = bound.arguments
    operands = {}
    for name, value in given.items():
        if value == NONE and function is elementwise.clip and name != "x":
            given[name] = None
        elif name == "decimals":
            given[name] = w.as_scalar(value).known
            if type(given[name]) is not int:
                raise w.error("the number of digits must be a constant int", "write a literal")
        elif name == "condition" or function.__name__.startswith("logical"):
            given[name] = truth(w, w.as_scalar(value))
        else:
            operands[name] = w.as_scalar(value)
    type_ = arithmetic.common_type(w, list(operands.values())) if operands else BOOLEAN
    if function in _FLOATING and not is_float(type_.dtype):
        type_ = w.integer_float
    dtype = type_.dtype
    if function is not number_parts.nextafter:  # Its answer depends on the type.
        dtype = arithmetic.working_dtype(type_, list(operands.values()))
    has_type = any(x.constant is None for x in operands.values())
    for name, x in operands.items():  # Constants stay numbers, which some functions look at.
        is_number = has_type and x.constant is not None and name != "x"
        given[name] = x.constant if is_number else Scalar(ScalarType(dtype), w.operand(x, dtype))
    result = arithmetic.inline_traced(w, function, *bound.args, **bound.kwargs)
    return Scalar(type_, w.cast(result, type_.dtype)) if result.dtype == dtype else result


class Text(tuple[Any, ...]):
    """The parts of an f-string."""


def _pieces(w: Writer, value: Value) -> Iterator[str | s.Operand]:
    if isinstance(value, Static) and isinstance(value.value, Text):
        for item in value.value:
            yield from _pieces(w, item)
    elif isinstance(value, Static) and isinstance(value.value, str | None):
        yield str(value.value)
    elif isinstance(value, Scalar):
        yield w.operand(value) if value.constant is None else str(+value.constant)
    elif isinstance(value, tuple):
        for k, item in enumerate(value):
            yield from (", " if k else "(", *_pieces(w, item))
        yield {0: "()", 1: ",)"}.get(len(value), ")")
    else:
        raise w.error(f"{describe(value)} cannot be printed", "print strings and numbers")


def _print(w: Writer, /, *values: Value) -> Value:
    pieces: list[str | s.Operand] = []
    for k, value in enumerate(values):
        for piece in (*[" "] * bool(k), *_pieces(w, value)):
            if pieces and isinstance(pieces[-1], str) and isinstance(piece, str):
                pieces[-1] += piece
            else:
                pieces.append(piece)
    w.code.append(s.Print(tuple(pieces)))
    return NONE


def _public(*modules: Any) -> list[Any]:
    return [
        function
        for module in modules
        for name, function in vars(module).items()
        if inspect.isfunction(function) and function.__module__ == module.__name__
        if not name.startswith("_") and name != "apply"
    ]


_UNARY_MATH = (
    *("sqrt", "exp", "expm1", "log1p", "log2", "log10", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_BINARY_MATH = ("pow", "atan2", "copysign", "nextafter")
_FLOATING = {
    *_public(transcendental),
    *(getattr(elementwise, name) for name in ("divide", "sqrt", "exp", "log", "tanh")),
    *(number_parts.rint, number_parts.copysign, number_parts.nextafter),
}
_OPERATORS = {
    operator.add: "add",
    operator.sub: "subtract",
    operator.mul: "multiply",
    operator.truediv: "divide",
    operator.floordiv: "floor_divide",
    operator.mod: "remainder",
    operator.and_: "bitwise_and",
    operator.or_: "bitwise_or",
    operator.xor: "bitwise_xor",
    pow: "pow",
    **{getattr(elementwise, name): name for name in _COMPARISONS},
}
_RULES: dict[Any, Rule] = {
    **{f: partial(_elementwise, f) for f in _public(elementwise, number_parts, transcendental)},
    **{f: partial(_operator, name) for f, name in _OPERATORS.items()},
    **{getattr(math, name): partial(_float_unary, name) for name in _UNARY_MATH},
    **{getattr(math, name): partial(_float_binary, name) for name in _BINARY_MATH},
    **{getattr(math, name): partial(_to_integer, name) for name in ("floor", "ceil", "trunc")},
    math.isnan: partial(_elementwise, number_parts.isnan),
    math.isinf: partial(_elementwise, number_parts.isinf),
    math.isfinite: partial(_elementwise, number_parts.isfinite),
    math.fabs: partial(_float_unary, "abs"),
    math.exp2: lambda w, x, /: _float_binary("pow", w, w.constant(2.0), x),
    math.degrees: lambda w, x, /: _float_binary("multiply", w, x, w.constant(180 / math.pi)),
    math.radians: lambda w, x, /: _float_binary("multiply", w, x, w.constant(math.pi / 180)),
    math.log: _log,
    math.hypot: _hypot,
    math.dist: _dist,
    math.fmod: _fmod,
    math.modf: _modf,
    math.cbrt: _cbrt,
    math.isclose: _isclose,
    math.prod: partial(_accumulated, "math.prod", "multiply", 1),
    sum: partial(_accumulated, "sum", "add", 0),
    all: partial(_quantifier, "bitwise_and", True),
    any: partial(_quantifier, "bitwise_or", False),
    min: partial(_extreme, "less"),
    max: partial(_extreme, "greater"),
    abs: lambda w, x, /: unary(w, "abs", w.as_scalar(x)),
    divmod: lambda w, x, y, /: tuple(_operator(f, w, x, y) for f in ("floor_divide", "remainder")),
    round: _round,
    len: arrays.length,
    tuple: arrays.items,
    int: _int,
    float: _float,
    bool: lambda w, x, /: truth(w, w.as_scalar(x)),
    debug_print: _print,
}
_BY_IDENTITY = {Static(function): rule for function, rule in _RULES.items()}


def rule_for(function: Static) -> Rule | None:
    """The rule that translates a call of `function`, or None if it is not an intrinsic."""
    dtype = of_type(function.value)
    return _BY_IDENTITY.get(function) if dtype is None else partial(_cast, dtype)
