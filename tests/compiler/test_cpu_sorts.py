"""Sorts and selections on `llvm`, bit for bit against NumPy, at each vector width."""

import math

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base.cache import Cache
from gpudsl.base.dtypes import is_float
from gpudsl.compiler.lower import sorts
from gpudsl.compiler.pipeline import lower
from gpudsl.compiler.schedule.cpu import sorts as emitter
from gpudsl.compiler.schedule.cpu.schedule import cpu_schedule
from gpudsl.interpreters import LLVM, llvm
from gpudsl.interpreters.llvm.buffers import POOL
from gpudsl.interpreters.llvm.machine import ARCHITECTURES, host
from gpudsl.runtime.borrowing import read_array
from gpudsl.testing.conformance.definitions import special_values
from gpudsl.testing.conformance.subject import value
from gpudsl.tracing.trace import trace
from tests.compiler.test_random_programs import fenced
from tests.machines import VARIANTS, As

TARGETS = {"llvm": LLVM(threads=3), **VARIANTS}
if host().has("avx512f"):
    TARGETS["llvm-avx2"] = As(lambda x: ARCHITECTURES["x86-64-v3"]._replace(triple=x.triple))
DTYPES = [
    gd.bool,
    gd.int8,
    gd.uint16,
    gd.int32,
    gd.uint32,
    gd.int64,
    gd.uint64,
    gd.float16,
    gd.bfloat16,
]
everywhere = pytest.mark.parametrize("on", TARGETS.values(), ids=TARGETS)


@pytest.fixture(autouse=True)
def _fenced_results(monkeypatch):
    monkeypatch.setattr(POOL, "empty", lambda *what: fenced(*what, True))
    monkeypatch.setattr(llvm.LLVMDevice.caches, "plans", Cache(0))


@pytest.fixture
def _small_caches(monkeypatch):
    monkeypatch.setattr(sorts, "_PIECE_BYTES", 1600)
    monkeypatch.setattr(sorts, "_PASS_LEVELS", 2)
    monkeypatch.setattr(sorts, "_CHUNK_LENGTHS", (100, 2000))
    monkeypatch.setattr(emitter, "_LONGEST_NETWORK", 32)


def rows_of(length, dtype, rows=7):
    """Rows of any bits, special values, few values, sorted both ways, constant, and ordinary."""
    random, dtype = np.random.default_rng(length), np.dtype(dtype)
    bits = random.integers(0, 2 if dtype == gd.bool else 256, length * dtype.itemsize, np.uint8)
    special = np.array([False, True]) if dtype == gd.bool else special_values(dtype)
    special = np.concat([special, -special]) if is_float(dtype) else special
    plain = (random.standard_normal(length) * 1000).astype(np.int64).astype(dtype)
    kinds = [
        np.where(random.random(length) < 0.3, random.choice(special, length), bits.view(dtype)),
        random.choice(special, length),
        random.choice(random.choice(special, 3), length),
        plain[order(plain)],
        plain[order(plain, descending=True)],
        np.full(length, special[length % len(special)]),
        plain,
    ]
    x = fenced((rows, length), dtype, length % 2)
    x[:] = [np.roll(kinds[n % 7], n // 7) for n in range(rows)]
    return x


def order(x, descending=False, nan_first=False):
    if not is_float(x.dtype):
        return np.argsort(~x if descending else x, stable=True)
    with np.errstate(invalid="ignore"):
        x = x.astype(np.float64)
    is_nan = np.isnan(x)
    return np.lexsort([np.where(is_nan, 0, -x if descending else x), is_nan != nan_first])


def assert_picks(got, x, positions):
    assert got.tobytes() == np.take_along_axis(x, positions, -1).tobytes(), x.shape


def check_sorts(on, xs, descending=False):
    results = value(gd.jit(lambda xs: [gd.sort(x, descending=descending) for x in xs], on)(xs))
    for x, got in zip(xs, results, strict=True):
        assert_picks(got, x, order(x, descending))


def check_top_k(on, cases):
    xs, counts = zip(*cases, strict=True)
    results = value(gd.jit(lambda xs: list(map(gd.top_k, xs, counts)), on)(xs))
    for (x, k), (values, positions) in zip(cases, results, strict=True):
        expected = order(x, descending=True, nan_first=True)[:, :k]
        np.testing.assert_array_equal(positions, expected)
        assert_picks(values, x, expected)


@everywhere
@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_rows_of_each_length(on, dtype):
    lengths = [2, 7, 9, 17, 100, 256, 257, 1000, 4097]
    check_sorts(on, [rows_of(n, dtype, 37) for n in lengths])


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_rows_around_the_size_of_the_cache(dtype):
    longest = sorts._PIECE_BYTES // np.dtype(dtype).itemsize
    check_sorts("llvm", [rows_of(n, dtype) for n in (longest, longest + 1)], descending=True)


@everywhere
@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
@pytest.mark.usefixtures("_small_caches")
def test_many_passes(on, dtype):
    check_sorts(on, [rows_of(n, dtype) for n in (400, 401, 1601, 12_801)])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("_small_caches")
def test_each_dtype(dtype):
    on, x = [*TARGETS.values()][DTYPES.index(dtype) % len(TARGETS)], rows_of(2503, dtype)
    check_sorts(on, [x])
    check_sorts(on, [x], descending=True)
    check_top_k(on, [(x, 19)])


@everywhere
@pytest.mark.parametrize("dtype", [gd.uint8, gd.float32, gd.int64])
@pytest.mark.usefixtures("_small_caches")
def test_argsort_is_stable(on, dtype):
    x = rows_of(2001, dtype)
    np.testing.assert_array_equal(value(gd.jit(gd.argsort, on)(x)), order(x))


@everywhere
@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
@pytest.mark.usefixtures("_small_caches")
def test_top_k(on, dtype):
    sizes = [
        (64, 2),
        (65, 3),
        (999, 16),
        (1000, 17),
        (1999, 40),
        (5001, 5),
        (50_000, 300),
        (99, 70),
    ]
    check_top_k(on, [(rows_of(n, dtype), k) for n, k in sizes])


@pytest.mark.parametrize("dtype", [gd.float16, gd.float32, gd.float64])
def test_zeros_of_both_signs_are_selected(dtype):
    x = np.full((2, 500), -1, dtype)
    x[0, 100::50], x[0, -3:] = -0.0, 0.0
    x[1] = -x[0]
    check_top_k("llvm", [(x, 3)])
    assert_picks(value(gd.jit(lambda x: gd.sort(x)[:, :3], "llvm")(x)), x, order(x)[:, :3])


def emitters(f, *shape, dtype=gd.float32):
    return [x.emitter for x in value(gd.explain(f, gd.Spec(shape, dtype), on="llvm")).kernels]


def test_the_start_of_a_sort_is_selected():
    def starts(x):
        down = gd.sort(x.T, 0, descending=True)[9::-3].T
        return gd.sort(x)[:, :5], down, gd.argsort(x)[1:, 2]

    x = rows_of(1001, gd.float32)
    assert [name for name in emitters(starts, *x.shape) if name.startswith("s")] == ["select"] * 3
    up, down, third = value(gd.jit(starts, "llvm")(x))
    assert_picks(up, x, order(x)[:, :5])
    assert_picks(down, x, order(x, descending=True)[:, 9::-3])
    np.testing.assert_array_equal(third, order(x)[1:, 2])


def test_launches_and_workspace():
    def cost(f, *shape, dtype=gd.float32):
        plan = value(gd.explain(f, gd.Spec(shape, dtype), on="llvm"))
        copies = plan.peak_bytes / (math.prod(shape) * np.dtype(dtype).itemsize)
        return len(plan.kernels), len({x.source for x in plan.kernels}), round(copies, 2)

    assert cost(gd.sort, 5000, 300) == cost(gd.sort, 9, 65_536) == (1, 1, 2)
    assert cost(gd.sort, 1 << 20) == (2, 1, 3)
    assert cost(gd.sort, 1 << 23, dtype=gd.float64) == (3, 1, 4)
    assert cost(lambda x: gd.top_k(x, 9), 50, 100_000) == (2, 2, 1)
    assert emitters(lambda x: gd.top_k(x, 9), 10**7).count("select") == 2
    assert "select" not in emitters(lambda x: gd.top_k(x, 5000), 10**5)


@pytest.mark.parametrize("f", [gd.sort, gd.argsort, lambda x: gd.top_k(x, 9)])
def test_tasks_are_short_enough_to_cancel_between(f):
    schedule = cpu_schedule(host().processor(1), fast_math=False, debug=False)
    graph = trace(f, (gd.Spec(1 << 30, gd.float32),), read_array)[0].frozen.graph
    calls = [x.op for x in lower(graph, schedule)[0].steps if type(x.op) in schedule.custom]
    assert max(op.length // schedule.custom[type(op)](op).tasks for op in calls) <= 1 << 20
