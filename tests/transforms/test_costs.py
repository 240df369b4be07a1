"""The memory and the work of gradients, as their plans count them."""

import math

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters.cpu import oracle
from gpudsl.testing import check_grads
from gpudsl.transforms.autodiff.checkpointing import PLACES

TARGETS = pytest.mark.parametrize(("on", "arch"), [("llvm", "x86-64-v3"), ("cuda", "sm_90")])


def plan(f, *shapes, on="llvm", arch="x86-64-v3"):
    specs = [gd.Spec(shape, gd.float32) for shape in shapes]
    return gd.explain(f, *specs, on=on, arch=arch).unwrap()


def gradient(f, count):
    return gd.grad(lambda *xs: (f(*xs) ** 2).sum(), tuple(range(count)))


def spelled(q, k, v):
    weights = gd.exp((s := q @ k.mT / 8) - s.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def by_einsum(q, k, v):
    weights = gd.nn.softmax(gd.einsum("bhqd,bhkd->bhqk", q[None], k[None]))
    return gd.einsum("bhqk,bhkd->bhqd", weights, v[None])


def causal(q, k, v):
    return gd.nn.attention(q, k, v, causal=True)


@TARGETS
@pytest.mark.parametrize("f", [causal, spelled, by_einsum, gd.vmap(gd.nn.attention)])
def test_attention_stores_no_scores(f, on, arch):
    scores = 2 * 4096 * 4096 * 4
    assert plan(gradient(f, 3), *[(2, 4096, 32)] * 3, on=on, arch=arch).peak_bytes < scores / 8


@pytest.mark.parametrize("f", [causal, spelled, by_einsum])
def test_attention_in_blocks_has_the_slopes_of_finite_differences(f):
    xs = np.random.default_rng(0).standard_normal((3, 2, 263, 6))
    report = check_grads(lambda *xs: gd.sin(f(*xs)).sum(), *xs, on="llvm")
    assert (report.ok, bool(report.inconclusive)) == (True, False), report


def test_limits_count_all_the_lanes_of_a_vmap():
    long = gradient(lambda x: gd.fori_loop(0, 1000, lambda _, u: gd.sin(u), x), 1)
    assert plan(gd.vmap(long), (64, 10**5)).peak_bytes < 2 << 30
    scores = 512 * 256 * 256 * 4
    assert plan(gd.vmap(gradient(causal, 3)), *[(512, 256, 8)] * 3).peak_bytes < scores / 2


@TARGETS
@pytest.mark.parametrize(
    ("images", "filters", "options"),
    [
        ((16, 16, 64, 64), (16, 16, 7, 7), {}),
        ((1, 8, 512, 512), (8, 8, 13, 13), {"stride": 2}),
        ((16, 16, 64, 64), (16, 1, 7, 7), {"groups": 16}),
    ],
)
def test_convolution_stores_no_windows(images, filters, options, on, arch):
    f = gradient(lambda x, w: gd.nn.conv2d(x, w, padding="same", **options), 2)
    assert plan(f, images, filters, on=on, arch=arch).peak_bytes < 8 * 4 * math.prod(images)


def lennard_jones(points):
    inverse = 1 / ((points[:, None] - points) ** 2).sum(-1) ** 3
    return gd.triu(4 * (inverse * inverse - inverse), 1).sum()


@gd.kernel
def attraction(i, x):
    total = 0.0
    for j in range(len(x)):
        total += 1 / (1 + (x[i, 0] - x[j, 0]) ** 2)
    return total


@TARGETS
def test_pairwise_forces_have_no_square_buffer(on, arch):
    def by_kernel(points):
        return gd.map(attraction, gd.arange(len(points)), points).sum()

    for f in lennard_jones, by_kernel:
        assert plan(gd.value_and_grad(f), (2000, 3), on=on, arch=arch).peak_bytes < 2000 * 2000 / 4


def block(x, w):
    for _ in range(6):
        x = gd.tanh(x @ w)
    return x


@TARGETS
def test_checkpoint_trades_memory_for_work(on, arch):
    def unrolled(f):
        return lambda x, ws: f(f(f(f(f(f(x, ws[0]), ws[1]), ws[2]), ws[3]), ws[4]), ws[5])

    def looped(f):
        return lambda x, ws: gd.scan_loop(lambda x, w: (f(x, w), None), x, ws)[0]

    for network in unrolled, looped:
        plain, saving = (
            plan(gradient(network(f), 2), (8192, 64), (6, 64, 64), on=on, arch=arch)
            for f in (block, gd.checkpoint(block))
        )
        assert saving.peak_bytes < 0.55 * plain.peak_bytes
        assert saving.flops > 1.15 * plain.flops


def unrolled_reads(x):
    h = x[0]
    for i in range(1, len(x)):
        h = gd.tanh(h + x[i]) * x[i - 1]
    return h


def updates_in_place(x):
    return gd.fori_loop(1, len(x), lambda i, u: u.at[i].set(gd.sin(u[i - 1]) * u[i]), x)


def reads_in_a_branch(x):
    def step(i, h):
        return gd.cond(h[0] > 0, lambda: h - (2 * x)[i] ** 2, lambda: h + x.T[:, i])

    return gd.fori_loop(0, len(x), lambda i, h: step(i, h) + (3 * x)[i], x[0])


def recurrent(x):
    return gd.scan_loop(lambda h, row: (gd.tanh(h @ x[:16] + row), h), x[0], x)[1]


def sweep(body):
    return lambda x: gd.fori_loop(1, len(x), body, x)


SWEEPS = [
    sweep(lambda i, u: u.at[i].set(gd.cond(u[i, 0] > 0, lambda: gd.sin(u[i - 1]), lambda: u[i]))),
    sweep(lambda i, u: gd.cond(u[i, 0] > 0, lambda: u.at[i].set(gd.sin(u[i - 1])), lambda: u)),
    sweep(lambda i, u: u.at[i].set(gd.fori_loop(0, 2, lambda _, a: gd.sin(a) * u[i - 1], u[i]))),
    sweep(lambda i, u: u.at[i].max(gd.sin(u[i - 1]))),
    sweep(lambda i, u: u.at[i].multiply(gd.sin(u[i - 1]))),
]


@pytest.mark.parametrize("f", SWEEPS)
def test_sweeps_have_the_slopes_of_finite_differences(f):
    report = check_grads(f, np.random.default_rng(0).standard_normal((12, 2)), on="llvm")
    assert (report.ok, bool(report.inconclusive)) == (True, False), report


@pytest.mark.parametrize(
    "f", [unrolled_reads, updates_in_place, reads_in_a_branch, recurrent, *SWEEPS]
)
def test_memory_and_traffic_grow_in_line_with_the_passes(f):
    sizes = (16, 64) if f is unrolled_reads else (1000, 4000)
    short, long = (plan(gradient(f, 1), (n, 16)) for n in sizes)
    assert long.peak_bytes < 4.5 * short.peak_bytes
    assert sum(x.nbytes for x in long.kernels) < 4.8 * sum(x.nbytes for x in short.kernels)
    assert max((x.nbytes for x in long.kernels if x.within), default=0) < 4096


def test_a_loop_of_huge_residuals_is_recomputed():
    f = gradient(lambda x: gd.fori_loop(0, 10**6, lambda _, u: gd.sin(u), x), 1)
    assert plan(f, (10**5,)).peak_bytes < (PLACES + 8) * 4 * 10**5


@pytest.mark.parametrize(
    ("passes", "most"), [(0, 0), (1, 1), (31, 2), (33, 2.1), (500, 3.5), (1500, 4.5)]
)
def test_a_while_loop_repeats_each_pass_a_few_times(passes, most, monkeypatch):
    def f(x, n):
        return gd.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, gd.sin(c[1])), (0, x))[1]

    calls, apply = [], oracle.apply
    monkeypatch.setattr(oracle, "apply", lambda name, *xs: calls.append(name) or apply(name, *xs))
    found, x, expected = gd.jit(gd.grad(f), on="cpu")(1.0, np.int64(passes)).unwrap(), 1.0, 1.0
    for _ in range(passes):
        x, expected = math.sin(x), expected * math.cos(x)
    assert found == pytest.approx(expected, rel=1e-9)
    assert calls.count("cos") == passes <= calls.count("sin") <= most * passes
