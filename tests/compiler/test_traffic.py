"""The bytes that `explain` gives for each launch and for a plan, beside the least possible."""

import itertools
import random

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.fusion.lattices import count_union, lattice_of

N = 1 << 20


def plan_of(f, *specs, on="cuda"):
    specs = [x if isinstance(x, gd.Spec) else gd.Spec(x, gd.float32) for x in specs]
    arch = {"cuda": "sm_90", "llvm": "x86-64-v3"}[on]
    return gd.explain(f, *specs, on=on, arch=arch).unwrap()


def test_a_union_of_slices_is_counted_exactly():
    rng = random.Random(0)
    for _ in range(300):
        shape = [rng.randint(1, 12) for _ in range(rng.randint(1, 3))]
        numbers, lattices, seen = np.arange(np.prod(shape)).reshape(shape), [], set()
        for _ in range(rng.randint(1, 4)):
            cuts = [slice(rng.randrange(n), None, rng.choice([1, 1, 2, 3, -1, -2])) for n in shape]
            part = numbers[tuple(cuts)]
            terms = tuple(enumerate(stride // part.itemsize for stride in part.strides))
            axes = [Axis(n, None) for n in part.shape]
            lattices.append(lattice_of(Affine(terms, int(part.flat[0])), axes))
            seen.update(part.flat)
        start, stop = sorted(rng.choice([0, rng.randint(0, 99), numbers.size]) for _ in "ab")
        assert count_union(lattices, start, stop) == len(seen & {*range(start, stop)})


@gd.kernel
def looked_up(i, table):
    return table[i & 255]


def indices(n):
    return gd.Spec(n, gd.int64)


LEAST_ELEMENTS = {
    "interleaved": (lambda x: x[:, 0] + x[:, 1] * x[:, 2], [(N, 4)], 3 * N + N),
    "unrolled rows": (lambda x: x.sum(1), [(N, 3)], 3 * N + N),
    "disjoint slices": (lambda x: x[:100] + x[-100:], [(N,)], 200 + 100),
    "a stencil": (lambda x: x[2:, 1:-1] + x[:-2, 1:-1], [(100, 50)], 100 * 48 + 98 * 48),
    "windows": (lambda x: sum(x[k : k + N] for k in range(5)), [(N + 4,)], N + 4 + N),
    "padding": (lambda x: gd.pad(x, 7) + 1, [(1000,)], 1000 + 1014),
    "a broadcast": (lambda x, y: x[:, None] + y, [(300,), (500,)], 300 + 500 + 300 * 500),
    "a few rows": (lambda x, i: x[i & 1023], [(1024, 64), indices(10)], 2 * 640 + 2 * 10),
    "a small table": (lambda x, i: x[i & 15], [(16,), indices(N)], 16 + 2 * N + N),
    # It also writes a word for each element, which says whether the index was in range.
    "a kernel's table": (lambda x, i: gd.map(looked_up, i, x), [(256,), indices(N)], 256 + 4 * N),
}


@pytest.mark.parametrize("name", LEAST_ELEMENTS)
def test_each_distinct_element_counts_once(name):
    f, specs, elements = LEAST_ELEMENTS[name]
    kernel = max(plan_of(f, *specs).kernels, key=lambda x: x.nbytes)
    assert (kernel.least_bytes, kernel.nbytes) == (4 * elements, 4 * elements)


def test_a_short_last_chunk_is_not_counted_whole():
    first, second = plan_of(gd.sum, (10**7 + 1,)).kernels
    assert first.least_bytes - (second.least_bytes - 4) == 4 * (10**7 + 1)


def test_an_update_in_place_reads_and_writes_only_its_part():
    def f(x):
        return gd.fori_loop(0, 10, lambda _, x: x.at[:1000].add(x[-1000:][::-1].sum()), x)

    plan = plan_of(f, (N,))
    inside = sum(x.nbytes for x in plan.kernels if x.within)
    assert 3 * 4000 <= inside <= 3 * 4000 + 8
    assert plan.nbytes == 10 * inside + sum(x.nbytes for x in plan.kernels if not x.within)


@pytest.mark.parametrize(("update", "passes"), [("set", 1), ("add", 2)])
def test_a_scatter_reads_what_it_adds_to(update, passes):
    def f(x, row):
        return getattr((x + 1).at[row & 1023], update)(2.0)

    assert plan_of(f, (1024, 4096), indices(())).kernels[-1].least_bytes == passes * 4 * 4096 + 8


def test_a_carry_in_registers_is_moved_once():
    plan = plan_of(lambda x: gd.fori_loop(0, 1000, lambda _, y: y * y + x, x + 1), (N,))
    (loop,) = (x for x in plan.kernels if x.emitter == "loop")
    assert loop.nbytes == 3 * 4 * N


def standardised(x):
    centred = x - x.mean(1, keepdims=True)
    return centred / abs(centred).max(1, keepdims=True)


@pytest.mark.parametrize(
    ("on", "length", "reads"),
    [*itertools.product(["cuda", "llvm"], [64], [1]), ("cuda", N, 3), ("llvm", N, 3)],
)
def test_a_row_that_cannot_stay_on_chip_counts_for_each_pass(on, length, reads):
    plan = plan_of(standardised, (4096, length), on=on)
    size = 4 * 4096 * length
    assert [(x.nbytes, x.least_bytes) for x in plan.kernels] == [((reads + 1) * size, 2 * size)]
    assert (plan.nbytes, plan.least_bytes) == ((reads + 1) * size, 2 * size)


def test_a_broadcast_too_large_for_any_cache_counts_for_each_row():
    (kernel,) = plan_of(lambda x, y: x[:, None] + y, (8,), (16 * N,)).kernels
    assert kernel.nbytes - kernel.least_bytes == 7 * 4 * 16 * N


def test_the_table_has_bytes_only_where_the_interpreter_gives_them():
    _, headings, row, total = str(plan_of(standardised, (1000, 250_000))).splitlines()
    assert headings.split() == ["#", "emitter", "bytes", "least", "lines", "work"]
    assert row.split()[2:6] == total.split()[1:] == ["4", "GB", "2", "GB"]
    oracle = gd.explain(gd.exp, gd.Spec(3, gd.float32), on="cpu").unwrap()
    assert (oracle.nbytes, oracle.kernels[0].least_bytes) == (None, None)
    assert str(oracle).splitlines()[1].split() == ["#", "emitter", "lines", "work"]


def test_profile_gives_the_bytes_as_scheduled():
    x = np.ones((64, 200_000), np.float32)
    found = gd.profile(gd.upload(x).map(standardised).flat_map(gd.download), "llvm")
    assert [span.nbytes for span in found.spans if span.kind == "kernel"] == [4 * x.nbytes]
