"""`check` reports a `reduce` or a `scan` whose function is not associative, and no other."""

import math

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import testing
from gpudsl.base.text import source_at

X = np.random.default_rng(0).standard_normal(200)


def check(f, *xs, **options):
    return testing.check(gd.jit(f).program(*xs), "cpu", **options)


def smooth(a, b):
    return 0.9 * a + b


def in_a_loop(x):
    def step(_, y):
        return gd.scan(smooth, y) + x  # culprit

    return gd.fori_loop(0, 3, step, gd.zeros_like(x))


def after_a_good_one(x):
    x = gd.scan(lambda a, b: a + b, x)
    return gd.scan(smooth, x)  # culprit


WRONG = {
    "filter": lambda x: gd.scan(smooth, x),  # culprit
    "short": lambda x: gd.scan(smooth, x[6:9]),  # culprit
    "columns": lambda x: gd.scan(smooth, x.reshape(4, -1), axis=1),  # culprit
    "squares": lambda x: gd.reduce(lambda a, b: a + b * b, 0.0, x),  # culprit
    "two elements": lambda x: gd.reduce(lambda a, b: a - b, 0.0, x[:2]),  # culprit
    "integers": lambda x: gd.scan(lambda a, b: max(a + b, 0), (x * 9).astype(int)),  # culprit
    "pairs": lambda x: gd.scan(lambda a, b: (a[0] + b[0], a[0] - b[1]), (x, x)),  # culprit
    "loop": in_a_loop,
    "second": after_a_good_one,
}


@pytest.mark.parametrize("dtype", [gd.bfloat16, gd.float16, gd.float32, gd.float64])
@pytest.mark.parametrize("name", WRONG)
def test_a_function_that_is_not_associative_is_named_with_its_line(name, dtype):
    report = check(WRONG[name], X.astype(dtype))
    assert (report.ok, "not associative" in str(report)) == (False, True)
    assert source_at(report.where).endswith("# culprit")


def test_the_report_has_a_counterexample_and_advice():
    program = gd.download(gd.scan(lambda a, b: a - b, gd.arange(1, 40)))
    text = str(testing.check(program, "llvm"))
    assert "a = 1, b = 2 and c = 3, f(f(a, b), c) is -4 but f(a, f(b, c)) is 2" in text
    assert "to go in order, use gd.scan_loop" in text


def test_a_tolerance_replaces_rounding():
    def nearly(x):
        return gd.scan(lambda a, b: a * (1 + 1e-9) + b, x)

    assert (check(nearly, X).ok, check(nearly, X, atol=1e-6).ok) == (False, True)


def affine(f, g):
    return f[0] * g[0], f[1] * g[0] + g[1]


def moments(p, q):
    count, delta = p[0] + q[0], q[1] - p[1]
    return count, p[1] + delta * q[0] / count, p[2] + q[2] + delta * delta * p[0] * q[0] / count


def log_sum(a, b):
    return max(a, b) + math.log1p(math.exp(-abs(a - b)))


RIGHT = {
    "sum": lambda x: gd.scan(lambda a, b: a + b, x),
    "cancelling": lambda x: gd.scan(lambda a, b: a + b, gd.stack([x * 999, -x * 999, x], 1), None),
    "product": lambda x: gd.scan(lambda a, b: a * b, x),
    "overflow": lambda x: gd.reduce(lambda a, b: a * b, 1.0, gd.exp(x * 4)),
    "recurrence": lambda x: gd.scan(affine, (gd.cos(x), x)),
    "moments": lambda x: gd.reduce(moments, (0.0, 0.0, 0.0), (gd.ones_like(x), x, x * 0)),
    "log sum": lambda x: gd.scan(log_sum, x),
    "hypot": lambda x: gd.scan(lambda a, b: math.sqrt(a * a + b * b), abs(x)),
    "argmax": lambda x: gd.scan(lambda a, b: b if b[0] > a[0] else a, (x, gd.arange(len(x)))),
    "fill": lambda x: gd.scan(lambda a, b: a if math.isnan(b) else b, gd.sqrt(x)),
    "a chain of maps": lambda x: gd.map(smooth, gd.map(smooth, x, x), x),
    "empty": lambda x: gd.scan(smooth, x.reshape(20, 10)[:, :0]),
}


@pytest.mark.parametrize("dtype", [gd.bfloat16, gd.float16, gd.float32, gd.float64])
@pytest.mark.parametrize("name", RIGHT)
def test_rounding_is_no_lack_of_associativity(name, dtype):
    report = check(RIGHT[name], X.astype(dtype))
    assert (report.verdict, type(report.actual)) == ("identical", gd.GPUSuccess), report
