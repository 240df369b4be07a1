"""`softmax(scores) @ values`, which a specialist may compute without storing the scores."""

from functools import partial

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


def assert_rounded_once(call, f, *args):
    """Within float32's noise of the float64 result, and then one rounding to the result's dtype."""
    wide = [x.astype(np.float64) if x.dtype.kind not in "bi" else x for x in args]
    expected = value(gd.jit(f, on="cpu")(*wide))
    for number, (got, exact) in enumerate(zip(call(f, *args), expected, strict=True)):
        assert got.dtype == args[0].dtype
        noise = 16 * np.finfo(np.float32).eps
        rtol = noise + float(gd.finfo(got.dtype).eps) / 2
        np.testing.assert_allclose(got.astype(float), exact, rtol, noise, err_msg=f"{number}")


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


def of_halves(q, k, v, bias):
    return [
        gd.nn.attention(q[..., :80], k[..., :80], v, causal=True),
        gd.nn.attention(q[..., 1:18], k[..., :17], -v[..., :7], bias, scale=0.3),
    ]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_rounded_only_at_the_end(call, dtype):
    q, k, v = operands((1,), 70, 137, 128, 96, getattr(gd, dtype))
    assert_rounded_once(call, of_halves, q, k, v, operands((), 70, 1, 137, 1, q.dtype)[0])


def whole_and_one_by_one(q, k, v, bias):
    return gd.nn.attention(q, k, v, bias), gd.nn.attention(q[:, None], k[None], v, bias[:, None])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_infinities_and_nan_among_halves(call, dtype):
    q, k, v = operands((), 20, 130, 16, 16, getattr(gd, dtype))
    bias = np.zeros((20, 130), q.dtype)
    bias[0], bias[1, :100], bias[2, [5, 129]], bias[3, 70] = -np.inf, -np.inf, np.inf, np.nan
    bias[4, 9] = -60  # Its weight is far below the least float16, and still not 0.
    v[9, 0], v[129, 1], v[70, 2], v[[3, 99], 3] = np.inf, -np.inf, np.nan, (np.inf, -np.inf)
    v[:, 4] = gd.finfo(q.dtype).max
    assert_rounded_once(call, whole_and_one_by_one, q, k, v, bias)


def masked_by_position(q, k, v, lengths):
    i, j = gd.arange(q.shape[-2])[:, None], gd.arange(k.shape[-2])
    return [
        gd.nn.attention(q, k, v, ((abs(i + 150 - j) < 9) | (j < 2)) & (j < lengths[:, None, None])),
        softmax(gd.where(j < lengths[:, None, None], q[:, :2] @ k.mT, -np.inf)) @ v,
    ]


def test_a_value_that_is_not_finite_shows_through_a_mask_and_a_key_does_not(call):
    q, k, v = operands((4,), 20, 400, 8, 8)
    k[:, 350], v[1, 399, 2], v[2, 70, 5] = np.nan, np.inf, np.nan
    assert_as_the_oracle(call, masked_by_position, q, k, v, np.array([300, 161, 5, 0]))


def decoding(q, k, v, bias):
    return [
        gd.nn.attention(q[:, :, None], k[:, None], v[:, None]),
        softmax(q[:, :1] @ k.mT * 0.125 + bias[:2, None]) @ v,
        gd.nn.attention(q, k, v, bias),
    ]


def test_a_few_queries_against_many_keys(call):
    q, k, v = operands((2,), 3, 700, 40, 33)
    bias = np.zeros((3, 700), np.float32)
    bias[0, [3, 650]], bias[1, :500], bias[2] = np.inf, -np.inf, -np.inf
    assert_as_the_oracle(call, decoding, q, k, v, bias)


def by_definition(q, k, v, offsets, mask=True):
    """Each query alone, over a slice of its own head's keys, in float64."""
    result = np.zeros((*q.shape[:-1], v.shape[-1]))
    mask = np.broadcast_to(mask, (*q.shape[:-1], k.shape[-2]))
    for b, head, i in np.ndindex(q.shape[:-1]):
        offset = int(np.broadcast_to(offsets, q.shape[:2])[b, head])
        (seen,) = np.nonzero(mask[b, head, i, : max(offset + i + 1, 0)])
        keys, values = (x[b, head * k.shape[1] // q.shape[1], seen].astype(float) for x in (k, v))
        scores = keys @ q[b, head, i].astype(float) / np.sqrt(q.shape[-1])
        weights = np.exp(scores - scores.max(initial=-np.inf))
        result[b, head, i] = weights @ values / max(weights.sum(), 1)
    return result


def cache(rows, filled, dtype=np.float32, slots=300):
    """Six heads of queries, and two of keys and values that hold garbage in their empty slots."""
    q = operands((2, 6), rows, 1, 24, 1, dtype)[0]
    _, k, v = operands((2, 2), 1, slots, 24, 20, dtype)
    for b, count in enumerate(np.broadcast_to(filled, 2)):
        k[b, :, count:], v[b, :, count::2], v[b, :, count + 1 :: 2] = np.nan, np.inf, np.nan
    return q, k, v


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_an_offset_ends_the_keys_of_a_cache_for_grouped_heads(call, rows):
    def f(q, k, v, offsets):
        return gd.nn.attention(q, k, v, causal=True, offset=offsets)

    huge = np.iinfo(np.int64)
    for pair in ([0, 64], [63, 300 - rows], [-rows, -1], [huge.max, huge.min], [299, 128 - rows]):
        offsets = np.array(pair)[:, None]
        args = cache(rows, [min(max(x + rows, 0), 300) for x in pair])
        expected = by_definition(*args, offsets)
        np.testing.assert_allclose(call(f, *args, offsets), expected, atol=3e-6, err_msg=f"{pair}")


def test_offsets_of_each_kind_with_masks_and_halves(call):
    def f(q, k, v, halves, mask, small, unsigned):
        attend = partial(gd.nn.attention, causal=True)
        return [
            attend(q, k, v, offset=70),
            attend(q, k, v, offset=small),
            attend(q, k[:, :, :72], v[:, :, :72], offset=unsigned),
            attend(q, k, v, mask, offset=70),
            attend(q, k, v, gd.where(mask[:, :1], 0, -np.inf).astype(q.dtype), offset=small),
            attend(q, k, v, offset=-2),
            attend(q[0, 0, :1], k[0, 0], v[0, 0], offset=small)[None, None],
            attend(*halves, offset=small),
        ]

    args, halves = cache(2, 72), cache(2, 72, np.float16)
    mask = np.random.default_rng(0).random((2, 6, 1, 300)) < 0.7
    *got, of_halves = call(f, *args, halves, mask, np.int8(70), np.array(2**64 - 1, np.uint64))
    expected = [
        *[by_definition(*args, 70)] * 2,
        by_definition(args[0], *(x[:, :, :72] for x in args[1:]), 999),
        by_definition(*args, 70, mask),
        by_definition(*args, 70, mask[:, :1]),
        np.zeros((2, 6, 2, 20)),
        by_definition(*args, 70)[:1, :1, :1],
    ]
    for number, pair in enumerate(zip(got, expected, strict=True)):
        np.testing.assert_allclose(*pair, atol=3e-6, err_msg=f"{number}")
    assert of_halves.dtype == np.float16
    np.testing.assert_allclose(of_halves, by_definition(*halves, 70), 2**-11, 3e-6)


def test_a_few_queries_with_keys_and_values_that_are_stored_transposed(call):
    def f(q, k, v):
        return [gd.nn.attention(q, k.mT, v.mT), gd.nn.attention(q[:, :1], k.mT, v.mT) + 1]

    q, k, v = operands((2,), 5, 203, 37, 41)
    assert_as_the_oracle(call, f, q, k.mT.copy(), v.mT.copy())
