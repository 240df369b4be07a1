"""What each exact elementwise function gives for each kind of dtype, on Python's numbers."""

import inspect
import math
import operator

import numpy as np

import gpudsl as gd
from gpudsl.tensor import elementwise, number_parts, transcendental
from gpudsl.testing.conformance.definitions import FLOATS, INTEGERS

# Every public elementwise function, under its own name, but for those with tests of their own.
NAMES = [
    name
    for module in (elementwise, number_parts, transcendental)
    for name, f in vars(module).items()
    if inspect.isfunction(f) and f.__module__ == module.__name__ and f is getattr(gd, name, None)
    if name not in ("where", "clip", "angle")
]


def arity(name):
    parameters = inspect.signature(getattr(gd, name)).parameters.values()
    return sum(each.default is each.empty for each in parameters)


def apply(name, *xs):
    """Calls gpudsl's function `name` on as many of `xs` as it takes."""
    return getattr(gd, name)(*xs[: arity(name)])


COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
PREDICATES = {
    **COMPARISONS,
    "logical_and": lambda a, b: bool(a and b),
    "logical_or": lambda a, b: bool(a or b),
    "logical_xor": lambda a, b: bool(a) != bool(b),
    "logical_not": operator.not_,
    "isnan": math.isnan,
    "isinf": math.isinf,
    "isfinite": math.isfinite,
    "signbit": lambda a: math.copysign(1, a) < 0,
}
# Floats are held to NumPy's results for these, which IEEE 754 or Python's `divmod` settles.
ARITHMETIC = ["add", "subtract", "multiply", "divide", "floor_divide", "remainder"]
ARITHMETIC += ["negative", "abs", "square", "sqrt", "reciprocal"]


def _same(a):
    return a


def _integer_power(base, exponent):
    if exponent >= 0:
        return pow(base, exponent, 1 << 64)
    return base ** (exponent % 2) if abs(base) == 1 else 0


def _ordered(pick):
    def rule(a, b):
        if math.isnan(a) or math.isnan(b):
            return math.nan
        return pick(a, b, key=lambda x: (x, math.copysign(1, x)))

    return rule


def _whole(to_int):
    return lambda a: math.copysign(to_int(a), a) if math.isfinite(a) else a


def _nextafter(dtype):
    def rule(a, b):
        if math.isnan(a) or math.isnan(b):
            return math.nan
        return b if a == b else float(np.nextafter(dtype(a), dtype(b)))

    return rule


_ANY = {"positive": _same, "real": _same, "conj": _same, "imag": lambda a: 0}
_WHOLE = _ANY | dict.fromkeys(["floor", "ceil", "trunc", "round"], _same)
_BITS = {"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor}


def rules(dtype):
    """Python definitions of the exact functions, other than `ARITHMETIC`, that preserve `dtype`."""
    if dtype in FLOATS:
        rounders = {"floor": math.floor, "ceil": math.ceil, "trunc": int}
        rounders |= {"round": round, "rint": round}
        return {
            **_ANY,
            **{name: _whole(to_int) for name, to_int in rounders.items()},
            "minimum": _ordered(min),
            "maximum": _ordered(max),
            "sign": lambda a: a if math.isnan(a) else (a > 0) - (a < 0),
            "copysign": math.copysign,
            "nextafter": _nextafter(dtype),
        }
    if dtype not in INTEGERS:
        return {
            **_WHOLE,
            **_BITS,
            **dict.fromkeys(["add", "maximum"], operator.or_),
            **dict.fromkeys(["multiply", "minimum"], operator.and_),
            "bitwise_invert": operator.not_,
            "abs": bool,
        }
    bits = np.iinfo(dtype).bits
    return {
        **_WHOLE,
        **_BITS,
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "floor_divide": lambda a, b: a // b if b else 0,
        "remainder": lambda a, b: a % b if b else 0,
        "pow": _integer_power,
        "minimum": min,
        "maximum": max,
        "bitwise_left_shift": lambda a, n: a << (n if 0 <= n < bits else bits),
        "bitwise_right_shift": lambda a, n: a >> (n if 0 <= n < bits else bits),
        "bitwise_invert": operator.invert,
        "negative": operator.neg,
        "abs": abs,
        "square": lambda a: a * a,
        "reciprocal": lambda a: _integer_power(a, -1),
        "sign": lambda a: (a > 0) - (a < 0),
    }


def numpys_dtype(name, dtype):
    """The dtype of NumPy's result for operands of `dtype`, or None if it refuses them."""
    x = np.empty(0, np.float16 if dtype is gd.bfloat16 else dtype)
    try:
        found = getattr(np, "exp" if name in ("erf", "erfc", "rsqrt") else name)(
            *[x] * arity(name)
        ).dtype
    except TypeError:
        return None
    return dtype if found == x.dtype else found.type


def promotions(dtype):
    """The functions that convert operands of `dtype` first, each with the type that they become."""
    others = [name for name in NAMES if name not in PREDICATES | rules(dtype)]
    found = {name: numpys_dtype(name, dtype) for name in others}
    return {name: wide for name, wide in found.items() if wide not in (None, dtype)}
