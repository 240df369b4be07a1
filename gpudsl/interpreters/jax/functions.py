"""The transcendental functions: XLA's own where it is within 4 ulp, and else a formula.

On a CPU, XLA's `sinh` and `cosh` were measured 990 ulp off in float64, `erfc` 299, `log1p` and
`atanh` 129 and `tanh` 6.5; its float32 `exp` and `expm1` 10, and `atan` 5.
"""

import math
from decimal import Decimal
from functools import reduce

import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from gpudsl.interpreters.jax.bits import barrier, flushed, signed_bits
from gpudsl.interpreters.jax.derivatives import Rule

_LN2 = Decimal(2).ln()


def _power_of_two(n: Array) -> Array:
    finfo = np.finfo(n.dtype)
    biased = n.astype(np.int32).astype(f"i{n.dtype.itemsize}") + (finfo.maxexp - 1)
    return lax.bitcast_convert_type(biased << finfo.nmant, n.dtype)


def _scaled(x: Array, n: Array) -> Array:
    """`x * 2**n`, by two factors, since `2**n` may be out of range where the result is not."""
    half = lax.floor(n * 0.5)
    return x * _power_of_two(half) * _power_of_two(n - half)


def _split_exp(x: Array, low: Array | float = 0.0) -> tuple[Array, Array]:
    """`n` and `p` with `exp(x + low) = 2**n * (1 + p)`."""
    finfo = np.finfo(x.dtype)
    x = lax.clamp(finfo.dtype.type(-finfo.maxexp), x, finfo.dtype.type(finfo.maxexp))
    unit = 1 << (finfo.nmant - finfo.nexp)
    ln2_high = round(_LN2 * unit) / unit  # Its product with any `n` is exact.
    n = lax.floor(x * (1 / math.log(2)) + 0.5)
    r = (x - n * ln2_high) + (low - n * float(_LN2 - Decimal(ln2_high)))
    terms = [1 / math.factorial(k) for k in range(13 if finfo.bits == 64 else 7, 1, -1)]
    return n, r + r * r * reduce(lambda tail, term: tail * r + term, terms, jnp.zeros_like(r))


def _exp(x: Array, times_two_to: int = 0) -> Array:
    n, p = _split_exp(x)
    return _scaled(1 + p, n + times_two_to)


def _expm1(x: Array) -> Array:
    n, p = _split_exp(x)
    scale = _power_of_two(jnp.clip(n, -64, 64))
    return jnp.where(x == 0, x, jnp.where(n > 64, _scaled(1 + p, n), scale * p + (scale - 1)))


def _sinh(x: Array) -> Array:
    grown = _expm1(abs(x))
    size = jnp.where(abs(x) > 20, _exp(abs(x), -1), 0.5 * (grown + grown / (grown + 1)))
    return jnp.copysign(size, x)


def _cosh(x: Array) -> Array:
    half = _exp(abs(x), -1)
    return half + 0.25 / half


def _tanh(x: Array) -> Array:
    grown = _expm1(2 * jnp.minimum(abs(x), 20))
    return jnp.copysign(grown / (grown + 2), x)


def _log1p(x: Array) -> Array:
    rounded = barrier(1 + x)  # Or XLA takes the 1 away again.
    plain = lax.log(rounded)
    refined = jnp.where(jnp.isfinite(plain), plain + (x - (rounded - 1)) / rounded, plain)
    return jnp.where(rounded == 1, x, refined)


def _atanh(x: Array) -> Array:
    return jnp.copysign(0.5 * _log1p(2 * abs(x) / (1 - abs(x))), x)


def _logarithm(base: int) -> Rule:
    def rule(x: Array) -> Array:
        """Exact at the powers of `base`."""
        estimate = lax.log(x) * (1 / math.log(base))
        whole = jnp.round(estimate)
        is_power = lax.pow(jnp.full_like(x, base), whole) == x
        return jnp.where(is_power & (abs(estimate - whole) < 1e-3), whole, estimate)

    return rule


def _logaddexp(x: Array, y: Array) -> Array:
    """The exponential would multiply the rounding error of `x - y`, so that is carried along."""
    high, low = lax.max(x, y), lax.min(x, y)
    gap = low - high
    from_high = gap - low
    lost = (low - (gap - from_high)) - (high + from_high)
    n, p = _split_exp(gap, jnp.where(gap > -1000, lost, 0))
    # A subnormal term would be flushed, and may still count beside a tiny `high`.
    enlarged = (high * 2.0**64 + _scaled(1 + p, n + 64)) * 2.0**-64
    total = jnp.where((n < -64) & (abs(high) < 1), enlarged, high + _log1p(_scaled(1 + p, n)))
    return jnp.where(jnp.isfinite(gap), total, jnp.where(high == 0, 0, high))


def _erfc(x: Array) -> Array:
    """The trapezoid rule, in steps of 1/2, for the integral of `exp(-t*t) / (t*t + x*x)`.

    Its error is `exp(-4 pi**2)`, once the pole near the real axis is allowed for.
    """
    z = jnp.clip(x, 0.5, 30)
    dropped = np.finfo(x.dtype).nmant // 2 + 1
    head = lax.bitcast_convert_type(signed_bits(z) >> dropped << dropped, x.dtype)
    n, p = _split_exp(-(head * head), (head - z) * (head + z))  # The first product is exact.
    terms = (math.exp(-k * k / 4) / math.pi / (k * k / 4 / z + z) for k in range(12, 0, -1))
    total = sum(terms, jnp.zeros_like(z)) + 0.5 / math.pi / z
    pole = jnp.where(z < 2 * math.pi, 2 / (1 - lax.exp(4 * math.pi * z)), 0)
    return jnp.where(x < 0.5, 1 - lax.erf(x), _scaled(total + total * p, n) + pole)


FUNCTIONS: dict[str, Rule] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": lax.log,
    "log1p": _log1p,
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "logaddexp": _logaddexp,
    "asin": lambda x: lax.atan2(x, lax.sqrt((1 - x) * (1 + x))),
    "acos": lax.acos,
    # XLA has a rougher `atan2` for when it sees a constant 1.
    "atan": lambda x: lax.atan2(x, jnp.where(x == x, 1, x)),
    "atan2": lambda y, x: lax.atan2(flushed(y), flushed(x)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": lax.asinh,
    "acosh": lax.acosh,
    "atanh": _atanh,
    "hypot": jnp.hypot,
    "erf": lax.erf,
    "erfc": _erfc,
}
