"""Derivatives: the conventions where there is none or a naive one is NaN, and whole models."""

import math

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import nn
from gpudsl.testing import check_grads
from gpudsl.testing.conformance.models import MODELS, assert_near, gradient, normal, square_root
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_control import line

INF, NAN = math.inf, math.nan
SLOW_TO_COMPILE = ("convolutional", "checkpointed")
TWICE = np.array([0, 0])


def newton(a):
    return gd.while_loop(lambda x: abs(x * x - a) > 1e-5, lambda x: (x + a / x) / 2, a)


def summed(f):
    return lambda x: f(x).sum()


def slope_of(f):
    return gd.grad(summed(f))


# A function, a point, and the gradient there of the sum of its results.
ZERO_WINS = {
    "where": (lambda x: gd.where(x < 1, x, gd.sqrt(x)), [0, -1, 4], [1, 1, 0.25]),
    "where of a quotient": (lambda x: gd.where(x == 0, 0, 1 / x), [0, 2], [0, -0.25]),
    "norm": (lambda x: gd.sqrt((x * x).sum()), [0, 0], [0, 0]),
    "logaddexp": (
        lambda x: gd.logaddexp(gd.logaddexp(x[0], x[1]), x[2]),
        [-INF, -INF, 2],
        [0, 0, 1],
    ),
    "unused": (lambda x: gd.log(x)[1], [0, 2, NAN], [0, 0.5, 0]),
    "clipped": (lambda x: gd.minimum(gd.exp(x), 2), [1000, 0], [0, 1]),
    "an infinite slope stays": (gd.sqrt, [0, 4], [INF, 0.25]),
    "a NaN stays": (lambda x: x * x, [NAN, 1], [NAN, 2]),
}
KINKS = {
    "max": (gd.max, [3, 1, 3, 3, 3], [0.25, 0, 0.25, 0.25, 0.25]),
    "min": (gd.min, [1, 1, 3], [0.5, 0.5, 0]),
    "maximum": (lambda x: gd.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
    "minimum": (lambda x: gd.minimum(x[0], x[1]), [1, 1], [0.5, 0.5]),
    "clip": (lambda x: gd.clip(x, 0, 2), [-1, 0, 1, 2, 3], [0, 0.5, 1, 0.5, 0]),
    "pool": (lambda x: nn.max_pool2d(x, 2), [[1, 2], [2, 0]], [[0, 0.5], [0.5, 0]]),
    "at max": (lambda x: x[:1].at[TWICE].max(x[1:]), [2, 2, 1], [0.5, 0.5, 0]),
    "at set": (lambda x: x[:1].at[TWICE].set(x[1:]), [1, 2, 3], [0, 0, 1]),
    "sort": (lambda x: gd.sort(x) * np.float32([1, 2, 3]), [5, 5, 4], [2, 3, 1]),
    "abs": (abs, [-2, 0, 2], [-1, 0, 1]),
    "relu": (nn.relu, [-2, 0, 2], [0, 0, 1]),
    "steps": (lambda x: gd.sign(x) + gd.floor(x), [0, 1], [0, 0]),
    "hypot": (lambda x: gd.hypot(x[0], x[1]), [0, 0], [0, 0]),
    "integers": (lambda x: x.astype(gd.int32).astype(x.dtype) * x, [2.5, -1], [2, -1]),
    "stop_gradient": (lambda x: x * gd.stop_gradient(x), [2, -3], [2, -3]),
    "custom_vjp": (gd.custom_vjp(gd.floor, lambda xs, _, g: (g * xs[0],)), [1.5, 2], [1.5, 2]),
}
TRUE_SLOPES = {
    "sigmoid": (nn.sigmoid, [0, -200, 200], [0.25, 0, 0]),
    "gelu": (nn.gelu, [0, -200, 200], [0.5, 0, 1]),
    "gelu by tanh": (lambda x: nn.gelu(x, approximate=True), [0, -200, 200], [0.5, 0, 1]),
    "softplus": (lambda x: gd.logaddexp(x, 0), [0, -200, 200], [0.5, 0, 1]),
    "logsumexp": (nn.logsumexp, [900, 900, -INF], [0.5, 0.5, 0]),
    "softmax": (lambda x: nn.softmax(x)[0], [900, 900, -INF], [0.25, -0.25, 0]),
    "log_softmax": (lambda x: nn.log_softmax(x)[0], [7, 7, -INF], [0.5, -0.5, 0]),
    "newton": (newton, 9, 1 / 6),
    "newton in a kernel": (lambda x: gd.map(square_root, x), [9, 25], [1 / 6, 0.1]),
}
AT_ZEROS = {
    "prod": (lambda x: x.prod(1), [[2, 0, 3], [0, 0, 3]], [[0, 6, 0], [0, 0, 0]]),
    "cumprod": (gd.cumprod, [2, 0, 3, 0], [1, 8, 0, 0]),
    "at multiply": (lambda x: x[:1].at[TWICE].multiply(x[1:]), [2, 0, 3], [0, 6, 0]),
    "pow": (lambda x: x ** np.float32([0, 1, 2]), [0, 0, 0], [0, 1, 0]),
    "exponent": (lambda y: 0**y, [0, 2], [0, 0]),
    "second of pow": (slope_of(lambda x: x ** np.float32([1, 2, 3, 4])), 0, 2),
    "second of prod": (slope_of(gd.prod), [0, 0, 3], [3, 3, 0]),
    "second of sigmoid": (slope_of(nn.sigmoid), 0, 0),
    "third of sigmoid": (slope_of(slope_of(nn.sigmoid)), 0, -0.125),
}
TABLES = {"zero wins": ZERO_WINS, "kinks": KINKS, "true slopes": TRUE_SLOPES, "zeros": AT_ZEROS}


@pytest.mark.parametrize("name", TABLES)
def test_conventions_in_both_modes(subject, name):
    table = TABLES[name]

    def both(f, x):
        units = gd.eye(x.size, dtype=x.dtype).reshape(x.size, *x.shape)
        forward = gd.vmap(lambda unit: gd.jvp(summed(f), (x,), (unit,))[1])(units)
        return {"reverse": slope_of(f)(x), "forward": forward.reshape(x.shape)}

    points = {key: np.array(x, np.float32) for key, (_, x, _) in table.items()}
    found = subject(lambda xs: {key: both(table[key][0], x) for key, x in xs.items()}, points)
    for key, (_, _, expected) in table.items():
        for mode, got in found[key].items():
            assert got.dtype == np.float32, key
            np.testing.assert_allclose(got, expected, 2e-6, 1e-30, err_msg=f"{key}, in {mode}")


def masked(f):
    """The gradient of the sum of the kept rows of `f(x, w)`, by both."""

    def loss(x, w, kept):
        y = f(x, w)
        return gd.where(kept.reshape(-1, *[1] * (y.ndim - 1)), gd.sin(y), 0).sum()

    return gd.grad(loss, (0, 1))


LINEAR = {
    "small product": (gd.matmul, (5, 3), (3, 2)),
    "product": (gd.matmul, (70, 33), (33, 18)),
    "matrix by vector": (gd.matmul, (40, 9), (9,)),
    "batches": (lambda x, w: gd.einsum("bij,jk->bik", x, w), (5, 7, 9), (9, 8)),
}
CONVOLUTIONS = {
    "few channels": (nn.conv1d, (5, 2, 9), (3, 2, 3)),
    "many channels": (lambda x, w: nn.conv2d(x, w, padding=1), (5, 4, 5, 6), (6, 4, 3, 3)),
    "transposed": (
        lambda x, w: nn.conv_transpose2d(x, w, stride=(2, 1)),
        (5, 4, 3, 3),
        (4, 5, 2, 2),
    ),
}


@pytest.mark.parametrize("table", [LINEAR, CONVOLUTIONS], ids=["products", "convolutions"])
def test_masked_rows_of_nan_add_nothing(subject, table):
    given, expected = {}, {}
    for name, (f, *shapes) in table.items():
        x, w = normal(*shapes)
        w, kept = w / 4, np.arange(len(x)) % 3 != 1
        expected[name] = value(gd.jit(masked(f), on="cpu")(x.astype(float), w.astype(float), kept))
        x[1::3], x[4] = NAN, INF
        given[name] = x, w, kept
    found = subject(lambda xs: {key: masked(table[key][0])(*x) for key, x in xs.items()}, given)
    for name in table:
        assert_near(found[name], expected[name], name)


def test_a_product_keeps_the_nan_and_infinity_that_count(subject):
    x, w = np.ones((20, 9), np.float32), np.ones((9, 8), np.float32)
    cotangent = np.ones((20, 8), np.float32)
    x[3, 0], x[3, 1], cotangent[3, 2] = NAN, INF, 0
    expected = np.full((9, 8), 20, np.float32)
    expected[0], expected[1], expected[:, 2] = NAN, INF, 19
    (got,) = subject(lambda x, w, g: gd.vjp(lambda w: x @ w, w)[1](g), x, w, cotangent)
    np.testing.assert_array_equal(got, expected)


def exact_gradient(f, args):
    return value(gd.jit(gradient(f, args), on="cpu")(*(x.astype(float) for x in args)))


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_the_oracle_agrees_with_finite_differences(name):
    f, args = MODELS[name]
    report = check_grads(f, *args, on="cpu")
    assert report.ok, report
    assert not report.inconclusive, report


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.sweep] * (x in SLOW_TO_COMPILE)) for x in MODELS]
)
def test_the_gradient_of_a_model(subject, name):
    f, args = MODELS[name]
    assert_near(subject(gradient(f, args), *args), exact_gradient(f, args), name)


@pytest.mark.sweep
def test_forward_mode_and_second_derivatives(subject):
    def derivatives(models):
        return [gd.jvp(gradient(MODELS[key][0], xs), xs, xs)[1] for key, xs in models.items()]

    models = {key: MODELS[key][1] for key in ("recurrent", "customised")}
    exact = value(gd.jit(derivatives, on="cpu")(gd.tree.map(np.float64, models)))
    for name, *pair in zip(models, subject(derivatives, models), exact, strict=True):
        assert_near(*pair, name)


@pytest.mark.parametrize("dtype", [gd.float16, gd.bfloat16, gd.float64])
def test_a_gradient_has_its_arguments_type_and_is_summed_widely(subject, dtype):
    def f(scale, w, table, x):
        return sum(
            y.astype(gd.float32).sum() for y in (scale * x, x @ w, table[np.zeros(4096, int)])
        )

    args = [np.ones(shape, dtype) for shape in [(), (2, 3), (1,), (4096, 2)]]
    found = subject(gd.grad(f, (0, 1, 2)), *args)
    for got, x, count in zip(found, args, (8192, 4096, 4096), strict=False):
        assert (got.dtype, got.shape) == (x.dtype, x.shape)
        np.testing.assert_array_equal(got.astype(float), count)


def test_a_gradient_fails_as_its_function_does(subject):
    lines = {}

    def f(x, at):
        lines["read"], found = line(), x[at]
        return found.sum()

    error = gd.jit(gd.grad(f), on=subject.target)(
        np.ones(4, np.float32), np.int32([1, 4])
    ).failure()
    assert error == gd.InvalidArgument("index 4 is out of range for axis 0 of length 4")
    assert error.where == lines["read"]


def test_check_grads_passes_a_right_rule_and_names_a_wrong_one(subject):
    def f(factor):
        sine = gd.custom_vjp(gd.sin, lambda xs, _, g: (g * gd.cos(xs[0]) * np.float32(factor),))
        return lambda x, scale: sine(x) * scale

    x = np.float32([0.5, 1, -2])
    right, wrong = (check_grads(f([1, k, 1]), x, 0.3, on=subject.target) for k in (1, 1.03))
    assert (right.ok, right.inconclusive) == (True, False), right
    assert (wrong.ok, wrong.argument, wrong.index) == (False, "args[0]", (1,)), wrong
