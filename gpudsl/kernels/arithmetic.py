"""Python's operators on scalars: type promotion, constant folding and the IR that they emit."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpudsl.base.dtypes import BOOL, F64, I64, U64, DType, accumulator, is_float, is_integer
from gpudsl.base.errors import GPUError
from gpudsl.graph import node
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.primitives import Constant, Map
from gpudsl.kernels import values as v
from gpudsl.kernels.values import Conflict, Scalar, ScalarType
from gpudsl.kernels.writer import Writer
from gpudsl.passes import host_scalars
from gpudsl.tensor import elementwise
from gpudsl.tensor.tensor import Tensor

_MAX_CONSTANT_BITS = 4096  # So that `9 ** 9 ** 9` is refused instead of folded.

_INTEGER_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "pow": operator.pow,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_left_shift": lambda a, b: a << b if b >= 0 else 0,
    "bitwise_right_shift": lambda a, b: a >> b if b >= 0 else -(a < 0),
}
_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
}
_NEGATIONS = {
    "equal": "not_equal",
    "not_equal": "equal",
    "less": "less_equal",
    "less_equal": "less",
}


def common_type(w: Writer, xs: Sequence[Scalar]) -> ScalarType:
    """The promoted type of `xs`."""
    floats = [x for x in xs if is_float(x.dtype)]
    type_, *rest = (x.type for x in floats or xs)
    for other in rest:
        if (promotion := v.promote_types(type_, other)) is None:
            raise w.error(f"{v.describe(type_)} meets {v.describe(other)}", v.MIXED_SIGNS)
        type_ = promotion
    if type_.weak and floats and any(map(_is_from_integer, xs)):
        return w.integer_float
    return v.WEAK_INT if type_.weak and not floats else type_


def working_dtype(type_: ScalarType, xs: Sequence[Scalar]) -> DType:
    """The dtype in which to compute a result of `type_`. Half types hold too few integers."""
    is_widened = is_float(type_.dtype) and any(map(_is_from_integer, xs))
    return accumulator(type_.dtype) if is_widened else type_.dtype


def _is_from_integer(x: Scalar) -> bool:
    """Whether `x` is a run-time integer, or a weak float that was computed from one."""
    is_derived = x.type.weak and not x.type.fits_in
    return x.constant is None and (is_integer(x.dtype) or is_derived)


def float_op(w: Writer, name: str, *xs: Scalar) -> Scalar:
    """Emits a floating-point operation. Integer operands are converted to `float`."""
    has_float = any(is_float(x.dtype) for x in xs)
    type_ = common_type(w, xs) if has_float else w.integer_float
    if all(x.constant is not None for x in xs):
        wide: list[Any] = [w.cast(x, F64) for x in xs]
        if name != "nextafter":  # Its answer depends on the type.
            folded = host_scalars.apply(name, [np.array(x.value) for x in wide], F64)
            return w.constant(float(folded))
    dtype = type_.dtype if name == "nextafter" else working_dtype(type_, xs)
    result = w.let(name, dtype, *(w.operand(x, dtype) for x in xs))
    return Scalar(type_, w.cast(Scalar(ScalarType(dtype), result), type_.dtype))


def binary(w: Writer, name: str, a: Scalar, b: Scalar) -> Scalar:
    """Emits an arithmetic or bitwise operator."""
    is_constant = a.constant is not None and b.constant is not None
    has_float = is_float(a.dtype) or is_float(b.dtype)
    if has_float and name.startswith("bitwise"):
        raise w.error("a float has no bits to work on", "convert it first, as in `int(x)`")
    if name == "pow" and b.constant in (2, 3) and not is_constant:
        type_ = common_type(w, [a, b])
        x = Scalar(type_, w.operand(a, type_.dtype))
        return functools.reduce(functools.partial(binary, w, "multiply"), [x] * int(b.constant))
    if has_float or name == "divide" or (name == "pow" and (b.known or 0) < 0):
        return float_op(w, name, a, b)
    if is_constant:
        bits = {
            "pow": (abs(a.constant).bit_length() - 1) * b.constant,
            "bitwise_left_shift": b.constant,
        }
        if bits.get(name, 0) > _MAX_CONSTANT_BITS:
            raise w.error("this integer is too large", "an `int` has 64 bits")
        return w.constant(_INTEGER_FOLDS[name](a.constant, b.constant))
    is_mixed_shift = "shift" in name and not v.promote_types(a.type, b.type)
    type_ = a.type if is_mixed_shift else common_type(w, [a, b])
    if type_ == v.BOOLEAN and name not in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        type_ = v.WEAK_INT
    left, right = w.operand(a, type_.dtype), w.operand(b, type_.dtype)
    if name in ("floor_divide", "remainder") and (b.known or 0) > 0 and b.known.bit_count() == 1:
        is_division = name == "floor_divide"
        name = "bitwise_right_shift" if is_division else "bitwise_and"
        by = b.known.bit_length() - 1 if is_division else b.known - 1
        right = w.cast(w.constant(by), type_.dtype)
    return Scalar(type_, w.let(name, type_.dtype, left, right))


def unary(w: Writer, name: str, x: Scalar) -> Scalar:
    """Emits `positive`, `negative`, `abs` or `bitwise_invert`."""
    if name == "bitwise_invert" and not is_integer(x.dtype):
        advice = "write `not x`" if x.dtype == BOOL else "convert it first, as in `int(x)`"
        raise w.error(f"`~` takes an integer, not {v.describe(x)}", advice)
    if x.constant is not None:
        rules: dict[str, Any] = {"positive": operator.pos, "negative": operator.neg, "abs": abs}
        return w.constant(rules.get(name, operator.invert)(x.constant))
    type_ = v.WEAK_INT if x.type == v.BOOLEAN else common_type(w, [x])
    operand = w.operand(x, type_.dtype)
    return Scalar(type_, operand if name == "positive" else w.let(name, type_.dtype, operand))


def compare(w: Writer, name: str, a: Scalar, b: Scalar) -> Scalar:
    """Emits a comparison. Integers compare by value, with each other and with any constant."""
    if name.startswith("greater"):
        name, a, b = name.replace("greater", "less"), b, a
    if a.constant is not None and b.constant is not None:
        return w.constant(_COMPARISONS[name](a.constant, b.constant))
    for x, other in ((a, b), (b, a)):
        if x.constant is not None and not is_float(other.dtype):
            bound = x.constant
            if isinstance(bound, float) and (
                bound.is_integer() or (bound % 1 > 0 and "less" in name)
            ):
                bound = (math.ceil if (name == "less") == (x is b) else math.floor)(bound)
            dtype = I64 if other.dtype == BOOL else other.dtype
            if dtype not in w.constant(bound).type.fits_in and not isinstance(bound, bool):
                # The constant is out of range or not an integer, so the answer is always the same.
                return w.constant(_COMPARISONS[name](*((bound, 0) if x is a else (0, bound))))
            a, b = (w.constant(bound), b) if x is a else (a, w.constant(bound))
            break
    # A weak int that is not a constant may be too large for the other's type.
    a, b = (
        Scalar(ScalarType(I64), x.operand)
        if x.type.weak and x.dtype == I64 and x.known is None
        else x
        for x in (a, b)
    )
    if v.promote_types(a.type, b.type) is None:
        a, b = (x if x.dtype == U64 else Scalar(ScalarType(I64), w.cast(x, I64)) for x in (a, b))
        return inline_traced(w, getattr(elementwise, name), a, b)
    dtype = common_type(w, [a, b]).dtype
    if _is_from_integer(a) or _is_from_integer(b):
        dtype = accumulator(dtype)
    return Scalar(v.BOOLEAN, w.let(name, BOOL, w.operand(a, dtype), w.operand(b, dtype)))


def truth(w: Writer, x: Scalar) -> Scalar:
    """Whether `x` is not zero."""
    if x.known is not None:
        return w.constant(bool(x.known))
    return Scalar(v.BOOLEAN, w.cast(x, BOOL))


def negated(w: Writer, x: Scalar) -> Scalar:
    """`not x` for a bool, folded into the comparison that defines `x` where possible."""
    if x.known is not None:
        return w.constant(not x.known)
    match w.definitions.get(x.operand):
        case s.Let(_, "bitwise_invert", (operand,)):
            return Scalar(v.BOOLEAN, operand)
        case s.Let(_, name, (a, b)) if name in _NEGATIONS:
            if "less" not in name or not is_float(a.dtype):  # NaN is unordered.
                return Scalar(v.BOOLEAN, w.let(_NEGATIONS[name], BOOL, b, a))
    return Scalar(v.BOOLEAN, w.let("bitwise_invert", BOOL, w.operand(x)))


def select(w: Writer, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """`a if condition else b`, where both have already been computed."""
    if condition.known is not None:
        return a if condition.known else b
    type_ = v.join_types(a.type, b.type)
    if isinstance(type_, Conflict):
        raise w.error(f"this is {type_.what}", type_.advice)
    assert isinstance(type_, ScalarType)
    if type_ == v.BOOLEAN and (b.constant is False or b.operand is condition.operand):
        return binary(w, "bitwise_and", condition, a)
    if type_ == v.BOOLEAN and (a.constant is True or a.operand is condition.operand):
        return binary(w, "bitwise_or", condition, b)
    sides = w.operand(a, type_.dtype), w.operand(b, type_.dtype)
    return Scalar(type_, w.let("where", type_.dtype, w.operand(condition), *sides))


def inline_traced(
    w: Writer, function: Callable[..., Any], *args: object, **kwargs: object
) -> Scalar:
    """Traces an elementwise function of tensors on scalars, and inlines its operations."""
    emitted: dict[node.Node, s.Operand] = {}

    def given(x: object) -> object:
        if not isinstance(x, Scalar):
            return x
        leaf = node.leaf(node.Placeholder((), x.dtype))
        emitted[leaf] = w.operand(x)
        return Tensor(leaf)

    def emit(x: node.Node) -> s.Operand:
        if isinstance(x.op, Constant):
            return s.Literal(x.op.bits, x.dtype)
        if x not in emitted:
            assert isinstance(x.op, Map)
            emitted[x] = w.let(x.op.name, x.dtype, *map(emit, x.operands))
        return emitted[x]

    try:
        result = function(*map(given, args), **{name: given(x) for name, x in kwargs.items()})
    except GPUError as error:
        raise w.error(error.message, "cast the operands, as in `gd.int64(x)`") from None
    return Scalar(ScalarType(result.dtype), emit(result._node))
