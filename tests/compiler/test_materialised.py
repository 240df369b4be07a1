"""The structure of plans with gathers, scatters, scans, sorts and loops."""

import re

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.loops.builder import Term
from gpudsl.interpreters import LLVM
from gpudsl.interpreters.gpu import run
from gpudsl.interpreters.llvm import runtime
from gpudsl.testing.conformance.subject import Subject

ARCHITECTURES = {"llvm": None, "cuda": "sm_90", "metal": "apple9", "opencl": "generic"}
GPUS = ["cuda", "metal", "opencl"]


def floats(*shape):
    return gd.Spec(shape, gd.float32)


def positions(*shape):
    return gd.Spec(shape, gd.int64)


def plan_of(f, *specs, on="llvm"):
    return gd.explain(f, *specs, on=on, arch=ARCHITECTURES[on]).unwrap()


def summaries(*args, **options):
    return [each.summary for each in plan_of(*args, **options).kernels]


@pytest.mark.parametrize("on", ARCHITECTURES)
def test_a_gather_fuses_with_its_users_and_reads_through_views(on):
    def f(table, rows):
        return gd.sum(gd.tanh(table.T[::-1][rows]), axis=-1)

    plan = plan_of(f, floats(64, 5000), positions(2000), on=on)
    assert len(plan.kernels) == 2  # The other one checks the indices.
    assert plan.peak_bytes == 4 * 64 * 5000 + 8 * 2000 + 4 * 2000


@pytest.mark.parametrize("on", ["cuda", "metal"])
def test_gathered_rows_move_16_bytes_at_a_time(on):
    plan = plan_of(lambda table, rows: table[rows], floats(30000, 384), positions(4096), on=on)
    (source,) = (x.source for x in plan.kernels if x.summary.startswith("[4096, 384]"))
    assert len(re.findall(r"const (device )?uint4\*", source)) == 1


@pytest.mark.parametrize("on", ARCHITECTURES)
def test_parts_are_computed_in_place(on):
    def f(x):
        return gd.concat([gd.stack([gd.exp(x), x * 2, -x]), gd.zeros((5, 1000), dtype=x.dtype)])

    plan = plan_of(f, floats(1000), on=on)
    assert (len(plan.kernels), plan.peak_bytes) == (2, 4000 + 8 * 4000)


def test_a_chain_of_updates_copies_once():
    def f(x):
        return x.at[0].set(1).at[-1].set(2).at[:, 0].set(3).at[:, -1].set(4)

    assert plan_of(f, floats(100, 100)).peak_bytes == 2 * 40000
    assert sum(x.startswith("[10000]") for x in summaries(f, floats(100, 100))) == 1


def test_a_scatter_takes_cheap_work_in_and_leaves_costly_work_to_all_threads():
    specs = floats(256), positions(10**6), floats(10**6)
    cheap = summaries(lambda x, k, v: x.at[k].max(v * 2), *specs)
    costly = summaries(lambda x, k, v: x.at[k].max(gd.tanh(v)), *specs)
    assert [("multiply" in x) for x in cheap if "scatter" in x] == [True]
    assert [("tanh" in x) for x in costly if "scatter" in x] == [False]


PARALLEL = {
    "scan": lambda x, k: gd.cumulative_sum(x),
    "sort": lambda x, k: gd.sort(x),
    "add": lambda x, k: x.at[k].add(x),
    "set": lambda x, k: x.at[k].set(x),
}


@pytest.mark.parametrize("on", GPUS)
@pytest.mark.parametrize("name", PARALLEL)
def test_no_gpu_thread_loops_over_a_long_axis(name, on):
    """All but the index check are elementwise or block-wide, and launches grow as a logarithm."""
    short, long = (plan_of(PARALLEL[name], floats(n), positions(n), on=on) for n in (2**14, 2**22))
    work = [x for x in long.kernels if "argmax" not in x.summary and "min[" not in x.summary]
    work = [x for x in work if x.emitter != "radix"]
    assert not any("for i" in x.loops for x in work)
    assert all(x.emitter in ("scan", "atomic") for x in work if "scatter" in x.summary)
    assert len(long.kernels) <= 3 * len(short.kernels)


@pytest.mark.parametrize(
    ("on", "emitter", "counts"),
    [("cuda", "sort", (2, 1)), ("cuda", "radix", (24, 5)), ("llvm", "sort", (7, 3))],
)
def test_all_rounds_of_all_sorts_share_their_code(on, emitter, counts):
    """A CPU has code for short rows, for rows that fit its cache, and for longer ones."""
    shapes = [(1000,), (7, 33), (10**6,), (3, 40_000)]
    plans = [plan_of(gd.argsort, floats(*shape), on=on) for shape in shapes]
    passes = [x.source for plan in plans for x in plan.kernels if x.emitter == emitter]
    assert (len(passes), len(set(passes))) == counts


def record(history, x):
    return gd.fori_loop(
        0, len(history), lambda i, c: (c[0].at[i].set(c[1]), c[1] + 1), (history, x)
    )


def recur(x):
    return gd.fori_loop(2, len(x), lambda i, x: x.at[i].set(x[i - 1] - x[i - 2]), x)


def reads_after_the_update(x):
    def body(i, carry):
        x, total = carry
        new = x.at[i].set(-1)
        return new, total + gd.max(x * gd.min(new))

    return gd.fori_loop(0, len(x), body, (x, x[0]))


def shifts(x):
    return gd.fori_loop(0, 3, lambda i, x: x.at[1:4].set(x[:3] + 1).at[5:7].set(x[3:5]), x)


@pytest.mark.parametrize("on", ARCHITECTURES)
def test_a_loop_updates_its_carry_in_place(on):
    size = 4 * 1000 * 500
    assert plan_of(record, floats(1000, 500), floats(500), on=on).peak_bytes < 3.1 * size
    assert sum(x.startswith("[50000]") for x in summaries(recur, floats(50000), on=on)) == 1


def test_updates_in_place_change_no_result(compiling):
    def f(history, x):
        return record(history, x[:5]), recur(x), reads_after_the_update(x), shifts(x)

    arguments = np.zeros((9, 5), np.int32), np.arange(20, dtype=np.int32) ** 2
    np.testing.assert_equal(Subject(compiling())(f, *arguments), Subject("cpu")(f, *arguments))


def test_a_gpu_waits_for_a_loop_only_if_its_length_is_unknown(monkeypatch):
    asked, holds = [], run.Run._read_flag
    monkeypatch.setattr(run.Run, "_read_flag", lambda *args: asked.append(1) or holds(*args))
    subject, x = Subject("metal-sim"), np.zeros(300, np.float32)

    def step(x):  # Too large to become one kernel.
        return x + 1 + (gd.max(x) - x)

    assert subject(lambda x: gd.fori_loop(0, 50, lambda i, x: step(x), x), x)[0] == 50
    assert not asked
    assert subject(lambda x: gd.while_loop(lambda x: x[0] < 50, step, x), x)[0] == 50
    assert len(asked) == 51


def test_a_loop_on_llvm_is_one_native_call(monkeypatch):
    calls, run_plan = [], runtime.run_plan
    monkeypatch.setattr(runtime, "run_plan", lambda *a, **k: calls.append(1) or run_plan(*a, **k))
    count = Subject("llvm")(
        lambda n: gd.while_loop(lambda i: i < n, lambda i: i + 1, 0), np.int64(10**5)
    )
    assert (count, len(calls)) == (10**5, 1)


def test_cross_check_reaches_into_loops(monkeypatch):
    def f(x):
        return gd.fori_loop(0, 3, lambda i, y: y @ x, x)

    subject, x = Subject(LLVM(policy="cross_check", cache=False)), np.eye(20, dtype=np.float32)
    np.testing.assert_array_equal(subject(f, 2 * x), 16 * x)
    monkeypatch.setattr(Term, "mad", lambda a, b, c: c - a * b if a.lanes < b.lanes else a * b + c)
    with pytest.raises(gd.KernelFailed, match="cross_check") as caught:
        subject(f, np.float32(np.arange(400).reshape(20, 20) % 3))
    assert caught.value.where.endswith(f":{f.__code__.co_firstlineno + 1}")


TERMS = {
    "cond": lambda x, k: gd.cond(x[0] > k, lambda: x * 2, lambda: x),
    "loop": lambda x, k: gd.fori_loop(0, 2, lambda i, y: y + k, x),
    "gather": lambda x, k: x[(x * k).astype(gd.int32)],
}


@pytest.mark.parametrize("name", TERMS)
def test_memory_does_not_grow_with_the_steps_that_can_fail(name):
    def peak(count):
        def f(x):
            total = x
            for k in range(count):
                total = total + TERMS[name](x, k)
                total = total / total.sum()
            return total

        return plan_of(f, floats(10**5)).peak_bytes

    assert peak(40) < 2 * peak(4)
