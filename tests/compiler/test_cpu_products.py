"""The CPU's thin products, triangles and convolutions, against the oracle and by their plans."""

import random

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.schedule.cpu import matmul
from gpudsl.interpreters import LLVM
from gpudsl.interpreters.llvm.buffers import POOL
from gpudsl.testing.conformance.subject import Subject
from tests.compiler.test_materialised import floats, plan_of
from tests.compiler.test_random_programs import fenced
from tests.fuzz.harness import seeds, short_and_long
from tests.machines import VARIANTS

MACHINES = {"llvm": LLVM(threads=2), **VARIANTS}


@pytest.fixture(params=MACHINES)
def agrees(request, monkeypatch):
    """Compares a function of small whole numbers, of those shapes, in memory with a fence."""

    monkeypatch.setattr(matmul, "_LEAST_STREAMED", 1 << 17)

    def check(seed, f, shapes, dtype):
        monkeypatch.setattr(POOL, "empty", lambda *what: fenced(*what, seed % 2))
        rng, arrays = np.random.default_rng(seed), []
        for shape in shapes:
            arrays.append(POOL.empty(shape, np.dtype(dtype)))
            arrays[-1][...] = rng.integers(-2, 3, shape)
        got, wanted = (Subject(on)(f, *arrays) for on in (MACHINES[request.param], "cpu"))
        np.testing.assert_array_equal(got, wanted, f"seed {seed}: {shapes}")

    return check


def random_dtype(rng):
    return rng.choice([np.float32] * 4 + [np.float64, np.int32, np.float16])


@short_and_long
def test_thin_products_agree(agrees, request):
    for seed in seeds(request, 12):
        rng = random.Random(seed)
        rows, batch = rng.choice([1, 1, 2, 3, 5, 8, 11, 13, 16]), rng.choice([(), (), (3,)])
        inner, columns = rng.choice([(130, 1031), (1100, 131), (4500, 130), (70, 75), (300, 2100)])
        is_swapped, is_transposed = rng.random() < 0.3, rng.random() < 0.5

        def f(x, w, bias, is_swapped=is_swapped, is_transposed=is_transposed):
            w = (w.mT if is_transposed else w) * 2
            return gd.maximum((w.mT @ x.mT).mT if is_swapped else (x + 1) @ w, -20) + bias

        matrix = (columns, inner) if is_transposed else (inner, columns)
        agrees(seed, f, [(*batch, rows, inner), (*batch, *matrix), (columns,)], random_dtype(rng))


@pytest.mark.parametrize("rows", [1, 3])
def test_thin_products_under_a_mask_agree(agrees, rows):
    def f(x, w):
        return gd.fori_loop(0, 5, lambda k, x: masked(x, w, 133 * k - 70), x)

    def masked(x, w, edge):
        at = gd.arange(400) + gd.arange(rows)[:, None]
        return gd.sign(gd.where(at > edge, x @ w, 1)) + gd.sign(gd.where(at <= edge, x @ w.T, 0))

    agrees(0, f, [(rows, 400), (400, 400)], np.float32)


def test_triangles_agree(agrees, request):
    forms = [
        lambda a, b, k: a @ a.T,
        lambda a, b, k: (a + 1).T @ (a + 1),
        lambda a, b, k: gd.tril(2 * (a @ b.T), k=k) + 1,
        lambda a, b, k: gd.triu(a @ b.T, k=k),
        lambda a, b, k: gd.where(gd.arange(len(b)) < k + 50, 3, a @ b.T),
        lambda a, b, k: gd.tril(product := a @ b.T, k=k) - product,
    ]
    for seed in seeds(request, 6):
        rng = random.Random(seed)
        inner, k = rng.choice([70, 300]), rng.choice([0, 1, -1, 40, -100])
        shapes = [(rng.choice([129, 290]), inner), (rng.choice([77, 300]), inner)]
        agrees(seed, lambda a, b, f=forms[seed % 6], k=k: f(a, b, k), shapes, random_dtype(rng))


def test_a_matrix_that_is_rounded_in_two_ways_gives_no_symmetric_product(agrees):
    def f(a):
        a = a * 1.5
        return a.T.astype(gd.int8).astype(gd.float32) @ a.astype(gd.float16).astype(gd.float32)

    agrees(0, f, [(70, 130)], np.float32)


def test_a_mask_that_wraps_between_two_rows_keeps_their_tile(agrees):
    def f(a, b):
        wrapping = gd.arange(100)[:, None] + (2**63 - 41)
        return gd.where(wrapping < -(2**63) + 2, a @ b, 7)

    agrees(0, f, [(100, 20), (20, 9)], np.float32)


@short_and_long
def test_convolutions_agree(agrees, request):
    for seed in seeds(request, 12):
        rng = random.Random(seed)
        rank, groups, batch = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 2]), rng.choice([1, 3])
        channels, outputs = rng.choice([1, 3, 20, 70]), rng.choice([1, 3, 5, 16, 27])
        groups = 50 if channels * outputs < 5 else groups
        window = [rng.choice([1, 1, 2, 3, 3, 5] + [300] * (rank == 1)) for _ in range(rank)]
        options = {
            "stride": [rng.choice([1, 1, 1, 2, 2, 3, 5]) for _ in window],
            "dilation": [rng.choice([1, 1, 2]) for _ in window],
            "padding": [[rng.choice([0, 0, 1, 3]) for _ in range(2)] for _ in window],
        }
        more = [[40, 700], [5, 12, 40], [2, 9]][rank - 1]
        lengths = [2 * n + rng.choice(more) for n in window]

        def f(x, w, scale, rank=rank, groups=groups, options=options):
            convolve = [gd.nn.conv1d, gd.nn.conv2d, gd.nn.conv3d][rank - 1]
            y = convolve(gd.minimum(x, 1) + 1, w, scale, groups=groups, **options)
            return gd.maximum(y * scale.reshape(-1, *[1] * rank), -9)

        shapes = [(batch, groups * channels, *lengths), (groups * outputs, channels, *window)]
        agrees(seed, f, [*shapes, (groups * outputs,)], random_dtype(rng))


@short_and_long
def test_transposed_convolutions_agree(agrees, request):
    for seed in seeds(request, 5):
        rng = random.Random(seed)
        groups, batch = rng.choice([1, 1, 2, 19]), rng.choice([1, 3])
        channels, outputs = rng.choice([1, 3, 20, 70, 300]), rng.choice([1, 3, 5, 16, 27])
        channels = min(channels, 600 // groups)
        window = [rng.choice([1, 2, 3, 3, 4, 7]) for _ in range(2)]
        strides = [rng.choice([1, 2, 2, 2, 3, 4, 5, 8, 9]) for _ in window]
        options = {
            "stride": strides,
            "dilation": [rng.choice([1, 1, 2, 3]) for _ in window],
            "padding": [[rng.choice([0, 0, 1, 4]), rng.choice([0, 1])] for _ in window],
            "output_padding": [rng.randrange(stride) for stride in strides],
            "groups": groups,
        }

        def f(x, w, scale, options=options):
            y = gd.nn.conv_transpose2d(gd.minimum(x, 1) + 1, -w, scale, **options)
            return gd.maximum(y * scale[:, None, None], -9)

        image = (batch, groups * channels, rng.choice([6, 13]), rng.choice([6, 16, 45]))
        shapes = [image, (groups * channels, outputs, *window), (groups * outputs,)]
        agrees(seed, f, shapes, random_dtype(rng))


@pytest.mark.parametrize(("window", "stride"), [(4, 2), (3, 2), (5, 3), (16, 8)])
def test_a_transposed_convolution_stores_only_its_weights(window, stride):
    def f(x, w, bias):
        return gd.nn.relu(gd.nn.conv_transpose2d(x, w, bias, stride=stride, padding=1))

    plan = plan_of(f, floats(2, 16, 100, 100), floats(16, 24, window, window), floats(24))
    results = 2 * 24 * (99 * stride + window - 2) ** 2
    assert plan.peak_bytes <= 4 * (2 * 16 * 100 * 100 + 2 * 16 * 24 * window**2 + results + 64)


@short_and_long
def test_depthwise_convolutions_agree(agrees, request):
    for seed in seeds(request, 8):
        rng = random.Random(seed)
        window, groups = [rng.choice([1, 2, 3, 3, 7]) for _ in range(2)], rng.choice([1, 2, 37])
        options = {
            "stride": [rng.choice([1, 1, 2]) for _ in window],
            "dilation": [1, rng.choice([1, 1, 3])],
            "padding": [[rng.choice([0, 1, 3, 20]) for _ in range(2)] for _ in window],
            "groups": groups,
        }
        image = (rng.choice([1, 2]), groups, rng.choice([14, 23, 90]), rng.choice([19, 32, 150]))

        def f(x, w, options=options):
            return gd.maximum(gd.nn.conv2d(x + 1, -w, **options), -9)

        agrees(seed, f, [image, (groups, 1, *window)], random_dtype(rng))


def test_a_residual_block_is_two_kernels_and_stores_no_windows():
    def block(x, w, scale):
        def layer(x):
            return gd.nn.conv2d(x, w, padding=1) * scale[:, None, None] + scale[:, None, None]

        return gd.nn.relu(layer(gd.nn.relu(layer(x))) + x)

    plan = plan_of(block, floats(8, 64, 224, 224), floats(64, 64, 3, 3), floats(64))
    assert [x.emitter for x in plan.kernels] == ["convolution"] * 2
    assert plan.peak_bytes < 3.01 * 4 * 8 * 64 * 224 * 224


@pytest.mark.parametrize("rows", [1, 2, 16])
@pytest.mark.parametrize("dtype", [gd.float32, gd.float16, gd.int8])
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T])
def test_a_few_rows_stream_their_weights_once(rows, dtype, view):
    plan = plan_of(
        lambda x, w: gd.tanh(x @ view(w)), floats(rows, 2048), gd.Spec((2048, 2048), dtype)
    )
    assert [x.emitter for x in plan.kernels] == ["matmul"]
    assert plan.peak_bytes == 2048 * (2048 * np.dtype(dtype).itemsize + 8 * rows)
