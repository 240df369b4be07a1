"""NumPy's everyday functions, given tensors, against the same calls on arrays."""

import itertools
import warnings

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import InvalidArgument, InvalidShape

INF, NAN = np.inf, np.nan
RANDOM = np.random.default_rng(0)
CUBE = RANDOM.standard_normal((3, 4, 5)).astype(np.float32)
DATA = {
    "cube": CUBE,
    "m": CUBE[0],
    "v": CUBE[0, 0],
    "d": RANDOM.standard_normal((3, 6)),
    "h": np.float16([[1, 2.5, -3, 8], [0.25, 2.5, 7, 6]]),
    "i": np.int8([[7, -3, 0, 7], [2, 50, 7, -9]]),
    "u": np.uint8([9, 4, 3, 1, 0]),
    "b": np.array([[True, False, True], [True, True, False]]),
    "odd": np.float32([[1, NAN, 2, 3], [INF, 1, 2, -INF], [INF, INF, 0, 5], [4, 4, -0.0, 0]]),
    "e": np.zeros((0, 3), np.float32),
    "s": np.array(0.3, np.float32),
    "t": np.float32([0, 0.5, 2, 2.25, 7]),
    "tenths": np.float32(np.arange(-2, 13) / 10),
}
CALLS = """
np.diag(v); np.diag(v, 2); np.diag(odd[1], -1); np.diag(b[0], k=1); np.diag(v[:0], 2)
np.diag(m); np.diag(i, -1); np.diag(m, 9); np.diag(e); np.diag(v[:0])
np.diagonal(cube); np.diagonal(cube, 1, 2, 0); cube.diagonal(-2, -1, 1); np.diagonal(m, -4)
m.T.diagonal(offset=-1); np.diagonal(cube, 0, 0, 2); np.diagonal(m[:, :1]); np.diagonal(m[:1], 4)
np.trace(cube); cube.trace(1, 2, 1); np.trace(i); np.trace(b); np.trace(e); np.trace(h)
np.trace(i, dtype=np.float32); np.trace(odd); np.trace(m, 7); np.trace(u[None])
np.hstack([v, s, 2]); np.hstack((m, m[:, :1])); np.hstack([cube, cube]); np.hstack([i, h])
np.hstack(m); np.hstack([u, v], dtype=np.float16); np.hstack([v], dtype=int, casting="unsafe")
np.vstack([v, m]); np.vstack([s, s]); np.vstack([e, b]); np.vstack([cube, cube], casting="no")
np.vstack([u, u], dtype=np.int16, casting="safe")
np.isclose(m, m * 1.00001); np.isclose(odd, odd.T); np.isclose(odd, odd, equal_nan=True)
np.isclose(odd, INF); np.isclose(INF, odd); np.isclose(u, u[::-1], atol=3); np.isclose(b, b[0])
np.isclose(v, 0, atol=abs(v[::-1])); np.isclose(t, 2, 0.125, 0); np.isclose(2, t, 0.12, 0)
np.isclose(u, 5, atol=2); np.isclose(u, -1, atol=2); np.isclose(u, 300); np.isclose(u, True)
np.quantile(v[0] * 0 + [-INF, 1, 2, INF, INF], 0.5, method="averaged_inverted_cdf")
np.isclose(i, 7); np.isclose(h, 2.5); np.isclose(e, 1.0); np.isclose(odd, 1, atol=INF)
np.nan_to_num(odd); np.nan_to_num(odd, nan=-1, posinf=9, neginf=-8.5); np.nan_to_num(i)
np.nan_to_num(odd.astype(np.float16)); np.nan_to_num(odd.astype(float)); np.nan_to_num(b)
np.nan_to_num(odd, nan=INF, posinf=NAN); np.nan_to_num(odd, True, t[:4]); np.nan_to_num(s)
np.median(cube); np.median(cube, 1); np.median(cube, (0, 2), keepdims=True); np.median(s)
np.median(odd, 1); np.median(odd, 0); np.median(odd); np.median(i, -1); np.median(b); np.median(h)
np.median(e); np.median(e, 0); np.median(e, 1); np.median(u, overwrite_input=True)
np.median(m, keepdims=True); np.median(m, ())
np.quantile(cube, 0.3); np.quantile(cube, [0, 0.3, 1], (2, 0)); np.quantile(cube, s, 1)
np.quantile(m, [[0.1], [0.9]], 1, keepdims=True); np.quantile(d, t / 7, 0); np.quantile(s, 0.5)
np.quantile(odd, np.float32([0, 0.2, 0.5, 0.9, 1]), 1); np.quantile(odd, 0.5, 1, method="lower")
np.quantile(i, 0.4, 1); np.quantile(i, 1); np.quantile(i, [0, 1], 0); np.quantile(u, s)
np.quantile(h, 0.25); np.quantile(m, np.float64(0.2)); np.quantile(m, []); np.quantile(odd[1], 1)
np.quantile(b, 0.5, method="higher")
np.cov(d); np.cov(m, rowvar=False); np.cov(v); np.cov(v, t); np.cov(m, v, bias=True); np.cov(i)
np.cov(m.T, v[None], False); np.cov(m.T, m.T, rowvar=False, ddof=2); np.cov(m, dtype=np.float32)
np.cov(m, fweights=u); np.cov(m, aweights=t); np.cov(m, fweights=u, aweights=t, ddof=2)
np.cov(m, aweights=[1, 2, 3, 4, 0.5], bias=True); np.cov(v[None], rowvar=False); np.cov(s)
np.cov(m, ddof=9); np.cov(odd); np.cov(e); np.cov(e.T); np.cov(b)
np.gradient(v); np.gradient(cube); np.gradient(m, 0.5); np.gradient(m, 2, t); np.gradient(u)
np.gradient(cube, t, axis=-1, edge_order=2); np.gradient(m, s, edge_order=2); np.gradient(h, axis=1)
np.gradient(v, u); np.gradient(v, 1e9 + np.array([0, 1, 3, 4, 8])); np.gradient(v, np.float64(3))
np.gradient(odd); np.gradient(odd, edge_order=2); np.gradient(odd, t[:4], axis=1); np.gradient(s)
np.gradient(odd, t[:4] * 0 + np.float32([0, 2, 4, 6]), [0, 2, 4, 6]); np.gradient(v[:2], t[:2])
np.gradient(cube, 2, 3, axis=(2, 0)); np.gradient(e, axis=1); np.gradient(v, 1e-30, edge_order=2)
np.interp(m * 4, t, v); np.interp(t, t, v); np.interp(odd, t, v, -1, s); np.interp(s, t, u)
np.interp(odd, [2], [5], left=0); np.interp(e, t, v); np.interp(i, [0, 2, 2, 7], [1, 2, 3, 4])
np.interp(m * 9, v, t, period=-3); np.interp(t, [0, 1, 3, 7], odd[2]); np.interp(t, t[:4], odd[0])
np.interp(odd, [-INF, 2, INF], [1, 2, 3]); np.interp(t + 0.1, t[:4], odd[1]); np.interp(2.1, t, v)
np.histogram(cube); np.histogram(cube, 7, (-1, 1)); np.histogram(d, 3, density=True)
np.histogram(tenths, 10, (0, 1)); np.histogram(tenths, 14); np.histogram(tenths.astype(float), 14)
np.histogram(odd, 4, (0.0, 4.0)); np.histogram(odd, [-INF, 0, 2, 2, 4, INF]); np.histogram(odd, t)
np.histogram(i); np.histogram(i, [0, 7, 7]); np.histogram(u, 3, (0, 9)); np.histogram(b, 2)
np.histogram(h, 4); np.histogram(e, 2); np.histogram(s, 3); np.histogram(m, 2, (1, 1))
np.histogram(m, 4, weights=m); np.histogram(u, 2, weights=u); np.histogram(m, [0])
np.histogram(d, t, density=True, weights=abs(d)); np.histogram(m, 2, (s, t[2]))
np.histogram(m, 2, (5, 6), True); np.histogram(m, 3, (np.float64(0), 1))
np.matmul(i, i.T, dtype=np.int32); np.matmul(i, i.T, dtype=None); np.matmul(b, b.T, dtype=np.uint8)
np.matmul(h * 200, h.T * 200, dtype=np.float32); np.matmul(u, v, dtype=np.float64)
m.view(np.int32); m.view(np.uint8); i.view(np.int32); h.view(np.float64); b.view(np.int8)
d.view(np.int16); s.view(np.uint32); e.view(np.float16); i.view(np.uint8); m.view(np.float32)
"""


def agree(f, *args):
    with warnings.catch_warnings(action="ignore"):
        expected = f(*args)
    found = gd.jit(f, "cpu")(*args).unwrap()
    assert isinstance(found, tuple) == isinstance(expected, tuple)
    pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
    for got, wanted in pairs:
        error = 16 * np.finfo(got.dtype).eps if got.dtype in (np.float32, np.float64) else 0
        np.testing.assert_allclose(got, wanted, error, error, strict=True)


def function_of_data(call):
    names = [name for name in compile(call, "", "eval").co_names if name in DATA]
    return eval(f"lambda {', '.join(names)}: {call}"), [DATA[name] for name in names]


@pytest.mark.parametrize("call", CALLS.strip().replace("\n", "; ").split("; "))
def test_shapes_dtypes_and_values_are_numpys(call):
    f, args = function_of_data(call)
    agree(f, *args)


METHODS = """inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen
weibull linear median_unbiased normal_unbiased lower higher midpoint nearest"""


@pytest.mark.parametrize("method", METHODS.split())
def test_each_method_of_quantile_at_and_between_the_elements(method):
    q = np.arange(41) / 40

    def f(x, given):
        cases = itertools.product((1, 2, 5, 10), (q, given))
        return tuple(np.quantile(x[:n], each, method=method) for n, each in cases)

    agree(f, CUBE.ravel(), q)
    agree(lambda x, one: np.quantile(x, one, 1, method=method), DATA["i"], 0.6)
    agree(lambda x, one: np.quantile(x, one, 1, method=method), CUBE, 0.6)


def test_host_data_is_an_operand_and_is_not_kept():
    edges = np.float32([0, 1, 2])
    results = gd.histogram([0.5, 1, 2], edges), gd.isclose(1, 1.0), gd.median([3, 1, 2])
    edges[:] = 9
    (counts, kept), is_close, middle = gd.jit(lambda: results, "cpu")().unwrap()
    assert (counts.tolist(), kept.tolist(), is_close, middle) == ([1, 2], [0, 1, 2], True, 2)


def test_a_quantile_between_integers_does_not_wrap():
    assert gd.jit(gd.quantile, "cpu")(np.int8([-100, 100]), 0.25).unwrap() == -50


REFUSED = {
    "gd.diag(cube)": (InvalidShape, "a vector or a matrix"),
    "gd.diag(v, 0.5)": (InvalidArgument, "k must be an integer"),
    "gd.diagonal(v)": (InvalidShape, "two axes"),
    "gd.diagonal(m, 0, 1, -1)": (InvalidShape, "twice"),
    "np.trace(m, out=CUBE)": (InvalidArgument, "out="),
    "gd.hstack([])": (InvalidArgument, "at least one"),
    "gd.hstack([v, m])": (InvalidShape, "hstack: shapes"),
    "gd.vstack([v, v[1:]])": (InvalidShape, "(1, 5) and (1, 4)"),
    "gd.vstack([v], dtype=int)": (InvalidArgument, "no 'same_kind' cast"),
    "gd.vstack([v, u], casting='no')": (InvalidArgument, "uint8 to float32"),
    "gd.vstack([v], casting='any')": (InvalidArgument, "'any'"),
    "gd.isclose(m, m.T)": (InvalidShape, "do not broadcast"),
    "np.nan_to_num(v, copy=False)": (InvalidArgument, "immutable"),
    "gd.nan_to_num(v, nan=m)": (InvalidShape, "nan_to_num: nan"),
    "gd.median(m, 2)": (InvalidShape, "axis 2"),
    "gd.median(m, 0, v)": (InvalidArgument, "out="),
    "gd.quantile(m, 50)": (InvalidArgument, "from 0 to 1"),
    "gd.quantile(m, [0.5, NAN])": (InvalidArgument, "from 0 to 1"),
    "gd.quantile(m, t)": (InvalidArgument, "from 0 to 1"),
    "gd.quantile(e, 0.5)": (InvalidShape, "no elements"),
    "gd.quantile(m, 0.5, method='cubic')": (InvalidArgument, "'cubic'"),
    "np.quantile(v, 0.5, method='inverted_cdf', weights=t)": (InvalidArgument, "weights"),
    "gd.cov(cube)": (InvalidShape, "at most two axes"),
    "gd.cov(m, m.T)": (InvalidShape, "cov: shapes"),
    "gd.cov(m, ddof=0.5)": (InvalidArgument, "ddof"),
    "gd.cov(m, dtype=int)": (InvalidArgument, "float type"),
    "gd.cov(m, fweights=t)": (InvalidArgument, "whole"),
    "gd.cov(m, aweights=-t)": (InvalidArgument, "negative"),
    "gd.cov(m, aweights=[0] * 5)": (InvalidArgument, "one must be positive"),
    "gd.cov(m, aweights=[1, 2])": (InvalidShape, "(2,), and not (5,)"),
    "gd.gradient(v[:1])": (InvalidShape, "needs 2 samples"),
    "gd.gradient(v[:2], edge_order=2)": (InvalidShape, "needs 3 samples"),
    "gd.gradient(v, edge_order=3)": (InvalidArgument, "1 or 2"),
    "gd.gradient(m, t)": (InvalidArgument, "each of 2 axes"),
    "gd.gradient(m, t, t)": (InvalidShape, "4 coordinates"),
    "gd.interp(v, t, m)": (InvalidShape, "fp (4, 5)"),
    "gd.interp(v, [], [])": (InvalidShape, "from 1 up"),
    "gd.interp(v, t, v, left=v)": (InvalidShape, "left must be one number"),
    "gd.interp(v, t, v, period=0)": (InvalidArgument, "not be zero"),
    "gd.interp(v, t, v, period=t[0])": (InvalidArgument, "not be zero"),
    "np.histogram(v, 'auto')": (InvalidArgument, "depend on the data"),
    "gd.histogram(v, 0)": (InvalidArgument, "1 or more"),
    "gd.histogram(v, 2.5)": (InvalidArgument, "an integer"),
    "gd.histogram(v, m)": (InvalidShape, "(4, 5)"),
    "gd.histogram(v, [0, 2, 1])": (InvalidArgument, "not decrease"),
    "gd.histogram(v, -t)[0]": (InvalidArgument, "not decrease"),
    "gd.histogram(v, 2, (1, 0))": (InvalidArgument, "ascending"),
    "gd.histogram(v, 2, (0, INF))": (InvalidArgument, "finite"),
    "gd.histogram(v, 2**59, (0, 1))": (gd.OutOfMemory, "edges"),
    "gd.histogram(v, 2**63, (0, 1))": (InvalidShape, "overflows"),
    "gd.histogram(v, 2, 5)": (InvalidArgument, "a pair"),
    "gd.histogram(odd[0])[0]": (InvalidArgument, "range of the data must be finite"),
    "gd.histogram(odd[2])[1]": (InvalidArgument, "range of the data must be finite"),
    "gd.histogram(h, 9999)": (InvalidArgument, "wide enough for 9999 bins"),
    "gd.histogram(v, weights=m)": (InvalidShape, "weights (4, 5)"),
    "gd.matmul(m, v, dtype=gd.int32)": (InvalidArgument, "float32 to int32"),
    "gd.bitcast(u, bool)": (InvalidArgument, "no bool"),
    "u.view(gd.int16)": (InvalidShape, "whole number of int16"),
    "s.view(gd.uint8)": (InvalidShape, "last axis"),
    "v.view('real')": (InvalidArgument, "not a dtype"),
}


@pytest.mark.parametrize("call", REFUSED)
def test_bad_input_is_a_typed_error_on_its_line(call):
    (f, args), (kind, words) = function_of_data(call), REFUSED[call]
    error = gd.jit(f, "cpu")(*args).failure()
    assert (type(error), error.where) == (kind, "<string>:1")
    assert words in error.message


def test_a_bundle_holds_bit_casts_and_run_time_checks(tmp_path):
    def f(x, q):
        return gd.quantile(gd.nn.rope(x), q).view(gd.int32)

    specs = gd.Spec((4, 4), gd.float32), gd.Spec(2, gd.float32)
    gd.build(f, *specs, target="llvm").unwrap().save(tmp_path / "f")
    loaded, x = gd.load(tmp_path / "f").unwrap(), CUBE[0, :, :4]
    q = np.float32([0.2, 0.7])
    np.testing.assert_array_equal(loaded(x, q).unwrap(), gd.jit(f, "llvm")(x, q).unwrap())
    error = loaded(x, q + 1).failure()
    assert (type(error), error.message) == (InvalidArgument, "quantile: q must be from 0 to 1")
