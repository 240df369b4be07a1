"""The argument forms of the plain compositions. Each case is called with `gd` and with NumPy."""

import itertools
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import Subject

NUMPY = SimpleNamespace(**vars(np), sliding_window_view=np.lib.stride_tricks.sliding_window_view)
f32, i8 = np.float32, np.int8
random = np.random.default_rng(0)
# Small whole numbers, so that sums and products are exact in any order.
DATA = {
    "s": np.array(3, f32),
    "v": f32([3, -1, 4, 1, -5, 0, 2]),
    "n": i8([100, -100, 7, 7, 0]),
    "u": np.uint8([3, 250, 1]),
    "b": random.random((3, 4)) < 0.5,
    "m": random.integers(-4, 5, (3, 4)).astype(f32),
    "t": random.integers(-3, 4, (2, 3, 4)).astype(np.int32),
    "e": np.zeros((0, 4), f32),
}

CREATION = [
    lambda xp, a: [xp.zeros(3), xp.ones((2, 0)), xp.zeros((), bool), xp.ones([2, 3], dtype=i8)],
    lambda xp, a: [xp.full(2, x) for x in (True, 7, -0.0, xp.nan, 2**63, f32(1.5), a.s)],
    lambda xp, a: [xp.full((2, 7), a.v), xp.full((2, 2), [1, 2]), xp.full(2, -1.9, i8)],
    lambda xp, a: [xp.zeros_like(a.t), xp.ones_like(a.b), xp.ones_like(a.e, dtype=int)],
    lambda xp, a: [xp.full_like(a.n, 2.5), xp.full_like(a.n, a.s, float), xp.zeros_like([1, 2])],
    lambda xp, a: [xp.eye(3), xp.eye(0), xp.eye(2, 5, 1, i8), xp.eye(4, 2, k=-1, dtype=bool)],
    lambda xp, a: [xp.eye(3, k=k) for k in (-3, 2, 3, 10**30)],
    lambda xp, a: [f(a.t, k) for f in (xp.tril, xp.triu) for k in (-4, -1, 0, 2, 5)],
    lambda xp, a: [xp.tril(a.b), xp.triu(a.e), xp.triu(xp.full((2, 2), xp.nan), k=1)],
    lambda xp, a: [*xp.meshgrid(a.v, a.n, a.u), *xp.meshgrid(a.v, a.n, indexing="ij")],
    lambda xp, a: [*xp.meshgrid(), *xp.meshgrid(a.m), *xp.meshgrid(a.s, a.u, a.e, sparse=True)],
    lambda xp, a: [xp.arange(5), xp.arange(0), xp.arange(-3), xp.arange(9, 2, -3), xp.arange(1)],
    lambda xp, a: [
        xp.arange(1, 2, 0.1),
        xp.arange(2.5),
        xp.arange(1, -1, -1 / 3),
        xp.arange(2, 1.5),
    ],
    lambda xp, a: [xp.arange(-0.0, 2), xp.arange(0, 1e-300, 1e300), xp.arange(0, stop=7, step=2)],
    lambda xp, a: [
        xp.arange(i8(3)),
        xp.arange(f32(3)),
        xp.arange(np.array(4)),
        xp.arange(0, 2, 1, bool),
    ],
    lambda xp, a: [
        xp.arange(300, dtype=i8),
        xp.arange(9, 0, -2, np.uint8),
        xp.arange(-3, 3, 0.5, int),
    ],
    lambda xp, a: [xp.arange(2**62, 2**62 + 3), xp.arange(2**64 - 3, 2**64, dtype=np.uint64)],
    lambda xp, a: [xp.linspace(0.1, 7, n, end) for n in (0, 1, 2, 23) for end in (True, False)],
    lambda xp, a: [
        xp.linspace(start=2, stop=2),
        xp.linspace([1, 0.1], [1, 7], 23),
        xp.linspace(0, 5e-323, 40),
        xp.linspace(3, -3, num=7),
    ],
    lambda xp, a: [xp.linspace(-7, 9, 5, dtype=int), xp.linspace(-1.5, 2, 6, dtype=i8)],
    lambda xp, a: [
        xp.linspace(a.s, 5, 9),
        xp.linspace(a.m, a.s, 5),
        xp.linspace([0, 1], a.u[:2], 4),
    ],
    lambda xp, a: [
        xp.linspace(a.s, 9, 1),
        xp.linspace(-a.s, 0, 5, dtype=int),
        xp.linspace(f32(0), 1, 3),
    ],
    lambda xp, a: [
        xp.asarray([a.v, a.v]),
        xp.asarray([[a.s, 1], (2.5, a.n[0])]),
        xp.sum([a.n, a.n], 0),
    ],
    lambda xp, a: [
        xp.asarray([a.u, [1, 2, 3]], f32),
        xp.asarray(a.n, copy=True),
        xp.asarray([a.e]),
    ],
]

MANIPULATION = [
    lambda xp, a: [*xp.broadcast_arrays(a.s, a.m, a.t[:, :1], 2), *xp.broadcast_arrays()],
    lambda xp, a: [xp.concat([a.m, a.e, a.b]), xp.concat((a.t, a.t[..., :1]), axis=-1)],
    lambda xp, a: [xp.concatenate([a.s, a.m, [1]], None), xp.concat([a.n, a.u]), xp.concat(a.t, 1)],
    lambda xp, a: [xp.concat([a.e, a.e], 1), xp.concat([a.v]), xp.concat([a.e[:, :0], a.m[:, :0]])],
    lambda xp, a: [xp.stack([a.m, a.b], k) for k in (0, 1, -1)],
    lambda xp, a: [xp.stack([a.s, a.s]), xp.stack([a.e] * 3, axis=1), xp.stack(a.t, -1)],
    lambda xp, a: [*xp.unstack(a.t, axis=1), *xp.unstack(a.u), *xp.unstack(a.e)],
    lambda xp, a: [*xp.split(a.t, 2, -1), *xp.split(a.v, [2, 1, -2, 99]), *xp.split(a.e, 2)],
    lambda xp, a: [*xp.split(a.v, np.array([3])), *xp.split(a.v, []), *xp.split(a.v, np.int8(1))],
    lambda xp, a: [xp.flip(a.t, k) for k in (None, 1, (0, -1), ())] + [xp.flip(a.s), xp.flip(a.e)],
    lambda xp, a: [xp.moveaxis(a.t, *k) for k in [(0, -1), (2, 0), ([0, 1], [2, 0]), ((), ())]],
    lambda xp, a: [xp.swapaxes(a.t, 0, -1), a.t.swapaxes(1, 1), xp.ravel(a.s), a.t.T.flatten()],
    lambda xp, a: [xp.reshape(a.m, -1, copy=True), a.m.astype(i8, copy=False), a.m.copy().ravel()],
    lambda xp, a: (
        [xp.roll(a.v, k) for k in (0, 2, -3, 7, 100)] + [xp.roll(a.s, 1), xp.roll(a.e, 1, 0)]
    ),
    lambda xp, a: [xp.roll(a.t, *k) for k in [(5,), (1, (0, 2)), ((1, 2), (1, 1)), ((1, 2), -1)]],
    lambda xp, a: [
        xp.roll(a.v, a.n[1]),
        xp.roll(a.t, (a.u[1], 1), (1, 2)),
        xp.roll(a.e, a.n[0], 0),
    ],
    lambda xp, a: [
        xp.roll(a.m, a.n[2:4], (0, 1)),
        xp.roll(xp.arange(300), a.n[0]),
        xp.roll(a.m, 1, ()),
    ],
    lambda xp, a: [xp.tile(a.m, k) for k in (2, (2, 1), (2, 1, 3), (0, 2), ())] + [xp.tile(a.s, 3)],
    lambda xp, a: [xp.repeat(a.m, *k) for k in [(2,), (3, 0), ([2], -1), (0, 1), ([1, 0, 3], 0)]],
    lambda xp, a: [
        xp.repeat(a.s, repeats=2),
        xp.repeat(a.u, [True, False, True]),
        a.u.repeat(np.uint8([2, 0, 1])),
        xp.repeat(a.e, [], axis=0),
    ],
    lambda xp, a: [xp.pad(a.m, k) for k in (0, 1, (1, 2), [[1], [2]], ((0, 1), (2, 0)), [(2, 1)])],
    lambda xp, a: [xp.pad(a.t, np.array([[1, 0], [0, 0], [0, 2]])), xp.pad(a.e, 1), xp.pad(a.b, 1)],
    lambda xp, a: [xp.pad(a.m, 1, constant_values=k) for k in (7, (8, 9), ((1, 2), (3, 4)), a.s)],
    lambda xp, a: [xp.pad(a.n, 1, constant_values=1.9), xp.pad(a.e, ((0, 0), (1, 1)), "wrap")],
    lambda xp, a: [xp.sliding_window_view(a.v, k) for k in (0, 1, 3, 7)],
    lambda xp, a: [
        xp.sliding_window_view(a.t, *k) for k in [((1, 2, 3),), (2, -2), ((2, 2), (2, 2))]
    ],
    lambda xp, a: [xp.sliding_window_view(a.e, 2, 1), xp.sliding_window_view(a.s, ())],
]

SEARCHING = [
    lambda xp, a: [xp.sort(a.t, k) for k in (0, 1, -1, None)] + [xp.sort(a.b), xp.sort(a.e, 0)],
    lambda xp, a: [a.t.argsort(k, stable=True) for k in (0, 1, -1, None)] + [xp.argsort(a.e)],
    lambda xp, a: [xp.sort(a.s, None), xp.sort([3, 1, 2], kind="stable"), xp.sort(a.m[:, :1])],
    lambda xp, a: [xp.searchsorted(xp.sort(a.v), x, "right") for x in (a.m, a.s, a.e, a.t, 1, 0.5)],
    lambda xp, a: [xp.searchsorted(a.n, x, sorter=xp.argsort(a.n)) for x in (7, 1000, a.u, [6.5])],
    lambda xp, a: [xp.searchsorted(a.v[:0], a.m), xp.searchsorted(f32([0.1]), 0.1, side="right")],
    lambda xp, a: [xp.searchsorted([3, 1], 2, sorter=[1, 0]), xp.sort(a.b[0]).searchsorted(a.b)],
    lambda xp, a: [xp.count_nonzero(a.t, k, keepdims=True) for k in (None, 1, (0, 2), ())],
    lambda xp, a: [xp.count_nonzero(x) for x in (a.s, a.e, a.b, [np.nan, -0.0])],
]

STATISTICS = [
    lambda xp, a: (
        [xp.prod(x) for x in (a.s, a.n[:4], a.u, a.b, a.e)] + [a.t.prod((0, 2), keepdims=True)]
    ),
    lambda xp, a: (
        [xp.prod(a.n[:4], dtype=k) for k in (i8, bool, f32)] + [xp.prod(a.e, 0), a.e.prod(1)]
    ),
    lambda xp, a: [f(x) for f in (xp.all, xp.any) for x in (a.s, a.v, a.b, a.e, [np.nan], [-0.0])],
    lambda xp, a: [
        a.t.all(1),
        a.t.any((0, -1), keepdims=True),
        a.e.all(0),
        a.e.any(1),
        a.m.all(()),
    ],
    lambda xp, a: [xp.cumsum(x) for x in (a.s, a.n, a.u, a.b, a.t, a.e)] + [a.e.cumsum(0)],
    lambda xp, a: [a.t.cumsum(1), a.t.cumprod(-1), a.m.cumprod(0), xp.cumprod(a.u), a.e.cumprod(1)],
    lambda xp, a: [f(a.n, dtype=k) for f in (xp.cumsum, xp.cumprod) for k in (i8, bool, f32)],
    lambda xp, a: [xp.cumulative_sum(x, axis=0, include_initial=True) for x in (a.m, a.e, a.b)],
    lambda xp, a: [xp.cumulative_prod(x, include_initial=True) for x in (a.s, a.u, a.v[:0])],
    lambda xp, a: (
        [xp.diff(a.t, *k) for k in [(), (2,), (0,), (1, 0), (9, 1)]] + [xp.diff(a.e, axis=0)]
    ),
    lambda xp, a: [xp.diff(a.b), xp.diff(a.u), xp.diff(a.u, prepend=0), xp.diff(a.m, append=a.s)],
    lambda xp, a: [xp.diff(a.m, 2, 0, a.b, a.m[:1]), xp.diff(a.v, 0, prepend=1)],
    lambda xp, a: [xp.var(a.m, 1), a.t.var(-1, keepdims=True), xp.std(a.b, 1), a.m.std(1, float)],
    lambda xp, a: (
        [xp.var(a.m, 1, ddof=k) for k in (1, 0.5, 4, 9)] + [xp.std(a.t, (0, 2), correction=1)]
    ),
    lambda xp, a: [
        xp.var(a.s),
        xp.var(a.e, 0),
        xp.std(a.e, 1),
        xp.var(a.m, ()),
        xp.var(a.s, ddof=1),
    ],
    lambda xp, a: [xp.var(a.m, 1, ddof=a.u[2]), xp.var(a.t, 2, f32), a.v.round(), a.v.take([1, 0])],
]

PRODUCTS = [
    lambda xp, a: [xp.tensordot(a.t, a.m), xp.tensordot(a.t, a.m.T, 1), xp.tensordot(a.u, a.m, 0)],
    lambda xp, a: [xp.tensordot(a.t, a.t, k) for k in [([2, 0], [-1, 0]), (1, 1), ((), ())]],
    lambda xp, a: [
        xp.tensordot(a.e.T, a.e, 1),
        xp.tensordot(a.b, a.b.T, axes=1),
        xp.tensordot(a.s, 2, 0),
    ],
    lambda xp, a: [xp.vecdot(a.t, a.m), xp.vecdot(a.t, a.m[:, :1], axis=-2), xp.vecdot(a.n, a.n)],
    lambda xp, a: [xp.vecdot(a.m, a.u, axis=0), xp.vecdot(a.e, a.e, axis=0), xp.vecdot(a.b, a.b)],
    lambda xp, a: [xp.outer(a.v, a.n), xp.outer(a.m, a.s), xp.outer(a.e, a.u), xp.outer(a.b, a.b)],
]

GROUPS = {
    "creation": CREATION,
    "manipulation": MANIPULATION,
    "searching": SEARCHING,
    "statistics": STATISTICS,
    "products": PRODUCTS,
}
on_the_host = pytest.mark.parametrize("target", ["cpu", "llvm"])


@on_the_host
@pytest.mark.parametrize("group", GROUPS)
def test_dtypes_shapes_and_values_are_numpys(target, group):
    cases = GROUPS[group]
    results = Subject(target)(lambda a: [f(gd, SimpleNamespace(**a)) for f in cases], DATA)
    for case, found in zip(cases, results, strict=True):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            expected = case(NUMPY, SimpleNamespace(**DATA))
        for at, (got, want) in enumerate(zip(found, expected, strict=True)):
            assert_same(got, want, f"line {case.__code__.co_firstlineno}, result {at}")


@on_the_host
@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_borders_of_any_width(target, mode):
    widths = itertools.product([0, 1, 3, 4, 5, 17], [0, 2, 9])
    cases = [(np.arange(n), width) for width in widths for n in (1, 2, 4)]
    cases += [(DATA["m"], ((1, 7), (2, 3))), (DATA["t"], 1), (DATA["t"][None], (2, 0))]
    results = Subject(target)(lambda cases: [gd.pad(x, k, mode) for x, k in cases], cases)
    for (x, width), got in zip(cases, results, strict=True):
        assert_same(got, np.pad(x, width, mode), (x.shape, width))


def test_pad_takes_widths_by_axis_and_a_lone_value():
    t = DATA["t"]
    padded, lone = Subject("cpu")(
        lambda t: (gd.pad(t, {-1: (1, 2), 0: 1}), gd.pad(t[0, 0, 0], 3)), t
    )
    assert_same(padded, np.pad(t, ((1, 1), (0, 0), (1, 2))))
    assert_same(lone, t[0, 0, 0])


def test_empty_is_zeros():
    made = Subject("cpu")(lambda n: (gd.empty((2, 1)), gd.empty_like(n)), DATA["n"])
    assert_same(made[0], np.zeros((2, 1)))
    assert_same(made[1], np.zeros(5, i8))


def test_a_copy_is_a_snapshot_and_a_loan_is_not():
    data = np.arange(3.0)
    made = [f(data, copy=c) for f in (gd.asarray, gd.from_dlpack) for c in (None, True, False)]
    data[0] = 9
    assert [x[0] for x in gd.run(gd.download(made), "cpu").unwrap()] == [0, 0, 9] * 2


def test_creation_holds_no_data():
    def make():
        n = 2**20
        line = gd.arange(n, dtype=f32) + gd.linspace(0, 1, n, dtype=f32)
        return gd.tril(gd.ones((n, n), f32) + gd.eye(n, dtype=f32) + line).sum(1)

    assert gd.explain(make, on="llvm").unwrap().peak_bytes <= 4 * 4 * 2**20
