"""JAX differentiates `to_jax` by the conventions of `gd.grad`, and obeys its controls."""

import inspect
from functools import partial

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import gpudsl as gd
from gpudsl.testing.conformance.subject import value
from tests.interpreters.test_to_jax import X, close, weighed

f, inf, nan = np.float32, np.inf, np.nan


def root_if_large(x):
    if x < 1:
        return x
    return gd.sqrt(x)


def norm(x):
    return gd.sqrt((x * x).sum())


def log_total(x):
    return gd.logaddexp(gd.logaddexp(x[0], x[1]), x[2])


def in_a_loop(x):
    return gd.scan_loop(lambda total, x: (total + gd.where(x < 1, x, gd.sqrt(x)), None), 0.0, x)[0]


# A function, a point, and the slopes of the function's sum there.
EDGES = {
    "where": (lambda x: gd.where(x < 1, x, gd.sqrt(x)), [0, -1, 4], [1, 1, 0.25]),
    "where in a loop": (in_a_loop, [0, -1, 4], [1, 1, 0.25]),
    "a kernel": (lambda x: gd.map(root_if_large, x), [0, -1, 4], [1, 1, 0.25]),
    "norm": (norm, [0, 0], [0, 0]),
    "logaddexp": (log_total, [-inf, -inf, 2], [0, 0, 1]),
    "sigmoid": (gd.nn.sigmoid, [0, inf, -inf], [0.25, 0, 0]),
    "kinks": (lambda x: abs(x) + gd.nn.relu(x) + gd.sign(x), [0, -0.0, 2], [0, 0, 2]),
    "halves": (lambda x: abs(x.astype(gd.bfloat16)).astype(f), [0, -1], [0, -1]),
    "max": (gd.max, [1, 1, 0, 1], [1 / 3, 1 / 3, 0, 1 / 3]),
    "clip": (lambda x: gd.clip(x, 0.0, 1.0), [0, 0.5, 1, 2], [0.5, 1, 0.5, 0]),
    "at.max": (lambda x: x[:1].at[np.int32([0, 0])].max(x[1:]), [1, 1, 1], [1 / 3] * 3),
    "prod": (gd.prod, [0, 2, 3], [6, 0, 0]),
    "root of prod": (lambda x: gd.sqrt(gd.prod(x)), [0, 0, 3], [0, 0, 0]),
    "cumprod": (gd.cumprod, [2, 0, 3], [1, 8, 0]),
    "pow": (lambda x: x[0] ** x[1], [0, 2], [0, 0]),
    "logsumexp": (gd.nn.logsumexp, [-inf, 0, 0], [0, 0.5, 0.5]),
}


@pytest.mark.parametrize("name", EDGES)
def test_slopes_where_a_naive_one_is_nan_or_there_is_none(name):
    function, x, want = EDGES[name]
    total = gd.to_jax(lambda x: function(x).sum())
    slopes = jax.jit(jax.vmap(lambda x: (jax.grad(total)(x), jax.jacfwd(total)(x))))(f([x, x]))
    close(slopes, (f([want, want]),) * 2)


SECOND = {
    "pow": (lambda x: (x ** f([1, 2, 3, 4])).sum(), 0, 2),
    "constant powers": (lambda x: x**1.0 + x**2.0 + x**3.0, 0, 2),
    "where": (lambda x: gd.where(x < 1, x * x, gd.sqrt(x)), 0, 2),
    "prod": (gd.prod, [0, 0, 3], [[0, 3, 0], [3, 0, 0], [0, 0, 0]]),
    "cumprod": (lambda x: gd.cumprod(x).sum(), [0, 0, 3], [[0, 4, 0], [4, 0, 0], [0, 0, 0]]),
    "logsumexp": (gd.nn.logsumexp, [0, 0], [[0.25, -0.25], [-0.25, 0.25]]),
}


@pytest.mark.parametrize("name", SECOND)
def test_second_derivatives_at_zeros(name):
    function, x, want = SECOND[name]
    ours, inside = gd.to_jax(function), gd.to_jax(gd.grad(function))
    forms = jax.hessian(ours), jax.jacrev(jax.grad(ours)), jax.jacrev(inside)
    close(jax.jit(lambda x: [form(x) for form in forms])(f(x)), [f(want)] * 3)


def test_second_derivatives_through_a_scan_keep_every_rule():
    doubled = gd.custom_vjp(gd.sin, lambda _, y, g: (2 * g * y,))

    def cell(h, x):
        kinks = gd.tanh(h * x) * gd.maximum(h, x) + gd.where(x < 9, 0.0, x * gd.sqrt(x - 9))
        return kinks + gd.stop_gradient(h) * h + doubled(x) * h, None

    def last(xs):
        return gd.scan_loop(cell, xs[1], xs)[0]

    close(jax.jit(jax.hessian(gd.to_jax(last)))(X[0]), value(gd.jit(gd.hessian(last), "cpu")(X[0])))


def test_jax_can_transpose_a_linear_function():
    def linear(x):
        return (x * X[0] / X[1] * 2).reshape(2, 3).sum(-1)

    got, want = (jax.linear_transpose(g, X[0]) for g in (gd.to_jax(linear), linear))
    close(got(f([1, 2])), want(f([1, 2])))


@pytest.mark.sweep
def test_arithmetic_on_a_python_float_has_derivatives_without_the_x64_mode():
    function = gd.to_jax(lambda s, x: x * (s * s / (s + 1) + s**3))
    close((jax.grad(function)(1.0, f(2)), jax.hessian(function)(1.0, f(2))), (7.5, 12.5))


@pytest.mark.sweep
def test_derivatives_need_no_jit():
    slope = jax.grad(gd.to_jax(norm))
    close(slope(f([0, 0])), f([0, 0]))
    with jax.disable_jit():
        close(slope(f([3, 4])), f([0.6, 0.8]))


def test_no_rule_holds_on_to_a_tracer():
    def work(x, scale):
        return gd.checkpoint(lambda x: clipped(gd.sin(x) * scale)[x.argmax() + 0])(x)

    with jax.checking_leaks():
        close(jax.jit(jax.grad(gd.to_jax(work)))(f([0, -1]), 2.0), f([2, 0]))


def test_stop_gradient():
    function = gd.to_jax(lambda x: x * gd.stop_gradient(x))
    assert jax.grad(function)(f(3)) == jax.jacfwd(function)(f(3)) == 3
    assert jax.hessian(function)(f(3)) == 0


def test_a_checkpoint_keeps_only_its_operands():
    def chain(x):
        return gd.sin(gd.sin(gd.sin(x)))

    (_, kept), (_, saving) = (jax.vjp(gd.to_jax(g), X) for g in (chain, gd.checkpoint(chain)))
    close(saving(X), kept(X))
    counts = [sum(x.shape == X.shape for x in jax.tree.leaves(each)) for each in (kept, saving)]
    assert counts == [3, 1]


clipped = gd.custom_vjp(lambda x: x, lambda _, y, g: (gd.clip(g, -1.0, 1.0),))


def test_reverse_mode_calls_a_custom_rule_that_is_not_linear():
    def in_loop(x, k):
        return gd.fori_loop(0, 2, lambda _, x: clipped(x) * k, x)

    factors = f([0.5, 3, -4])
    for function, want in [(lambda x, k: clipped(x) * k, [0.5, 1, -1]), (in_loop, [0.25, 1, 1])]:
        ours = gd.to_jax(function)
        close(jax.vmap(jax.grad(ours), (None, 0))(f(1), factors), f(want))
        total = lambda x, ours=ours: jax.vmap(ours)(x, factors).sum()  # noqa: E731
        close(jax.grad(total)(f([1, 1, 1])), f(want))


def customised(x, w):
    def scaled(x, n):
        return gd.sin(x) * w, n + 1

    def backward(primals, output, cotangent):
        return cotangent[0] * (output[0] + primals[0] * w + f([1, 2])), None

    y, n = gd.custom_vjp(scaled, backward)(x * x, gd.asarray(np.int32(1)))
    return (y * y * n.astype(f)).sum()


@pytest.mark.parametrize(
    ("outer", "inner"),
    [("jacrev", None), ("jacfwd", None), ("jacfwd", "jacrev"), ("jacrev", "jacfwd")],
)
def test_a_custom_rule_holds_in_every_mode_and_captured_tensors_go_through_the_body(outer, inner):
    def whole(z):
        return customised(z[:2], z[2:])

    ours, want = gd.to_jax(whole), gd.hessian(whole) if inner else gd.grad(whole)
    derivative = getattr(jax, outer)(getattr(jax, inner)(ours) if inner else ours)
    close(jax.jit(derivative)(X[0, :4]), value(gd.jit(want, on="cpu")(X[0, :4])))


def pick(x, k):
    return x[k]


def picking_rule(primals, _, g):
    return g * pick(*primals), None


@pytest.mark.parametrize(
    "function",
    [
        gd.checkpoint(lambda x, k: gd.sin(pick(x, k))),
        gd.custom_vjp(pick, lambda *_: (None, None)),
        gd.custom_vjp(lambda x, k: x, picking_rule),
        lambda x, k: gd.grad(lambda x: pick(x, k) ** 2)(x),
    ],
    ids=["checkpoint", "custom_vjp", "backward", "grad"],
)
def test_a_bad_index_within_a_transformation_names_its_line(function):
    slope = jax.jit(jax.value_and_grad(gd.to_jax(lambda x, k: function(x, k).sum())))
    slope(X[0], np.int32(5))
    with pytest.raises(Exception, match="index 6 is out of range") as caught:
        jax.block_until_ready(slope(X[0], np.int32(6)))
    assert f"{__file__}:{inspect.getsourcelines(pick)[1] + 1}" in str(caught.value)


def test_float64_is_refused_within_a_region():
    with pytest.raises(gd.Unsupported, match="float64 data"):
        gd.to_jax(gd.checkpoint(lambda x: (x.astype(gd.float64) / 3).astype(f)))(X)


def test_a_jit_function_still_runs_after_to_jax_has_traced_it():
    relu = gd.jit(gd.nn.relu, on="cpu")
    close(gd.to_jax(relu)(X), value(relu(X)))


def recurrent(x):
    def cell(h, row):
        return (h := gd.tanh(h @ x[:, :4] + row[:4])), h

    return gd.scan_loop(cell, x[0, :4], x)[1]


def image(x):
    return x.reshape(1, 2, 3, 4)


MODELS = {
    "dense": lambda x: gd.nn.softmax(gd.nn.layer_norm(x) @ x.T) @ x,
    "recurrent": recurrent,
    "convolution": lambda x: gd.nn.conv2d(image(x), x.reshape(3, 2, 2, 2), stride=2, padding=1),
    "cumprod": lambda x: gd.cumprod(x, axis=1),
    "checkpoint": gd.checkpoint(lambda x: gd.sin(x) * x[0]),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_jax_differentiates_what_grad_and_vmap_give(name):
    def penalty(xs):
        return (gd.vmap(gd.grad(lambda x: weighed(gd.sin(MODELS[name](x)))))(xs) ** 2).mean()

    xs = np.stack([X, -X[::-1]]) / 2
    want = value(gd.jit(gd.value_and_grad(penalty), on="cpu")(xs))
    close(jax.jit(jax.value_and_grad(gd.to_jax(penalty)))(xs), want)


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (gd.matmul, [(6, 7), (7, 8)]),
        (partial(gd.nn.conv2d, padding=1, stride=2), [(2, 2, 4, 4), (2, 2, 2, 2)]),
    ],
)
def test_a_zero_wins_in_the_sums_of_products_of_an_inner_grad(product, shapes):
    def pulled_back(a, b, cotangent):
        return gd.vjp(product, a, b)[1](cotangent)

    shapes = [*shapes, product(*map(gd.zeros, shapes)).shape]
    elements, random = f([0] * 9 + [1, -2, 3] * 3 + [inf, -inf, nan]), np.random.default_rng(0)
    ours, oracle = gd.to_jax(pulled_back), gd.jit(pulled_back, on="cpu")
    for _ in range(5):
        xs = [random.choice(elements, shape) for shape in shapes]
        jax.tree.map(np.testing.assert_array_equal, ours(*xs), value(oracle(*xs)))


def test_under_vmap_the_side_not_taken_makes_no_trips():
    def halvings(x):
        return gd.while_loop(lambda x: x != 1, lambda x: x / 2, x)

    function = gd.to_jax(lambda x: gd.cond(x > 0, halvings, partial(gd.multiply, 2.0), x))
    close(jax.vmap(function)(jnp.float32([8, -1, 0])), f([1, -2, 0]))
