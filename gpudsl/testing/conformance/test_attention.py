"""`softmax(scores) @ values`, which a specialist may compute without storing the scores."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.subject import value


def softmax(x):
    e = gd.exp(x - gd.max(x, axis=-1, keepdims=True))
    return e / gd.sum(e, axis=-1, keepdims=True)


def plain(q, k, v):
    return softmax(q @ k.mT * 0.125) @ v


def operands(batch, rows, keys, depth, width, dtype=np.float32):
    random = np.random.default_rng(rows)
    shapes = (rows, depth), (keys, depth), (keys, width)
    return [random.standard_normal((*batch, *each)).astype(dtype) for each in shapes]


def assert_as_the_oracle(call, f, *args, scale=1.0):
    expected = value(gd.jit(f, on="cpu")(*args))
    for got, exact in zip(call(f, *args), expected, strict=True):
        assert got.dtype == exact.dtype
        tolerance = 60 * np.finfo(exact.dtype).eps
        np.testing.assert_allclose(got, exact, rtol=tolerance, atol=tolerance * scale)


SIZES = [
    ((), 8, 5, 5, 5),
    ((), 33, 97, 17, 7),
    ((3,), 64, 192, 32, 32),
    ((2, 2), 19, 301, 64, 70),
    ((), 300, 40, 128, 9),
]


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_any_sizes(call, dtype):
    cases = [operands(*each, dtype) for each in SIZES]
    assert_as_the_oracle(call, lambda cases: [plain(*each) for each in cases], cases)


def in_context(q, k, v, mask, bias):
    heads = [x.reshape(2, 40, 3, 8).transpose(0, 2, 1, 3) for x in (q, k, v)]
    scores = gd.tanh(q) @ (k + 1).mT
    weights = softmax(q @ k.mT)
    return [
        gd.nn.attention(q, k, v, causal=True),
        gd.nn.attention(q, k, v, mask[:, None, :]),
        gd.nn.attention(q, k, v, bias),
        gd.nn.attention(*heads).transpose(0, 2, 1, 3).reshape(q.shape) + q,
        gd.maximum(gd.nn.attention(q, k[0], v[0], scale=0.3), 0),
        gd.nn.attention(q[:, ::-1], k[:, ::2], v[:, 1::2, 3:] * 2),
        softmax(scores) @ v,
        scores,
        weights @ v,
        weights,
        softmax(q @ k.mT + k @ v.mT) @ gd.ones_like(v),
        gd.fori_loop(0, 2, lambda _, x: plain(x, k, v), q),
    ]


def test_masks_heads_and_other_uses_of_its_parts(call):
    q, k, v = (x / 2 for x in operands((2,), 40, 40, 24, 24))
    mask, bias = q[:, :, 0] > -0.3, operands((), 40, 40, 40, 40)[0]
    assert_as_the_oracle(call, in_context, q, k, v, mask, bias)


def with_bias(q, k, v, bias):
    scores = q @ k.mT + bias
    return softmax(scores) @ v, gd.nn.softmax(q @ k.mT * 1 + bias) @ v


def test_infinities_and_nan_are_where_the_plain_form_has_them(call):
    q, k, v = operands((), 12, 400, 8, 8)
    largest, bias = np.finfo(np.float32).max, np.zeros((12, 400), np.float32)
    bias[0] = -np.inf
    bias[1, :300] = -np.inf
    bias[2, 100:] = -np.inf
    bias[3, [5, 390]] = np.inf
    bias[4, 200] = np.nan
    bias[5] = -largest
    bias[6, [0, 399]] = -largest, largest
    bias[7] = np.arange(400) * 50
    bias[8, [7, 250]] = largest, np.inf
    bias[9, :399], bias[9, 399] = -np.inf, np.nan
    assert_as_the_oracle(call, with_bias, q, k, v, bias)


def test_values_near_the_largest_float_do_not_overflow(call):
    q, k, v = operands((), 16, 500, 8, 8)
    huge = np.full_like(v, 3e38) * np.sign(v[0])
    assert_as_the_oracle(call, lambda *xs: [plain(*xs)], q * 0, k, huge)
