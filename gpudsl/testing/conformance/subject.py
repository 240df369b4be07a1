"""Wraps an interpreter under test, and allows for the deviations and dtypes that it declares."""

import contextlib
import itertools

import ml_dtypes
import numpy as np
import pytest

import gpudsl as gd
from gpudsl.runtime.interpreter import Deviation
from gpudsl.runtime.registry import lookup
from gpudsl.testing.conformance.definitions import DTYPES, assert_same, same_bits

# OpenCL's bounds for float32, in ulp. A floored quotient is as far off as the quotient.
ROUNDED = {"divide": 2.5, "floor_divide": 2.5, "sqrt": 3}
_PICK_AN_OPERAND = ("minimum", "maximum")


def value(result):
    """What a result holds. A failure is raised."""
    match result:
        case gd.GPUSuccess(found):
            return found
        case gd.GPUFailed(error):
            raise error


def refused():
    """Expects the `Unsupported` error of a device with no float64."""
    return pytest.raises(gd.Unsupported, match="has no float64")


def expectation(arguments):
    """What to expect of a test with these arguments: `refused()` if it needs a missing float64."""
    lacks_it = any(isinstance(x, Subject) and not x.has_float64 for x in arguments)
    needs_it = any(x is gd.float64 or x is gd.complex128 for x in arguments)
    return refused() if lacks_it and needs_it else contextlib.nullcontext()


def is_subnormal(x):
    """Which elements a device may flush to zero. No float16 is: each is a normal float32."""
    if x.dtype.type not in (gd.float32, gd.bfloat16, gd.float64):
        return np.zeros(x.shape, bool)
    with np.errstate(invalid="ignore"):
        size = abs(x.astype(np.float64))
    return (size > 0) & (size < float(ml_dtypes.finfo(x.dtype).tiny))


def flushed(x):
    """`x` with each subnormal made a zero of its sign."""
    x = np.array(x)
    small = is_subnormal(x)
    if small.any():
        x[small] = np.copysign(0, x[small].astype(np.float32))
    return x


def _near(got, exact, ulps):
    """Whether `got` is a float32 within `ulps` of `exact`, rounded to its own type."""
    exponent = np.maximum(np.frexp(exact)[1] - 24, -149)
    low, high = (exact + np.ldexp(by, exponent) for by in (-float(ulps), float(ulps)))
    if got.dtype != np.float32 or np.any(np.isinf(got)):  # Rounding or overflow comes after.
        rounds = np.isinf(got) | (ml_dtypes.finfo(got.dtype).bits < 32)
        low, high = (np.where(rounds, x.astype(got.dtype).astype(float), x) for x in (low, high))
    return (exact != 0) & (low <= got.astype(float)) & (got.astype(float) <= high)


class Subject:
    """`subject(f, *arrays)` runs `f` on the interpreter, and raises its failure."""

    def __init__(self, target):
        self.target = target
        interpreter = lookup(target) if isinstance(target, str) else target
        self.interpreter, self.name = interpreter, interpreter.name
        self.dtypes = [each for each in DTYPES if np.dtype(each) in interpreter.dtypes()]
        self.has_float64 = gd.float64 in self.dtypes
        self.flushes = Deviation.FLUSHES_SUBNORMALS in interpreter.deviations()
        self.flushes_float64 = Deviation.FLUSHES_FLOAT64_SUBNORMALS in interpreter.deviations()
        self.rounds_division = Deviation.ROUNDS_DIVISION in interpreter.deviations()

    def __call__(self, f, *args):
        return value(gd.jit(f, on=self.target)(*args))

    def may_flush(self, dtype):
        """Whether a subnormal of `dtype` may be taken as zero."""
        return self.flushes_float64 if dtype == gd.float64 else self.flushes

    def assert_float64(self, f, args, expected):
        """`f` needs float64: it gives `expected` where there is that type, and else is refused."""
        if self.has_float64:
            assert_same(self(f, *args), expected)
        else:
            with refused():
                self(f, *args)

    def assert_follows(self, got, rule, *arrays, name="", flushing_within=None):
        """`got` is `rule(*arrays)` bit for bit, but for what a declared deviation explains.

        Flushing lets each operand, and the result, be flushed or not. So an element that involves
        no subnormal still has one right answer. Division is known by `name`.
        `flushing_within` is the rule with an intermediate value flushed.
        """
        ulps = ROUNDED.get(name) if self.rounds_division else None
        forms = [
            [x, flushed(x)] if self.may_flush(x.dtype) and is_subnormal(x).any() else [x]
            for x in arrays
        ]
        with np.errstate(all="ignore"):
            expected = np.asarray(rule(*arrays))
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape), name
            explained = np.zeros(got.shape, bool)
            for xs in itertools.product(*forms):
                if self.may_flush(got.dtype) or any(len(each) > 1 for each in forms):
                    for answer in (np.asarray(f(*xs)) for f in (rule, flushing_within) if f):
                        explained |= same_bits(got, answer) | same_bits(got, flushed(answer))
                        if name in _PICK_AN_OPERAND:  # It compares as zero, but is returned intact.
                            picked = np.any([same_bits(got, x) for x in arrays], axis=0)
                            explained |= picked & same_bits(flushed(got), answer)
                if ulps and got.dtype.type in (gd.float16, gd.bfloat16, gd.float32):
                    explained |= _near(got, rule(*(x.astype(np.float64) for x in xs)), ulps)
        assert_same(got, np.where(explained, got, expected), name)
