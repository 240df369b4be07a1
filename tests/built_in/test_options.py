"""The options that every compiling interpreter has."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters.gpu.interpreter import GPUInterpreter
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_reductions import whole_numbers

POLICIES = ["prefer_specialist", "general", "cross_check"]


def dense(x, w, bias):
    return (x @ w + bias).clip(0, None)


@pytest.mark.parametrize("dtype", [gd.float32, gd.float16, gd.bfloat16, gd.int32])
def test_every_policy_gives_the_same_answer(compiling, dtype):
    xs = [whole_numbers(shape, dtype, k) for k, shape in enumerate([(70, 45), (45, 67), (67,)])]
    want = value(gd.jit(dense, on="cpu")(*xs))
    for policy in POLICIES:
        assert_same(value(gd.jit(dense, on=compiling(policy=policy))(*xs)), want, policy)


def test_the_policy_chooses_the_emitters(compiling):
    specs = [gd.Spec(shape, gd.float32) for shape in [(256, 256), (256, 256), (256,)]]
    special, general, both = (
        {each.emitter for each in value(gd.explain(dense, *specs, on=compiling(policy=p))).kernels}
        for p in POLICIES
    )
    assert general == {"general"}
    assert special - general
    assert both == special | general


def test_cross_check_accepts_another_order_of_a_sum(compiling):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, np.float32) for shape in [(40, 700), (700, 50)])
    a[0, 0], a[1, 1], b[2, 2] = np.nan, np.inf, 3e38
    checked, plain = (
        value(gd.jit(gd.matmul, on=compiling(policy=each))(a, b))
        for each in ("cross_check", "prefer_specialist")
    )
    assert_same(checked, plain)


def test_cache(compiling, compiles, monkeypatch):
    if isinstance(target := compiling(), GPUInterpreter):
        driver = target.driver(0)
        build = driver.build
        monkeypatch.setattr(driver, "build", lambda *a, **k: compiles.append(a) or build(*a, **k))
    x = np.arange(8, dtype=np.float32)
    gd.jit(gd.negative, on=compiling())(x).unwrap()
    for cache, total in [(True, 0), (False, 2)]:
        compiles.clear()
        f = gd.jit(gd.negative, on=compiling(cache=cache))
        for _ in range(2):
            assert_same(value(f(x)), -x)
        assert len(compiles) == total


def test_peak_bytes_is_the_memory_limit_that_a_call_needs(compiling):
    f, xs = lambda q, k, v: (q @ k.mT) @ v, [whole_numbers((2, 100, 16), gd.float32)] * 3
    peak = value(gd.explain(f, *xs, on=compiling())).peak_bytes
    assert peak > 4 * xs[0].nbytes
    assert value(gd.jit(f, on=compiling(memory_limit=peak))(*xs)).shape == (2, 100, 16)
    session = value(gd.run(gd.open_session(compiling(memory_limit=peak - 1))))
    assert isinstance(gd.jit(f, on=session)(*xs).failure(), gd.OutOfMemory)
    assert session.live_bytes == 0
    assert_same(value(gd.jit(gd.negative, on=session)(xs[0])), -xs[0])


@pytest.mark.parametrize(
    "options", [{"memory_limit": -1}, {"memory_limit": "1G"}, {"policy": "fast"}, {"float64": "no"}]
)
def test_bad_options(compiling, options):
    with pytest.raises(gd.InvalidArgument, match=next(iter(options))):
        compiling(**options)
