"""The arguments and results of the transformations: trees, options and bad input."""

import dataclasses
import pickle
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpudsl as gd
from gpudsl.aot import deserialize, serialize

X = np.float32([1, 2, 3])
M = np.arange(6, dtype=np.float32).reshape(2, 3)


def call(f, *args, **kwargs):
    return gd.jit(f, on="cpu")(*args, **kwargs).unwrap()


def squares(x):
    return (x * x).sum()


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclasses.dataclass
class Layer:
    weights: Any
    name: str
    bias: Any = None


def test_a_gradient_is_a_tree_like_its_argument():
    def loss(p):
        return (p["layer"].weights * p["pair"].left).sum() * p["pair"].right

    found = call(gd.grad(loss), {"layer": Layer(X, "first"), "pair": Pair(2 * X, 0.5), "unused": M})
    assert (found["layer"].name, found["layer"].bias, found["pair"].right) == ("first", None, 28)
    assert_array_equal(found["layer"].weights, X, strict=True)
    assert_array_equal(found["unused"], 0 * M, strict=True)


def test_argnums_aux_and_keywords():
    def f(a, n, b, *, scale):
        return scale * (a**n * b).sum(), {"top": a.argmax(), "note": "kept", "count": n}

    (value, aux), (db, da) = call(gd.value_and_grad(f, (-1, 0), has_aux=True), X, 2, X, scale=2.0)
    assert (value, aux) == (72, {"top": 2, "note": "kept", "count": 2})
    assert_array_equal([da, db], [4 * X * X, 2 * X * X])
    assert call(gd.grad(f, has_aux=True), X, 2, X, scale=2.0)[1] == aux


def test_an_argument_is_distinct_from_the_same_tensor_captured():
    assert_array_equal(call(lambda x: gd.grad(lambda y: (x * y).sum())(x), X), X)
    assert call(gd.grad(lambda x: x * gd.grad(lambda y: x + y)(x)), 1.0) == 1


def test_they_work_outside_jit_and_on_jit_functions():
    inner = gd.jit(squares)
    for f in squares, inner, lambda x: inner(x).unwrap():
        assert_array_equal(gd.run(gd.download(gd.grad(f)(X)), "cpu").unwrap(), 2 * X)
        assert_array_equal(gd.run(gd.download(gd.vmap(f)(M)), "cpu").unwrap(), [5, 50])
    assert_array_equal(gd.run(gd.download(gd.grad(squares)([1.0, 2.0]))).unwrap(), [2, 4])


def test_a_rebound_global_of_the_function_is_seen():
    scope = {"scale": 2.0}
    exec("def f(x): return scale * x", scope)
    jitted = gd.jit(gd.vmap(gd.grad(scope["f"])), on="cpu")
    assert jitted(X).unwrap()[0] == 2
    scope["scale"] = 3.0
    assert jitted(X).unwrap()[0] == 3


def test_static_parameters_keep_their_names():
    def f(x, powers):
        return sum((x**n).sum() for n in powers)

    assert_array_equal(gd.jit(gd.grad(f), "cpu", static="powers")(X, [1, 2]).unwrap(), 1 + 2 * X)


@pytest.mark.parametrize("dtype", [np.float16, gd.bfloat16])
def test_half_cotangents_are_summed_in_float32(dtype):
    def f(x):
        return gd.fori_loop(0, 4096, lambda _, total: total + x.astype(gd.float32), np.float32(0))

    found = gd.jit(gd.grad(f), on="llvm")(np.ones((), dtype)).unwrap()
    assert (found.dtype, float(found)) == (dtype, 4096)


def test_a_pullback_serves_many_cotangents():
    def f(x):
        (y, top), back = gd.vjp(lambda x: (x * x, x.argmax()), x)
        return y, top, back((x, None))[0], gd.vmap(lambda row: back([row, None])[0])(gd.eye(3))

    y, top, one, rows = call(f, X)
    assert_array_equal([y, one, *rows], [X * X, 2 * X * X, *np.diag(2 * X)])
    assert top == 2


def test_jvp_matches_dicts_by_key_and_gives_none_for_an_integer():
    def f(p):
        return p["a"] * p["b"], p["a"].argmax()

    _, tangent = call(lambda x: gd.jvp(f, [{"a": x, "b": 2.0}], [{"b": 1.0, "a": x}]), X)
    assert_array_equal(tangent[0], 3 * X, strict=True)
    assert tangent[1] is None


def test_jacobians_and_hessians_have_the_forms_of_jax():
    jax = pytest.importorskip("jax")

    def wide(p, s):
        return {"y": p["m"] ** 2 * p["x"] * s, "z": (p["x"] ** 3).sum() * s}

    def narrow(p, s):
        return wide(p, s)["y"].sum(1)

    arguments = {"m": M, "x": X}, np.float32(2)
    for name in "jacobian", "hessian":
        for f, argnums in (wide, (0, 1)), (narrow, 0):
            ours = call(getattr(gd, name)(f, argnums), *arguments)
            theirs = jax.jit(getattr(jax, name)(f, argnums))(*arguments)
            jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-6, strict=True), ours, theirs)
    assert call(gd.jacobian(lambda x: 2 * x), X[:0]).shape == (0, 0)


def test_axes_of_vmap():
    def f(p, shared, *, each):
        return {"a": p["m"] * shared + p["v"] + each, "b": shared, "c": 1.0}

    mapped = gd.vmap(f, [{"v": None, "m": -1}, None], {"a": 1, "b": None, "c": 0})
    found = call(mapped, {"m": M, "v": X[:2]}, 2.0, each=X)
    assert_array_equal(found["a"], 2 * M + X[:2, None] + X)
    assert (found["b"], list(found["c"])) == (2, [1, 1, 1])


def test_no_lanes_give_an_empty_result_and_no_failure():
    found = call(gd.vmap(lambda x, i: x + gd.asarray(X)[i], (0, None)), M[:0], np.int64(9))
    assert found.shape == (0, 3)


@pytest.mark.parametrize(
    ("action", "kind", "words"),
    [
        (lambda: gd.grad(3), gd.InvalidArgument, "takes a function"),
        (lambda: gd.grad(squares, "x"), gd.InvalidArgument, "argnums"),
        (lambda: gd.grad(squares, 1)(X), gd.InvalidArgument, "1 arguments were given"),
        (lambda: gd.grad(squares, (0, -1))(X), gd.InvalidArgument, "twice"),
        (lambda: gd.grad(squares)(X, X), gd.InvalidArgument, "too many"),
        (lambda: gd.grad(squares)(3), gd.InvalidArgument, "argument 0 is int64"),
        (lambda: gd.grad(squares)({"k": X > 1}), gd.InvalidArgument, r"0\['k'\] is bool"),
        (lambda: gd.grad(squares)(object()), gd.InvalidArgument, "no tensor"),
        (lambda: gd.grad(lambda x: x.argmax())(X), gd.InvalidArgument, "result is int64"),
        (lambda: gd.grad(lambda x: None)(X), gd.InvalidArgument, "result is None"),
        (lambda: gd.grad(lambda x: x)(X), gd.InvalidShape, r"shape \(\), not \(3,\)"),
        (lambda: gd.grad(lambda x: (x[0], x))(X), gd.InvalidArgument, "has_aux"),
        (lambda: gd.grad(squares, has_aux=True)(X), gd.InvalidArgument, "a pair"),
        (lambda: gd.grad(gd.download)(X), gd.InvalidArgument, "is a program"),
        (lambda: gd.jvp(squares, X, X), gd.InvalidArgument, "must be tuples"),
        (lambda: gd.jvp(squares, (X,), (M,)), gd.InvalidShape, r"its tangent has \(2, 3\)"),
        (lambda: gd.jvp(squares, (X,), ({},)), gd.InvalidArgument, "dict"),
        (lambda: gd.vjp(gd.exp, X)[1](M), gd.InvalidShape, "the cotangent"),
        (lambda: gd.vjp(lambda x: (x, x), X)[1](X), gd.InvalidArgument, "a tuple of 2"),
        (lambda: gd.jacobian(lambda x: (x, x > 0))(X), gd.InvalidArgument, r"\[1\] is bool"),
        (lambda: gd.vmap(squares, "x"), gd.InvalidArgument, "in_axes"),
        (lambda: gd.vmap(squares, 2)(M), gd.InvalidShape, "axis 2"),
        (lambda: gd.vmap(squares, 0, 1)(M), gd.InvalidShape, "out_axes"),
        (lambda: gd.vmap(squares, None)(M), gd.InvalidArgument, "no tensor is mapped"),
        (lambda: gd.vmap(squares, (0, 0))(M), gd.InvalidArgument, "a tuple of 2"),
        (lambda: gd.vmap(squares, 0, None)(M), gd.InvalidArgument, "differs between lanes"),
        (lambda: gd.vmap(gd.add)(M, 2.0), gd.InvalidShape, r"args\[1\] has no axis"),
        (lambda: gd.vmap(gd.add)(M, X), gd.InvalidShape, r"args\[0\] has 2, but args\[1\] has 3"),
        (lambda: gd.checkpoint(None), gd.InvalidArgument, "takes a function"),
        (lambda: gd.custom_vjp(squares, None), gd.InvalidArgument, "takes a function"),
    ],
)
def test_bad_input_is_a_typed_error(action, kind, words):
    with pytest.raises(kind, match=words) as caught:
        action()
    assert caught.value.where.startswith(__file__)


def model(w, rows, indices):
    def one(row, index):
        h = gd.while_loop(lambda h: abs(h).max() > 1, lambda h: gd.nn.sigmoid(h @ w), row)
        return gd.checkpoint(gd.tanh)(h @ w)[index]

    return gd.vmap(one)(rows, indices).sum()


def test_a_transformed_function_is_stored_and_pickled(tmp_path):
    random, gradient = np.random.default_rng(0), gd.grad(model)
    w, rows = (random.standard_normal((6, 6), np.float32) for _ in range(2))
    good, bad = np.arange(6), np.array([0, 1, 7, 3, 9, 5])
    specs = [gd.Spec(x.shape, x.dtype) for x in (w, rows, good)]
    gd.build(gradient, *specs, target="llvm").unwrap().save(tmp_path / "f").unwrap()
    copies = [
        gd.load(tmp_path / "f").unwrap(),
        deserialize(serialize(gradient, *specs).unwrap(), on="cpu").unwrap(),
        gd.jit(cloudpickle.loads(cloudpickle.dumps(gradient)), on="cpu"),
    ]
    for copy in copies:
        assert_allclose(copy(w, rows, good).unwrap(), call(gradient, w, rows, good), 1e-4, 1e-6)
        error = pickle.loads(pickle.dumps(copy(w, rows, bad).failure()))
        assert (error.message, error.lane) == ("index 7 is out of range for axis 0 of length 6", 2)
    lazy = pickle.loads(pickle.dumps(gradient(w, rows, good)))
    assert_allclose(gd.run(gd.download(lazy), "cpu").unwrap(), call(gradient, w, rows, good), 1e-5)


@gd.kernel
def huber(x):
    if abs(x) < 2:
        return x * x / 2
    return 2 * abs(x) - 2


def test_a_kernel_is_transformed_as_it_is():
    assert_array_equal(call(gd.vmap(gd.grad(huber)), X), np.float32([1, 2, 2]), strict=True)


@pytest.mark.parametrize("f", [gd.maximum, gd.minimum])
def test_a_nan_is_the_extreme(f):
    slopes = call(gd.vmap(gd.grad(f, (0, 1))), [np.nan, 1, np.nan, 1], [1, np.nan, np.nan, 1])
    assert_array_equal(slopes, [[1, 0, 0.5, 0.5], [0, 1, 0.5, 0.5]])
