"""Rows that a GPU's kernel passes over several times: held in registers, or reduced online."""

from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from benchmarks import workloads
from gpudsl import nn
from gpudsl.compiler.loops import ir
from gpudsl.compiler.schedule.gpu.context import BlockContext
from gpudsl.interpreters import CUDA, Metal, OpenCL
from tests.gpus import altered
from tests.loads import layouts, memory_instructions, plan_for_sm_90

textbook = partial(workloads.softmax, gd)
SOFTMAXES = {
    "softmax": nn.softmax,
    "textbook": textbook,
    "log_softmax": nn.log_softmax,
    "logsumexp": partial(nn.logsumexp, axis=-1),
}
# With blocks of 32, a row is held from 128 elements up to 1,024.
SMALL_BLOCKS = {
    "cuda-sim": CUDA(simulate=True, block_size=32),
    "metal-sim": Metal(simulate=True, block_size=32),
    "opencl": OpenCL(block_size=32),
}


def reads_of_the_row(f, shape, dtype=gd.float32):
    """From the bytes of the plan, to the nearest tenth."""
    plan, size = plan_for_sm_90(f, shape, dtype=dtype), np.prod(shape) * np.dtype(dtype).itemsize
    return round(1 + (plan.nbytes - plan.least_bytes) / size, 1)


@pytest.mark.parametrize("name", SOFTMAXES)
@pytest.mark.parametrize("rows", [1, 64, 4096])
def test_a_row_is_read_once_if_it_fits_and_else_twice(name, rows):
    f, most = SOFTMAXES[name], 1 if name == "logsumexp" else 2
    for length, reads in [(32768, 1), (50257, most), (131071, most), (1 << 20, most)]:
        assert reads_of_the_row(f, (rows, length)) == reads
        if name != "textbook" or reads == 1:
            assert reads_of_the_row(f, (rows, length), gd.bfloat16) == reads


@pytest.mark.parametrize("f", [nn.layer_norm, partial(gd.var, axis=1)])
@pytest.mark.parametrize("shape", [(4096, 8192), (64, 32768)])
def test_moments_take_one_read_and_one_launch(f, shape):
    assert reads_of_the_row(f, shape) == 1
    assert ["in registers" in layout for layout in layouts(plan_for_sm_90(f, shape))] == [True]


@pytest.mark.parametrize(("given", "blocks"), [(None, [64, 256, 1024]), (256, [256] * 3)])
def test_only_the_default_block_is_sized_to_its_row(given, blocks):
    for length, threads in zip((1024, 8192, 32768), blocks, strict=True):
        rows, on = gd.Spec((4096, length), gd.float32), CUDA(block_size=given)
        for kernel in gd.explain(nn.softmax, rows, on=on, arch="sm_90").unwrap().kernels:
            assert f"__launch_bounds__({threads}" in kernel.source


def test_a_strided_row_is_held_too():
    (kernel,) = plan_for_sm_90(lambda x: nn.softmax(x[:, ::2]), (4096, 32768)).kernels
    assert kernel.nbytes == kernel.least_bytes


@pytest.mark.parametrize("shape", [(65536, 1), (10**6, 3), (100_003, 16)])
def test_an_oversized_operand_takes_no_workspace(shape):
    def potentials(x, y):
        return nn.logsumexp(-((x[:, None] - y) ** 2).sum(-1), axis=1)

    plan = plan_for_sm_90(potentials, shape, shape)
    assert (len(plan.kernels), plan.peak_bytes) == (1, plan.least_bytes)


@pytest.mark.parametrize("shape", [(32768, 64), (100_000, 4096)])
def test_rows_that_lie_across_memory_are_reduced_by_columns(shape):
    for f in (lambda x: nn.softmax(x.T), lambda x: nn.softmax(x, axis=0)):
        assert "column" in layouts(plan_for_sm_90(f, shape))[0]


@pytest.mark.sweep
def test_a_block_of_1024_holds_a_row():
    x = awkward_rows(32768)[[0, 6, 9]]
    assert_as_on_the_oracle(lambda x: [nn.softmax(x)], "cuda-sim", x)


def test_halves_that_round_each_term_are_summed_as_written():
    """Each `x - max` rounds to -10 here. An online sum would skip that, and be 2% too large."""
    x = np.full((1, 32768), 0.03, gd.bfloat16)
    x[0, 0] = 10
    assert_as_on_the_oracle(lambda x: [textbook(x).astype(gd.float32)], small("cuda-sim"), x)


def test_floats_that_are_parameters_do_not_hide_a_softmax():
    x = np.linspace(-9, 9, 5120, dtype=np.float32)
    found = gd.profile(gd.upload(x).map(nn.log_softmax).flat_map(gd.download), small("cuda-sim"))
    assert sum(span.nbytes for span in found.spans if span.kind == "kernel") < 3.1 * x.nbytes


@pytest.mark.parametrize(
    ("f", "shapes", "dtype", "loads", "stores"),
    [
        (nn.softmax, [(4096, 32768)], gd.float32, 8, 8),
        (nn.log_softmax, [(4096, 8192)], gd.float16, 4, 4),
        (nn.layer_norm, [(4096, 32768), (32768,), (32768,)], gd.float32, 24, 8),
    ],
)
def test_each_element_has_one_16_byte_load_and_nothing_spills(f, shapes, dtype, loads, stores):
    (kernel,) = plan_for_sm_90(f, *shapes, dtype=dtype).kernels
    assert memory_instructions(kernel) == {"LDG.128": loads, "STG.128": stores}


def small(name, **changes):
    return altered(SMALL_BLOCKS[name], **changes)


def awkward_rows(length, dtype=np.float32):
    x = np.random.default_rng(length).normal(0, 4, (12, length)).astype(dtype)
    x[1] = x[2, :-1] = x[3, 1:] = x[4, : length // 2] = -np.inf
    x[5, 3] = x[6, [0, length // 2, -1]] = x[7, 0] = np.inf
    x[7, -1] = x[8, length // 3] = np.nan
    x[9] += np.linspace(-300, 300, length).astype(dtype)
    x[10], x[11, ::2] = np.finfo(dtype).min, np.finfo(dtype).max
    return x


def assert_as_on_the_oracle(f, target, *xs, rtol=2e-6, atol=1e-37):
    got, want = (gd.jit(f, on=on)(*xs).unwrap() for on in (target, "cpu"))
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)


def all_softmaxes(x, y, z, w):
    """Each has an argument of its own, so that they share no work."""
    weights = nn.softmax(x), textbook(y)
    return *weights, nn.log_softmax(z) - 1, nn.logsumexp(w, axis=-1)


@pytest.mark.parametrize(
    ("on", "length"),
    [
        ("cuda-sim", 270),  # Held by a block of which some threads run out.
        ("cuda-sim", 2579),  # A prime, so that the last chunk is apart.
        pytest.param("cuda-sim", 5120, marks=pytest.mark.sweep),
        pytest.param("metal-sim", 301, marks=pytest.mark.sweep),
        pytest.param("metal-sim", 1280, marks=pytest.mark.sweep),
    ],
)
def test_infinities_and_masked_rows_are_as_on_the_oracle(on, length):
    assert_as_on_the_oracle(all_softmaxes, small(on), *[awkward_rows(length)] * 4)


@pytest.mark.sweep
def test_online_softmax_on_opencl():
    assert_as_on_the_oracle(lambda x: [nn.softmax(x)], small("opencl"), awkward_rows(1280))


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float16, 1e-3), (np.float64, 4e-15)])
def test_other_widths(dtype, rtol):
    def f(x, y):
        return nn.softmax(x), nn.softmax(y), nn.logsumexp(y[0].reshape(5, -1))

    xs = (awkward_rows(length, dtype) for length in (520, 5200))
    assert_as_on_the_oracle(f, small("cuda-sim"), *xs, rtol=rtol, atol=np.finfo(dtype).tiny)


@gd.kernel
def both_sides(x, limit):
    return min(x, limit), max(x, limit)


def with_positions(x, gain):
    causal = gd.where(gd.arange(x.shape[1]) <= 50 * gd.arange(len(x))[:, None], x, -np.inf)
    return nn.softmax(causal) * gain


def with_a_program(x):
    low, high = gd.map(both_sides, x, 0.5)
    return high - low.max(1, keepdims=True)


def in_place(x):
    return gd.fori_loop(0, 2, lambda _, y: y - y.mean(1, keepdims=True) * 0.5, x + 1)


def test_other_work_on_held_rows():
    def f(x, gain):
        furthest = abs(x - x.min(1, keepdims=True)).argmax(1)
        return with_positions(x, gain), with_a_program(x * 3), furthest, in_place(x)

    x, gain = np.random.default_rng(0).random((7, 203), np.float32), np.ones(203, np.float32)
    for target in (small("cuda-sim"), small("cuda-sim", most_blocks=2, warp=1)):
        assert_as_on_the_oracle(f, target, x, gain, atol=1e-6)
    for g in (with_a_program, in_place, lambda x: with_positions(x, x[0])):
        assert "in registers" in layouts(plan_for_sm_90(g, (4096, 2030)))[-1]


def test_a_dropped_barrier_is_a_race(monkeypatch):
    barriers = iter([True, False])  # The second is between the stores and loads of the exchange.

    def barrier(self):
        if next(barriers, True):
            self.builder.emit(ir.Barrier())

    monkeypatch.setattr(BlockContext, "barrier", barrier)
    target = CUDA(simulate=True, block_size=64, cache=False)
    error = gd.jit(textbook, on=target)(np.ones((2, 1024), np.float32)).failure()
    assert isinstance(error, gd.KernelFailed)
    assert "race" in error.message or "uninitialised" in error.message
