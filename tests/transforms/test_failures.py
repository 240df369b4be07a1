"""Failures and NaNs in transformed functions: which one is reported, and at which line."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing import Faulty, trace_nan

TABLE = np.arange(5.0)
BOTH = pytest.mark.parametrize("on", ["cpu", "llvm"])


def line(f, offset):
    return f"{__file__}:{f.__code__.co_firstlineno + offset}"


def picks(x, i):
    doubled = 2 * x
    chosen = doubled[i]
    return gd.sin(chosen)


@gd.kernel
def element(i, x):
    return x[i]


@BOTH
def test_a_derivative_fails_wherever_its_function_does(on):
    def in_a_loop(x, i):
        return gd.fori_loop(0, 3, lambda k, total: total + picks(x, i + k), 0.0)

    def as_a_constant(x, i):
        return x.sum() + gd.stop_gradient(picks(x, i))

    def in_a_kernel(x, i):
        return gd.map(element, i, x)

    for f in picks, in_a_loop, as_a_constant, gd.checkpoint(picks), in_a_kernel:
        expected = gd.jit(f, on=on)(TABLE, np.int64(7)).failure()
        assert expected.where == (line(element, 2) if f is in_a_kernel else line(picks, 2))
        forward = lambda x, i, f=f: gd.jvp(lambda x: f(x, i), (x,), (x,))[1]  # noqa: E731
        for derivative in gd.grad(f), gd.hessian(f), forward:
            error = gd.jit(derivative, on=on)(TABLE, np.int64(7)).failure()
            assert (error, error.where) == (expected, expected.where)


def two_layers(w, x):
    hidden = gd.tanh(x @ w)
    root = gd.sqrt(hidden)
    return root.sum()


def test_backward_kernels_have_the_forward_lines():
    specs = gd.Spec((32, 32), gd.float32), gd.Spec((64, 32), gd.float32)
    kernels = gd.explain(gd.grad(two_layers), *specs, on="llvm").unwrap().kernels
    assert list(kernels[-1].where) == [line(two_layers, 1)]
    assert {x for kernel in kernels for x in kernel.where} <= {
        line(two_layers, k) for k in (1, 2, 3)
    }


def test_a_failed_launch_of_a_gradient_names_a_forward_line():
    program = gd.jit(gd.grad(two_layers)).program(np.ones((8, 8)), np.ones((8, 8)))
    assert gd.run(program, Faulty("llvm", "launch")).failure().where == line(two_layers, 1)


def test_trace_nan_names_the_forward_line():
    def in_a_loop(w, x):
        return gd.fori_loop(0, 2, lambda _, total: total + two_layers(w, x), 0.0)

    x = np.float64([[1] * 6] * 3 + [[-1] * 6] * 3)  # The slope of `sqrt` at 0 meets both signs.
    for f in two_layers, in_a_loop, gd.checkpoint(two_layers):
        report = trace_nan(gd.jit(gd.grad(f)).program(np.zeros((6, 6)), x).flat_map(gd.download))
        assert np.isnan(report.sources[0].value)
        assert report.where == line(two_layers, 1)
        assert (report.sources[-1].where, report.sources[-1].value) == (line(two_layers, 2), np.inf)


@gd.kernel
def positive(x):
    assert x > 0, "not {} positive"
    return x


def three_checks(i, j, x):
    first = gd.asarray(TABLE)[i]
    second = gd.dynamic_slice(TABLE, j, 2)
    return first + second + gd.map(positive, x)


@BOTH
@pytest.mark.parametrize(
    ("i", "j", "x", "lane"),
    [
        ([0, 1, 9], [0, 4, 0], [1, 1, 1], 1),
        ([0, -6, 9], [0, 4, 0], [1, 0, 1], 1),
        ([0, 1, 9], [0, 4, 0], [0, 1, 1], 0),
        ([0, 1, 2**62], [0, 0, 0], [1, 1, 1], None),
    ],
)
def test_vmap_fails_as_the_loop_does(on, i, j, x, lane):
    arrays = np.array(i), np.array(j), np.float64(x)
    results = (gd.jit(three_checks, on=on)(*each) for each in zip(*arrays, strict=True))
    expected = next(result.failure() for result in results if isinstance(result, gd.GPUFailed))
    error = gd.jit(gd.vmap(three_checks), on=on)(*arrays).failure()
    assert (error, error.where, error.lane) == (expected, expected.where, lane)
    assert (f"in lane {lane}, at " in str(error)) == (lane is not None)
    good = np.int64([0, 0, 0]), np.int64([0, 0, 0]), np.ones(3)
    nested = gd.jit(gd.vmap(gd.vmap(three_checks)), on=on)(
        *map(np.stack, zip(good, arrays, strict=True))
    )
    assert (nested.failure(), nested.failure().where) == (expected, expected.where)


@BOTH
def test_a_lane_beyond_a_failed_one_does_not_loop(on):
    def f(i, n):
        first = gd.asarray(TABLE)[i]
        return first + gd.while_loop(lambda n: n != 0, lambda n: n - 1, n)

    def endless(i):
        return gd.fori_loop(0, 10**15, lambda k, total: total + gd.asarray(TABLE)[i + k], 0.0)

    for axis, n in (0, np.array([2, -1])), (None, np.int64(-1)):
        program = gd.jit(gd.vmap(f, (0, axis))).program(np.array([9, 0]), n)
        assert gd.run(program.timeout(20), on).failure().lane == 0
    error = gd.run(gd.jit(gd.vmap(endless)).program(np.array([0, 3])).timeout(20), on).failure()
    assert (error.lane, error.message) == (0, "index 5 is out of range for axis 0 of length 5")


@gd.kernel
def count_down(n):
    while n != 0:
        n -= 1
    return n


@BOTH
def test_a_branch_that_no_lane_takes_neither_fails_nor_loops(on):
    def f(x, n):
        def trouble():
            return gd.asarray(TABLE)[9 - n] + gd.map(count_down, n) + gd.map(count_down, x)

        return gd.cond(x > 0, trouble, lambda: np.float64(7))

    mapped = gd.jit(gd.vmap(f, (0, None)))
    for x, n, expected in ([-1, -2], -1, [7, 7]), ([-1, 2], 6, [7, 3]):
        program = mapped.program(np.array(x), np.int64(n)).flat_map(gd.download)
        assert list(gd.run(program.timeout(20), on).unwrap()) == expected


@pytest.mark.parametrize(("index", "lane"), [(5, 1), (2**63, None), (2**64 - 1, 1)])
def test_an_unsigned_index_is_named_as_it_is(index, lane):
    error = gd.jit(gd.vmap(picks, (None, 0)), on="llvm")(TABLE, np.uint64([0, index])).failure()
    assert (error, error.lane) == (gd.jit(picks)(TABLE, np.uint64(index)).failure(), lane)


def test_a_check_in_a_custom_rule_stays_in_the_backward_loop():
    def f(x, i):
        doubled = gd.custom_vjp(lambda y: 2 * y, lambda p, _, g: (g * p[0][i],))
        return gd.value_and_grad(lambda x: gd.fori_loop(0, 2, lambda _, y: doubled(y), x).sum())(x)

    assert gd.jit(lambda x, i: f(x, i)[0], on="cpu")(TABLE, np.int64(7)).unwrap() == 40
    assert "index 7" in gd.jit(f, on="cpu")(TABLE, np.int64(7)).failure().message


def test_the_lane_is_that_of_the_outermost_vmap():
    inner, indices = gd.vmap(picks, (None, 0)), np.array([0, 0, 0, 7])
    outer = gd.jit(gd.vmap(inner, (0, None)), on="cpu")
    assert outer(np.stack([TABLE] * 2), indices).failure().lane == 0
    assert gd.jit(gd.hessian(inner), on="cpu")(TABLE, indices).failure().lane == 3


def test_trace_nan_passes_over_a_nan_that_a_zero_has_beaten():
    def f(w, x):
        masked = gd.log(x[:1])
        counted = gd.sqrt(x[1:])
        return gd.where(gd.arange(8)[:, None] > 0, gd.concat([masked, counted]) @ w, 0).sum()

    program = gd.jit(gd.grad(f)).program(np.ones((6, 6)), -np.ones((8, 6)))
    assert trace_nan(program.flat_map(gd.download)).where == line(f, 2)
