"""The GPU benchmark checks its results and reports them. Nothing here depends on a time."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import gpu
from benchmarks.gpu_contenders import Failed
from benchmarks.gpu_workloads import cases
from benchmarks.harness import is_right
from benchmarks.workloads import WORKLOADS

TINY = 1e-5


def test_every_workload_has_a_size_for_gpus():
    assert cases().keys() == {*WORKLOADS, "copy", "matmul_float16"}


@pytest.mark.parametrize("name", cases())
def test_the_reference_is_the_checked_rows_of_the_whole_result(name):
    case = cases(TINY)[name]
    whole = np.asarray(case.workload.function(np, *case.workload.inputs()))
    part = whole if case.rows() is None else whole[case.rows()]
    assert is_right(part, case.exact())
    assert not is_right(np.asarray(part * 1.01), case.exact())


def test_only_right_results_are_timed_and_compared():
    case = cases(TINY)["gelu"]

    def contender(*answers):
        return SimpleNamespace(send=lambda _: None, recv=iter(answers).__next__)

    right = (case.exact(), 800)
    contenders = {
        "gpudsl": contender(right, [2.0]),
        "slow": contender(right, [6.0]),
        "slower": contender(right, [9.0]),
        "wrong": contender((case.exact() * np.nan, 800), [0.1]),
        "broken": contender(Failed("no memory")),
        "dying": contender(right, []),
    }
    row = gpu.measure(case, contenders, rounds=1)
    assert row.failures.keys() == {"wrong", "broken", "dying"}
    assert (row.lead(), row.fraction(bandwidth=1000)) == (3, 0.4)


def test_a_device_that_fails_conformance_is_not_timed(monkeypatch):
    commands = []

    def run(command, **_):
        commands.append(" ".join(command))
        return SimpleNamespace(returncode=1)

    monkeypatch.setattr(gpu, "choose", lambda names: names[0])
    monkeypatch.setattr(gpu.subprocess, "run", run)
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit, match="did not pass the conformance suite"):
        gpu.main()
    assert "gpudsl/testing/conformance tests/built_in --gpudsl cuda" in commands[0]


@pytest.mark.parametrize("interpreter", ["cuda-sim"], indirect=True)
def test_a_whole_run_on_the_simulator(interpreter):
    names = ["copy", "total", "softmax", "matmul_float16"]
    options = f"--on cuda-sim --scale {TINY} --rounds 1 --skip-conformance --json --peers cupy"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *names[1:], *options.split()],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert list(report["workloads"]) == names
    assert [*report["peers"], *report["missing"]] == ["cupy"]
    for name, row in report["workloads"].items():
        assert "gpudsl" in row["seconds"]
        assert (row["fraction_of_copy"] is None) == (name == "matmul_float16")
        assert f"| {name} " in done.stderr
    assert f"cuda-sim on {report['device']}" in done.stderr
