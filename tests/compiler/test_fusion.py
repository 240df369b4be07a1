"""The structure of plans: how many kernels, how much memory, and how much repeated work."""

from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from benchmarks import workloads
from gpudsl.interpreters import LLVM
from gpudsl.testing import assert_agrees
from tests.scaling import assert_linear


def plan_of(f, *shapes, on="llvm"):
    return gd.explain(f, *(gd.Spec(shape, gd.float32) for shape in shapes), on=on).unwrap()


def temporary_bytes(f, *shapes):
    result = f(*(gd.broadcast_to(np.float32(0), shape) for shape in shapes))
    return (
        plan_of(f, *shapes).peak_bytes
        - 4 * sum(map(np.prod, shapes))
        - result.size * result.dtype.itemsize
    )


ONE_KERNEL = [
    "multiply",
    "gelu",
    "haversine",
    "softmax",
    "layer_norm",
    "symmetrize",
    "blur",
    "nearest_centre",
    "gravity",
    "matmul",
    "attention",
]
OTHER_SIZES = [
    ("softmax", [(7, 10)]),
    ("softmax", [(1, 1000)]),
    ("softmax", [(1000, 3)]),
    ("softmax", [(8, 12, 100, 100)]),
    ("layer_norm", [(3, 5, 77), (77,), (77,)]),
    ("nearest_centre", [(999, 3), (5, 3)]),
    ("nearest_centre", [(5000, 100), (1000, 100)]),
]


@pytest.mark.parametrize(
    ("name", "shapes"), [(n, workloads.WORKLOADS[n].shapes) for n in ONE_KERNEL] + OTHER_SIZES
)
def test_one_kernel_and_no_buffer(name, shapes):
    f = partial(getattr(workloads, name), gd)
    assert len(plan_of(f, *shapes).kernels) == 1
    assert temporary_bytes(f, *shapes) == 0


def test_costly_values_are_computed_once_and_cheap_ones_again():
    (softmax,) = plan_of(partial(workloads.softmax, gd), (100, 500)).kernels
    assert (softmax.loops.count("exp("), softmax.loops.count("table(500)")) == (1, 1)
    (norm,) = plan_of(partial(workloads.layer_norm, gd), (100, 500), (500,), (500,)).kernels
    assert (norm.loops.count("subtract("), norm.loops.count("table")) == (2, 0)
    assert "sqrt" in next(
        line for line in norm.loops.splitlines() if "sqrt" in line and line[2] != " "
    )


def test_a_costly_broadcast_operand_is_not_repeated_for_each_row():
    assert temporary_bytes(lambda x, v: x * gd.exp(v), (100, 100_000), (100_000,)) == 400_000
    assert temporary_bytes(lambda x, v: x * (v + 1), (8, 100_000), (100_000,)) == 0


def test_reductions_over_one_extent_share_a_loop():
    (kernel,) = plan_of(lambda x: (x.min(1), x.max(1), (x * x).sum(1)), (100, 500)).kernels
    assert (kernel.loops.count("for "), kernel.loops.count("= buffer")) == (1, 1)


def test_contiguous_axes_merge_and_tiny_ones_unroll():
    assert plan_of(gd.exp, (10, 20, 3)).kernels[0].summary == "[600] exp"
    assert plan_of(gd.add, (10, 20, 3), (3,)).kernels[0].summary == "[200] add"


def test_a_reduction_is_split_only_where_it_would_starve():
    assert len(plan_of(gd.sum, (1000,)).kernels) == 1
    assert len(plan_of(gd.sum, (10**7,)).kernels) == 2
    assert len(plan_of(lambda x: x.sum(1), (1000, 10**5)).kernels) == 1
    assert temporary_bytes(gd.sum, (10**7,)) < 2000


def test_work_around_a_product_joins_its_kernel():
    def dense(x, w, b):
        return gd.tanh((x - 1) @ w.T + b)

    assert [each.emitter for each in plan_of(dense, (4, 30, 50), (20, 50), (20,)).kernels] == [
        "matmul"
    ]
    assert [each.emitter for each in plan_of(gd.matmul, (30, 50), (50,)).kernels] == ["general"]


def stencil(steps, x):
    for _ in range(steps):
        x = x[2:] + x[1:-1] + x[:-2]
    return x


def normalise(steps, x):
    for _ in range(steps):
        x = x / x.sum(axis=0) + x
    return x


def test_dead_temporaries_make_room():
    assert temporary_bytes(partial(stencil, 200), (10**5,)) <= 2 * 4 * 10**5 + 128


def test_kernels_keep_within_their_limits():
    kernels = plan_of(lambda *xs: sum(x * x for x in xs), *[(100,)] * 200).kernels
    assert 200 / 30 < len(kernels) < 12
    assert not any("buffer30" in each.loops for each in kernels)


def test_a_full_kernel_is_never_cut_within_a_reduction():
    def distances(a, b):
        return ((a[:, None] - b) ** 2).sum(-1).min(-1)

    for first in (gd.matmul, distances):
        for count in range(15, 32):
            shapes = [(512, 512)] * 2 + [(512,)] * count
            assert temporary_bytes(lambda a, b, *rest: sum(rest, first(a, b)), *shapes) <= 1 << 20  # noqa: B023
        for count in range(155, 163):
            f = lambda a, b: sum([1.0] * count, first(a, b))  # noqa: B023, E731
            assert temporary_bytes(f, (512, 512), (512, 512)) <= 1 << 20


def chain(steps, x):
    for k in range(steps):
        x = x * 1.5 + k
    return x


@pytest.mark.parametrize(("f", "size"), [(chain, 400), (stencil, 30), (normalise, 30)])
def test_planning_is_linear_in_the_graph(f, size):
    assert_linear(lambda steps: plan_of(partial(f, steps), (1000, 8)), size)


def test_the_same_graph_gives_the_same_text():
    f, shapes = workloads.WORKLOADS["attention"][:2]
    assert plan_of(partial(f, gd), *shapes) == plan_of(
        partial(f, gd), *shapes, on=LLVM(cache=False)
    )


def test_work_on_a_reshaped_product_is_its_epilogue():
    def layer(x, w, b):
        return gd.nn.gelu(gd.nn.conv2d(x, w, b) * b[:, None, None])

    shapes = (2, 8, 30, 30), (16, 8, 3, 3), (16,)
    assert [each.emitter for each in plan_of(layer, *shapes).kernels] == ["convolution"]
    xs = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    assert_agrees(gd.jit(layer).program(*xs), on="llvm")
