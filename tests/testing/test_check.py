"""`check` finds real faults, names their line, and lets rounding pass."""

import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import gpudsl as gd
from benchmarks import namespaces
from benchmarks.contenders import ALL_WORKLOADS
from gpudsl import testing
from gpudsl.base.text import source_at
from gpudsl.interpreters import CPU, LLVM, Executable, HostDevice
from gpudsl.interpreters.llvm import native
from gpudsl.testing import checking, strategies
from tests.fakes import Fake
from tests.fuzz.programs import Features, Program
from tests.testing import planted

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def call(f, *xs):
    return gd.jit(f).program(*xs)


class Skewed(CPU):
    """Each float result is `change` of the right one."""

    name = "skewed"

    def __init__(self, change):
        super().__init__()
        self.change = change

    def open(self, device):
        inner, change = super().open(device), self.change

        class Device(HostDevice):
            def compile(self, graph):
                run = inner.compile(graph).run
                return Executable(lambda *a: [np.asarray(change(x), x.dtype) for x in run(*a)])

        return Device()


def a_thousandth_more(x):
    return x * 1.001 if x.dtype.kind == "f" else x


def test_the_pipeline_is_long_and_agrees():
    report = testing.assert_agrees(planted.program(), "llvm")
    assert (report.verdict, report.where, report.reproducer) == ("rounding", None, None)
    ((case, _, _),) = testing.cases.launches_of(planted.program())[1]
    assert len(case.operations()) >= 50


@pytest.fixture(scope="module")
def object_code():
    """Memoised. A planted bug needs new plans, but leaves most kernels' text alone."""
    return cache(native.object_code)


@pytest.mark.sweep
@pytest.mark.parametrize("bug", planted.BUGS)
def test_a_planted_bug_is_traced_to_its_line(bug, monkeypatch, object_code):
    monkeypatch.setattr(native, "object_code", object_code)
    with monkeypatch.context() as patch:
        planted.BUGS[bug](patch)
        report = testing.check(planted.program(), LLVM(cache=False))
        assert not report.ok
        assert bug in source_at(report.where), report
        assert report.kernel, report
        assert report.operations <= 5, report.reproducer
        with pytest.raises(AssertionError, match="diverges"):
            exec(report.reproducer, {})
    exec(report.reproducer, {})


def test_the_report_and_its_script(tmp_path):
    program = call(lambda x: {"it's": gd.exp(x * 2).sum(axis=1)}, normal(300, 70))
    with pytest.raises(AssertionError) as caught:
        testing.assert_agrees(program, Skewed(a_thousandth_more))
    report = caught.value.report
    got, want = report.values
    assert (got / want, report.index) == (pytest.approx(1.001), (0, 0))
    assert all(str(each) in str(report) for each in (got, want, report.where, "it's"))
    assert len(report.reproducer) < 1000
    (script := tmp_path / "again.py").write_text(report.reproducer)
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=root)
    assert "skewed diverges from the oracle" in done.stderr


def test_names_stay_text(tmp_path):
    hostile = f"x\nopen({str(tmp_path / 'ran')!r}, 'w')\x1b[2J'''"
    code = compile("f = lambda x: gd.cond(x[0] > 9, gd.exp, gd.sin, x)", hostile, "exec")
    exec(code, names := {"gd": gd})
    target = Skewed(lambda x: x * 2)
    target.name = hostile
    report = testing.check(call(names["f"], normal(3)), target)
    assert hostile in report.where
    assert "\x1b" not in str(report) + report.reproducer
    with pytest.raises(AssertionError):
        exec(report.reproducer, {})
    assert not (tmp_path / "ran").exists()


WELL_CONDITIONED = {
    "softmax": (gd.nn.softmax, [(50, 300)]),
    "positive sum": (lambda x: gd.exp(x).sum(), [(100_000,)]),
    "two layers": (lambda x, w: gd.tanh(x @ w / 16) @ w, [(8, 256), (256, 256)]),
    "loop": (lambda x: gd.fori_loop(0, 50, lambda _, y: gd.cos(y), x), [(9,)]),
}


@pytest.mark.parametrize("name", WELL_CONDITIONED)
def test_a_part_in_a_thousand_is_no_rounding(name):
    f, shapes = WELL_CONDITIONED[name]
    program = call(f, *(normal(*each) for each in shapes))
    assert testing.check(program, "llvm").verdict in ("identical", "rounding")
    assert testing.check(program, Skewed(a_thousandth_more)).verdict == "diverged"
    assert testing.check(program, Skewed(a_thousandth_more), rtol=2e-3).ok
    assert not testing.check(program, Skewed(a_thousandth_more), atol=1e-9).ok


def test_an_ill_conditioned_sum_and_a_near_tie_are_rounding(interpreter):
    big = normal(5000) * 1e6
    report = testing.check(call(gd.sum, np.concatenate([big, normal(9), -big])), interpreter)
    assert report.verdict == ("identical" if interpreter == "cpu" else "rounding")
    rows = np.stack([RANDOM.permutation(big) for _ in range(60)]).reshape(10, 6, -1)
    ties = testing.check(call(lambda x: x.sum(axis=2).argmin(axis=1), rows), interpreter)
    assert ties.verdict == report.verdict
    assert not testing.check(call(gd.argmin, big), Skewed(lambda x: x + 1)).ok


def chaos(x):
    return gd.fori_loop(0, 300, lambda _, y: gd.sin(3.1 * y) * 0.99, x)


def test_chaos_is_called_that_and_hides_no_fault(monkeypatch):
    program = call(chaos, np.linspace(0.1, 0.9, 40, dtype=np.float32))
    report = testing.assert_agrees(program, "llvm")
    assert (report.verdict, "chaotic" in str(report)) == ("chaotic", True)
    planted.rule("sin", lambda right, x: right(x) * 1.001)(monkeypatch)
    report = testing.check(program, LLVM(cache=False))
    assert (report.verdict, report.operation) == ("diverged", "sin, float32[40]")


def test_a_long_chaotic_graph_is_judged_once(monkeypatch):
    def unrolled(x):
        for _ in range(70):
            x = 3.9 * gd.sin(x)
        return x * x + 1

    judged, judge = [], checking.judge
    monkeypatch.setattr(checking, "_LONG_CHAIN", 100)
    monkeypatch.setattr(checking, "judge", lambda *args: judged.append(args) or judge(*args))
    report = testing.check(call(unrolled, np.linspace(0.1, 3, 400, dtype=np.float32)), "llvm")
    assert (report.verdict, len(judged)) == ("chaotic", 1)


def test_the_oracle_runs_all_of_it():
    inner, session = testing.Recording(Skewed(a_thousandth_more)), gd.open_session("llvm")
    part = call(gd.exp, normal(5))
    assert not testing.check(part.on(inner), "llvm").ok
    assert not testing.check(gd.with_session(inner, lambda _: part.flat_map(gd.download)), "cpu").ok
    assert testing.check(part.on("missing").recover(lambda _: part), "llvm").ok
    assert testing.check(session.flat_map(part.on), "cpu").ok
    assert not testing.check(part.on(gd.run(gd.open_session(inner)).unwrap()), "cpu").ok


def test_a_tensor_that_is_given_twice_is_two_arrays_in_the_report():
    report = testing.check(gd.upload(np.arange(3)).map(lambda x: (x, x)), "llvm")
    for first, second in (report.actual.unwrap(), report.expected.unwrap()):
        assert (first.tolist(), second.tolist()) == ([0, 1, 2], [0, 1, 2])
        assert not np.shares_memory(first, second)


def test_failures_agree_by_kind():
    bad = call(lambda x, at: x[at], normal(4), np.array([4]))
    assert testing.check(bad, "llvm").verdict == "identical"
    assert testing.check(gd.sequence([bad.attempt(), call(gd.abs, normal(2))]), "llvm").ok
    for program in (bad, call(gd.exp, normal(4))):
        report = testing.check(program, Fake(launch=gd.KernelFailed("no")))
        assert (report.ok, "KernelFailed: no" in str(report), __file__ in report.where) == (
            False,
            True,
            True,
        )
    assert "DeviceUnavailable" in str(testing.check(bad, "missing"))


def test_a_fault_outside_every_graph():
    answers = iter(range(99))
    report = testing.check(gd.defer(lambda: next(answers) == 0), "llvm")
    assert not report.ok
    assert "not pure" in str(report)


@pytest.mark.parametrize("options", [{"rtol": -1}, {"atol": np.nan}, {"rtol": "1"}])
def test_bad_arguments(options):
    with pytest.raises(gd.InvalidArgument, match=next(iter(options))):
        testing.check(gd.pure(1), **options)
    with pytest.raises(gd.InvalidArgument, match="GPU program"):
        testing.check(gd.exp)


def unrounded(seed):
    """The fuzzer's program, on data for which its arithmetic is not exact."""
    program, random = Program(seed, Features()), np.random.default_rng(seed)
    scalar, *arrays = program.arguments
    scales = (1 if x.dtype.kind in "biu" else random.uniform(0.5, 1, x.shape) for x in arrays)
    return call(
        program,
        scalar,
        *(
            (x * by).astype(x.dtype) if x.dtype.kind not in "biu" else x
            for x, by in zip(arrays, scales, strict=True)
        ),
    )


@pytest.mark.parametrize(
    "seeds",
    [
        range(10),
        *(pytest.param(range(n, n + 55), marks=pytest.mark.sweep) for n in range(10, 1000, 55)),
    ],
    ids=lambda seeds: str(seeds.start),
)
def test_no_false_alarm_on_random_programs(seeds):
    for seed in seeds:
        report = testing.check(unrounded(seed), "llvm")
        assert report.ok, f"seed {seed}: {report}\n{report.reproducer}"


@pytest.mark.parametrize("name", ALL_WORKLOADS)
@pytest.mark.parametrize("on", ["llvm", LLVM(fast_math=True)], ids=["exact", "fast"])
def test_no_false_alarm_on_the_workloads(name, on):
    workload, shrunk = ALL_WORKLOADS[name], lambda n: n if n < 64 else 30 + n % 37
    shapes = [tuple(map(shrunk, shape)) for shape in workload.shapes]
    integers = {at: shrunk(n) if n < 2**31 else n for at, n in workload.integers.items()}
    inputs = workload._replace(shapes=shapes, integers=integers).inputs()
    report = testing.assert_agrees(
        call(partial(workload.function, namespaces.of_gpudsl()), *inputs), on
    )
    assert report.verdict != "chaotic"


@settings(max_examples=60)
@given(strategies.graphs(finite=False))
def test_the_strategies_make_programs_that_agree(graph):
    assert testing.assert_agrees(graph.program, "llvm").actual.unwrap().ndim <= 2


@settings(max_examples=30)
@given(strategies.tensors(gd.bfloat16, strategies.shapes(2), finite=True))
def test_the_strategy_for_tensors(x):
    assert (x.dtype, x.ndim <= 2) == (gd.bfloat16, True)
    assert gd.run(gd.download(gd.all(gd.abs(x) <= 100)), "cpu").unwrap()
