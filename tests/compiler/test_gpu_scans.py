"""Scans on GPUs: their launches and accesses, and their values on the simulators."""

import re

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import CUDA
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_reductions import whole_numbers
from tests import nvidia
from tests.compiler.scan_checks import (
    ARCHITECTURES,
    DEVICES,
    along,
    assert_as_the_oracle,
    failure_without_barrier,
    kernels_of,
    machine_code,
    signs,
)
from tests.gpus import altered

LONG = 33_003  # A few chunks, and no multiple of a vector.


@pytest.mark.parametrize("on", ARCHITECTURES)
@pytest.mark.parametrize(
    ("shape", "axis", "launches"),
    [
        ((2**27,), 0, 2),
        ((2**32 + 1,), 0, 2),
        ((5, 10**7 + 1), 1, 2),
        ((10**7, 3), 0, 2),
        ((10**5, 100), 0, 2),
        ((30_000,), 0, 1),
        ((2**20, 5), 1, 1),
        ((2**20, 20), 1, 1),
        ((4096, 4096), 1, 1),
        ((500, 10**6), 1, 1),
        ((4096, 4096), 0, 1),
        ((64, 512, 768), 1, 1),
    ],
)
def test_launches_with_a_prologue_and_an_epilogue(shape, axis, launches, on):
    for scan in gd.cumsum, gd.cumprod:
        kernels = kernels_of(lambda x, f=scan: f(x * x, axis=axis) - x, (shape, gd.float16), on=on)
        assert len(kernels) == launches


def test_a_long_scan_keeps_little_but_its_result():
    plan = value(gd.explain(gd.cumsum, gd.Spec(2**27, gd.float32), on="cuda", arch="sm_90"))
    assert plan.peak_bytes <= 1.001 * 2 * 4 * 2**27


def test_new_lengths_share_kernels():
    sources = {
        x.source for n in range(1, 40, 4) for x in kernels_of(gd.cumsum, (n << 20, gd.float32))
    }
    assert len(sources) == 2


@pytest.mark.parametrize(
    ("f", "shape", "dtype"),
    [
        (gd.cumsum, (2**27,), gd.float32),
        (gd.cumsum, (2**27,), gd.float16),
        (gd.cumprod, (2**27,), gd.float64),
        (along(gd.cumsum, 0), (4096, 4096), gd.float32),
    ],
)
def test_machine_code_moves_16_bytes_at_a_time(f, shape, dtype):
    code = machine_code(kernels_of(f, (shape, dtype))[-1])
    assert set(re.findall(r"STG\.E\S*", code)) == {"STG.E.128"}
    assert "LDG.E.128" in code
    assert "SHFL.BFLY" in code


@pytest.mark.sweep
def test_the_largest_states_do_not_spill_with_the_oldest_compiler():
    def multiply(x, i, v):
        return x.at[i].multiply(v)

    updates = ((1000, 64), gd.float64), (2**20, gd.int32), ((2**20, 64), gd.float64)
    kernels = kernels_of(multiply, *updates)
    kernels += kernels_of(along(gd.cumprod, 1), ((9, 10**6 + 1), gd.float16))
    _, reports = nvidia.oldest_reports(
        [(x.source, "sm_90") for x in kernels if x.emitter == "scan"]
    )
    assert list(map(nvidia.spills, reports)) == [0] * 4


def test_many_rows_need_no_barrier():
    (kernel,) = kernels_of(along(gd.cumsum, 1), ((10**5, 1000), gd.float32))
    assert "__syncthreads" not in kernel.source


def test_large_blocks_scan_columns_in_little_shared_memory():
    target = altered(CUDA(simulate=True, block_size=1024), shared_bytes=12 << 10)
    plan = value(gd.explain(along(gd.cumsum, 0), gd.Spec((2000, 32), gd.float32), on=target))
    assert "2 adjacent lanes" in plan.kernels[-1].source


def special_values():
    x = np.full(LONG, -0.0, np.float32)
    x[[20_000, 25_000, 30_000]] = 0.0, np.inf, -np.inf
    return x


def few_cases():
    return {
        "long": (lambda x: gd.cumsum(x * x) - x, whole_numbers(LONG, gd.float32)),
        "product": (along(gd.cumprod, 1), signs((3, 1500), gd.float32)),
        "columns": (along(gd.cumsum, 0), whole_numbers((1100, 36), gd.int32)),
    }


def more_cases():
    def in_a_loop(x):
        return gd.fori_loop(0, 3, lambda _, x: gd.cumsum(x, axis=1) % 7, x)

    def beside_reductions(x):
        return gd.cumsum(x - x.max(1, keepdims=True), axis=1).sum(0)

    def beside_products(x):
        return gd.cumsum(x @ x.T, axis=1) @ x

    def padded(x):
        return gd.pad(gd.cumsum(gd.roll(x, 1, axis=1), axis=1), ((1, 2), (0, 0))) * 2

    def through_a_program(x):
        low, high = gd.map(lambda a: (min(a, 0), max(a, 0)), x)
        return gd.cumsum(low, axis=1) + high

    matrix = whole_numbers((19, 40), gd.float32)
    cases = {
        "zeros and infinities": (gd.cumsum, special_values()),
        "long product": (gd.cumprod, signs(LONG, gd.float32)),
        "product of columns": (along(gd.cumprod, 0), signs((3000, 12), gd.float32)),
        "integer product": (gd.cumprod, whole_numbers(700, gd.int8) | 1),
        "any so far": (lambda x: gd.cumsum(x, dtype=gd.bool), np.arange(LONG) == 20_000),
        "all so far": (lambda x: gd.cumprod(x, dtype=gd.bool), np.arange(5000) != 4500),
        "counts": (gd.cumsum, whole_numbers(LONG, gd.bool)),
        "halves": (gd.cumsum, whole_numbers(5001, gd.float16)),
        "unaligned rows": (along(gd.cumsum, 1), whole_numbers((2, LONG), gd.float32)),
        "short rows": (along(gd.cumsum, 1), whole_numbers((101, 9), gd.int16)),
        "three columns": (along(gd.cumsum, 0), whole_numbers((17_001, 3), gd.float32)),
        "five columns": (along(gd.cumsum, 1), whole_numbers((2, 8200, 5), gd.float32)),
        "middle": (along(gd.cumsum, 1), whole_numbers((3, 50, 7, 8), gd.float32)),
        "backwards": (lambda x: gd.cumsum(x[:, ::-1], axis=1)[:, ::-1] * 2, matrix),
        "twice": (lambda x: gd.cumsum(gd.cumsum(x, axis=0), axis=1) + gd.cumsum(x[0]), matrix),
        "transposed": (lambda x: gd.cumsum(x.T, axis=1).T + x, matrix),
        "of a constant": (lambda x: gd.cumsum(gd.ones_like(x), axis=1) * x, matrix),
        "from 0": (lambda x: gd.cumulative_sum(x, axis=1, include_initial=True), matrix),
        "stored in a row": (lambda x, i: x.at[i].set(gd.cumsum(x[i - 1])), matrix, np.int32(3)),
    }
    others = in_a_loop, beside_reductions, beside_products, padded, through_a_program
    return cases | {f.__name__: (f, matrix) for f in others}


@pytest.mark.parametrize("gpu", ["cuda-sim", "metal-sim", "opencl", "no shuffles"])
def test_values(gpu):
    assert_as_the_oracle(few_cases(), DEVICES[gpu]())


@pytest.mark.sweep
@pytest.mark.parametrize("gpu", ["cuda-sim", "no shuffles"])
def test_values_of_every_kind(gpu):
    assert_as_the_oracle(more_cases(), DEVICES[gpu]())


@pytest.mark.sweep
@pytest.mark.parametrize("gpu", ["one warp", "large blocks"])
def test_other_block_sizes_and_the_general_policy(gpu):
    assert_as_the_oracle(few_cases(), DEVICES[gpu]())
    general = CUDA(simulate=True, policy="general")
    assert_as_the_oracle({"rows": few_cases()["product"]}, general)


def test_the_error_of_a_sum_does_not_grow_along_a_column():
    """A team of one thread carries the total through a thousand tiles."""
    x = np.full((8000, 17), 0.1, np.float32)
    found = value(gd.jit(along(gd.cumsum, 0), on=DEVICES["one warp"]())(x))
    np.testing.assert_allclose(found, np.cumsum(x, 0, np.float64), rtol=2**-22)


@pytest.mark.parametrize("nth", [0, 1])
def test_a_missing_barrier_is_caught(nth, monkeypatch):
    message = failure_without_barrier(nth, monkeypatch, gd.cumsum, np.ones(9000, np.float32))
    assert re.search("race|uninitialised", message)
    assert "scan kernel" in message
