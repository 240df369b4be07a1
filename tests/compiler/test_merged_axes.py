"""A reshape that merges the axes of an expanded value stores nothing, and changes no result."""

import math
import random
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base.cache import Cache
from gpudsl.compiler.digits import Digit, Progression
from gpudsl.compiler.fusion import merged_axes
from gpudsl.interpreters.gpu.device import GPUDevice
from gpudsl.interpreters.llvm.buffers import POOL
from gpudsl.interpreters.llvm.device import LLVMDevice
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import Subject, value
from tests.compiler.test_random_programs import fenced
from tests.compiler.test_thresholds import ARCHITECTURES
from tests.machines import VARIANTS
from tests.quantised import PACKINGS, linear, linear_specs

TARGETS = {"llvm": "llvm", **VARIANTS, "cuda-sim": "cuda-sim"}
EVERYWHERE = pytest.mark.parametrize("on", TARGETS.values(), ids=TARGETS)


def whole(seed, shape, dtype, most=3):
    """Small whole numbers, whose sums are exact in any order, next to a page that faults."""
    x = fenced(shape, np.dtype(dtype), at_end=seed % 2)
    x[...] = np.random.default_rng(seed).integers(0, most, shape, endpoint=True)
    return x


def plan_of(on, f, *specs):
    return value(gd.explain(f, *specs, on=on, arch=ARCHITECTURES.get(on)))


def data_bytes(specs):
    return sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in specs)


def check_all(on, cases):
    """Runs each function on its arrays, all in one build, against the oracle."""

    def together(arguments):
        return [f(*xs) for (f, _), xs in zip(cases, arguments, strict=True)]

    arrays = [xs for _, xs in cases]
    results = (Subject(target)(together, arrays) for target in (on, "cpu"))
    for number, (got, expected) in enumerate(zip(*results, strict=True)):
        assert_same(got, expected, f"case {number}")
    return value(gd.explain(together, arrays, on=on))


def reads_by_digits(plan):
    return sum(": int32 = " in x.loops and " // " in x.loops for x in plan.kernels)


@pytest.fixture
def _any_merge_moves(monkeypatch):
    """Small values take the path that large ones do, even where it is slow."""
    for device in GPUDevice, LLVMDevice:
        monkeypatch.setattr(device.caches, "plans", Cache(0))
    monkeypatch.setattr(POOL, "empty", partial(fenced, at_end=True))
    for name in "_LEAST_BYTES", "_LEAST_BROADCAST_BYTES", "_LEAST_EXPANSION", "_SHORTEST_RUN":
        monkeypatch.setattr(merged_axes, name, 0)
    monkeypatch.setattr(merged_axes, "_LANES", 1)


@pytest.mark.parametrize("on", ["llvm", "cuda", "metal"])
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("axis", [-1, -2])
def test_grouped_weights_are_not_stored(on, packing, axis):
    many = 4 if on == "cuda" else 128  # cuBLAS takes large products, and reads only buffers.
    for rows, group in (1, 16), (3, 128), (many, 32):
        specs = linear_specs(packing, axis, rows, 2048, 2048 // group, group)
        plan = plan_of(on, partial(linear, packing, axis), *specs)
        assert plan.peak_bytes - data_bytes(specs) < 2048 * 2048 // 2
        assert reads_by_digits(plan) == 1


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("group", [16, 48, 128])
def test_a_row_by_grouped_weights_is_one_kernel_that_gathers_nothing(packing, group):
    specs = linear_specs(packing, -1, 1, 1024, 24, group)
    (kernel,) = plan_of(VARIANTS["llvm-wide"], partial(linear, packing, -1), *specs).kernels
    assert "x i64> %" not in kernel.source or packing == "words"  # Its shifts are a range.
    assert "extractelement <64 x i64>" not in kernel.source


@EVERYWHERE
@pytest.mark.usefixtures("_any_merge_moves")
def test_grouped_weights(on):
    draw, cases = random.Random(0), []
    for seed, (packing, axis) in enumerate((x, axis) for x in PACKINGS for axis in (-1, -2)):
        for rows in 1, draw.choice([3, 19]):
            group = draw.choice([16, 32, 48, 64, 128])
            specs = linear_specs(packing, axis, rows, draw.choice([37, 80]), 700 // group, group)
            x, q, *rest = specs
            packed = whole(seed, q.shape, q.dtype, np.iinfo(q.dtype).max)
            arrays = [whole(seed + n, y.shape, y.dtype) for n, y in enumerate([x, *rest])]
            cases.append((partial(linear, packing, axis), [arrays[0], packed, *arrays[1:]]))
    assert reads_by_digits(check_all(on, cases)) >= len(cases)


def expanded(draw, shape, arrays, depth):
    """A random function of `arrays`, to which it adds its own, whose result has this `shape`."""
    axis, rank = draw.randrange(len(shape)), len(shape)
    kind = draw.choice(
        ["broadcast", "transpose", "slice", "concat", "add", "merge"] * depth or [""]
    )

    def inner(*lengths):
        return expanded(draw, (*shape[:axis], *lengths, *shape[axis + 1 :]), arrays, depth - 1)

    parts = next((n for n in draw.sample([2, 3, 4], 3) if shape[axis] % n == 0), 1)
    if kind == "broadcast":
        f = inner(1)
        return lambda xs: gd.broadcast_to(f(xs), shape)
    if kind == "transpose":
        order = draw.sample(range(rank), rank)
        f = expanded(draw, tuple(shape[order.index(n)] for n in range(rank)), arrays, depth - 1)
        return lambda xs: gd.permute_dims(f(xs), order)
    if kind == "slice":
        start, step = draw.randrange(3), draw.choice([1, 1, 2])
        f = inner(start + step * (shape[axis] - 1) + 1)
        return lambda xs: f(xs)[(slice(None),) * axis + (slice(start, None, step),)]
    if kind == "concat":
        fs = [inner(shape[axis] // parts) for _ in range(parts)]
        return lambda xs: gd.concat([f(xs) for f in fs], axis)
    if kind == "add":
        f, g = inner(shape[axis]), inner(1)
        ramp = gd.arange(shape[axis], dtype=gd.float32).reshape(-1, *[1] * (rank - 1 - axis))
        return lambda xs: f(xs) - g(xs) + ramp % 4
    if kind == "merge":
        f = inner(*draw.sample([parts, shape[axis] // parts], 2))
        return lambda xs: f(xs).reshape(shape)
    number, dtype = len(arrays), draw.choice([gd.float32, gd.float16, gd.int8, gd.bool])
    arrays.append(whole(draw.randrange(1000), shape, dtype, 9))
    return lambda xs: xs[number].astype(gd.float32)


def random_case(seed):
    draw, arrays = random.Random(seed), []
    lengths = [2, 3, 4, 5], [1, 2, 3], [3, 8, 11, 32], [2, 3, 4, 16, 24, 64]
    shape = tuple(map(draw.choice, lengths))
    f, cut = expanded(draw, shape, arrays, 3), draw.choice([1, 2, 2, 3])
    rows, columns = math.prod(shape[:cut]), math.prod(shape[cut:])
    use = draw.choice(
        [
            lambda w, y: w + y,
            lambda w, y: w.T * 2,
            lambda w, y: (w * y).sum(axis=0),
            lambda w, y: (w * 2).max(axis=1),
            lambda w, y: gd.cumsum(w * 2, axis=1),
            lambda w, y: w @ y[0],
            lambda w, y: y @ w.T,
            lambda w, y: w * gd.roll(y, 3, axis=1),
            lambda w, y: gd.where(gd.arange(columns) < y.argmax() + 9, w + 1, 0).sum(axis=1),
            lambda w, y: gd.fori_loop(0, 3, lambda _, total: total + w * total[0, 0], y % 2),
        ]
    )
    arrays.append(whole(seed, (rows, columns), gd.float32))
    return lambda *xs: use(f(xs).reshape(rows, columns), xs[-1]), arrays


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.usefixtures("_any_merge_moves")
def test_random_merges(name):
    first = 100 * list(TARGETS).index(name)
    plan = check_all(TARGETS[name], [random_case(seed) for seed in range(first, first + 16)])
    assert reads_by_digits(plan) >= 4


def upsampled(x, y):
    return gd.repeat(gd.repeat(x, 2, axis=1), 2, axis=2) + y


def grouped_heads(q, k, v):
    k, v = (gd.repeat(x, 3, axis=0) for x in (k, v))
    return gd.nn.softmax(q @ k.mT) @ v


def codebook(x, codes, table, scales):
    return x @ (table[gd.stack([codes & 15, codes >> 4], -1)] * scales).reshape(96, -1).T


EXPANSIONS = {
    upsampled: [(8, 33, 50), (8, 66, 100)],
    grouped_heads: [(6, 40, 64), (2, 300, 64), (2, 300, 64)],
}


@pytest.mark.parametrize("on", ["llvm", "cuda-sim"])
@pytest.mark.parametrize("f", EXPANSIONS)
def test_repeats_are_read_in_place(on, f):
    arrays = [whole(seed, shape, gd.float32) for seed, shape in enumerate(EXPANSIONS[f])]
    np.testing.assert_allclose(Subject(on)(f, *arrays), Subject("cpu")(f, *arrays), rtol=1e-5)
    assert len(plan_of(on, f, *arrays).kernels) == 1


def test_codes_are_looked_up_as_they_are_unpacked():
    shapes = (1, 512), (96, 16, 16), (16,), (96, 16, 1, 1)
    arrays = [whole(seed, shape, gd.float32) for seed, shape in enumerate(shapes)]
    arrays[1] = whole(1, shapes[1], gd.uint8, 255)
    plan = check_all("llvm", [(codebook, arrays)])
    assert plan.peak_bytes - data_bytes(arrays) < 96 * 512


@pytest.mark.parametrize(
    "f",
    [
        lambda x: gd.repeat(x, 2, axis=1),
        lambda x: gd.repeat(x, 3, axis=1) + 1,
        lambda x: gd.repeat(x, 2, axis=1)[:, 1:] + 1,
        lambda x: gd.nn.conv2d(
            upsampled(x.reshape(4, 256, 256), 0), gd.ones((8, 4, 3, 3), dtype=x.dtype)
        ),
        lambda x: x.T.reshape(-1) + 1,
    ],
    ids=["result", "odd runs", "misaligned", "convolved", "no larger than its data"],
)
def test_a_merge_is_stored_where_digits_would_not_pay(f):
    assert reads_by_digits(plan_of("llvm", f, gd.Spec((512, 512), gd.float32))) == 0


def test_a_pattern_that_is_said_to_repeat_does():
    draw, repeating = random.Random(0), 0
    for _ in range(500):
        digit = Digit(draw.choice([1, 2, 3, 8, 24]), draw.choice([None, 2, 3, 16]), 5)
        step, aligned, lanes = (
            draw.choice([1, 2, 3]),
            1 << draw.randrange(7),
            1 << draw.randrange(6),
        )
        progression = Progression([digit], step, aligned)
        if progression.repeats_every(lanes):
            repeating += lanes > 1
            first = aligned * draw.randrange(50) + lanes * step * draw.randrange(50)
            rises = [digit.of(first + lane * step) - digit.of(first) for lane in range(lanes)]
            assert rises == progression.pattern(lanes)
    assert repeating > 50
