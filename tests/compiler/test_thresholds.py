"""Peak bytes and launches do not jump from one size to the next, at any threshold of a schedule.

No list of thresholds is kept. Sizes go up by factors of eight, and wherever two plans differ,
bisection finds the neighbouring sizes between which they change. Nothing is emitted or run.
"""

import math
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import pytest

import gpudsl as gd
from benchmarks import workloads
from gpudsl.compiler import pipeline
from gpudsl.compiler.hardware import LARGE_BYTES
from gpudsl.compiler.loops.ir import Routine
from gpudsl.compiler.plan.execution_plan import KernelSource
from gpudsl.runtime.borrowing import read_array
from gpudsl.tracing.trace import trace

ARCHITECTURES = {"llvm": None, "cuda": "sm_90", "metal": "apple7", "opencl": "generic"}
# A value may be stored if it is at most four times the larger of two operands, or is small.
MOST_GROWTH, SLACK_BYTES = 3.2, 2 * LARGE_BYTES
MOST_NEW_LAUNCHES = 8  # As when one fused kernel gives way to two split products and a softmax.


def distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def of_distances(f):
    return lambda x, y: f(distances(x, y))


def points(n):
    return [(n, 3)] * 2


def least_along_each_axis(d):
    return d.min(axis=0), d.min(axis=1)


attention = gd.nn.attention
N = 20_000
SWEEPS = {  # A function, and the shapes of its arguments at each size.
    "argmin down columns": (of_distances(lambda d: d.argmin(axis=0)), points),
    "argmax of all": (of_distances(gd.argmax), points),
    "least along each axis": (of_distances(least_along_each_axis), points),
    "least, by depth": (of_distances(least_along_each_axis), lambda n: [(N, n)] * 2),
    "softmax of distances": (of_distances(lambda d: gd.nn.softmax(-d).sum(axis=0)), points),
    "best product, by depth": (lambda x, y: (x @ y.T).argmax(1), lambda n: [(10**6, n)] * 2),
    "nearest centre": (partial(workloads.nearest_centre, gd), lambda n: [(N, 16), (n, 16)]),
    "gravity": (partial(workloads.gravity, gd), lambda n: [(n, 3), (n,)]),
    "causal attention": (lambda q: attention(q, q, q, causal=True), lambda n: [(n, 64)]),
    "attention, by keys": (attention, lambda n: [(512, 64), (n, 64), (n, 64)]),
    "attention, by queries": (attention, lambda n: [(n, 64), (10**5, 64), (10**5, 64)]),
    "attention, by depth": (attention, lambda n: [(N, n), (N, n), (N, 64)]),
    "attention, by width": (attention, lambda n: [(N, 64), (N, 64), (N, n)]),
    "softmax of rows": (gd.nn.softmax, lambda n: [(256, n)]),
    "softmax of columns": (partial(gd.nn.softmax, axis=0), lambda n: [(n, 256)]),
    "layer norm": (partial(workloads.layer_norm, gd), lambda n: [(256, n), (n,), (n,)]),
    "sum": (gd.sum, lambda n: [(n,)]),
    "sum of two axes": (lambda x: x.sum((0, 1)), lambda n: [(100, n, 90)]),
    "argmax, by columns": (partial(gd.argmax, axis=0), lambda n: [(10**5, n)]),
    "product, by terms": (gd.matmul, lambda n: [(100, n), (n, 100)]),
    "product, by sides": (gd.matmul, lambda n: [(n, 5000), (5000, n)]),
    "running sum": (gd.cumsum, lambda n: [(n,)]),
    "sort": (gd.sort, lambda n: [(n,)]),
    "argsort of rows": (gd.argsort, lambda n: [(9, n)]),
    "top_k, by length": (lambda x: gd.top_k(x, min(len(x), 50)), lambda n: [(n,)]),
    "scatter": (lambda x, v: x.at[v.astype(gd.int32)].add(v), lambda n: [(N,), (n,)]),
}
# Sweeps that stop early. A product is stored, for speed, if it is within 16 times its operands.
LARGEST = {"best product, by depth": 4096, "product, by sides": 8**7}
# On a GPU these gain a launch or a few with each doubling, and are slow to plan.
LARGEST_ON_A_GPU = LARGEST | {"running sum": 512, "scatter": 8}
# A row that outgrows shared memory goes from one launch to the twelve of a radix sort.
LARGEST_ON_A_GPU |= {"sort": 4096, "argsort of rows": 4096}


@cache
def outline_schedule(on):
    """The schedule of a target, with all of its decisions and with emitters that write no code."""
    with mock.patch.object(pipeline, "compile_graph", wraps=pipeline.compile_graph) as spy:
        gd.explain(gd.exp, gd.Spec(9, gd.float32), on=on, arch=ARCHITECTURES[on]).unwrap()
    schedule = spy.call_args.args[1]

    def emit(_):
        return Routine((), (), 1, "none")

    return schedule._replace(
        general=emit,
        custom=dict.fromkeys(schedule.custom, emit),
        specialists=tuple(each._replace(emit=emit) for each in schedule.specialists),
    )


class Cost(NamedTuple):
    size: int
    launches: int
    data_bytes: int
    peak_bytes: int

    @property
    def overhead(self):
        return (self.peak_bytes + SLACK_BYTES) / (self.data_bytes + SLACK_BYTES)


def cost_at(on, f, shapes, size):
    specs = tuple(gd.Spec(shape, gd.float32) for shape in shapes(size))
    graph = trace(f, specs, read_array)[0].frozen.graph
    blank = KernelSource("k", "")
    plan = pipeline.compile_graph(graph, outline_schedule(on), "prefer_specialist", lambda _: blank)
    data = 4 * sum(map(math.prod, shapes(size))) + sum(graph.steps[x].nbytes for x in graph.outputs)
    return Cost(size, len(plan.launches), data, data + plan.scratch_bytes)


def thresholds(cost, low, high):
    """The costs at each two neighbouring sizes between which the plan changes."""
    if low.launches == high.launches and 2 / 3 < low.overhead / high.overhead < 3 / 2:
        return []
    if high.size == low.size + 1:
        return [(low, high)]
    middle = cost((low.size + high.size) // 2)
    return thresholds(cost, low, middle) + thresholds(cost, middle, high)


def jumps(on, name):
    largest = (LARGEST if on == "llvm" else LARGEST_ON_A_GPU).get(name, math.inf)
    cost = partial(cost_at, on, *SWEEPS[name])
    ladder = [cost(8**k) for k in range(10) if 8**k <= largest]
    return [
        (a, b)
        for rungs in pairwise(ladder)
        for a, b in thresholds(cost, *rungs)
        if abs(a.launches - b.launches) > MOST_NEW_LAUNCHES
        or not 1 / MOST_GROWTH < a.overhead / b.overhead < MOST_GROWTH
    ]


@pytest.fixture(autouse=True)
def _no_validation(monkeypatch):
    monkeypatch.delenv("GPUDSL_VALIDATE")


@pytest.mark.parametrize("on", ["llvm", "cuda"])
@pytest.mark.parametrize("name", SWEEPS)
def test_peak_bytes_and_launches_never_jump(name, on):
    assert jumps(on, name) == []


@pytest.mark.parametrize("on", ["metal", "opencl"])
@pytest.mark.parametrize(
    "name", ["least along each axis", "causal attention", "attention, by depth"]
)
def test_nor_do_they_on_other_gpus(name, on):
    assert jumps(on, name) == []


def test_the_sweep_finds_a_cliff(monkeypatch):
    monkeypatch.setattr("gpudsl.compiler.schedule.attention_pattern.LARGE_BYTES", math.inf)
    ((before, after),) = jumps("llvm", "causal attention")
    assert (before.size, after.size) == (65_536, 65_537)
