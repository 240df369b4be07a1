"""`to_jax` uses XLA's own convolution and scan, and views for windows."""

from collections import Counter
from functools import partial

import jax
import numpy as np
import pytest
from jax.extend.core import subjaxprs

import gpudsl as gd
from gpudsl.testing.conformance.subject import value
from tests.interpreters.test_to_jax import close, weighed

INDEXING = ("gather", "scatter", "scatter-add")


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32) / 2


def primitives(jaxpr):
    return sum(map(primitives, subjaxprs(jaxpr)), Counter(x.primitive.name for x in jaxpr.eqns))


def checked_gradient(function, *xs):
    """Compares it with that of `gd.grad`, and counts its primitives."""

    def loss(*xs):
        return weighed(function(*xs))

    every = tuple(range(len(xs)))
    ours = jax.jit(jax.value_and_grad(gd.to_jax(loss), every))
    close(ours(*xs), value(gd.jit(gd.value_and_grad(loss, every), on="cpu")(*xs)))
    return primitives(ours.trace(*xs).jaxpr.jaxpr)


@pytest.mark.parametrize(
    ("layer", "images", "filters"),
    [
        (partial(gd.nn.conv2d, padding=1), (2, 3, 5, 4), (6, 3, 3, 3)),
        (
            partial(gd.nn.conv2d, stride=(2, 3), dilation=(2, 1), groups=2),
            (2, 4, 8, 9),
            (6, 2, 2, 2),
        ),
        (partial(gd.nn.conv1d, stride=2, padding=3), (2, 3, 6), (2, 3, 3)),
        (partial(gd.nn.conv_transpose2d, stride=2), (2, 3, 3, 4), (3, 2, 2, 2)),
    ],
)
def test_a_convolution_and_its_gradients_are_three_of_xlas(layer, images, filters):
    counts = checked_gradient(layer, normal(*images), normal(*filters))
    assert counts["conv_general_dilated"] == 3
    assert not any(counts[name] for name in (*INDEXING, "dot_general"))


@pytest.mark.parametrize(
    ("pool", "slices"),
    [
        (lambda x: gd.nn.max_pool2d(x, 2), 0),
        (lambda x: gd.nn.avg_pool2d(x, (1, 2)), 0),
        (lambda x: gd.nn.max_pool2d(x, 3, stride=2, padding=1), 6),
        (lambda x: gd.sliding_window_view(x, 3, axis=2)[:, ::-1, ::-2, 1:, ::-1], 5),
    ],
)
def test_windows_are_reshapes_or_slices(pool, slices):
    counts = checked_gradient(pool, normal(1, 2, 6, 8).round(1))
    assert counts["slice"] == slices
    assert not any(counts[name] for name in INDEXING)


def test_a_long_window_is_one_gather():
    counts = checked_gradient(lambda x: gd.sliding_window_view(x, 40)[::-3, 1::2], normal(50))
    assert counts["gather"] == 1


def recurrent(w, xs, reverse):
    def cell(h, x):
        h = gd.tanh(h @ w + x)
        return h, (h, h.sum())

    last, (states, totals) = gd.scan_loop(cell, w[0], xs, reverse=reverse)
    return states * totals[:, None] + last


LOOPS = {
    "forwards": partial(recurrent, reverse=False),
    "backwards": partial(recurrent, reverse=True),
    "both ways": lambda w, xs: gd.fori_loop(
        0, 5, lambda i, ys: ys.at[i].set(xs[4 - i] @ w + xs[i]), gd.zeros_like(xs)
    ),
    "some rows": lambda w, xs: gd.fori_loop(1, 5, lambda i, h: h @ w + xs[i], w[0], step=2),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_scan_slices_and_stacks_its_rows(name):
    counts = checked_gradient(LOOPS[name], normal(3, 3), normal(5, 3))
    assert counts["scan"] == 2
    assert not counts["scatter"] + counts["scatter-add"]


@pytest.mark.parametrize(
    ("trips", "body"),
    [
        (5, lambda i, ys: ys.at[i].set(gd.sin(ys[i - 1]))),
        (4, lambda i, ys: ys.at[i].set(i.astype(np.float32))),
        (5, lambda i, ys: ys.at[i].add(1.0)),
        (5, lambda i, ys: ys.at[i - 1].set(i.astype(np.float32))),
    ],
    ids=["read", "not covered", "added to", "wrapping"],
)
def test_rows_that_are_no_stack_stay_in_the_carry(trips, body):
    checked_gradient(lambda xs: gd.fori_loop(0, trips, body, xs), normal(5, 3))


@pytest.mark.parametrize("inner", [1100, 9000])
def test_a_product_in_blocks_has_plain_products_as_its_gradients(inner):
    counts = checked_gradient(gd.matmul, normal(2, inner) / 8, normal(inner, 3) / 8)
    assert not counts["pad"]


def test_a_barrier_is_xlas():
    slope = gd.to_jax(gd.grad(lambda x: gd.checkpoint(gd.sin)(x).sum()))
    assert primitives(jax.make_jaxpr(slope)(normal(3)).jaxpr)["optimization_barrier"] == 1
