"""NumPy's everyday functions, `rsqrt`, bit casts and wider products, in a few programs."""

import itertools

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import DTYPES, FLOATS, assert_same
from gpudsl.testing.conformance.subject import Subject, refused, value

INF, NAN = np.inf, np.nan
RANDOM = np.random.default_rng(0)
ODD = np.float32([[1, NAN, 2, 3], [INF, 1, 2, -INF], [INF, INF, 0, 5], [4, 4, 0.5, 0]])


def test_float32_functions_agree_with_numpy_and_need_no_float64(subject):
    def f(x, odd, q):
        return {
            "diag": np.diag(odd[1], -1),
            "diagonal": np.diagonal(x, 1, 1, 0),
            "trace": np.trace(x),
            "stacks": np.vstack([np.hstack([odd[0], x[0, 0]]), x[0, :5]]),
            "isclose": np.isclose(odd, odd.T, atol=q, equal_nan=True),
            "nan_to_num": np.nan_to_num(odd, nan=q),
            "median": np.median(odd, 1),
            "quantile": np.quantile(x, q, 1),
            "nearest": np.quantile(x, [0.1, 0.9], 1, method="nearest"),
            "gradient": np.gradient(x, np.arange(37.0) ** 2, axis=1, edge_order=2),
            "cov": np.cov(x, dtype=np.float32),
        }

    args = RANDOM.standard_normal((5, 37), np.float32), ODD, 0.3
    got = subject(f, *args)
    with np.errstate(invalid="ignore"):
        for name, expected in f(*args).items():
            np.testing.assert_allclose(got[name], expected, 2e-6, 2e-6, err_msg=name, strict=True)


def test_histograms_and_interpolation_at_edges(subject):
    def f(x, odd):
        curve = gd.interp(odd, x[2:5] * 16, odd[3, 1:], right=9, dtype=gd.float32)
        return *gd.histogram(x, 16), *gd.histogram(x, 10, (0, 1)), *gd.histogram(odd, x * 4), curve

    x = np.float32(np.arange(-2, 13) / 10)
    *got, curve = subject(f, x, ODD)
    expected = *np.histogram(x, 16), *np.histogram(x, 10, (0, 1)), *np.histogram(ODD, x * 4)
    for pair in zip(got, expected, strict=True):
        assert_same(*pair)
    np.testing.assert_allclose(curve, np.interp(ODD, x[2:5] * 16, ODD[3, 1:], right=9), 2e-6)
    with pytest.raises(gd.InvalidArgument, match="the range of the data must be finite"):
        subject(f, np.append(x[:-1], np.float32(INF)), ODD)


def test_a_product_in_a_wider_dtype(subject):
    def f(a, b, halves):
        return [
            gd.matmul(a, b, dtype=gd.int32),
            gd.matmul(a[0], b.view(gd.uint8), dtype=gd.int32),
            gd.matmul(halves, halves.T, dtype=gd.float32),
        ]

    a, b = (RANDOM.integers(-128, 128, shape, np.int8) for shape in ((33, 70), (70, 35)))
    signed, mixed, floats = subject(f, a, b, a.astype(np.float16))
    assert_same(signed, a.astype(np.int32) @ b)
    assert_same(mixed, a[0].astype(np.int32) @ b.view(np.uint8))
    assert_same(floats, (a.astype(np.int32) @ a.T).astype(np.float32))


def test_rsqrt_in_a_kernel():
    got = Subject("cpu")(lambda x: gd.map(lambda a: gd.rsqrt(a), x), np.float32([4, -0.0, INF]))
    assert_same(got, np.float32([0.5, -INF, 0]))


def test_a_bit_cast_keeps_every_bit(subject):
    # Each float's signalling and quiet NaNs with payloads, and its subnormals, are among these.
    tops = [0, 1, 0x8000, 0x7C01, 0x7E55, 0xFDFF, 0x7F81, 0xFFC1, 0x7FF1, 0xFFF9]
    words = np.uint16([*np.repeat(tops, 4), *RANDOM.integers(0, 2**16, 96)]).reshape(2, -1)
    floats = [each for each in FLOATS if each in subject.dtypes]

    def f(words, *xs):
        return [words.view(each) for each in floats] + [x.view(gd.int16) for x in xs]

    got = subject(f, words, *(words.view(each) for each in floats))
    assert [x.dtype for x in got] == floats + [gd.int16] * len(floats)
    for x in got:
        assert_same(x.view(np.uint16), words)


def test_a_bit_cast_of_a_python_float(subject):
    assert subject(lambda x: gd.bitcast(x, gd.int64), 0.1) == np.float64(0.1).view(np.int64)


def test_a_bit_cast_between_any_two_dtypes():
    data = RANDOM.integers(0, 2, (3, 16), np.uint8) * np.uint8([[1], [0x7F], [0xFF]])
    for source, target in itertools.product(DTYPES, DTYPES[1:]):
        x = (data[0] if source is gd.bool else data).view(source)
        got = Subject("cpu")(gd.bitcast, x, np.dtype(target).name)
        assert (got.dtype, got.shape, got.tobytes()) == (target, x.view(target).shape, x.tobytes())


def test_a_bit_cast_of_packed_float64_needs_that_type(subject):
    x = np.float64([1.5, 2, 3])
    packed = gd.upload(x, pack=gd.PackMode.PREFER_F32)
    for f in (lambda y: y.view(gd.uint64), lambda y: y + gd.bitcast(x.view(gd.int64), gd.float64)):
        result = gd.run(packed.map(f).flat_map(gd.download), subject.target)
        if subject.has_float64:
            assert_same(value(result), Subject("cpu")(f, x))
        else:
            with refused():
                value(result)
