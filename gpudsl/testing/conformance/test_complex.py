"""Complex numbers: functions against mpmath and C99's special values, and all else as NumPy."""

import cmath
import itertools

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import refused, value

INF, NAN, PI = np.inf, np.nan, np.pi
RANDOM = np.random.default_rng(0)
COMPLEX = [gd.complex64, gd.complex128]
MOST_EPSILONS = 4
EDGES = [0.0, -0.0, 0.5, -0.5, 2.0, -2.0, INF, -INF, NAN]
C99 = [
    "sqrt",
    "exp",
    "log",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
]


def normal(dtype, *shape):
    return (RANDOM.standard_normal(shape) + 1j * RANDOM.standard_normal(shape)).astype(dtype)


def assert_close(got, expected, name=""):
    tolerance = 16 * np.finfo(np.result_type(got.dtype, np.float32)).eps
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(got, expected, 0, tolerance * scale, err_msg=name, strict=True)


def assert_like_numpy(subject, f, *args):
    got = subject(lambda *xs: f(gd, *xs), *args)
    for name, expected in f(np, *args).items():
        assert_close(got[name], np.asarray(expected), name)


@pytest.mark.parametrize("dtype", COMPLEX)
def test_functions_are_accurate_over_the_whole_range(subject, dtype):
    from gpudsl.testing.conformance import complex_truth as true

    cases = {name: true.truth(name, dtype, 12) for name in true.UNARY | true.BINARY}
    arguments = {name: operands for name, (operands, _) in cases.items()}
    got = subject(lambda xs: {name: getattr(gd, name)(*xs[name]) for name in xs}, arguments)
    most = MOST_EPSILONS * (2 if subject.rounds_division else 1)
    for name, (operands, exact) in cases.items():
        errors = true.errors(got[name], exact)
        assert errors.max() <= most, (name, [x[errors.argmax()] for x in operands])


def same_part(got, expected, has_sign):
    if np.isnan(expected):
        return np.isnan(got)
    if not has_sign:
        got, expected = abs(got), abs(expected)
    return np.isclose(got, expected, 1e-5, 0) and np.signbit(got) == np.signbit(expected)


# Where Python's `cmath` raises, or follows an older standard than the Array API does.
SPECIAL = {
    "exp": [(0.5, INF, NAN, NAN), (INF, INF, INF, NAN), (-INF, INF, 0, 0)],
    "log": [(0, 0, -INF, 0), (-0.0, 0, -INF, PI)],
    "sinh": [(0, INF, 0, NAN), (2, INF, NAN, NAN), (INF, INF, INF, NAN)],
    "cosh": [(0, INF, NAN, 0), (2, INF, NAN, NAN), (INF, INF, INF, NAN)],
    "tanh": [(0, INF, 0, NAN), (0, NAN, 0, NAN), (2, INF, NAN, NAN), (INF, 2, 1, 0)],
    "acosh": [(0, NAN, NAN, PI / 2)],
    "atanh": [(1, 0, INF, 0)],
    "log1p": [(-1, 0, -INF, 0), (2, INF, INF, PI / 2), (-INF, 2, INF, PI), (INF, NAN, INF, NAN)],
    "expm1": [
        *[(-0.0, 0, 0, 0), (2, INF, NAN, NAN), (INF, 0, INF, 0), (-INF, 2, -1, 0)],
        *[(INF, 2, -INF, INF), (-INF, INF, -1, 0), (INF, NAN, INF, NAN), (NAN, 0, NAN, 0)],
    ],
    "sign": [(0, 0, 0, 0), (NAN, 2, NAN, NAN), (2, NAN, NAN, NAN), (0, -3e38, 0, -1)],
}


def is_respecified(name, z):
    x, y = (z.imag, z.real) if name == "tan" else (z.real, z.imag)
    at_zero = x == 0 and not np.isfinite(y)
    return (name in ("tan", "tanh") and (at_zero or np.isinf(x))) or (name == "acosh" and at_zero)


def test_special_values_and_branch_cuts_are_those_of_c99(subject):
    grid = [complex(*pair) for pair in itertools.product(EDGES, EDGES)]
    cases = {name: [(complex(*x[:2]), complex(*x[2:])) for x in xs] for name, xs in SPECIAL.items()}
    for name, z in itertools.product(C99, grid):
        try:
            expected = getattr(cmath, name)(z)
        except (ValueError, OverflowError):
            continue
        if not is_respecified(name, z):
            cases.setdefault(name, []).append((z, expected))
    arguments = {name: np.complex64([z for z, _ in pairs]) for name, pairs in cases.items()}
    got = subject(lambda xs: {name: getattr(gd, name)(xs[name]) for name in xs}, arguments)
    for name, pairs in cases.items():
        for y, (z, expected) in zip(got[name].tolist(), pairs, strict=True):
            # C99 leaves a sign open where it would come from NaN, or from an infinite angle.
            is_open = cmath.isnan(z) or cmath.isnan(expected) or np.isinf([z.real, z.imag]).all()
            parts = (y.real, expected.real), (y.imag, expected.imag)
            assert all(same_part(*pair, not is_open) for pair in parts), (name, z, y, expected)


def test_division_and_abs_do_not_overflow_early(subject):
    def f(z, w):
        return z / w, abs(z), gd.sqrt(z)

    z = np.complex64([1e30 + 1e30j, 3e30 + 4e30j, complex(-1, -0.0), 1e-30j, 1, 1 + 1j])
    w = np.complex64([1e30 - 1e30j, 3e30 + 4e30j, 1, 1e-30, 0, complex(INF, INF)])
    quotient, size, root = subject(f, z, w)
    np.testing.assert_allclose(quotient[[0, 1, 2, 3, 5]], [1j, 1, -1, 1j, 0], 4e-7)
    assert np.isposinf(quotient[4].real)
    np.testing.assert_allclose(size[1], np.float32(5e30), 2e-7, strict=True)
    np.testing.assert_allclose(root[2], -1j, 4e-7)


@pytest.mark.parametrize("dtype", COMPLEX)
def test_sums_and_schoolbook_products_are_exact(subject, dtype):
    z, w = normal(dtype, 2, 37)
    r = z.real.copy()
    got = subject(
        lambda z, w, r: (z + w, z - w, -z, z * w, z * r, z.conj(), z == w, z != z), z, w, r
    )
    product = (z.real * w.real - z.imag * w.imag) + 1j * (z.real * w.imag + z.imag * w.real)
    expected = z + w, z - w, -z, product, z.real * r + 1j * (z.imag * r), z.conj(), z == w, z != z
    for pair in zip(got, expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


def test_powers_rounding_and_tests(subject):
    def f(xp, z, odd):
        return {
            "square": z**2,
            "whole": z**-5,
            "fraction": z**0.3,
            "of a real": 2**z,
            "tensor": z ** z[::-1],
            "of zero": (z * 0) ** xp.asarray(np.complex64([[0], [2]])),
            "reciprocal": xp.reciprocal(z),
            "round": xp.round(z * 3),
            "angle": xp.angle(z),
            "close": xp.isclose(z, z * 1.000001) * np.float32(1),
            "kinds": xp.stack([xp.isnan(odd), xp.isinf(odd), xp.isfinite(odd)]) * np.float32(1),
            "truth": odd.astype(bool) * np.float32(1),
            "finite": xp.nan_to_num(odd, posinf=7),
        }

    odd = np.complex64([0, 1j, complex(NAN, 1), complex(1, INF), complex(INF, NAN)])
    assert_like_numpy(subject, f, normal(np.complex64, 9) / 2 + 1, odd)


@pytest.mark.parametrize("dtype", COMPLEX)
def test_reductions_scans_and_products(subject, dtype):
    def f(xp, z, r):
        unit = z / abs(z)
        return {
            "sum": z.sum(1),
            "mean": z.mean(),
            "var": z.var(0),
            "prod": unit.prod(1),
            "prod of all": unit[:2, :3].prod(),
            "empty prod": z[:0].prod(0),
            "cumsum": z.cumsum(1),
            "cumprod": unit.cumprod(1),
            "diff": xp.diff(z),
            "matmul": z @ z.T.conj(),
            "with reals": r @ z,
            "vecdot": xp.vecdot(z, z[0]),
            "einsum": xp.einsum("ij,ik->jk", z, z),
            "cov": xp.cov(z, dtype=dtype),
        }

    z = normal(dtype, 5, 19)
    assert_like_numpy(subject, f, z, z.real.T.copy())


def test_views_indexing_and_sorting(subject):
    def f(xp, z, i):
        return {
            "view": z.T[::-2].reshape(-1),
            "gather": z[i, 1:],
            "joined": xp.pad(xp.concatenate([z, xp.roll(z, 1)]), 1),
            "triangle": xp.tril(z),
            "sorted": xp.sort(xp.round(z), axis=0),
            "parts": z.view(np.float32),
            "whole": z.real.copy().view(np.complex64),
            "line": xp.linspace(1j, 2 - 1j, 5, dtype=np.complex64),
            "constant": xp.full((2,), 1 - 2j, np.complex64) + xp.eye(2, dtype=np.complex64),
            "member": xp.isin(z[0], xp.tile(z[:, ::2], 9)) * np.float32(1),
        }

    assert_like_numpy(subject, f, normal(np.complex64, 5, 6), np.array([4, 0, -1]))


def test_updates(subject):
    def f(z, i, v):
        return z.at[i].set(v), z.at[i].add(v), z.at[i].multiply(v), z.at[1:3, 0].multiply(2j)

    z, i = np.round(normal(np.complex64, 5, 2) * 2), np.array([3, 0, 3, 3, 1, 0, 3])
    v, expected = np.round(normal(np.complex64, 7, 2) * 2), [z.copy() for _ in range(4)]
    expected[0][i] = v
    np.add.at(expected[1], i, v)
    np.multiply.at(expected[2], i, v)
    expected[3][1:3, 0] *= 2j
    np.testing.assert_array_equal(subject(f, z, i, v), expected, strict=True)
    with pytest.raises(gd.InvalidArgument, match="index 5 is out of range"):
        subject(f, z, i + 2, v)


def test_control_flow_carries_complex_numbers(subject):
    def f(c, limit):
        z = gd.fori_loop(0, 4, lambda _, z: z * z + c, gd.zeros_like(c))
        _, turned = gd.while_loop(lambda s: s[0] < limit, lambda s: (s[0] + 1, s[1] * 1j), (0, c))
        _, totals = gd.scan_loop(lambda total, x: (total + x, total), 0j, c)
        return z, turned, totals, gd.cond(limit > 2, lambda: c.conj(), lambda: c)

    c, z = np.round(normal(np.complex64, 6)) / 2, 0
    for _ in range(4):
        z = z * z + c
    for pair in zip(
        subject(f, c, np.int32(3)), (z, c * -1j, c.cumsum() - c, c.conj()), strict=True
    ):
        assert_close(*pair)


def test_host_data_and_resident_tensors(subject):
    z = normal(np.complex64, 130, 70)

    @gd.do
    def program():
        x = yield from gd.upload(np.asfortranarray(z.astype(">c8")))
        y = yield from gd.compute(x * 2j)
        changed = yield from gd.compute(y.at[3].set(1j))
        distinct = yield from gd.unique_values(gd.asarray(np.complex64([1j, 1, 1j, -1])))
        return (yield from gd.download((y, changed, distinct, x[:0])))

    y, changed, distinct, empty = value(gd.run(program(), subject.target))
    np.testing.assert_array_equal(y, z * 2j, strict=True)
    np.testing.assert_array_equal(changed, np.where(np.arange(130)[:, None] == 3, 1j, y))
    assert_same(distinct.view(np.float32), np.float32([-1, 0, 0, 1, 1, 0]))
    assert (empty.shape, empty.dtype) == ((0, 70), np.complex64)
    np.testing.assert_array_equal(subject(lambda z, s: z * s, z.T, np.complex64(1j)), z.T * 1j)


def test_python_numbers_are_weak_and_complex128_needs_float64(subject):
    x = np.float32([0.25, 0.5])
    assert_close(subject(lambda x, f: gd.exp(2j * PI * f * x), x, 2.0), np.complex64([-1, 1]))
    for f, args in [(lambda x: x.astype(gd.complex128), [x]), (lambda x: x, [x.astype(complex)])]:
        if subject.has_float64:
            np.testing.assert_array_equal(subject(f, *args), x.astype(complex), strict=True)
        else:
            with refused():
                subject(f, *args)
