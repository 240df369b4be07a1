"""Which deviations each built-in interpreter may declare, and what the suite makes of them."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters.cpu import scalars
from gpudsl.runtime.registry import lookup
from gpudsl.testing.conformance.definitions import DTYPES
from gpudsl.testing.conformance.subject import Subject, flushed
from gpudsl.testing.conformance.test_deviations import FLUSHES, FLUSHES_64, ROUNDS, observed
from tests.fakes import Fake

f = np.float32
WITHOUT_FLOAT64 = {"metal": {FLUSHES}, "metal-sim": {FLUSHES}, "opencl": {FLUSHES, ROUNDS}}
PERMITTED = WITHOUT_FLOAT64 | {"jax": {FLUSHES, FLUSHES_64}}


def test_only_permitted_deviations_are_declared(interpreter):
    assert lookup(interpreter).deviations() <= PERMITTED.get(interpreter, set())
    missing = set(map(np.dtype, DTYPES)) - lookup(interpreter).dtypes()
    assert missing <= ({np.dtype(gd.float64)} if interpreter in WITHOUT_FLOAT64 else set())


def test_the_probes_find_a_deviation_that_is_there(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(scalars._RULES, "divide", lambda a, b: a * (1 / b))
        assert observed("cpu") == {ROUNDS}
    monkeypatch.setitem(scalars._RULES, "multiply", lambda a, b: flushed(a * b))
    assert observed("cpu") == {FLUSHES, FLUSHES_64}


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
