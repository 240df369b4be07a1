"""`trace_nan` names what made the NaN of the result, and no other."""

import math

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import testing
from gpudsl.base.text import source_at

X = np.float32([[4, -1, 0], [9, 1, -3]])


def traced(f, *xs):
    return testing.trace_nan(gd.jit(f).program(*xs or [X]))


def masked_then_made(x):
    safe = gd.where(x > 0, gd.log(x), 0)
    dropped = gd.sqrt(x)[:, 0]
    weights = gd.nn.softmax(gd.where(x > 0, x, -math.inf))
    made = gd.acos(x[::-1].T)  # here
    return safe, gd.concat([dropped, (made[1:] @ weights).sum(axis=1)])


def through_moves(x):
    made = gd.sqrt(x)  # here
    return gd.zeros((4, 3)).at[np.array([2, 2])].add(gd.sort(made))[np.array([0, 2])].cumsum(axis=1)


def in_a_late_pass(x):
    def body(_, carry):
        left, total = carry
        return left - 1, total + gd.sqrt(left)  # here

    return gd.fori_loop(0, 300, body, (x * 0 + 150, x))[1]


def before_a_loop_and_a_branch(x):
    made = gd.log(x - 10)  # here
    kept = gd.fori_loop(0, 70, lambda _, y: y * 0.5, made)
    return gd.cond(x[0, 0] > 0, lambda y: y + kept, gd.log, x)


@gd.kernel
def cleaned_root(a, b):
    return math.sqrt(b) if a != a else a


def in_a_kernel(x):
    return gd.map(cleaned_root, gd.log(x - 99), x)[:, 1]  # here


def through_a_kernel(x):
    made = gd.sqrt(x)  # here
    return gd.generate(2, lambda i: made[i, 2] + 1)


@pytest.mark.parametrize(
    "f",
    [masked_then_made, through_moves, in_a_late_pass, before_a_loop_and_a_branch, through_a_kernel],
)
def test_the_line_is_found(f):
    report = traced(f)
    assert source_at(report.where).endswith("# here"), report
    assert (len(report.sources), report.where in str(report)) == (1, True)


def test_operands_passes_and_kernels():
    assert traced(in_a_late_pass).sources[0][2::2] == ((0, 0), (-1.0,))
    assert traced(in_a_late_pass).sources[0].passes == (151,)
    assert traced(through_a_kernel).operands == (-3.0,)
    assert "cleaned_root" in traced(in_a_kernel).operation


def test_a_nan_of_infinities_names_what_overflowed():
    report = traced(lambda x: gd.exp(x * 30) / gd.exp(x * 30).sum(axis=1, keepdims=True))
    assert [(x.operation, x.operands) for x in report.sources] == [
        ("divide", (math.inf, math.inf)),
        ("exp", (120.0,)),
    ]
    assert traced(gd.sum, np.float32([3e38] * 9)).operation == "sum"


def test_across_launches_and_from_the_data():
    @gd.do
    def twice(data):
        x = yield from gd.upload(data)
        host = yield from gd.download(1 / x)  # here
        y = yield from gd.compute((yield from gd.upload(host)) + 1)
        return {"y": y * 2}

    report = testing.trace_nan(twice(X).on("missing"))
    assert (report.leaf, source_at(report.where)[-4:]) == ("result['y'] at [0, 2]", "here")
    assert testing.trace_nan(twice(X * np.nan)).operation == "the data given"


def test_nothing_to_trace():
    assert not traced(lambda x: gd.where(x > 0, gd.log(x), 0))
    assert "out of range" in str(traced(lambda x, at: x[at], X, np.array([5])))
