"""Seeded arguments for each math function: from the whole range of a type, and where it is hard."""

import math
from fractions import Fraction
from functools import cache
from typing import Any

import ml_dtypes
import mpmath
import numpy as np

BINARY = ("pow", "atan2", "hypot", "logaddexp")
_SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 0.5, -0.5, 2.0, -3.0]


@cache
def hard_angles(dtype: Any) -> list[float]:
    """For each exponent, a float that is about as close to a multiple of `pi / 2` as any there."""
    form, found = ml_dtypes.finfo(dtype), []
    with mpmath.workprec(1400):
        turns = Fraction(*mpmath.libmp.to_rational((2 / mpmath.pi)._mpf_))
    for exponent in range(-form.nmant, form.maxexp - form.nmant):
        unit = Fraction(2) ** exponent
        best = (turns * unit % 1).limit_denominator(2 ** (form.nmant + 1) - 1)
        found.append(float(best.denominator * unit))
    return sorted(set(found))


class _Sampler:
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count, self.random = dtype, count, np.random.default_rng(0)
        self.form = form = ml_dtypes.finfo(dtype)
        self.ends = [float(each) for each in (form.smallest_subnormal, form.tiny, form.max)]
        self.lowest, self.underflow, self.overflow = map(math.log, self.ends)

    def uniform(self, low: float, high: float) -> np.ndarray:
        return self.random.uniform(low, high, self.count)

    def signs(self) -> np.ndarray:
        return np.sign(self.uniform(-1, 1))

    def log_spaced(self, low: float, high: float) -> np.ndarray:
        return self.signs() * 2.0 ** self.uniform(low, high)

    def bit_patterns(self) -> np.ndarray:
        data = self.random.bytes(self.count * np.dtype(self.dtype).itemsize)
        return np.frombuffer(data, self.dtype).astype(np.float64)

    def around(self, *points: float) -> np.ndarray:
        """At every scale of distance from the points, and from their negatives."""
        apart = self.log_spaced(-self.form.nmant - 1, -1)
        return self.signs() * self.random.choice(points, self.count) * (1 + apart)

    def anywhere(self) -> np.ndarray:
        parts = [self.bit_patterns(), self.log_spaced(-self.form.nmant - 2, self.form.nmant + 4)]
        parts += [self.uniform(-1, 1), self.uniform(-4, 4), self.around(0.5, 1, *self.ends)]
        return np.concatenate(parts)

    def unary(self, name: str) -> np.ndarray:
        if name in ("sin", "cos", "tan"):
            hard = np.array(hard_angles(self.dtype))
            hard = hard[:: -(-len(hard) // (4 * self.count))]
            eighths = np.round(self.log_spaced(0, 25)) * (math.pi / 4)
            own = [hard, eighths, self.log_spaced(8, 26)]
        elif name in ("exp", "expm1", "sinh", "cosh", "tanh"):
            edges = (self.lowest, self.underflow, self.overflow, self.overflow + math.log(2))
            own = [self.uniform(self.lowest, self.overflow), self.around(*edges)]
            own.append(self.around(*(math.log(2) * k / 4 for k in range(1, 8))))
        elif name in ("erf", "erfc"):
            own = [self.uniform(0, 6), self.uniform(0, math.sqrt(-self.lowest))]
            underflows = math.sqrt(-self.underflow - math.log(-math.pi * self.underflow) / 2)
            own.append(abs(self.around(underflows)))
        else:
            own = [self.around(math.sqrt(0.5), math.sqrt(2), math.sqrt(2) - 1), self.uniform(1, 2)]
        return np.concatenate([_SPECIAL, self.ends, np.negative(self.ends), self.anywhere(), *own])

    def binary(self, name: str) -> list[np.ndarray]:
        x = self.anywhere()
        if name == "pow":  # Exponents that spread the results over the whole range.
            x = abs(x).astype(self.dtype).astype(np.float64)
            y = self.random.uniform(self.lowest, self.overflow, len(x)) / np.log(x)
            own = [(x, y), (self.uniform(-9, 0), np.round(self.uniform(-30, 30)))]
        elif name == "logaddexp":
            share = abs(self.log_spaced(-30, 0))
            own = [(x, x + self.random.normal(0, 3, len(x))), (np.log(share), np.log1p(-share))]
            own.append((self.log_spaced(-60, 0), self.uniform(-50, 0)))
            faint = self.uniform(self.lowest, self.underflow + 9)
            own.append((self.ends[1] * self.log_spaced(0, 30), faint))
        else:
            own = [(x, x * self.random.uniform(-3, 3, len(x)))]
        special = [each.ravel() for each in np.meshgrid(*[_SPECIAL + self.ends] * 2)]
        unrelated = (x, self.random.permutation(self.anywhere()))
        return [np.concatenate(parts) for parts in zip(special, unrelated, *own, strict=True)]


def arguments(name: str, dtype: Any, count: int) -> list[np.ndarray]:
    """An array for each operand, with `count` samples of each kind, and the special values."""
    sampler = _Sampler(dtype, count)
    with np.errstate(all="ignore"):
        found = sampler.binary(name) if name in BINARY else [sampler.unary(name)]
        return [each.astype(dtype) for each in found]
