"""Sorts and selections on GPUs: their plans, their results on each path, and their barriers."""

import itertools
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base.dtypes import F32, U64, is_float, real_dtypes
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.lower import gpu_sorts, sorts
from gpudsl.compiler.lower.sort_ops import Order
from gpudsl.compiler.schedule.gpu import sorting_network
from gpudsl.compiler.schedule.gpu import sorts as schedule
from gpudsl.graph.freeze import define
from gpudsl.graph.node import Placeholder
from gpudsl.interpreters import CUDA
from gpudsl.testing.conformance.definitions import special_values
from tests import nvidia
from tests.compiler.test_gpu_schedule import ARCHITECTURES, plan_of
from tests.gpus import altered

f = np.float32
H100 = CodegenTarget(CUDA().profile("sm_90"), 256, fast_math=False)
SMALL = {"shared_bytes": 12 << 10, "units": 1, "most_blocks": 3}  # Tiles of 1,024 float32.


def top(k, axis=-1):
    return lambda x: gd.top_k(x, k, axis)


def launches(*args, **options):
    return len(plan_of(*args, **options).kernels)


@pytest.mark.parametrize("on", ARCHITECTURES)
def test_launches(on):
    count, backwards = partial(launches, on=on), partial(gd.argsort, descending=True)
    assert [count(gd.sort, (1 << 24,)), count(backwards, (5, 10**6), dtype=gd.float16)] == [12, 6]
    assert count(gd.sort, (999, 1000)) == count(backwards, (999, 1000)) == 1
    assert [count(top(k), (64, 1 << 17)) for k in (40, 1024)] == [2, 4]
    assert count(top(40), (64, 4096)) == count(lambda x: gd.argsort(x)[:, :9], (64, 4096)) == 1
    assert count(lambda x: gd.sort(x, descending=True)[:40], (1 << 17,)) == 2


SHARING = {
    "both": lambda x: [gd.sort(x), gd.argsort(x)],
    "descending": lambda x: [f(x, descending=True) for f in (gd.argsort, gd.sort)],
    "negated": lambda x: [gd.sort(-x), gd.argsort(-x)],
    "starts": lambda x: [gd.sort(x)[:, :9], gd.argsort(x)[:, :9]],
    "two lengths": lambda x: [*gd.top_k(x, 9), gd.top_k(x, 5).indices],
}


@pytest.mark.parametrize("name", SHARING)
def test_one_sort_gives_all_that_is_wanted_of_it(name):
    kernels = plan_of(SHARING[name], (9, 1000)).kernels
    assert sum(x.emitter in ("sort", "select") for x in kernels) == 1


def test_a_radix_sort_is_shared_too_and_no_unused_result_is_written():
    assert launches(SHARING["both"], (1 << 24,)) == 12
    (kernel,) = plan_of(lambda x: gd.top_k(x, 500).values, (9, 1000)).kernels
    assert kernel.nbytes == 4 * 9 * 1500


@pytest.mark.parametrize(("bits", "passes"), [(0, 1), (8, 1), (9, 2), (17, 3), (33, 5)])
def test_keys_with_few_bits_take_few_passes(bits, passes):
    sort = partial(gpu_sorts.sort, H100, Order(U64), gpu_sorts.POSITIONS, bits=bits)
    graph = define(sort, Placeholder((1, 10**6), U64))
    assert sum(isinstance(x.op, gpu_sorts.RadixScatter) for x in graph.steps) == passes


def test_footprints():
    def moved(*args):
        return [x.nbytes for x in plan_of(*args).kernels]

    n, counts, offsets = 1 << 24, 1024 * 256 * 4, 1025 * 256 * 4
    assert moved(gd.sort, (n,)) == [4 * n + counts, counts + offsets, 8 * n + offsets] * 4
    assert moved(gd.argsort, (n,))[2::3] == [k * n + offsets for k in (12, 16, 16, 16)]
    assert moved(gd.argsort, (9, 1000)) == [12 * 9000]
    assert moved(top(40), (1 << 17,)) == [(4 << 17) + 12 * 1280, 4 * 1280 + (8 + 12) * 40]


def test_unique_values_are_sorted_without_their_positions():
    x = np.random.default_rng(0).integers(0, 9, 100, np.int32)
    spans = gd.profile(gd.unique_values(x), "cuda-sim").spans
    assert next(span.nbytes for span in spans if span.kind == "kernel") == 2 * x.nbytes


def test_short_rows_share_a_block():
    (kernel,) = plan_of(gd.sort, (4096, 7)).kernels
    assert "tiles of 2048" in kernel.source
    op = gpu_sorts.TileSort(4096, 7, sorts.Order(F32), 7, 7, None, gpu_sorts.VALUES)
    assert schedule.emit_tile_sort(op, H100).tasks == 16


def test_no_round_of_the_network_has_a_bank_conflict():
    """A warp's 4-byte words, and a half warp's 8-byte ones, must all be in different banks."""
    for threads, bit, word in itertools.product((32, 16), range(10), range(8)):
        places = [g >> bit << bit + 3 | word << bit | g % (1 << bit) for g in range(threads)]
        assert len({sorting_network._swizzled(x) % threads for x in places}) == threads


def test_no_kernel_spills():
    plans = [plan_of(work, (1 << 20,)) for work in (gd.argsort, top(40))]
    count, scan, scatter, select = (x.source for x in (*plans[0].kernels[3:6], plans[1].kernels[0]))
    built = [nvidia.cubin(source, "sm_90") for source in (count, scan, scatter, select)]
    assert [nvidia.spills(log) for _, log in built] == [0] * 4
    counting = nvidia.sass(built[0][0])
    assert len(re.findall(r"LDG\.E\S*\.128", counting)) >= 4
    assert "ATOMS" in counting


@pytest.mark.sweep
def test_nor_does_a_scatter_with_wide_offsets():
    source = plan_of(gd.argsort, (3, 1 << 30)).kernels[5].source
    assert nvidia.spills(nvidia.cubin(source, "sm_90")[1]) == 0


def drawn(shape, dtype, seed=0):
    """Any bits, among special values that occur many times over. NaNs have both signs."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    noise = rng.integers(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), np.uint8).view(dtype)
    special = special_values(dtype)
    special = np.concat([special, -special]) if is_float(dtype) else special
    return np.where(rng.random(shape) < 0.5, rng.choice(special, shape), noise)


def order_of(x, axis=-1, *, descending=False, nan_first=False):
    if not is_float(x.dtype):
        return np.argsort(~x if descending else x, axis, stable=True)
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float64)
    keys = np.where(np.isnan(wide), 0, -wide if descending else wide)
    return np.lexsort((keys, np.isnan(wide) != nan_first), axis)


def first(x, count, axis):
    return x[(slice(None),) * (axis % x.ndim) + (slice(count),)]


def sort_case(x, axis=-1, *, descending=False, count=None, positions=False):
    """A function, its argument and its results."""
    order = first(order_of(x, axis, descending=descending), count, axis)
    sort = partial(gd.argsort if positions else gd.sort, axis=axis, descending=descending)
    want = order if positions else np.take_along_axis(x, order, axis)
    return lambda x: [first(sort(x), count, axis)], x, [want]


argsort_case = partial(sort_case, positions=True)


def top_case(x, k, axis=-1):
    order = first(order_of(x, axis, descending=True, nan_first=True), k, axis)
    return top(k, axis), x, [np.take_along_axis(x, order, axis), order]


def check(interpreter, *cases):
    """Runs all the cases as one graph, and compares bits."""
    works, xs, wanted = zip(*cases, strict=True)
    everything = gd.jit(lambda xs: [g(x) for g, x in zip(works, xs, strict=True)], on=interpreter)
    for number, (found, want) in enumerate(zip(everything(xs).unwrap(), wanted, strict=True)):
        for a, b in zip(found, want, strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            bits = f"u{a.itemsize}"
            np.testing.assert_array_equal(a.view(bits), b.view(bits), f"case {number}")


@pytest.mark.parametrize("compiling", ["cuda-sim", "metal-sim", "opencl"], indirect=True)
def test_each_path(compiling):
    """Blocks take several tasks, and partitions several tiles. Rows start at any alignment."""
    check(
        altered(compiling(block_size=64), **SMALL),
        *(sort_case(drawn(shape, f), descending=True) for shape in [(70, 9), (3, 500), (3, 4201)]),
        argsort_case(drawn((9, 4099), np.int16)),
        top_case(drawn((2, 5130), f), 256),
    )


def test_a_whole_device():
    check(
        CUDA(simulate=True),
        *(argsort_case(drawn((n,), f)) for n in (4096, 4097, 9 * 4096 + 1)),
        *(sort_case(drawn((3, n), f)) for n in (9, 16, 17, 1000, 1025)),
        *(sort_case(drawn((300, n), f)) for n in (1, 2, 8)),
        *(top_case(drawn((2, 4100), f), k) for k in (2, 40, 1024)),
    )


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [x for x in real_dtypes() if x.name not in ("int16", "float32")])
def test_each_dtype(dtype):
    """The two that are left out are sorted by the other tests."""
    long, short = drawn((2, 2100), dtype), drawn((3, 100), dtype)
    descending = dtype.kind != "i"
    cases = sort_case(long, descending=descending), top_case(short, 20)
    check(altered(CUDA(simulate=True, block_size=32), **SMALL), *cases)


@pytest.mark.sweep
def test_other_axes_slices_and_a_top_k_too_long_to_select():
    x, cube = drawn((2100, 2), f), drawn((5, 40, 3), f)
    check(
        altered(CUDA(simulate=True, block_size=32), **SMALL),
        top_case(x, 300, 0),
        sort_case(x, 0, count=20),
        argsort_case(x.T.copy(), descending=True, count=20),
        argsort_case(cube, 1, descending=True),
        top_case(cube, 40, 1),
        (lambda x: [gd.sort(x, 1)[1:, 9:2:-3]], cube, [sort_case(cube, 1)[2][0][1:, 9:2:-3]]),
    )


@pytest.mark.sweep
def test_a_dialect_with_no_atomics_and_no_votes():
    spelled = dict(CUDA.dialect.operations)
    del spelled["atomic add"], spelled["ballot"]

    class Plain(CUDA):
        dialect = CUDA.dialect._replace(operations=spelled)

    interpreter = altered(Plain(simulate=True, block_size=64), **SMALL)
    assert "by sorting" in plan_of(gd.sort, (10**5,), on=interpreter).kernels[0].source
    check(interpreter, sort_case(drawn((2, 4500), np.int16)))


def test_results_can_be_used_alone_together_and_in_a_loop():
    def work(x):
        def step(_, carry):
            values, positions = gd.top_k(carry[0] * 3 % 17, 30)
            return values + gd.arange(30, dtype=gd.int32), positions + carry[1][::-1]

        looped = gd.fori_loop(0, 3, step, (x, gd.zeros(30, gd.int64)))
        shared = (y for g in SHARING.values() for y in g(x.reshape(2, 15)))
        return gd.top_k(x, 29).values, gd.top_k(x + 1, 28).indices, *looped, *shared

    x = np.random.default_rng(0).integers(0, 99, 30, np.int32)
    check("cuda-sim", (work, x, gd.jit(work, on="cpu")(x).unwrap()))


def without(body, kind, number, seen):
    """`body` less its `number`th statement of a `kind`."""
    kept = (x for x in body if not (isinstance(x, kind) and next(seen) == number))
    return tuple(
        replace(x, body=without(x.body, kind, number, seen)) if isinstance(x, ir.For) else x
        for x in kept
    )


@pytest.mark.parametrize(
    ("emitter", "kind", "number"),
    [
        ("emit_tile_sort", ir.Barrier, 3),
        pytest.param("emit_count", ir.Barrier, 1, marks=pytest.mark.sweep),
        pytest.param("emit_scan", ir.Barrier, 1, marks=pytest.mark.sweep),
        pytest.param("emit_scatter", ir.Barrier, 2, marks=pytest.mark.sweep),
        ("emit_scatter", ir.WarpBarrier, 2),
    ],
)
def test_a_missing_barrier_is_caught(emitter, kind, number, monkeypatch):
    def emit(op, target, original=getattr(schedule, emitter)):  # noqa: B008
        routine = original(op, target)
        return routine._replace(body=without(routine.body, kind, number, itertools.count()))

    monkeypatch.setattr(schedule, emitter, emit)
    lengths = {"emit_tile_sort": 500, "emit_scan": 9 * 4096}
    interpreter = altered(CUDA(simulate=True, block_size=64, cache=False), shared_bytes=12 << 10)
    error = gd.jit(gd.sort, on=interpreter)(
        drawn((lengths.get(emitter, 3000),), np.uint8)
    ).failure()
    assert isinstance(error, gd.KernelFailed)
    assert re.search("data race|uninitialised", str(error))
