"""`explain` lists the lines at which float32 or half work becomes float64."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base.text import source_at
from gpudsl.testing.conformance.test_float64 import N, X, with_python_floats
from tests.reports.test_profile import texts

f32 = np.float32


def scaled(x, n, root=np.sqrt):
    y = gd.exp(x)
    return y / root(64)


def masked(x, n, zero=0.0):
    bias = gd.where(n > 0, zero, -1e9)
    return x + bias


def summed(x, n, dtype=None):
    start = gd.zeros(5, dtype=dtype)

    def body(_, total):
        return total + gd.roll(x, 1)

    return gd.fori_loop(0, 5, body, start)


def joined(x, n, dtype=None):
    ones = gd.ones(2, dtype=dtype)
    return gd.concat([x, ones])


def weighted(x, n, dtype=None):
    weights = gd.asarray(np.ones(5, dtype))
    return x * weights


def shares(x, n):
    halves = n / 2
    return x * halves


def exact(x, n, dtype=np.float64):
    wide = x.astype(dtype)
    return wide * 2


def in_kernel(x, n, two=np.float64(2)):  # noqa: B008
    return gd.map(lambda a: a * two, x)


class Idiom(NamedTuple):
    """A function, parts of the line that widens and of the one that is why, and the way out."""

    function: Callable
    where: str
    origin: str
    advice: str
    mended: Callable


IDIOMS = {
    "scalar": Idiom(
        scaled, "root(64)", "root(64)", "Python float", lambda *xs: scaled(*xs, lambda k: k**0.5)
    ),
    "where": Idiom(masked, "x + bias", "where", "np.float32(0)", lambda *xs: masked(*xs, f32(0))),
    "carry": Idiom(summed, "total + ", "zeros", "dtype=float32", lambda *xs: summed(*xs, f32)),
    "default": Idiom(joined, "concat", "gd.ones", "dtype=float32", lambda *xs: joined(*xs, f32)),
    "array": Idiom(weighted, "x * w", "asarray", "convert it", lambda *xs: weighted(*xs, f32)),
    "integers": Idiom(shares, "x * h", "n / 2", "astype", lambda x, n: shares(x, n.astype(f32))),
    "cast": Idiom(exact, "astype", "astype", "cast to", lambda *xs: exact(*xs, f32)),
    "kernel": Idiom(in_kernel, "map", "map", "only float32", lambda *xs: in_kernel(*xs, f32(2))),
}


def widenings(f, *args):
    return gd.explain(f, *args, on="cpu").unwrap().widenings


@pytest.mark.parametrize("cause", IDIOMS)
@pytest.mark.parametrize("dtype", [gd.float32, gd.float16, gd.bfloat16])
def test_each_idiom_has_its_line_its_cause_and_advice_that_works(cause, dtype):
    idiom, x = IDIOMS[cause], gd.Spec(5, dtype)
    (found,) = widenings(idiom.function, x, N)
    assert found.cause == cause
    assert idiom.where in source_at(found.where)
    assert idiom.origin in source_at(found.origin)
    assert idiom.advice in str(found)
    assert widenings(idiom.mended, x, N) == ()


def test_every_interpreter_with_float64_prints_and_draws_them(subject):
    outcome = gd.explain(masked, X, N, on=subject.target)
    if not subject.has_float64:
        assert "where" in source_at(outcome.failure().where)
        return
    plan, line = outcome.unwrap(), masked.__code__.co_firstlineno
    start = f"  test_widening.py:{line + 2}: two Python floats in where, from test_widening.py:"
    assert plan.widenings == widenings(masked, X, N)
    assert str(plan).splitlines()[-1].startswith(f"{start}{line + 1}: ")
    assert any(each.startswith(start) for each in texts(plan._repr_svg_()))


def test_layers_list_a_line_once_and_what_follows_from_it_is_marked():
    def model(x, w):
        for _ in range(30):
            x = x @ w
            x = x / np.sqrt(64)
            x = x + w[0]
        return x

    plan = gd.explain(model, X, np.ones((5, 5), f32), on="cpu").unwrap()
    first = model.__code__.co_firstlineno + 2
    causes = {int(x.where.rpartition(":")[2]) - first: x.cause for x in plan.widenings}
    assert (causes, len(plan.widenings)) == ({0: "earlier", 1: "scalar", 2: "earlier"}, 3)
    assert str(plan).endswith(f".py:{first},{first + 2}: work that has already widened")


def test_a_gradient_adds_no_line():
    def loss(x):
        y = x / np.sqrt(3)
        z = y.astype(f32)
        return (z * z).sum()

    assert widenings(gd.grad(loss), X) == widenings(loss, X) != ()


def test_a_cast_on_the_line_of_its_use_and_arguments():
    assert [x.cause for x in widenings(lambda x: x.astype(gd.float64) * 2, X)] == ["cast"]
    assert [x.cause for x in widenings(lambda x: (x * np.float64(2)).astype(f32), X)] == ["scalar"]
    assert [x.cause for x in widenings(gd.add, X, np.ones(5))] == ["array"]
    assert [x.cause for x in widenings(gd.add, X, np.float64(1))] == ["scalar"]


@pytest.mark.parametrize("cause", sorted(IDIOMS.keys() - {"kernel"}))
def test_work_that_is_float64_throughout_has_none(cause):
    packed = gd.run(gd.upload(np.ones(5), pack=gd.PackMode.PREFER_F32), "cpu").unwrap()
    for x in (np.ones(5), packed):
        assert widenings(IDIOMS[cause].function, x, N) == ()


def test_scalars_and_python_floats_have_none():
    assert widenings(with_python_floats, X, N, 0.1, 0.7) == ()
    assert widenings(lambda x: x.sum() * np.float64(2) + x[:1] / np.sqrt(2), X) == ()
    assert widenings(lambda x, s: gd.map(lambda a: a * (1 - s) + 0.5, x), X, 0.1) == ()
    assert widenings(lambda x: gd.fori_loop(0, 3, lambda i, y: y * (i / 3), x), X) == ()
