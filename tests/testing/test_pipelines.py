"""The tools for programs, on programs that have branches, deadlines and streams."""

import json
import operator
import threading
import time

import numpy as np

import gpudsl as gd
from gpudsl import testing
from gpudsl.interpreters import CPU
from gpudsl.testing.conformance.concurrency import PATIENCE_SECONDS
from tests.effects.pipelines import forever

DATA = np.random.default_rng(0).standard_normal((4, 300)).astype(np.float32)


def pipeline(f=gd.tanh):
    rows = gd.Stream.of(DATA).through(gd.upload).prefetch(2).map(lambda x: f(x).sum())
    total = rows.fold(operator.add, np.float32(0))
    largest = gd.upload(DATA).map(gd.max).flat_map(gd.download)
    other = gd.bracket(gd.open_session("cpu"), largest.on, gd.close_session)
    return gd.parallel([total, other.timeout(3600)]).flat_map(gd.download)


class Wrong(CPU):
    """Its `exp` is off by a hundredth."""

    def _settings(self):
        def adjust(op, _operands, x, _dtype):
            return x * 1.01 if getattr(op, "name", "") == "exp" else x

        return super()._settings()._replace(adjust=adjust)


def test_check_agrees_and_finds_the_line_in_a_branch_whatever_the_order_of_launches():
    assert testing.check(pipeline(), "llvm").ok
    x, runs = gd.asarray(DATA), []
    faulty = gd.download(gd.exp(x)).on(Wrong())

    def late(on_run):
        return gd.defer(lambda: time.sleep(0.05 * (len(runs) == on_run)))

    branches = [late(1).flat_map(lambda _: faulty), late(2).flat_map(lambda _: gd.download(-x))]
    report = testing.check(gd.defer(lambda: runs.append(1) or gd.parallel(branches)), "cpu")
    assert (report.verdict, report.operation) == ("diverged", "exp, float32[4, 300]")


def test_on_the_oracle_a_timeout_expires_only_if_it_did_on_the_target():
    def slow_on(name):
        work = gd.active_backend().flat_map(lambda on: forever() if on == name else gd.pure(1))
        return work.timeout(0.2).recover(lambda _: gd.pure(2))

    def sleepy(on):
        return time.sleep(0.3 * (on == "cpu"))

    program = gd.parallel([slow_on("llvm"), gd.active_backend().map(sleepy).timeout(0.2)])
    report = testing.check(program, "llvm")
    while isinstance(report.actual, gd.GPUFailed):  # The machine stalled for the whole deadline.
        assert report.verdict == "identical"
        report = testing.check(program, "llvm")
    assert (report.verdict, report.expected) == ("identical", gd.GPUSuccess([2, None]))


def test_a_sweep_fails_each_effect_of_each_branch_once_and_retry_recovers():
    sweep = testing.fault_sweep(pipeline(), "llvm")
    assert sweep, sweep
    kinds = [fault.effect for fault in sweep.faults]
    assert [kinds.count(x) for x in ("upload", "launch", "download")] == [5, 5, 2]
    assert all(isinstance(fault.outcome, gd.GPUFailed) for fault in sweep.faults)
    retried = testing.fault_sweep(pipeline().retry(1), "llvm")
    assert retried
    assert all(fault.outcome == retried.clean for fault in retried.faults[1:])


def test_a_sweep_finds_a_session_that_a_branch_leaks():
    leaky = gd.open_session("cpu").flat_map(
        lambda s: gd.upload(DATA).on(s).flat_map(lambda _: gd.close_session(s))
    )
    sweep = testing.fault_sweep(gd.parallel([leaky]), "cpu")
    assert [x.effect for x in sweep.faults if x.open_sessions] == ["upload"]


def test_the_chrome_trace_has_a_lane_for_each_branch_and_prefetch():
    profile = gd.profile(pipeline(), "llvm")
    events = json.loads(profile.chrome_trace())["traceEvents"]
    names = {x["tid"]: x["args"]["name"].partition(" at ")[0] for x in events if x["ph"] == "M"}
    lanes = {(names[x["tid"]], x["cat"]) for x in events if x["ph"] == "X"}
    assert {x for x in lanes if x[1] in ("upload", "kernel")} == {
        ("branch 0 / prefetch", "upload"),
        ("branch 0", "kernel"),
        ("branch 1", "upload"),
        ("branch 1", "kernel"),
    }


def test_time_in_which_lanes_overlap_is_counted_once():
    barrier = threading.Barrier(4, timeout=PATIENCE_SECONDS)

    class Slow(testing.doubles.Proxy):
        def _before(self, effect):
            if effect.kind == "upload":
                barrier.wait(), time.sleep(0.05)

    profile = gd.profile(gd.parallel([gd.upload(DATA)] * 4), Slow("cpu"))
    assert 0 <= float(repr(profile).split()[4]) <= 1e3 * profile.seconds
