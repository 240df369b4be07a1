"""`stop_gradient`, `checkpoint` and `custom_vjp`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpudsl as gd

X = np.float32([1, -2, 3])


def call(f, *args):
    return gd.jit(f, on="cpu")(*args).unwrap()


def slope(f, x=X):
    return call(gd.grad(lambda x: f(x).sum()), x)


def test_stop_gradient_takes_a_tree_and_holds_inside_loops_and_vmap():
    def f(x):
        kept = gd.stop_gradient({"x": x, "n": 2, "name": "a"})
        assert (kept["n"], kept["name"]) == (2, "a")
        return x * kept["x"] + gd.fori_loop(0, 2, lambda _, u: u * gd.stop_gradient(u), x)

    assert_array_equal(slope(f), X + X**3)
    assert_array_equal(slope(gd.vmap(f)), X + X**3)
    assert_array_equal(call(lambda x: gd.jvp(f, (x,), (x,))[1], X), X**2 + X**4)


def test_markers_leave_no_trace_in_a_forward_plan():
    def attend(q, k, keep=lambda x: x, wrap=lambda f: f):
        e = gd.exp((s := q @ k.T) - keep(s.max(-1, keepdims=True)))
        return wrap(lambda e: e / e.sum(-1, keepdims=True))(e) @ k

    spec = gd.Spec((64, 16), gd.float32)
    marked = lambda q, k: attend(q, k, gd.stop_gradient, gd.checkpoint)  # noqa: E731
    plans = (gd.explain(f, spec, spec, on="llvm").unwrap().kernels for f in (attend, marked))
    ours, theirs = ([kernel.summary for kernel in plan] for plan in plans)
    assert ours == theirs
    assert "attend" in ours[-1]


clipping = gd.custom_vjp(lambda x: x, lambda primals, output, g: (gd.clip(g, -1, 1),))


def test_a_custom_rule_replaces_the_derivative():
    def f(x):
        return clipping(x) * x

    for each in f, gd.vmap(f), lambda x: gd.cond(x[0] > 0, f, gd.exp, x), gd.checkpoint(f):
        assert_array_equal(slope(each), X + np.clip(X, -1, 1))
    assert_array_equal(call(gd.jacobian(lambda x: 5 * clipping(x)), X), np.eye(3))


def test_a_rule_takes_trees_defaults_and_integers():
    def backward(primals, output, g):
        _, indices, n = primals
        assert (n, output.keys()) == (2, {"y", "top"})
        return {"b": None, "a": 7 * g["y"][indices]}, None, None

    f = gd.custom_vjp(lambda p, indices, n=2: {"y": p["a"] ** n + p["b"], "top": indices}, backward)
    found = call(
        gd.grad(lambda p, i: (f(p, indices=i)["y"] * X).sum()), {"a": X, "b": X}, [2, 1, 0]
    )
    assert_array_equal([found["a"], found["b"]], [7 * X[::-1], 0 * X])


def test_a_rule_may_call_its_function_and_is_used_at_every_order():
    def backward(primals, _, g):
        return (g * 2 * doubled_slope(primals[0]),)

    doubled_slope = gd.custom_vjp(gd.exp, backward)
    assert_allclose(call(gd.grad(gd.grad(gd.grad(doubled_slope))), 1.0), 8 * np.e)
    assert_allclose(
        call(gd.hessian(lambda x: doubled_slope(x).sum()), X), np.diag(4 * np.exp(X)), 1e-6
    )
    assert_allclose(call(lambda x: gd.jvp(doubled_slope, (x,), (3.0,))[1], 0.0), 6)


def test_captured_tensors_follow_loops_and_lanes():
    def scaled(x, by):
        return gd.custom_vjp(lambda x: x * by, lambda _, y, g: (g * by * 10,))(x)

    def f(x, by):
        return gd.fori_loop(0, 2, lambda _, u: gd.vmap(scaled)(u, by + 1), x).sum()

    dx, dby = call(gd.grad(f, (0, 1)), X, X)
    assert_array_equal([dx, dby], [100 * (X + 1) ** 2, 11 * X * (X + 1)])


def test_a_shared_argument_sums_only_the_lanes_that_ran():
    offset = gd.custom_vjp(lambda w, x: w * x, lambda p, y, g: (g + 1, None))

    def f(w):
        return gd.vmap(lambda x: gd.cond(x > 0, lambda: offset(w, x), lambda: x))(X).sum()

    assert call(gd.grad(f), np.float32(2)) == 4


@pytest.mark.parametrize(
    ("backward", "kind", "words"),
    [
        (lambda p, y, g: g, gd.InvalidArgument, "a tuple of 1"),
        (lambda p, y, g: (g, g), gd.InvalidArgument, "a tuple of 1"),
        (lambda p, y, g: (g[1:],), gd.InvalidShape, r"its cotangent has \(2,\)"),
        (lambda p, g: (g,), gd.InvalidArgument, "too many"),
        (lambda p, y, g: (g @ g[1:],), gd.InvalidShape, "inner sizes"),
    ],
)
def test_a_bad_rule_is_a_typed_error_once_it_is_needed(backward, kind, words):
    f = gd.custom_vjp(gd.negative, backward)
    assert_array_equal(call(f, X), -X)
    error = gd.jit(gd.grad(lambda x: f(x).sum()), on="cpu")(X).failure()
    assert isinstance(error, kind)
    assert error.where.startswith(__file__)
    with pytest.raises(kind, match=words):
        raise error


@gd.extern
def cbrt(x: float) -> float:
    return float(np.cbrt(x))


def test_a_c_function_has_no_derivative_unless_it_is_given_one():
    def root(x):
        return gd.map(lambda a: cbrt(a), x)

    def table_root(x):
        return gd.generate(len(x), lambda i: cbrt(x[i]))

    x = np.array([1.0, 8.0])
    for f in root, table_root:
        error = gd.jit(gd.grad(lambda x, f=f: f(x).sum()), on="cpu")(x).failure()
        assert "cbrt has no derivative" in error.message
        assert error.where == f"{__file__}:{f.__code__.co_firstlineno + 1}"
    assert_array_equal(slope(lambda x: x * gd.stop_gradient(root(x)), x), [1, 2])
    assert_array_equal(slope(lambda x: gd.generate(2, lambda i: x[i] * cbrt(8.0 * i)), x), [0, 2])
    assert_allclose(
        slope(gd.custom_vjp(root, lambda p, y, g: (g / (3 * y * y),)), x), [1 / 3, 1 / 12]
    )


def test_a_rule_may_leave_out_defaults_and_python_values_stay_as_they_are():
    assert_array_equal(slope(gd.custom_vjp(gd.round, lambda p, y, g: (g,))), [1, 1, 1])
    f = gd.custom_vjp(
        lambda x, by, shape: (x * by if by else x).reshape(shape),
        lambda p, y, g: (g.ravel() * 4 * p[1], None, None),
    )
    assert_array_equal(slope(lambda x: f(x, 0.5, [3, 1])), [2, 2, 2])


def test_nested_rules_from_one_factory_each_find_their_captures():
    def customised(f):
        return gd.custom_vjp(f, lambda primals, _, g: gd.vjp(f, *primals)[1](g))

    def outer(x):
        scale = gd.cos(x)
        return customised(lambda y: gd.sin(y) * scale)(x * 2)

    def f(x):
        return customised(lambda y: gd.checkpoint(outer)(y))(x)

    x = np.array([0.3, 1.1])
    got = gd.jit(gd.vmap(gd.value_and_grad(f)), on="cpu")(x).unwrap()
    slopes = 2 * np.cos(2 * x) * np.cos(x) - np.sin(2 * x) * np.sin(x)
    np.testing.assert_allclose(got, [np.sin(2 * x) * np.cos(x), slopes])
