"""Programs on the edge of float64, which a device without it must still run, or else refuse."""

import inspect
import operator

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import INTEGERS, assert_same, special_values
from gpudsl.testing.conformance.subject import refused, value

f = np.float32
X, N = f([1, -2.5, 1 / 3, 1e10, -0.0]), np.int32([3, -7, 0, 2**24 + 1, 9])


def with_python_floats(x, n, s, t):
    """Work on float32, half and integer tensors whose Python floats put float64 in the graph."""
    half = x.astype(gd.bfloat16)
    return [
        x * (1 - s),
        x * (s * 1e-300 * 1e300) + (t**2 - s) / 3,
        x * (s // 0.03 + s % 0.03 + abs(-t) ** 0.5),
        half * (s + 2.0**-30) - t,
        x * (gd.sqrt(s) + gd.exp(t) * gd.log(s) - gd.tanh(t)).astype(f),
        x.clip(-s, s),
        gd.maximum(x, 0.0) ** 2.0,
        gd.where(s < t, x, -x),
        gd.where(x > s, 0.0, -np.inf).astype(f) + x,
        gd.broadcast_to(gd.where(n > 0, s, t * 1e9), (2, 5)).T.astype(gd.int64),
        gd.logical_and(x, s * 1e-300),
        (n > 0.5) & (n != t) & (n <= 2.0**24),
        x > np.float64(1 / 3),
        n.mean(dtype=gd.int32),
        (x > 0).sum(dtype=f) * s,
    ]


def test_python_floats_need_no_float64(call):
    for s, t in [(0.1, 0.7), (1 + 2.0**-8, 3.0)]:
        want = value(gd.jit(with_python_floats, on="cpu")(X, N, s, t))
        got = call(with_python_floats, X, N, s, t)
        for at, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, at)


def test_python_floats_in_a_program_need_no_float64(interpreter):
    program = gd.download(with_python_floats(gd.asarray(X), gd.asarray(N), 0.1, 0.7))
    for pair in zip(*(value(gd.run(program, on)) for on in (interpreter, "cpu")), strict=True):
        assert_same(*pair)


def test_comparisons_with_a_float64_scalar_are_exact(subject):
    operators = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
    xs = [special_values(each) for each in [gd.bool, gd.float16, *INTEGERS[::3], gd.uint64]]
    xs += [f([0.1, -0.0, 1, 3e38, np.inf, np.nan]), np.int64([0, 1, 2, 3]) + 2**53]
    compare = gd.jit(lambda xs, s: [op(x, s) for x in xs for op in operators], on=subject.target)
    scalars = [
        0.0,
        1e-50,
        0.1,
        float(f(0.1)),
        0.5,
        1,
        127,
        127.5,
        2**53,
        2**53 + 2,
        2**63,
        2**64,
        1e300,
    ]
    for s in map(np.float64, [*scalars, np.inf, *(-x for x in scalars), -np.inf, np.nan]):
        want = [op(x.astype(np.float64), s) for x in xs for op in operators]
        assert_same(np.concatenate(value(compare(xs, s))), np.concatenate(want), s)


def test_packed_float64_is_computed_in_the_widest_type_there_is(subject):
    def work(xp, x, n):
        return [x * (1 / 3) + n, (x @ x.T) * 0.1, x.max(0) - 0.7, x * 0.1 > 0.2]

    data, n = np.arange(12.0).reshape(3, 4), N[:4]
    session = value(gd.run(gd.open_session(subject.target)))
    x = value(gd.run(gd.upload(data, pack=gd.PackMode.PREFER_F16), session))
    results = value(gd.run(gd.compute(work(gd, x, n)), session))
    wide = np.dtype(np.float64 if subject.has_float64 else f)
    expected = work(np, data.astype(wide), n.astype(wide))
    assert [each.dtype for each in results] == [np.float64] * 3 + [bool]
    assert session.live_bytes == 2 * data.size + sum(each.nbytes for each in expected)
    for got, want in zip(value(gd.run(gd.download(results), session)), expected, strict=True):
        assert_same(got, want.astype(got.dtype))
    again = value(gd.jit(lambda a, b: a * b, on=session)(results[0], results[2] + 1))
    assert_same(again, (expected[0] * (expected[2] + 1)).astype(np.float64))


BRING_IT_IN = {
    "astype": lambda x, n: x.astype(gd.float64).sum().astype(f),
    "an integer mean": lambda x, n: n.mean(),
    "an integer division": lambda x, n: (n / 2).astype(f),
    "promotion": lambda x, n: x + n,
    "a NumPy scalar": lambda x, n: x * np.float64(2),
    "a list": lambda x, n: x * [1.0, 2, 3, 4, 5],
    "Python floats alone": lambda x, n: gd.where(x > 0, 0.1, 0.0),
}


@pytest.mark.parametrize("name", BRING_IT_IN)
def test_other_float64_is_refused_on_its_line_and_a_list_steps_down(subject, name):
    function = BRING_IT_IN[name]
    want = value(gd.jit(function, on="cpu")(X, N))
    subject.assert_float64(function, (X, N), want)
    assert_same(value(gd.jit(function, on=[subject.target, "cpu"])(X, N)), want)
    if not subject.has_float64:
        with refused() as caught:
            subject(lambda x, n: function(x + 1, n) * 2, X, N)
        assert caught.value.where == f"{__file__}:{inspect.getsourcelines(function)[1]}"
        assert "float32" in caught.value.message
