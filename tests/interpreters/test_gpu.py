"""What the GPU interpreters share, from a program down to a simulator or a real compiler."""

import itertools
import re
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.schedule.gpu import context, library, matmul
from gpudsl.interpreters import CUDA, Metal, OpenCL
from gpudsl.interpreters.gpu import device
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_reductions import whole_numbers
from tests import nvidia
from tests.gpus import WithoutBlas, altered
from tests.large_products import TILES, check_largest_tiles, check_library

SIMULATORS = {"cuda-sim": partial(CUDA, simulate=True), "metal-sim": partial(Metal, simulate=True)}
KINDS = SIMULATORS | {"opencl": OpenCL}


@pytest.fixture(params=KINDS)
def gpu(request):
    """Makes each interpreter from options."""
    return lambda **options: altered(KINDS[request.param](**options))


@pytest.fixture(params=SIMULATORS)
def simulator(request):
    return lambda **options: altered(SIMULATORS[request.param](**options))


def centred(x):
    e = x - x.max(axis=1, keepdims=True)
    return e - e.sum(axis=1, keepdims=True)


def test_block_size_option(gpu):
    x = whole_numbers((3, 1500), gd.float32)
    for size in (32, 128):
        target = gpu(block_size=size)
        (kernel,) = value(gd.explain(centred, x, on=target)).kernels
        assert re.search(rf"(bounds__|threadgroup|size)\({size}\b", kernel.source)
        assert_same(value(gd.jit(centred, on=target)(x)), value(gd.jit(centred, on="cpu")(x)))


@pytest.mark.parametrize("size", [0, 48, 2048, -32, 64.0, "64"])
def test_bad_block_sizes(size):
    with pytest.raises(gd.InvalidArgument, match="block_size"):
        CUDA(block_size=size)


def test_a_block_size_past_the_device_is_refused():
    error = gd.explain(
        gd.exp, np.float32([1]), on=OpenCL(block_size=1024), arch="generic"
    ).failure()
    assert isinstance(error, gd.InvalidArgument)


def test_fast_math_option(gpu):
    a, b = np.float32([1 + 2**-12]), np.float32([1 + 2**-11])

    def forms(a, b):
        return a * a - b, b - a * a, a * a + -b, -b + a * a

    assert not np.any(value(gd.jit(forms, on=gpu())(a, b)))
    got = value(gd.jit(forms, on=gpu(fast_math=True))(a, b))
    assert_same(np.ravel(got), np.float32([1, -1, 1, 1]) * np.float32(2**-24))


def test_a_graph_is_one_build_and_one_submission_and_new_floats_need_no_build(gpu, monkeypatch):
    target, calls = gpu(), []
    driver = target.driver(0)
    for name in ("build", "submit", "read"):
        real = getattr(driver, name)
        spy = partial(lambda name, real, *a, **k: calls.append(name) or real(*a, **k), name, real)
        monkeypatch.setattr(driver, name, spy)
    monkeypatch.setattr(driver, "prepare", lambda *_: None)  # Or CUDA needs no `submit`.

    def program(rate):
        def work(x):
            return gd.compute(((x * rate).sum(0), (x.T % 11 + rate).max(0), x[1:] // 13))

        return gd.upload(np.ones((21, 23), np.float32)).flat_map(work)

    for rate in (0.5, 2.0):
        sums, *_ = value(gd.run(program(rate), target))
    assert calls == ["build", "submit", "submit"]
    assert_same(value(gd.run(gd.download(sums), target)), np.full(23, 42, np.float32))


@pytest.mark.parametrize(
    ("kind", "dtype", "terms", "tile"),
    [
        *((f"{name}-sim", *case) for name, *case in TILES),
        ("opencl", gd.float32, 37, "matmul: tiles of 128 x 64"),
    ],
)
def test_the_largest_tiles(kind, dtype, terms, tile):
    check_largest_tiles(KINDS[kind](), dtype, terms, tile)


def test_tensor_cores_add_a_long_product_in_runs():
    target = altered(CUDA(simulate=True), units=1)
    a, b = whole_numbers((20, 4200), gd.float16, 1), whole_numbers((4200, 9), gd.float16, 2)
    f = lambda a, b: a.astype(gd.float32) @ b.astype(gd.float32)  # noqa: E731
    assert [each.emitter for each in value(gd.explain(f, a, b, on=target)).kernels] == ["mma"]
    assert_same(value(gd.jit(f, on=target)(a, b)), f(a, b))


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_large_products_reach_the_library_in_any_layout(dtype):
    check_library(altered(CUDA(simulate=True)), dtype)


@pytest.mark.parametrize("dtype", [gd.float32, gd.float16, gd.int32])
def test_cross_check_catches_a_wrong_specialist(gpu, dtype, monkeypatch):
    a, b = whole_numbers((20, 40), dtype, 1), whole_numbers((40, 20), dtype, 2)
    right = matmul.TiledProduct.sum_run
    monkeypatch.setattr(matmul.TiledProduct, "sum_run", lambda x, i, j: right(x, i, j - 1))
    error = gd.jit(lambda a, b: a @ b, on=gpu(policy="cross_check", cache=False))(a, b).failure()
    assert isinstance(error, gd.KernelFailed)
    assert "cross_check" in error.message
    assert error.where.startswith(__file__)


def test_cross_check_catches_a_wrong_library_call(monkeypatch):
    monkeypatch.setattr(library, "_LEAST_WORK", 0)
    a = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    f = gd.jit(gd.matmul, on=altered(CUDA(simulate=True, policy="cross_check", cache=False)))
    np.testing.assert_allclose(value(f(a, a)), a @ a, atol=1e-4)
    right = library._matrices
    monkeypatch.setattr(library, "_matrices", lambda *x: right(*x)._replace(transposed=True))
    assert "cross_check" in f(a, a).failure().message


def without_barrier(nth):
    def plant(monkeypatch):
        count, barrier = itertools.count(), context.BlockContext.barrier
        monkeypatch.setattr(
            context.BlockContext, "barrier", lambda x: next(count) == nth or barrier(x)
        )

    return plant


def rewritten(pattern, replacement):
    def plant(monkeypatch):
        def source(kernels, dialect):
            text, changes = re.subn(pattern, replacement, right(kernels, dialect), count=1)
            assert changes
            return text

        right = device.translation_unit
        monkeypatch.setattr(device, "translation_unit", source)

    return plant


BARRIER = r"(__syncthreads\(\)|threadgroup_barrier\(.*\));"
PLANTED = {
    "out of bounds": (rewritten(r"(for \(u32 (r\d+) = r0; \2) <", r"\1 <="), "bounds"),
    "a missing barrier": (without_barrier(1), "race|uninitialised"),
    "a barrier missing before reuse": (without_barrier(2), "race"),
    "a divergent barrier": (rewritten(BARRIER, r"if (r0 < 64) \1;"), "divergent"),
    "a store that is left out": (rewritten(r"s0\[r0\] =", r"if (r0) \g<0>"), "uninitialised"),
    "two blocks with one task": (rewritten(r"= (blockIdx.x|block_id);", r"\g<0> r3 &= 2;"), "race"),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_bug_planted_in_a_generated_kernel_is_caught(simulator, bug, monkeypatch):
    plant, report = PLANTED[bug]
    x, target = whole_numbers((3, 251), gd.float32), simulator(cache=False, debug=True)
    with monkeypatch.context() as patches:
        plant(patches)
        error = gd.jit(centred, on=target)(x).failure()
    assert isinstance(error, gd.KernelFailed)
    assert re.search(report, error.message)
    assert "general kernel [3, 251]" in error.message
    assert_same(value(gd.jit(centred, on=target)(x)), value(gd.jit(centred, on="cpu")(x)))


def test_an_overrun_of_a_temporary_is_caught(simulator, monkeypatch):
    """The partial sums are followed in the workspace by the padding that aligns them."""
    rewritten(r"\n +(b\d+)\[(r\d+)\] = (\w+);", r"\g<0> \1[\2 + 24] = \3;")(monkeypatch)
    f = gd.jit(lambda x: x.sum(1), on=simulator(cache=False))
    assert "out-of-bounds" in f(np.ones((3, 1 << 16), np.float32)).failure().message


def sm_90_kernels(f, shapes, dtype):
    """Those that are generated with cuBLAS and without it. There is at least one."""
    specs, sources = [gd.Spec(each, dtype) for each in shapes], set()

    for target in (CUDA(), WithoutBlas()):
        plan = value(gd.explain(f, *specs, on=target, arch="sm_90"))
        sources |= {each.source for each in plan.kernels if each.emitter != "blas"}
    assert sources
    return sorted(sources)


@pytest.mark.parametrize("dtype", [gd.float16, gd.bfloat16, gd.int32])
def test_half_products_run_on_tensor_cores(dtype):
    (source,) = sm_90_kernels(gd.matmul, [(8192, 8192)] * 2, dtype)
    for arch in ("sm_80", "sm_90"):
        cubin, log = nvidia.cubin(source, arch)
        assert nvidia.spills(log) == 0
        instructions = nvidia.sass(cubin)
        assert ("HMMA.16816.F32" in instructions) == (dtype is not gd.int32)
        assert re.search(r"LDG(STS)?\.E(\.BYPASS)?\.128", instructions)
