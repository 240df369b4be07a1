"""Python's operators on numbers: their types, their constants and the operations they become."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpudsl.base.dtypes import BOOL, F64, I64, U64, accumulator, is_float, is_integer
from gpudsl.base.errors import GPUError
from gpudsl.graph import node
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.primitives import Constant, Map
from gpudsl.kernels.values import (
    MIXED_SIGNS,
    TRUTH,
    WEAK_INT,
    Conflict,
    Number,
    Scalar,
    described,
    joined,
    promoted,
)
from gpudsl.kernels.writer import Writer
from gpudsl.passes import host_scalars
from gpudsl.tensor import elementwise
from gpudsl.tensor.tensor import Tensor

_MOST_BITS = 4096  # Of a constant, so that `9 ** 9 ** 9` is refused and not worked out.

_EXACT: dict[str, Callable[[int, int], int]] = {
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
_ORDERS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
}
_OPPOSITES = {
    "equal": "not_equal",
    "not_equal": "equal",
    "less": "less_equal",
    "less_equal": "less",
}


def common(w: Writer, xs: Sequence[Scalar]) -> Number:
    """The type in which `xs` are combined."""
    floats = [x for x in xs if is_float(x.dtype)]
    kind, *rest = (x.type for x in floats or xs)
    for each in rest:
        if (found := promoted(kind, each)) is None:
            raise w.refusal(f"{described(kind)} meets {described(each)}", MIXED_SIGNS)
        kind = found
    return WEAK_INT if kind.weak and not floats else kind


def floating(w: Writer, name: str, *xs: Scalar) -> Scalar:
    """An operation that works in floats. That of integers is a `float`."""
    has_float = any(is_float(x.dtype) for x in xs)
    kind = common(w, xs) if has_float else w.weak_float
    if all(x.constant is not None for x in xs):
        wide: list[Any] = [w.cast(x, F64) for x in xs]
        if name != "nextafter":  # Its answer depends on the type.
            return w.constant(
                float(host_scalars.apply(name, [np.array(x.value) for x in wide], F64))
            )
    dtype = kind.dtype if has_float else accumulator(kind.dtype)  # Half types hold few integers.
    result = w.let(name, dtype, *(w.operand(x, dtype) for x in xs))
    return Scalar(kind, w.cast(Scalar(Number(dtype), result), kind.dtype))


def binary(w: Writer, name: str, a: Scalar, b: Scalar) -> Scalar:
    """An arithmetic or bitwise operator."""
    is_constant = a.constant is not None and b.constant is not None
    has_float = is_float(a.dtype) or is_float(b.dtype)
    if has_float and name.startswith("bitwise"):
        raise w.refusal("a float has no bits to work on", "convert it first, as in `int(x)`")
    if name == "pow" and b.constant in (2, 3) and not is_constant:
        kind = common(w, [a, b])
        x = Scalar(kind, w.operand(a, kind.dtype))
        return functools.reduce(functools.partial(binary, w, "multiply"), [x] * int(b.constant))
    if has_float or name == "divide" or (name == "pow" and (b.known or 0) < 0):
        return floating(w, name, a, b)
    if is_constant:
        bits = {
            "pow": (abs(a.constant).bit_length() - 1) * b.constant,
            "bitwise_left_shift": b.constant,
        }
        if bits.get(name, 0) > _MOST_BITS:
            raise w.refusal("this integer is too large", "an `int` has 64 bits")
        return w.constant(_EXACT[name](a.constant, b.constant))
    kind = a.type if "shift" in name and not promoted(a.type, b.type) else common(w, [a, b])
    if kind == TRUTH and name not in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        kind = WEAK_INT
    left, right = w.operand(a, kind.dtype), w.operand(b, kind.dtype)
    if name in ("floor_divide", "remainder") and (b.known or 0) > 0 and b.known.bit_count() == 1:
        is_division = name == "floor_divide"
        name = "bitwise_right_shift" if is_division else "bitwise_and"
        by = b.known.bit_length() - 1 if is_division else b.known - 1
        right = w.cast(w.constant(by), kind.dtype)
    return Scalar(kind, w.let(name, kind.dtype, left, right))


def unary(w: Writer, name: str, x: Scalar) -> Scalar:
    """`positive`, `negative`, `abs` or `bitwise_invert`."""
    if name == "bitwise_invert" and not is_integer(x.dtype):
        advice = "write `not x`" if x.dtype == BOOL else "convert it first, as in `int(x)`"
        raise w.refusal(f"`~` takes an integer, not {described(x)}", advice)
    if x.constant is not None:
        rules: dict[str, Any] = {"positive": operator.pos, "negative": operator.neg, "abs": abs}
        return w.constant(rules.get(name, operator.invert)(x.constant))
    kind = WEAK_INT if x.type == TRUTH else common(w, [x])
    operand = w.operand(x, kind.dtype)
    return Scalar(kind, operand if name == "positive" else w.let(name, kind.dtype, operand))


def compare(w: Writer, name: str, a: Scalar, b: Scalar) -> Scalar:
    """A comparison. Integers compare by value, with each other and with any constant."""
    if name.startswith("greater"):
        name, a, b = name.replace("greater", "less"), b, a
    if a.constant is not None and b.constant is not None:
        return w.constant(_ORDERS[name](a.constant, b.constant))
    for x, other in ((a, b), (b, a)):
        if x.constant is not None and not is_float(other.dtype):
            bound = x.constant
            if isinstance(bound, float) and (
                bound.is_integer() or (bound % 1 > 0 and "less" in name)
            ):
                bound = (math.ceil if (name == "less") == (x is b) else math.floor)(bound)
            dtype = I64 if other.dtype == BOOL else other.dtype
            if dtype not in w.constant(bound).type.holders and not isinstance(bound, bool):
                # It is on the same side of every such integer, or is equal to none.
                return w.constant(_ORDERS[name](*((bound, 0) if x is a else (0, bound))))
            a, b = (w.constant(bound), b) if x is a else (a, w.constant(bound))
            break
    # A weak int that is not a constant may be too large for the other's type.
    a, b = (
        Scalar(Number(I64), x.operand) if x.type.weak and x.dtype == I64 and x.known is None else x
        for x in (a, b)
    )
    if promoted(a.type, b.type) is None:
        a, b = (x if x.dtype == U64 else Scalar(Number(I64), w.cast(x, I64)) for x in (a, b))
        return traced(w, getattr(elementwise, name), a, b)
    dtype = common(w, [a, b]).dtype
    if any(is_integer(x.dtype) and x.constant is None for x in (a, b)):
        dtype = accumulator(dtype)
    return Scalar(TRUTH, w.let(name, BOOL, w.operand(a, dtype), w.operand(b, dtype)))


def truth(w: Writer, x: Scalar) -> Scalar:
    """Whether `x` is not zero."""
    if x.known is not None:
        return w.constant(bool(x.known))
    return Scalar(TRUTH, w.cast(x, BOOL))


def negated(w: Writer, x: Scalar) -> Scalar:
    """The opposite of a bool."""
    if x.known is not None:
        return w.constant(not x.known)
    match w.definitions.get(x.operand):
        case s.Let(_, "bitwise_invert", (operand,)):
            return Scalar(TRUTH, operand)
        case s.Let(_, name, (a, b)) if name in _OPPOSITES:
            if "less" not in name or not is_float(a.dtype):  # NaN is in no order.
                return Scalar(TRUTH, w.let(_OPPOSITES[name], BOOL, b, a))
    return Scalar(TRUTH, w.let("bitwise_invert", BOOL, w.operand(x)))


def select(w: Writer, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """`a if condition else b`, where both have been computed."""
    if condition.known is not None:
        return a if condition.known else b
    kind = joined(a.type, b.type)
    if isinstance(kind, Conflict):
        raise w.refusal(f"this is {kind.what}", kind.advice)
    assert isinstance(kind, Number)
    if kind == TRUTH and (b.constant is False or b.operand is condition.operand):
        return binary(w, "bitwise_and", condition, a)
    if kind == TRUTH and (a.constant is True or a.operand is condition.operand):
        return binary(w, "bitwise_or", condition, b)
    sides = w.operand(a, kind.dtype), w.operand(b, kind.dtype)
    return Scalar(kind, w.let("where", kind.dtype, w.operand(condition), *sides))


def traced(w: Writer, function: Callable[..., Any], *args: object, **kwargs: object) -> Scalar:
    """An elementwise function of tensors, written out as the operations that it is made of."""
    found: dict[node.Node, s.Operand] = {}

    def given(x: object) -> object:
        if not isinstance(x, Scalar):
            return x
        leaf = node.leaf(node.Placeholder((), x.dtype))
        found[leaf] = w.operand(x)
        return Tensor(leaf)

    def written(x: node.Node) -> s.Operand:
        if isinstance(x.op, Constant):
            return s.Literal(x.op.bits, x.dtype)
        if x not in found:
            assert isinstance(x.op, Map)
            found[x] = w.let(x.op.name, x.dtype, *map(written, x.operands))
        return found[x]

    try:
        result = function(*map(given, args), **{name: given(x) for name, x in kwargs.items()})
    except GPUError as error:
        raise w.refusal(error.message, "cast the operands, as in `gd.int64(x)`") from None
    return Scalar(Number(result.dtype), written(result._node))
