"""The structure of plans that run scalar programs."""

import re

import numpy as np
import pytest

import gpudsl as gd
from benchmarks.kernels import WORKLOADS, collatz_steps, escape_time
from gpudsl.compiler.loops import builder
from gpudsl.interpreters import LLVM
from gpudsl.interpreters.llvm import runtime
from gpudsl.testing.conformance.concurrency import stopped_by_ctrl_c
from gpudsl.testing.conformance.subject import Subject
from tests.compiler.test_materialised import ARCHITECTURES, floats, plan_of, positions


@pytest.mark.parametrize("on", ARCHITECTURES)
def test_a_kernel_fuses_with_its_neighbours(on):
    def f(re, im):
        return gd.sum(gd.map(escape_time, re[None, :] * 2, im[:, None]) % 7, axis=1)

    plan = plan_of(f, floats(1024), floats(1024), on=on)
    assert (len(plan.kernels), plan.peak_bytes) == (1, 16 * 1024)


def test_divergent_loops_run_in_vectors_with_one_counter():
    spec = floats(10**6)
    plan = gd.explain(
        lambda x: gd.map(escape_time, x, x), spec, on="llvm", arch="x86-64-v3"
    ).unwrap()
    (source,) = (each.source for each in plan.kernels)
    loop = re.search(r"\nrepeat\d+:\n(.*?)\nafter", source, re.DOTALL)[1]
    assert loop.count("phi <16 x float>") == 2
    assert loop.count("phi i64") == 1
    assert not re.search(r"select <16 x i1> \S+, <16 x float>", loop)  # Nobody reads z afterwards.


def test_a_power_of_two_needs_no_division():
    (kernel,) = plan_of(lambda n: gd.map(collatz_steps, n), positions(10**6)).kernels
    assert not re.search(r"[su](div|rem) <", kernel.source)


def checked_orbit(n: int) -> tuple[int, int]:
    steps = peak = 0
    while n != 1:
        assert n > 0
        n, steps, peak = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1, max(peak, n)
    return steps, peak


@pytest.mark.parametrize("on", ARCHITECTURES)
def test_a_loop_with_several_results_runs_once(on):
    def f(n):
        steps, peak = gd.map(checked_orbit, n)
        return gd.max(steps), peak[::2]

    plan = plan_of(f, positions(10**6), on=on)
    assert sum(each.loops.count("checked_orbit(") for each in plan.kernels) == 1


def test_a_product_keeps_its_specialist_beside_a_kernel():
    def f(a, b):
        return gd.map(
            lambda x: x if x > 0 else 0.1 * x, gd.map(escape_time, a, a).astype(a.dtype) @ b
        )

    plan = plan_of(f, floats(256, 256), floats(256, 256))
    assert [each.emitter for each in plan.kernels] == ["general", "matmul"]


def test_new_sizes_and_numbers_reuse_the_code(compiles):
    def total(i, table, scale):
        return table[i % table.shape[0], -1] * scale

    for size, scale in [(5000, 2), (7001, 3)]:
        table, at = np.arange(3 * size).reshape(size, 3), np.arange(2 * size)
        got = Subject("llvm")(lambda i, t, s=scale: gd.map(total, i, t, s), at, table)
        np.testing.assert_array_equal(got, table[at % size, -1] * scale)
        if size == 5000:
            first = len(compiles)
    assert len(compiles) == first


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_an_endless_kernel_on_llvm(threads):
    steps = gd.jit(lambda n: gd.map(collatz_steps, n), on=LLVM(threads=threads))
    assert steps(np.full(10**4, 27)).unwrap()[-1] == 111
    with stopped_by_ctrl_c(during=runtime._run_on_this_thread):
        steps(np.zeros(10**4, np.int64))
    assert steps(np.full(10**4, 6)).unwrap()[0] == 8


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_benchmarks_kernels_are_right(name):
    f, inputs = WORKLOADS[name]
    xs = [each[::4099] for each in inputs()]
    got = Subject("llvm")(lambda *xs: gd.map(f, *xs), *xs)
    np.testing.assert_array_equal(got, list(map(f, *xs)))


@gd.kernel
def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def test_calls_of_one_recursive_kernel_share_its_stacks_which_are_bounded(monkeypatch):
    def stacks(f):
        return (
            plan_of(lambda n: gd.map(f, n), positions(1)).kernels[0].source.count("alloca [256 x")
        )

    assert stacks(fibonacci) == stacks(lambda n: fibonacci(n) + fibonacci(n + 1)) == 2
    monkeypatch.setattr(builder, "_MOST_PRIVATE_BYTES", 1000)
    with pytest.raises(gd.Unsupported, match="its recursion"):
        Subject(LLVM(cache=False))(lambda n: gd.map(fibonacci, n), np.arange(3))
