"""The GPU check finds wrong results, outlives failures and reports them. No test asserts a time."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import gpu_functions, namespaces
from benchmarks.gpu_check import libraries, sanitizer, timing_table, timings
from benchmarks.gpu_check.__main__ import parse
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.stage import Stage
from benchmarks.gpu_check.workers import ROOT, Failed, Skipped, TimedOut, Worker
from benchmarks.gpu_workloads import all_cases
from benchmarks.harness import matches
from benchmarks.workloads import WORKLOADS
from tests.gpus import planned_kernels
from tests.tools import script

TINY = 1e-5
# Installed for the tests, and perhaps not on a borrowed machine.
UNNEEDED = ("llvmlite", "hypothesis", "xdist", "skimage", "PIL", "rich", "typer", "torch", "cupy")

on_the_simulator = pytest.mark.parametrize("interpreter", ["cuda-sim"], indirect=True)


def new_stage(folder, *options):
    report = Report(folder)
    report.begin_run({})
    return Stage("stage", parse(["--on", "cuda-sim", *options]), report)


def saved_rows(folder, stage="stage"):
    return json.loads((folder / "report.json").read_text())["stages"][stage]


def statuses(rows):
    return {name: row["status"] for name, row in rows.items()}


def python(folder, *arguments, missing=()):
    """Runs Python in the checkout, where importing any of `missing` fails."""
    (blocked := folder / "-".join(["without", *missing])).mkdir(exist_ok=True)
    for name in missing:
        (blocked / f"{name}.py").write_text(
            f"raise ModuleNotFoundError(\"No module named '{name}'\")"
        )
    environment = os.environ | {"PYTHONPATH": str(blocked)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def gpu_check(folder, *options, missing=UNNEEDED):
    command = "-m", "benchmarks.gpu_check", "--on", "cuda-sim", "--jobs", "1", "--report", folder
    return python(folder, *command, *options, missing=missing)


def test_every_workload_has_a_size_for_gpus():
    assert all_cases().keys() > {*WORKLOADS, *sanitizer.SAMPLE}


@pytest.mark.sweep
def test_the_sanitizers_small_workloads_reach_the_emitters_of_the_large_ones():
    def emitters(name, scale):
        return {
            x.emitter for x in planned_kernels(all_cases(scale)[name].workload, "cuda", "sm_90")
        }

    for name in sanitizer.SAMPLE:
        assert emitters(name, sanitizer.scale_of(name)) >= emitters(name, 1) - {"blas"}, name


@pytest.mark.parametrize("name", all_cases())
def test_the_reference_is_the_sample_of_the_whole_result(name):
    case = all_cases(TINY)[name]
    whole = np.asarray(case.workload.function(namespaces.of_numpy(), *case.workload.inputs()))
    assert matches(case.sample(whole), case.reference())
    assert not matches(case.sample(np.asarray(whole * 1.01)), case.reference())


@pytest.mark.sweep
def test_jax_computes_each_workload_that_only_gpus_run():
    names = [
        name
        for name, case in all_cases().items()
        if case.workload.function.__module__ == gpu_functions.__name__
    ]
    with closing(Worker()) as worker:  # A peer's settings are those of its whole process.
        for name in names:
            case = all_cases(TINY)[name]
            # On a CPU it has no attention in float16.
            case = case._replace(workload=case.workload._replace(dtype="float32"))
            loaded = worker.call(300, libraries.load, "jax.jit", "cuda-sim", True, case)
            assert matches(loaded.sample, case.reference()), name


def test_a_large_result_is_sampled_up_to_its_last_element(monkeypatch):
    monkeypatch.setattr("benchmarks.gpu_workloads._CHECKED_ELEMENTS", 500)
    case = all_cases(TINY)["symmetrize"]
    whole = case.workload.function(np, *case.workload.inputs())
    assert case.sample(whole).size < whole.size
    assert matches(case.sample(whole), case.reference())
    whole[-1, -1] += 1
    assert not matches(case.sample(whole), case.reference())


def test_a_crash_a_hang_or_an_error_costs_one_row(tmp_path, monkeypatch):
    def hurried(worker, seconds, row, call=Worker.call):
        """Only the row that hangs has a short limit, since a process may be slow to start."""
        return call(worker, seconds / 100 if row is signal.pause else seconds, row)

    monkeypatch.setattr(Worker, "call", hurried)
    process = partial(eval, "str(__import__('os').getpid())")
    rows = {
        "first": process,
        "second": process,
        "error": partial(int, "x"),
        "after the error": process,
        "crash": partial(signal.raise_signal, signal.SIGKILL),
        "hang": signal.pause,
        "last": partial((tmp_path / "report.md").read_text),
    }
    new_stage(tmp_path, "--row-limit", "100").run_rows(rows, jobs=1)
    found = saved_rows(tmp_path)
    failed = [name for name, status in statuses(found).items() if status != "passed"]
    assert failed == ["error", "crash", "hang"]
    details = {name: row["detail"] for name, row in found.items()}
    assert details["first"] == details["second"] != details["after the error"]
    assert details["error"].startswith("ValueError: invalid literal")
    assert details["crash"].startswith("its process ended with -9")
    assert details["hang"].startswith("no answer in 1 s")
    assert "- stage: 3 failed, 1 not run, 3 passed" in details["last"]


def test_rows_past_the_budget_are_not_run_until_they_are_resumed(tmp_path):
    new_stage(tmp_path, "--only", "early").run_rows({"early": str, "other": str}, jobs=1)
    new_stage(tmp_path, "--budget", "0.2").run_rows({"cut": signal.pause, "late": str}, jobs=1)
    assert statuses(saved_rows(tmp_path)) == {
        "early": "passed",
        "cut": "not run",
        "late": "not run",
    }
    new_stage(tmp_path, "--resume").run_rows(dict.fromkeys(["early", "cut", "late"], str), jobs=2)
    found = [(row["status"], row["run"]) for row in saved_rows(tmp_path).values()]
    assert found == [("passed", 0), ("passed", 2), ("passed", 2)]


def test_only_right_results_are_timed_and_compared(tmp_path):
    def worker(*answers):
        def call(*_, remaining=iter(answers)):  # noqa: B008
            if isinstance(answer := next(remaining), Exception):
                raise answer
            return answer

        return SimpleNamespace(call=call)

    case = all_cases(TINY)["gelu"]
    right = libraries.Loaded(case.reference(), 800, 1.0)
    wrong = right._replace(sample=right.sample * np.nan)
    comparison = timings.Comparison(new_stage(tmp_path))
    comparison.reference_worker = worker(*[case.reference()] * 3)
    comparison.workers = {
        "gpudsl": worker(right, 1.0, right, 2.0, wrong),
        "slow": worker(right, 0.8, right, 6.0, right, 1.0),
        "wrong": worker(wrong, wrong, wrong),
        "hanging": worker(right, TimedOut("no answer"), TimedOut("no answer")),
    }
    with ThreadPoolExecutor() as pool:
        for name in ("copy", "gelu", "last"):
            comparison.measure(pool, name, case)
    rows = saved_rows(tmp_path)
    assert statuses(rows) == {"copy": "passed", "gelu": "passed", "last": "failed"}
    assert rows["copy"]["errors"].keys() == {"wrong", "hanging"}
    assert rows["last"]["errors"]["hanging"] == "it was too slow before"
    table, bandwidth, peers = timing_table.sections(rows)
    assert "| gelu | 2000 | 6000 | 40% | 3 |\n| last |  | 1000 |  |  |" in table
    assert bandwidth.endswith("Under 85% of it: copy, gelu.")
    assert peers == "Behind the fastest peer: copy. Geometric mean: 1.55."


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("echo '=== ERROR SUMMARY: 2 errors'; exit 1", Failed, "ERROR SUMMARY: 2 errors"),
        ("echo '=== RACECHECK SUMMARY: 1 hazard displayed'", Failed, "1 hazard"),
        ("echo '=== ERROR SUMMARY: 0 errors'; exit 1", Failed, "exit status 1"),
        ("true", Failed, "no summary"),
        ("echo '=== Error: Device not supported'; exit 1", Skipped, "does not support"),
    ],
)
def test_the_sanitizer_must_say_that_it_found_nothing(tmp_path, body, error, message):
    script(tmp_path / "tool", body)
    with pytest.raises(error, match=message):
        sanitizer.check(str(tmp_path / "tool"), "memcheck", "cuda-sim", TINY, "gelu")


@pytest.mark.parametrize(
    "options",
    [
        "speed",
        "--scale 0",
        "--scale nan",
        "--jobs 0",
        "--only (",
        "--sanitizer /absent",
        "--on cpu",
    ],
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(SystemExit, match="2"):
        parse(options.split())


def test_another_report_is_not_overwritten(tmp_path):
    (tmp_path / "report.json").write_text("[1]")
    assert "was not written by this command" in gpu_check(tmp_path).stderr
    assert (tmp_path / "report.json").read_text() == "[1]"


@pytest.mark.sweep
@on_the_simulator
def test_the_conformance_stage_has_every_test_and_fixture_without_llvmlite(interpreter, tmp_path):
    program = """if True:
        from benchmarks.gpu_check.pytest_runner import collect
        tests, problems = collect("cuda", "--setup-plan")
        assert not problems, problems
        print(*(f"found {test}" for test in tests), sep="\\n")
    """
    ours = python(tmp_path, "-c", program, missing=UNNEEDED)
    assert ours.returncode == 0, ours.stderr
    folders = "gpudsl/testing/conformance", "tests/built_in"
    options = "--collect-only", "-q", "--gpudsl=cuda", "-k", "not test_vendor_checks"
    usual = python(tmp_path, "-m", "pytest", *options, *folders).stdout

    def functions(tests):
        return sorted(re.findall(r"(\S+::\w+)(?=\[(?:.*-)?cuda(?!-sim)[]-])", tests))

    found = functions(ours.stdout[ours.stdout.index("\nfound ") :])
    assert found == functions(usual)
    assert any("test_hardware" in test for test in found)


@pytest.mark.sweep
@on_the_simulator
def test_the_stages_run_singly_on_the_simulator_and_add_to_one_report(interpreter, tmp_path):
    script(tool := tmp_path / "tool", 'shift 6; "$@" && echo "=== ERROR SUMMARY: 0 errors"')
    without_pytest = (*UNNEEDED, "pytest", "ml_dtypes", "scipy", "mpmath")
    timed = "copy|small_round_trip|^sort$|segment_sum|convolution$|overlap"
    for options, missing in [
        (["smoke"], without_pytest),
        (["conformance", "--tests", "3"], UNNEEDED),
        (["timings", "--only", timed, "--peers", "cupy", "jax.jit", "--cpu-peers"], UNNEEDED),
        (["sanitizer", "--sanitizer", tool, "--only", "memcheck sort$"], without_pytest),
    ]:
        done = gpu_check(tmp_path, *options, missing=missing)
        assert done.returncode == 0, done.stdout + done.stderr
    report = Report(tmp_path)
    assert {stage: report.tally(stage) for stage in report.stages} == {
        "smoke": f"{1 + len(all_cases())} passed",
        "conformance": "4 passed",
        "timings": "1 skipped, 7 passed",
        "sanitizer": "1 passed",
    }
    assert report.stages["timings"]["sort"]["seconds"].keys() == {"gpudsl", "jax.jit"}
    markdown = (tmp_path / "report.md").read_text()
    for line in (f"| numpy | {np.__version__} |", "| card | simulated sm_90 |", "| jax.jit ms |"):
        assert line in markdown


@on_the_simulator
def test_a_failed_stage_does_not_stop_the_next(interpreter, tmp_path):
    done = gpu_check(tmp_path, "conformance", "sanitizer", missing=["pytest"])
    assert done.returncode == 1
    assert "conformance: 1 failed\nsanitizer: 1 skipped" in done.stdout
