"""Stencils on a GPU take their neighbours from a tile of registers."""

import itertools
import re
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from benchmarks import workloads
from gpudsl.base.dtypes import U64
from gpudsl.compiler.loops import ir
from gpudsl.compiler.schedule.gpu import context
from gpudsl.interpreters import CUDA, Metal, OpenCL
from gpudsl.interpreters.gpu.generator import GPUGenerator
from tests.gpus import altered
from tests.loads import layouts, memory_instructions, plan_for_sm_90
from tutorials import heat, seismic

blur = partial(workloads.blur, gd)


def shifted(x, steps, width):
    return x[tuple(slice(k, n - width + 1 + k) for k, n in zip(steps, x.shape, strict=True))]


def box(width, x):
    places = itertools.product(range(width), repeat=x.ndim)
    return sum(shifted(x, steps, width) for steps in places)


def star(x):
    """Three points in one dimension, five in two, and seven in three."""
    places = (steps for steps in np.ndindex(*[3] * x.ndim) if steps.count(1) >= x.ndim - 1)
    return sum(shifted(x, steps, 3) * (n + 1) for n, steps in enumerate(places))


def periodic(x):
    return sum(gd.roll(x, step, axis) for step in (1, -1) for axis in range(x.ndim)) - x


def padded(x):
    return star(gd.pad(x, 1))


def windowed(x):
    return gd.sliding_window_view(x, (5, 5), axis=(0, 1)).max((-2, -1))


def two_fields(u):
    v = u[::-1] * 2
    return star(u) - shifted(v, (1, 1), 3), star(v) * shifted(u, (1, 1), 3)


def heated(u):
    return gd.fori_loop(0, 3, lambda _, u: heat.step(u), u)


def leapfrog(u):
    """The new field overwrites the older of two."""

    def step(t, state):
        before, now = state
        return now, padded(now) - before + u[0, t]

    return gd.fori_loop(0, 3, step, (u + 1, u * 2))


def usual_loads(body, negations=frozenset()):
    """Those of a tile that is at no end of a buffer or a row: it takes no branch on a negation."""
    negations |= {x.target for x in body if isinstance(x, ir.Let) and x.operation == "xor"}
    taken = (x for x in body if isinstance(x, ir.If) and x.condition not in negations)
    return sum(isinstance(x, ir.Load) for x in body) + sum(
        usual_loads(x.body, negations) for x in taken
    )


@pytest.mark.parametrize(
    ("f", "shape", "most"),
    [
        (blur, (4096, 4096), 1),
        (blur, (4097, 4097), 1.2),
        (star, (10**7,), 0.5),
        (star, (4098, 4098), 1),
        (star, (256, 256, 256), 2),
        (star, (257, 257, 257), 5.25),  # Its planes are not aligned, so it has no vectors.
        (partial(box, 3), (256, 256, 256), 3.75),
        (partial(box, 7), (4096, 4096), 2.5),
        (partial(box, 33), (10**7,), 2.25),
        (periodic, (4096, 4096), 1.5),
        (padded, (4096, 4096), 0.875),
        (windowed, (4096, 4096), 1),
        (two_fields, (4096, 4096), 2),
        (heated, (4096, 4096), 0.875),
    ],
)
def test_loads_for_each_output(f, shape, most, monkeypatch):
    routines, print_kernel = [], GPUGenerator.print_kernel
    monkeypatch.setattr(
        GPUGenerator, "print_kernel", lambda self, x: routines.append(x) or print_kernel(self, x)
    )
    plan_for_sm_90(f, shape)
    (routine,) = routines
    rows, lanes = re.fullmatch(r"register tiles of (\d+) x (\d+)", routine.layout).groups()
    assert 0.25 < usual_loads(routine.body) / (int(rows) * int(lanes)) <= most


def test_the_seismic_tutorial_is_tiled():
    plan = plan_for_sm_90(seismic.shoot, (200, 300), (200, 300), (800,))
    assert layouts(plan).count("register tiles of 4 x 4") == 1


def test_maps_and_small_grids_are_not():
    for f, shape in [(lambda x: x[:, 0] + x[:, 1], (10**6, 2)), (blur, (100, 100))]:
        assert layouts(plan_for_sm_90(f, shape))[0].startswith("teams")


@pytest.mark.parametrize(("f", "loads", "outputs"), [(heated, 6, 16), (partial(box, 9), 30, 8)])
def test_the_machine_code_moves_16_bytes_and_does_not_spill(f, loads, outputs):
    (kernel,) = plan_for_sm_90(f, (4096, 4096)).kernels
    found = memory_instructions(kernel)
    assert (found["LDG.128"], found["STG.128"]) == (loads, outputs // 4)


def test_shapes_that_are_aligned_alike_share_a_kernel():
    texts = {plan_for_sm_90(blur, (n, 3 * n)).kernels[0].source for n in range(200, 212)}
    assert len(texts) == 4


def assert_exact(target, cases, dtype=np.float32):
    """Runs all the cases as one build. Each must be tiled, and give the oracle's bits."""

    def f(*xs):
        return [g(x) for (g, _), x in zip(cases, xs, strict=True)]

    rng = np.random.default_rng(0)
    xs = [rng.uniform(0, 100, shape).astype(dtype) for _, shape in cases]
    for (g, _), x in zip(cases, xs, strict=True):
        assert "register tiles" in "".join(layouts(gd.explain(g, x, on=target).unwrap()))
    np.testing.assert_equal(*(gd.jit(f, on=on)(*xs).unwrap() for on in (target, "cpu")))


def one_unit(kind=CUDA, **changes):
    options = {} if kind is OpenCL else {"simulate": True}
    return altered(kind(block_size=32, **options), units=1, **changes)


def test_edges_of_every_alignment():
    shapes = [(13, 16), (14, 17), (15, 18), (16, 19)]
    assert_exact(one_unit(), [*((blur, shape) for shape in shapes), (star, (101,))])


def test_piecewise_reads_and_updates_in_place():
    cases = [(periodic, (9, 21)), (heated, (10, 22)), (leapfrog, (11, 23)), (padded, (5, 6, 8))]
    assert_exact(one_unit(), cases)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [CUDA, Metal])
@pytest.mark.parametrize("dtype", [np.float16, np.uint8])
def test_narrow_types(kind, dtype):
    assert_exact(one_unit(kind), [(star, (9, 42)), (windowed, (12, 40)), (star, (99,))], dtype)


@pytest.mark.sweep
def test_wide_indices_and_few_blocks(monkeypatch):
    monkeypatch.setattr(context, "_index_dtype", lambda _: U64)
    cases = [(star, (7, 9, 11)), (two_fields, (30, 62)), (leapfrog, (25, 41))]
    assert_exact(one_unit(most_blocks=2), cases, np.float64)


@pytest.mark.sweep
def test_on_opencl():
    assert_exact(one_unit(OpenCL), [(star, (14, 19)), (leapfrog, (11, 24))])


def test_a_device_with_few_arguments_keeps_one_kernel():
    for argument_bytes, layout in [(4096, "register"), (96, "teams")]:
        target = one_unit(argument_bytes=argument_bytes)
        plan = gd.explain(blur, gd.Spec((40, 40), gd.float32), on=target).unwrap()
        assert [x.split()[0] for x in layouts(plan)] == [layout]
