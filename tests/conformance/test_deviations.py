"""An interpreter departs from the semantics only as it declares, and only as it may."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.effects.interpreter import Deviation
from gpudsl.effects.registry import lookup
from gpudsl.interpreters.cpu import scalars
from tests.definitions import DTYPES, assert_same, random_bits, same_bits
from tests.fakes import Fake
from tests.subject import Subject, flushed

f = np.float32
FLUSHES, ROUNDS = Deviation.FLUSHES_SUBNORMALS, Deviation.ROUNDS_DIVISION
FLUSHES_64 = Deviation.FLUSHES_FLOAT64_SUBNORMALS
WITHOUT_FLOAT64 = {"metal": {FLUSHES}, "metal-sim": {FLUSHES}, "opencl": {FLUSHES, ROUNDS}}
PERMITTED = WITHOUT_FLOAT64 | {"jax": {FLUSHES, FLUSHES_64}}


def test_only_permitted_deviations_are_declared(interpreter):
    assert lookup(interpreter).deviations() <= PERMITTED.get(interpreter, set())
    missing = set(map(np.dtype, DTYPES)) - lookup(interpreter).dtypes()
    assert missing <= ({np.dtype(gd.float64)} if interpreter in WITHOUT_FLOAT64 else set())


def observed(target):
    """The deviations that show in its answers."""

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


def test_no_deviation_is_undeclared(interpreter):
    assert observed(interpreter) <= lookup(interpreter).deviations()


def test_the_probes_find_a_deviation_that_is_there(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(scalars._RULES, "divide", lambda a, b: a * (1 / b))
        assert observed("cpu") == {ROUNDS}
    monkeypatch.setitem(scalars._RULES, "multiply", lambda a, b: flushed(a * b))
    assert observed("cpu") == {FLUSHES, FLUSHES_64}


def test_float16_subnormals_are_kept_everywhere(call):
    x = np.arange(1 << 10, dtype=np.uint16).view(np.float16)
    got = call(lambda x: [x + x, x * 0.5, x.astype(f), (x > 0).sum()], x)
    for each, want in zip(got, [x + x, x * 0.5, x.astype(f), np.int64(1023)], strict=True):
        assert_same(each, want)


def nudged(x, ulps):
    return (f([x]).view(np.int32) + np.int32(ulps)).view(f)[0]


@pytest.mark.parametrize(
    ("a", "b", "got", "explained_by"),
    [
        (1e-40, 2.0**-30, 0.0, FLUSHES),
        (-1e-30, 1e10, -0.0, FLUSHES),
        (1.0, 1e-40, np.inf, None),
        (-1e-30, 1e10, 0.0, "nothing"),
        (1e-30, 1e7, 0.0, "nothing"),
        (1.0, 4.0, nudged(0.25, 2), ROUNDS),
        (1.0, 4.0, nudged(0.25, 3), "nothing"),
        (0.0, 4.0, -0.0, "nothing"),
        (1.0, 3.0, np.nan, "nothing"),
    ],
)
def test_the_suite_allows_what_a_deviation_explains_and_no_more(a, b, got, explained_by):
    for declared in [None, FLUSHES, ROUNDS]:
        target = Fake()
        target.deviations = lambda: {declared}  # noqa: B023
        arguments = f([got]), np.divide, f([a]), f([b])
        if explained_by in (None, declared):
            Subject(target).assert_follows(*arguments, name="divide")
        else:
            with pytest.raises(AssertionError):
                Subject(target).assert_follows(*arguments, name="divide")
