"""The scalar operations on complex numbers, as formulas in their real and imaginary parts.

Branch cuts and special values are those of the Array API, which follows Annex G of C99. No
intermediate value overflows or underflows unless the result does, except in a product. `tanh` and
the inverse functions use the identities in Kahan, "Branch cuts for complex elementary functions"
(1987).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpudsl.graph.expressions import Expr, Operand, call, where

_INF, _NAN, _LN2 = math.inf, math.nan, math.log(2)
_SATURATED_TANH = 20  # From here on it is 1 in float64, and below here its terms fit float32.


class Pair(NamedTuple):
    """The parts of a complex number."""

    re: Expr
    im: Expr


def _copysign(x: Operand, sign: Expr) -> Expr:
    return call("copysign", x, sign)


def _larger_part(z: Pair) -> Expr:
    return call("maximum", abs(z.re), abs(z.im))


def _is_infinite(z: Pair) -> Expr:
    return (abs(z.re) == _INF) | (abs(z.im) == _INF)


def _is_zero(z: Pair) -> Expr:
    return (z.re == 0) & (z.im == 0)


def _choose(condition: Expr, z: Pair, other: Pair) -> Pair:
    return Pair(where(condition, z.re, other.re), where(condition, z.im, other.im))


def _scale(z: Pair, power: float = 1) -> Expr:
    """A `power` of the power of four that brings `z` to where products of its parts are normal."""
    size, bits = _larger_part(z), np.finfo(z.re.dtype).maxexp * 25 // 32
    small = where(size < 2.0 ** (-bits // 2), size.like(2.0 ** (bits * power)), 1)
    return where(size > 2.0 ** (bits // 2), 2.0 ** (-bits * power), small)


def _scaled(z: Pair) -> Pair:
    scale = _scale(z)
    return Pair(z.re * scale, z.im * scale)


def multiply(z: Pair, w: Pair) -> Pair:
    """The schoolbook product."""
    return Pair(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re)


def _divide(z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = _scaled(z), _scaled(w)
    norm, is_same = c * c + d * d, _scale(z) == _scale(w)
    first, second = where(is_same, 1, _scale(w)), where(is_same, 1, _scale(z, -1))
    is_zero = norm == 0
    vanishes = _is_infinite(w) & (_larger_part(z) < _INF)

    def part(own: Expr, product: Expr) -> Expr:
        return where(vanishes, 0, where(is_zero, own, product) / norm * first * second)

    return Pair(part(a, a * c + b * d), part(b, b * c - a * d))


def _sign(z: Pair) -> Pair:
    x, y = _scaled(z)
    size = where(_is_zero(z), 1, call("hypot", x, y))
    return Pair(where(x != x, x, x / size), where(x != x, x, y / size))


def _sqrt(z: Pair) -> Pair:
    (x, y), scaled = z, _scaled(z)
    larger = call("sqrt", (abs(scaled.re) + call("hypot", *scaled)) * 0.5) * _scale(z, -0.5)
    smaller = where(larger == 0, 0, abs(y) / (larger + larger))
    re, im = _choose(x < 0, Pair(smaller, larger), Pair(larger, smaller))
    is_vertical = abs(y) == _INF
    return Pair(where(is_vertical, _INF, re), _copysign(where(is_vertical, _INF, im), y))


def _is_near_overflow(x: Expr) -> Expr:
    return x > math.log(np.finfo(x.dtype).max) - 1


def _exp(z: Pair) -> Pair:
    x, y = z
    is_large = _is_near_overflow(x)
    first = call("exp", where(is_large, x * 0.5, x))
    second = where(is_large, first, 1)
    re, im = (call(name, y) * first * second for name in ("cos", "sin"))
    is_lost = (abs(x) == _INF) & ~(abs(y) < _INF)
    im = where(is_lost & (x < 0), 0, im)
    return Pair(where(is_lost, first, re), where(y == 0, y, im))


def _expm1(z: Pair) -> Pair:
    (x, y), power, half = z, _exp(z), call("sin", z.im * 0.5)
    near = call("expm1", x) * call("cos", y) - 2 * half * half + 0.0
    return Pair(where(abs(x) < 1, near, power.re - 1), power.im)


def _log_abs(z: Pair) -> Expr:
    """`log(abs(z))`, to within an ulp of 1."""
    return call("log", call("hypot", *_scaled(z))) - call("log", _scale(z))


def _log(z: Pair) -> Pair:
    large, small = _larger_part(z), call("minimum", abs(z.re), abs(z.im))
    near = 0.5 * call("log1p", (large - 1) * (large + 1) + small * small)
    return Pair(where(abs(large - 1.25) < 0.75, near, _log_abs(z)), call("atan2", z.im, z.re))


def _log_in_base(base: float, z: Pair) -> Pair:
    return Pair(*(part / math.log(base) for part in _log(z)))


def _log1p(z: Pair) -> Pair:
    (x, y), far = z, _log(Pair(z.re + 1, z.im))
    near = 0.5 * call("log1p", x * (2 + x) + y * y)
    return Pair(where(_larger_part(z) < 0.5, near, far.re), far.im)


def _pow(z: Pair, w: Pair) -> Pair:
    zero, of_zero = z.re.like(0), where(w.re > 0, 0, z.re.like(_NAN))
    result = _choose(_is_zero(z), Pair(of_zero, of_zero), _exp(multiply(w, _log(z))))
    return _choose(_is_zero(w), Pair(zero.like(1), zero), result)


def _hyperbolic(z: Pair, *, is_sine: bool) -> Pair:
    x, y = z
    is_large, root = _is_near_overflow(abs(x)), call("exp", abs(x) * 0.5)
    sinh = where(is_large, _copysign(root, x), call("sinh", x))
    cosh, rest = where(is_large, root, call("cosh", x)), where(is_large, root * 0.5, 1)
    first, second = (sinh, cosh) if is_sine else (cosh, sinh)
    re, im = call("cos", y) * first * rest, call("sin", y) * second * rest
    re = where((abs(x) == _INF) & ~(abs(y) < _INF), _INF, re)
    if is_sine:
        return Pair(where((x == 0) & (re != re), x, re), where(y == 0, y, im))
    zero = _copysign(0, x) * _copysign(0, y)
    return Pair(re, where(((x == 0) | (y == 0)) & (im != im), zero, im))


def _tanh(z: Pair) -> Pair:
    x, y = z
    tan, sinh = call("tan", y), call("sinh", x)
    secant2 = 1 + tan * tan
    divisor = 1 + secant2 * sinh * sinh
    near = Pair(secant2 * call("sqrt", 1 + sinh * sinh) * sinh / divisor, tan / divisor)
    far = Pair(_copysign(1, x) + tan * 0, 4 * tan / secant2 * call("exp", -2 * abs(x)))
    result = _choose(abs(x) > _SATURATED_TANH, far, near)
    re, im = _choose(abs(x) == _INF, Pair(_copysign(1, x), _copysign(0, y)), result)
    return Pair(where(x == 0, x, re), where(y == 0, y, im))


def _is_huge(z: Pair) -> Expr:
    """Whether `1 + z * z` rounds to `z * z`."""
    limit = 1 / float(np.finfo(z.re.dtype).eps)
    return (abs(z.re) > limit) | (abs(z.im) > limit)


def _inverse_sine_parts(z: Pair) -> tuple[Pair, Pair, Expr]:
    """`sqrt(1 - z)`, `sqrt(1 + z)`, and the imaginary part of `asin(z)`."""
    below, above = _sqrt(Pair(1 - z.re, -z.im)), _sqrt(Pair(1 + z.re, z.im))
    near = call("asinh", below.re * above.im - below.im * above.re)
    return below, above, _copysign(where(_is_huge(z), _log_abs(z) + _LN2, near), z.im)


def _asin(z: Pair) -> Pair:
    (x, y), (below, above, im) = z, _inverse_sine_parts(z)
    cosine = where(_is_huge(z), abs(y), abs(below.re * above.re - below.im * above.im))
    return Pair(where(x == 0, x, call("atan2", x, cosine)), im)


def _acos(z: Pair) -> Pair:
    (x, y), (below, above, im) = z, _inverse_sine_parts(z)
    re = where(_is_huge(z), call("atan2", abs(y), x), 2 * call("atan2", below.re, above.re))
    return Pair(where(x == 0, math.pi / 2, re), -im)


def _acosh(z: Pair) -> Pair:
    re, im = _acos(z)
    return Pair(abs(im), _copysign(re, z.im))


def _atanh(z: Pair) -> Pair:
    x, y, size = abs(z.re), z.im, call("hypot", *z)
    re = 0.25 * call("log1p", 4 * x / ((1 - x) * (1 - x) + y * y))
    is_at_pole = (x == 1) & (abs(y) < float(np.finfo(x.dtype).eps))
    re = where(is_at_pole, 0.5 * (_LN2 - call("log", abs(y))), re)
    near = Pair(re, 0.5 * call("atan2", y + y, (1 - x) * (1 + x) - y * y))
    angle = where((y != y) | (size != size), _NAN, _copysign(math.pi / 2, y))
    re, im = _choose(_is_huge(z), Pair(where(size == _INF, 0, x / size / size), angle), near)
    return Pair(_copysign(where(x == 0, 0, re), z.re), im)


def _mirrored(f: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """`-i * f(i * z)`, for an odd function that commutes with conjugation."""
    return lambda z: Pair(*reversed(f(Pair(z.im, z.re))))


_sinh, _cosh = partial(_hyperbolic, is_sine=True), partial(_hyperbolic, is_sine=False)

FUNCTIONS: dict[str, Callable[..., Pair | Expr]] = {
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "complex": Pair,
    "where": _choose,
    "add": lambda z, w: Pair(z.re + w.re, z.im + w.im),
    "subtract": lambda z, w: Pair(z.re - w.re, z.im - w.im),
    "negative": lambda z: Pair(-z.re, -z.im),
    "multiply": multiply,
    "divide": _divide,
    "pow": _pow,
    "abs": lambda z: call("hypot", *z),
    "sign": _sign,
    "equal": lambda z, w: (z.re == w.re) & (z.im == w.im),
    "not_equal": lambda z, w: (z.re != w.re) | (z.im != w.im),
    "sqrt": _sqrt,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "log2": partial(_log_in_base, 2),
    "log10": partial(_log_in_base, 10),
    "sin": _mirrored(_sinh),
    "cos": lambda z: _cosh(Pair(-z.im, z.re)),
    "tan": _mirrored(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _mirrored(_atanh),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": _mirrored(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
}
