"""Seeded complex arguments, the true values of functions at them, and errors in the modulus."""

import functools

import numpy as np
import pytest

mpmath = pytest.importorskip("mpmath")

UNARY = {
    "abs": abs,
    "sign": mpmath.sign,
    "sqrt": mpmath.sqrt,
    "exp": mpmath.exp,
    "expm1": mpmath.expm1,
    "log": mpmath.log,
    "log1p": mpmath.log1p,
    "log2": lambda z: mpmath.log(z, 2),
    "log10": mpmath.log10,
    **{
        f"{a}{name}{h}": getattr(mpmath, f"{a}{name}{h}")
        for name in ("sin", "cos", "tan")
        for a in ("", "a")
        for h in ("", "h")
    },
}
BINARY = {"divide": lambda z, w: z / w}
_BITS = 2300  # mpmath's inverse functions cancel, by up to the square of the range of float64.
_LARGEST_ANGLE = 800  # Beyond it the periodic functions overflow, or take mpmath long.
_PERIODIC = ("exp", "expm1", "sin", "cos", "tan", "sinh", "cosh", "tanh")


@functools.cache
def samples(dtype, count, seed=0):
    """Ordinary numbers, those of every magnitude, and those near the branch points and circle."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)

    def spread(low, high):
        return random.choice([-1, 1], count) * 2.0 ** random.uniform(low, high, count)

    def near(size):
        return size * np.exp(1j * random.uniform(-np.pi, np.pi, count))

    whole = info.minexp + 2, info.maxexp - 0.01
    kinds = [
        spread(-3, 3) + 1j * spread(-3, 3),
        spread(*whole) + 1j * spread(*whole),
        near(spread(whole[0] + 12, whole[1])),
        spread(3, np.log2(np.log(info.max) + 0.5)) * 1j ** random.integers(4, size=count) + near(1),
        1j ** random.integers(4, size=count) + near(spread(-info.nmant, -1)),
        near(1 + spread(-info.nmant, -3)),
        spread(-3, 3) + 1j * spread(-60, -10),
    ]
    return np.concatenate(kinds).astype(dtype)


@functools.cache
def truth(name, dtype, count):
    """The arguments of a function, and its values there as mpmath's numbers."""
    operands = [samples(dtype, count, seed) for seed in range(1 + (name in BINARY))]
    if name in _PERIODIC:
        operands = [operands[0][abs(operands[0].astype(complex)) < _LARGEST_ANGLE]]
    with mpmath.workprec(_BITS if name.startswith("a") else 120):
        points = zip(*(map(mpmath.mpc, x.tolist()) for x in operands), strict=True)
        return operands, [(UNARY | BINARY)[name](*point) for point in points]


def errors(got, exact):
    """How far each result is from its true value, in epsilons of that one's modulus.

    It is 0 where that overflows and the result does too. Below the normal range it is absolute.
    """
    info, found = np.finfo(got.dtype), []
    with mpmath.workprec(120):
        for y, true in zip(got.tolist(), exact, strict=True):
            if not np.isfinite(y):
                overflows = max(abs(true.real), abs(true.imag)) > float(info.max) * (1 - 1e-6)
                found.append(0 if overflows and not np.isnan(y) else np.inf)
            else:
                unit = max(abs(true) * float(info.eps), float(info.tiny))
                found.append(float(abs(y - true) / unit))
    return np.array(found)
