"""Pinned memory, modules and the threads' stacks: what a CUDA context holds besides buffers."""

import re

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import CUDA
from gpudsl.interpreters.cuda import staging
from gpudsl.interpreters.gpu.driver import Region, Template
from gpudsl.testing.conformance.subject import value
from tests import nvidia
from tests.cuda_rig import SOURCE, X, add, alive, fresh, get, hold, over, put, spy


def test_uploads_share_a_ring_and_wait_only_to_reuse_it(monkeypatch):
    monkeypatch.setattr(staging, "CHUNK_BYTES", 1024)
    driver, draw = fresh(), np.random.default_rng(0).integers
    hold(monkeypatch, driver)
    pinned = spy(monkeypatch, driver, "cuMemHostAlloc")
    arrays = [draw(0, 256, size, np.uint8) for size in (1, 700, 1024, 300, 10_000, 5, 4096)]
    spans = [put(driver, x) for x in arrays[:4]]
    assert len(driver._context.streams.default.cupy_stream._pending) >= 4
    spans += [put(driver, x) for x in arrays[4:]]
    for span, array in zip(spans, arrays, strict=True):
        np.testing.assert_array_equal(get(driver, span.memory, np.uint8), array)
    assert len(pinned) == 1


@pytest.mark.parametrize("runs", [1, 3])
def test_a_module_unloads_once_it_is_dropped_and_its_work_is_done(monkeypatch, runs):
    driver = fresh()
    (kernel,), spans = driver.build(SOURCE, ["add"], debug=False), [put(driver, X), put(driver, X)]
    regions = [Region(place, 0, X.nbytes, True) for place in (0, 1)]
    prepared = driver.prepare(([Template(add(kernel, None, None), regions)] * 5).copy, 2)
    del kernel
    hold(monkeypatch, driver)
    for _ in range(runs):
        prepared([x.memory for x in spans], [0, 0], [])
    as_graph = runs > 1  # Its helpers are a module too.
    assert alive(driver, "Module") == 1 + as_graph
    del prepared
    kept = driver.build(SOURCE, ["add"], debug=False)
    assert alive(driver, "Module") == len(kept) + 1 + as_graph
    np.testing.assert_array_equal(get(driver, spans[1].memory), X * X + 1)
    assert (alive(driver, "Module"), alive(driver, "Instance")) == (len(kept) + as_graph, 0)


def test_code_that_is_not_cached_does_not_pile_up():
    f = gd.jit(gd.negative, on=over(driver := fresh(), cache=False))
    for _ in range(3):
        np.testing.assert_array_equal(value(f(X)), -X)
    assert alive(driver, "Module") <= 1


@gd.kernel
def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def recurse(n):
    return gd.map(fibonacci, n)


N = np.arange(8)


def test_the_peak_has_the_stack_that_the_assembler_reports():
    plan = value(gd.explain(recurse, N, on="cuda", arch="sm_90"))
    _, log = nvidia.cubin(plan.kernels[0].source, "sm_90")
    frame = max(map(int, re.findall(r"(\d+) bytes stack frame", log)))
    assert frame > 2048
    assert plan.peak_bytes == pytest.approx((frame - 1024) * 2048 * 132, rel=0.01)
    assert value(gd.explain(gd.negative, N, on="cuda", arch="sm_90")).peak_bytes == 2 * N.nbytes


def test_the_limit_counts_the_stack_and_idle_memory_includes_it(monkeypatch):
    driver = fresh()
    api, peak = (
        driver._context.api,
        value(gd.explain(recurse, N, on=CUDA(simulate=True))).peak_bytes,
    )
    assert isinstance(
        gd.jit(recurse, on=over(driver, memory_limit=peak - 1))(N).failure(), gd.OutOfMemory
    )
    f = gd.jit(recurse, on=over(driver, memory_limit=peak))
    assert value(f(N)).tolist() == [0, 1, 1, 2, 3, 5, 8, 13]

    def shrink():
        return driver._context.alone(gd.Other, "", lambda _: driver._modules.shrink_stack())

    assert api._stack_bytes > 2048
    assert [shrink(), shrink(), api._stack_bytes] == [True, False, 1024]
    api._stack_bytes = 1 << 20  # As another library may choose.
    assert not shrink()
