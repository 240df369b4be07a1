"""`nn.quantize`, and the products and lookups of what it gives."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.subject import value


def weights(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def unpacked(w):
    """By the documented layout, in float64."""
    codes = w.codes if w.bits == 8 else np.concatenate([w.codes % 16, w.codes // 16], -1)
    steps = codes.astype(float) - (0 if w.zeros is None else w.zeros)
    return (steps * w.scales.astype(float)).reshape(w.shape)


@pytest.mark.parametrize("bits", [8, 4])
def test_no_weight_moves_by_much_over_half_a_step(call, bits):
    def f(*xs):
        return [(w := gd.nn.quantize(x, bits, group=16), w.dequantize()) for x in xs]

    x = weights(2, 5, 48)
    x[0, 0], x[0, 1, ::2], x[0, 2], x[0, 3] = 0, 0, abs(x[0, 2]) + 5, -abs(x[0, 3])
    x[1, 0] *= 1e-30
    x[1, 1] = np.sign(x[1, 1]) * 3e38
    given = x, weights(3, 16, dtype=np.float16), weights(32, dtype=gd.bfloat16)
    for original, (w, restored) in zip(given, call(f, *given), strict=True):
        assert (w.bits, w.shape, w.dtype) == (bits, original.shape, original.dtype)
        assert w.codes.nbytes == original.size * bits // 8
        eps, groups = float(gd.finfo(w.dtype).eps), original.astype(float).reshape(-1, 16)
        low, high = np.minimum(groups.min(1), 0), np.maximum(groups.max(1), 0)
        step = np.maximum(-low, high) / 127 if bits == 8 else (high - low) / 15
        error = abs(unpacked(w).reshape(-1, 16) - groups)
        assert (error <= step[:, None] * (0.5 + 2**bits * eps)).all()
        assert (error[groups == 0] == 0).all()
        np.testing.assert_allclose(restored.astype(float), unpacked(w), rtol=eps)


def test_a_group_that_is_not_finite_becomes_nan_and_spoils_no_other(call):
    x = weights(4, 8)
    x[0, 0], x[1, 7], x[2, 3] = np.nan, np.inf, -np.inf
    for got in call(lambda x: [gd.nn.quantize(x, n, group=4).dequantize() for n in (8, 4)], x):
        spoilt = np.repeat([[1, 0], [0, 1], [1, 0], [0, 0]], 4, axis=1)
        np.testing.assert_array_equal(np.isnan(got), spoilt)


@pytest.mark.parametrize(("bits", "group"), [(8, 64), (4, 64), (4, 24)])
def test_it_stands_in_for_its_weights(call, bits, group):
    def f(w, x, rows):
        products = [x[0] @ w.T, x[:3] @ w.mT, x @ w.T, w @ x[0], x[:2, :130] @ w]
        return [*products, w[rows], w[3], w[2:9:3], w[rows, 5], w[None], w[..., 1]]

    w = value(gd.jit(gd.nn.quantize, on="cpu")(weights(130, 384), bits, group=group))
    arguments = weights(18, 384), np.array([[129, 0], [-1, 7]])
    for got, expected in zip(call(f, w, *arguments), f(unpacked(w), *arguments), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-4)


def test_the_largest_weights_stay_finite(call):
    given = [np.array([1, 0, -1, 0.5], x) * gd.finfo(x).max for x in (gd.float16, gd.float32)]
    got = call(
        lambda xs: [gd.nn.quantize(x, n, group=4).dequantize() for x in xs for n in (8, 4)], given
    )
    for restored, top, step in zip(
        got, np.repeat([x[0] for x in given], 2), [1 / 127, 2 / 15] * 2, strict=True
    ):
        np.testing.assert_allclose(restored.astype(float) / top, [1, 0, -1, 0.5], atol=1.1 * step)
