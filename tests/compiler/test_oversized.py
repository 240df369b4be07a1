"""Values far larger than their data, such as distances and scores, are never stored."""

import math

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base.cache import Cache
from gpudsl.compiler import pipeline
from gpudsl.compiler.fusion import fuse
from gpudsl.compiler.lower import facts
from gpudsl.compiler.schedule import attention, attention_pattern
from gpudsl.interpreters.gpu.device import GPUDevice
from gpudsl.interpreters.llvm.device import LLVMDevice
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import Subject, value
from tests.compiler.test_thresholds import ARCHITECTURES, distances

RANDOM = np.random.default_rng(0)
RUNNERS = ["llvm", "cuda-sim"]
REDUCTIONS = {
    "argmin down columns": lambda d: [d.argmin(axis=0)],
    "argmin of all": lambda d: [d.argmin()],
    "each axis": lambda d: [d.min(axis=0), d.argmax(axis=1), d.max()],
    "counts": lambda d: [(d < 9).any(axis=0), (d < 9).sum(axis=1)],
    "flattened": lambda d: [(d + 1).reshape(-1).sum(), d.T.reshape(-1).argmax()],
}


def temporary_bytes(on, f, *shapes):
    """What a plan needs besides its inputs. It includes the outputs."""
    specs = (gd.Spec(shape, gd.float32) for shape in shapes)
    plan = value(gd.explain(f, *specs, on=on, arch=ARCHITECTURES.get(on)))
    return plan.peak_bytes - 4 * sum(map(math.prod, shapes))


@pytest.fixture
def _small_is_large(monkeypatch):
    """Small programs take the paths that huge ones do."""
    for device in GPUDevice, LLVMDevice:
        monkeypatch.setattr(device.caches, "plans", Cache(0))
    monkeypatch.setattr(facts, "LARGE_BYTES", 0)
    monkeypatch.setattr(fuse, "_BYTES_PER_STORE_COST", 1)
    monkeypatch.setattr(pipeline, "_HUGE_BYTES", 1000)
    monkeypatch.setattr(attention_pattern, "LARGE_BYTES", 0)
    monkeypatch.setattr(attention, "LONGEST_PRODUCT", 128)
    monkeypatch.setattr(attention, "RUN", 2)


@pytest.mark.parametrize("on", ARCHITECTURES)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_of_the_distances_between_50000_points_take_a_few_mib(name, on):
    def f(x, y):
        return REDUCTIONS[name](distances(x, y))

    assert temporary_bytes(on, f, (50_000, 3), (50_000, 3)) < 4 << 20


@pytest.mark.parametrize("on", ["llvm", "cuda"])
def test_a_huge_product_that_is_only_reduced_is_not_stored(on):
    def nearest(x, y):
        return ((x * x).sum(1)[:, None] - 2 * x @ y.T + (y * y).sum(1)).argmin(axis=0)

    def smoothed(x, values):
        return gd.exp(-distances(x, x)) @ values

    assert temporary_bytes(on, nearest, (50_000, 64), (50_000, 64)) < 16 << 20
    assert temporary_bytes(on, smoothed, (50_000, 3), (50_000, 8)) < 16 << 20


def test_a_huge_product_that_must_be_stored_keeps_its_specialist():
    x = gd.Spec((20_000, 8), gd.float32)
    plan = value(gd.explain(lambda x: gd.sort(x @ x.T)[:, 0], x, on="llvm"))
    assert plan.kernels[0].emitter == "matmul"


@pytest.mark.usefixtures("_small_is_large")
@pytest.mark.parametrize("on", RUNNERS)
def test_reductions_agree_with_the_oracle_on_ties_and_nans(on):
    def f(x, y, z):
        d, cube = distances(x, y), x[:, None, :1] * z[:, None] + y[:9, 0]
        results = [result for reduce in REDUCTIONS.values() for result in reduce(d)]
        return [*results, cube.argmin(), cube.argmax(axis=(0, 2)), cube.argmin(axis=(1, 2))]

    x, y, z = (RANDOM.integers(-3, 4, n).astype(np.float32) for n in [(70, 3), (300, 3), 11])
    with_nans = y.copy()
    with_nans[[5, 200], 0] = np.nan
    for args in (x, y, z), (x, with_nans, z):
        for got, exact in zip(Subject(on)(f, *args), Subject("cpu")(f, *args), strict=True):
            assert_same(got, exact)


@pytest.mark.usefixtures("_small_is_large")
@pytest.mark.parametrize("on", RUNNERS)
@pytest.mark.parametrize("depth", [3, 18])
def test_each_copy_of_a_recomputed_sum_has_the_same_bits(on, depth):
    def winners(x, y):
        d = distances(x, y)
        return [(d == d.min(axis=k, keepdims=True)).sum(axis=k) for k in (0, 1)]

    x, y = RANDOM.standard_normal((2, 5 * depth + 20, depth), np.float32)
    assert temporary_bytes(on, winners, x.shape, y.shape) < 4 * len(x) * len(y)
    assert all((count == 1).all() for count in Subject(on)(winners, x, y))


def assert_attends(on, f, q, k, v):
    plan = value(gd.explain(f, q, k, v, on=on))
    assert "attention" in [kernel.emitter for kernel in plan.kernels]
    exact = value(gd.jit(f, on="cpu")(*(x.astype(np.float64) for x in (q, k, v))))
    np.testing.assert_allclose(value(gd.jit(f, on=on)(q, k, v)), exact, rtol=3e-6, atol=3e-6)


def heads(rows, keys, depth, width):
    shapes = (rows, depth), (keys, depth), (keys, width)
    return [RANDOM.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.usefixtures("_small_is_large")
@pytest.mark.parametrize("on", RUNNERS)
def test_attention_merges_nested_runs_of_keys(on):
    def masked(q, k, v):  # The first query sees no key, and the next ones none in the first runs.
        return gd.nn.attention(q, k, v, gd.arange(700) >= 700 - 21 * gd.arange(37)[:, None])

    assert_attends(on, masked, *heads(37, 700, 9, 11))


@pytest.mark.usefixtures("_small_is_large")
@pytest.mark.parametrize("on", RUNNERS)
@pytest.mark.parametrize("shape", [(40, 70, 2, 9), (40, 70, 9, 1), (19, 101, 601, 531)])
def test_attention_with_narrow_and_wide_heads(on, shape, monkeypatch):
    monkeypatch.setattr(attention_pattern.Heads, "admit", lambda *_: True)
    assert_attends(on, gd.nn.attention, *heads(*shape))


def test_the_error_of_attention_does_not_grow_with_the_keys():
    q, (k, v) = np.zeros((16, 5), np.float32), np.full((2, 3_000_000, 5), 0.1, np.float32)

    def error(keys):
        return abs(value(gd.jit(gd.nn.attention, on="llvm")(q, k[:keys], v[:keys])) - 0.1).max()

    assert temporary_bytes("llvm", gd.nn.attention, q.shape, k.shape, v.shape) == q.nbytes
    assert error(len(k)) < 2 * error(65_536) + 1e-7
