"""An interpreter departs from the semantics only as it declares."""

import numpy as np

import gpudsl as gd
from gpudsl.runtime.interpreter import Deviation
from gpudsl.testing.conformance.definitions import DTYPES, assert_same, random_bits, same_bits
from gpudsl.testing.conformance.subject import Subject

f = np.float32
FLUSHES, ROUNDS = Deviation.FLUSHES_SUBNORMALS, Deviation.ROUNDS_DIVISION
FLUSHES_64 = Deviation.FLUSHES_FLOAT64_SUBNORMALS


def observed(target):
    """The deviations that show in an interpreter's results."""

    def probes(xp, small, a, b, *tiny):
        operands = [small * 2.0**40, small + small, small > 0, xp.sqrt(small) > 0]
        results = [a * 2.0**-130, a * 2.0**-100 * 2.0**-30, a * 2.0**-126 - b * 2.0**-126]
        wide = [y for x in tiny for y in (x * 2.0**40, x + x, x > 0, (x + 2.0**-1000) * 2.0**-60)]
        return {
            FLUSHES: operands + results,
            FLUSHES_64: wide,
            ROUNDS: [a / b, 1 / b, a / 3, xp.sqrt(a)],
        }

    fractions = [random_bits(gd.uint32, 4096, seed) >> 9 for seed in range(3)]
    xs = [fractions[0].view(f), *((each | f(1).view(np.uint32)).view(f) for each in fractions[1:])]
    xs += [fractions[0].astype(np.uint64).view(np.float64)] * Subject(target).has_float64
    got, want = Subject(target)(lambda *xs: probes(gd, *xs), *xs), probes(np, *xs)
    return {
        kind
        for kind in Deviation
        if not all(same_bits(a, b).all() for a, b in zip(got[kind], want[kind], strict=True))
    }


def test_no_deviation_is_undeclared(subject):
    assert observed(subject.target) <= subject.interpreter.deviations()


def test_only_float64_may_be_missing(subject):
    assert set(DTYPES) - set(subject.dtypes) <= {gd.float64}


def test_float16_subnormals_are_kept_everywhere(call):
    x = np.arange(1 << 10, dtype=np.uint16).view(np.float16)
    got = call(lambda x: [x + x, x * 0.5, x.astype(f), (x > 0).sum()], x)
    for each, want in zip(got, [x + x, x * 0.5, x.astype(f), np.int64(1023)], strict=True):
        assert_same(each, want)
