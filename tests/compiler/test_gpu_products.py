"""The GPU's own matrix products: their pipelines, their machine code and their plans."""

import itertools
import re
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.schedule.gpu import fragments, matrix_units
from gpudsl.interpreters import CUDA, Metal, OpenCL
from gpudsl.interpreters.gpu import device
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_reductions import whole_numbers
from tests import nvidia
from tests.gpus import WithoutBlas, altered
from tests.large_products import (
    TENSOR_CORE_TILES,
    check_products,
    check_quantised,
    check_tensor_core_tile,
)
from tests.quantised import PACKINGS, quantised, quantised_specs


def halves(*shapes, dtype=gd.float16):
    return [gd.Spec(shape, dtype) for shape in shapes]


def plan_of(f, specs, on=WithoutBlas):
    return value(gd.explain(f, *specs, on=on(), arch="sm_90"))


@pytest.mark.parametrize(
    "tile",
    [
        pytest.param(x, marks=[] if x == (128, 128) else [pytest.mark.sweep], id=str(x))
        for x in TENSOR_CORE_TILES
    ],
)
def test_each_tile_in_each_layout(tile):
    check_tensor_core_tile(CUDA(simulate=True), tile)


def test_every_tile_is_tested():
    assert set(TENSOR_CORE_TILES) == set(matrix_units.TensorCores.shapes)


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [(1, gd.float16), pytest.param(100, gd.bfloat16, marks=pytest.mark.sweep)],
)
def test_quantised_weights_are_unpacked_into_tiles(rows, dtype, monkeypatch):
    monkeypatch.setattr(matrix_units, "_FEWEST_PACKED", 0)
    check_quantised(CUDA(simulate=True), rows, dtype)


def test_split_products_bands_and_batches():
    def arrays(*shapes):
        return [whole_numbers(shape, gd.float16, seed) for seed, shape in enumerate(shapes)]

    def widened(a, b):
        return a.astype(gd.float32) @ b.astype(gd.float32)

    cases = [
        (widened, arrays((9, 2120), (2120, 24))),
        (gd.matmul, arrays((2, 11 * 64 - 3, 8), (2, 8, 136))),
    ]
    plan = check_products(altered(CUDA(simulate=True), shared_bytes=16 << 10, most_blocks=7), cases)
    assert sorted(each.emitter for each in plan.kernels) == ["general", "mma", "mma"]


@pytest.mark.parametrize(
    ("kind", "changes", "barriers"),
    [
        (CUDA, {"shared_bytes": 12 << 10}, 1),
        (CUDA, {"shared_bytes": 6 << 10}, 2),
        pytest.param(OpenCL, {}, 1, marks=pytest.mark.sweep),
    ],
)
def test_thread_tiles_have_a_second_buffer_if_there_is_room(kind, changes, barriers):
    target = altered(CUDA(simulate=True) if kind is CUDA else kind(), units=100, **changes)
    arrays = [whole_numbers(x, gd.float16, 1) for x in [(41, 70), (70, 40)]]
    (kernel,) = check_products(target, [(lambda a, b: (a - 1) @ b, arrays)]).kernels
    assert kernel.emitter == "matmul"
    assert len(re.findall(r"__syncthreads|barrier\(", kernel.source)) == barriers


def nth(pattern, number, replacement):
    def edit(text):
        found = list(re.finditer(pattern, text))[number]
        return text[: found.start()] + replacement + text[found.end() :]

    return edit


BARRIER, WAIT = r"(__syncthreads\(\)|threadgroup_barrier\(.*\));", r"wait_for_copies<\d>\(\);"
RACES = {
    "between tiles": (CUDA, gd.float16, 0, nth(BARRIER, 0, "")),
    "after the copies": (CUDA, gd.float16, 0, nth(BARRIER, 1, "")),
    "one copy too few": (CUDA, gd.float16, 0, nth(WAIT, 0, "wait_for_copies<3>();")),
    "copies past the end": (CUDA, gd.float16, 0, nth(WAIT, -1, "")),
    "after the stores": (CUDA, gd.float16, 1, nth(BARRIER, 1, "")),
    "thread tiles": (CUDA, gd.float32, 0, nth(BARRIER, 0, "")),
    "simdgroup tiles": (Metal, gd.float32, 0, nth(BARRIER, 0, "")),
    "simdgroup sums": (Metal, gd.float32, 0, nth(BARRIER, 2, "")),
}


@pytest.mark.parametrize("name", RACES)
def test_the_simulator_catches_a_missing_barrier_or_wait(name, monkeypatch):
    kind, dtype, shift, edit = RACES[name]
    right = device.translation_unit
    monkeypatch.setattr(device, "translation_unit", lambda *x: edit(right(*x)))
    target = altered(kind(simulate=True, cache=False), most_blocks=1)
    a, b = (whole_numbers(shape, dtype) for shape in [(128, 96), (96, 64)])
    f = (lambda a, b: (a + shift) @ (b + shift)) if shift else (lambda a, b: a @ b)
    message = gd.jit(f, on=target)(a, b).failure().message
    assert re.search("data race|uninitialised shared memory", message)


@pytest.mark.parametrize("width", [16, 24, 32, 64, 80, 96, 128, 256])
def test_a_swizzled_matrix_has_no_bank_conflicts(width):
    columns = range(0, width, fragments.CHUNK)
    for line in range(16):
        assert sorted(fragments.swizzle(line, x, width) for x in columns) == list(columns)
    for first, column in itertools.product([0, 8], columns):
        starts = (x * width + fragments.swizzle(x, column, width) for x in range(first, first + 8))
        assert len({2 * start // 16 % 8 for start in starts}) == 8


SQUARE = 2048, 2048
INT4 = partial(quantised, "interleaved", -1)
# Each has its `cp.async`s in one K-tile, and the blocks for which a multiprocessor has registers.
COMPILED = {
    "plain": (gd.matmul, halves(SQUARE, SQUARE), 4, 2),
    "int4": (INT4, quantised_specs("interleaved", -1, 2048, 2048, 2048), 2, 2),
    "transposed": (lambda a, b: a.T @ b.T, halves(SQUARE, SQUARE, dtype=gd.bfloat16), 4, 2),
    "prologue": (lambda x, w: (x - 1) @ w.T, halves(SQUARE, SQUARE), 2, 2),
    "epilogue": (lambda x, w, r: gd.nn.gelu(x @ w) + r, halves(SQUARE, SQUARE, SQUARE), 4, 2),
    "long": (gd.matmul, halves((2048, 8192), (8192, 2048)), 4, 1),
    "unaligned": (gd.matmul, halves((2001, 2001), (2001, 2001)), 0, 1),
    "decode": (INT4, quantised_specs("interleaved", -1, 8, 4096, 4096), 2, 4),
}


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("plain", "sm_90"),
        ("int4", "sm_80"),
        *(pytest.param(name, "sm_90", marks=pytest.mark.sweep) for name in list(COMPILED)[1:]),
    ],
)
def test_the_machine_code(name, arch):
    f, specs, copies, resident = COMPILED[name]
    source = plan_of(f, specs).kernels[0].source
    cubin, log = nvidia.cubin(source, arch)
    threads, registers = re.search(r"bounds__\((\d+)", source)[1], re.search(r"(\d+) reg", log)[1]
    assert nvidia.spills(log) == 0
    assert int(threads) * int(registers) * resident <= 1 << 16
    sass = nvidia.sass(cubin)
    step = sass[sass.rindex("BAR.SYNC") :]
    assert (step.count("LDSM"), step.count("HMMA")) == ((16, 16) if name == "decode" else (12, 32))
    assert step.count("LDGSTS") == copies
    stores = {"unaligned": "U16", "epilogue": "64"}.get(name, "128")
    assert set(re.findall(r"STG\.E\.?(\w*)", step)) == {stores}
    # Nothing is loaded between the barrier and the last product, where its wait would show.
    assert not re.search(r"LDG\.|LDS\.", step[: step.rindex("HMMA")])


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("axis", [-1, -2])
def test_half_weights_are_never_stored_unpacked_and_fill_the_device(packing, axis):
    for rows in 1, 2, 16, 2048:
        specs = quantised_specs(packing, axis, rows, 4096, 4096)
        plan = plan_of(partial(quantised, packing, axis), specs, CUDA)
        data = sum(np.prod(x.shape) * np.dtype(x.dtype).itemsize for x in specs)
        assert plan.peak_bytes - data - 2 * rows * 4096 <= 2 << 20
        assert blocks(plan.kernels[0]) >= 2 * 132


@pytest.mark.parametrize("packing", PACKINGS)
def test_one_row_by_long_packed_rows_needs_no_split(packing):
    specs = quantised_specs(packing, -1, 1, 4096, 4096, gd.float32)
    assert len(plan_of(partial(quantised, packing, -1), specs).kernels) == 1


def test_tensor_cores_read_halves_whose_cast_is_stored_too():
    def f(x, w):
        return x @ w, x.astype(gd.float32), w.astype(gd.float32).T

    assert "mma" in [x.emitter for x in plan_of(f, halves((96, 96), (96, 96))).kernels]


@pytest.mark.parametrize("rows", [2, 7, 16])
def test_a_few_rows_by_a_half_matrix_copy_it_in_thin_tiles(rows):
    for f in gd.matmul, lambda a, b: a @ b.T:
        kernel, _ = plan_of(f, halves((rows, 4096), (4096, 4096)), CUDA).kernels
        assert "tiles of 16 x 64" in kernel.source
        assert "const uint4" not in kernel.source
        assert blocks(kernel) >= 2 * 132


def blocks(kernel):
    """The tiles of a product of 4,096 columns, in all its chunks."""
    height, width = map(int, re.search(r"mma: tiles of (\d+) x (\d+)", kernel.source).groups())
    first, *others = map(int, re.findall(r"\d+", kernel.summary.partition("]")[0]))
    return (first if height == 16 else first // height) * others[-1] // width
