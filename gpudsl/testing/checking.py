"""`check`: runs a program on a target and on the oracle, and finds where they diverge."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from gpudsl.base.errors import GPUError, InvalidArgument, Unsupported
from gpudsl.effects.program import GPU, not_a_program
from gpudsl.effects.results import GPUFailed
from gpudsl.effects.runloop import run
from gpudsl.graph import primitives as p
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.graph import Path, is_multi_result
from gpudsl.graph.node import line_at
from gpudsl.interpreters.cpu import CPU
from gpudsl.interpreters.cpu.perturbed import Perturbed
from gpudsl.runtime.connection import plan_of
from gpudsl.runtime.interpreter import Interpreter
from gpudsl.runtime.observing import Event, observing
from gpudsl.runtime.regions import RegionPath, current_path, tracked
from gpudsl.runtime.session import Target, session_for
from gpudsl.testing.associativity import counterexamples
from gpudsl.testing.cases import Case, Launch, downloaded, launches_of, run_all_on
from gpudsl.testing.judging import Difference, Judgement, Tolerance, judge
from gpudsl.testing.reports import Report
from gpudsl.testing.reproducers import reproducer
from gpudsl.testing.shrinking import Shrinker

_LONG_CHAIN = 200  # So many operations are taken for a Python loop that tracing unrolled.
_NO_GRAPH = "each graph agrees alone: look at the transfers, or at a callback that is not pure"


def check(
    program: GPU[Any],
    on: Target | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Compares what `program` gives on a target with what it gives on the oracle.

    The oracle runs all of it, whatever targets it names. Failures agree by kind. A difference
    passes if the program's own rounding explains it, or if you give a tolerance, by that. Where
    that allows an error as large as the values, the report is `inconclusive`. The program is run
    several times, so its callbacks must be pure. A `reduce` or a `scan` whose function is not
    associative has no one meaning, and is reported as diverged. On the oracle, a `timeout` expires
    if and only if it did on the target.

    Raises:
        InvalidArgument: If `program` is not one, or a tolerance is not a number from 0 up.
    """
    if not isinstance(program, GPU):
        raise not_a_program("what check was given", program)
    for name, value in {"rtol": rtol, "atol": atol}.items():
        if value is not None and not (isinstance(value, Real) and 0 <= value < math.inf):
            raise InvalidArgument(f"{name} must be a finite number from 0 up, not {value!r}")
    is_given = rtol is not None or atol is not None
    tolerance = Tolerance(float(rtol or 0), float(atol or 0)) if is_given else None
    report, judgement, used, launches = _compare(program, on, tolerance)
    for case, work, _ in launches if report.ok else ():
        if found := next(counterexamples(case, tolerance), None):
            return report._not_associative(found, line_at(work.lines, found.path))
    if report.ok and not judgement.is_far:
        return report
    if report.ok:
        is_long = sum(len(case.operations()) for case, _, _ in launches) >= _LONG_CHAIN
        if not (is_long or any(_is_iterative(case) for case, _, _ in launches)):
            return report
        report = replace(report, verdict="chaotic")
    for (case, work, _), target in zip(launches, used, strict=True):
        # Chaos hides a fault, unless each launch and iteration starts from the oracle's values.
        # An only launch has just been judged so.
        whole = [] if report.ok and len(launches) == 1 else [case]
        for candidate in (*whole, *(case.first_iterations(1) if report.ok else ())):
            if target and (difference := _differs(target, tolerance, candidate)):
                shrinker = Shrinker(candidate, difference, partial(_differs, target, tolerance))
                return _localised(report, shrinker, work, target, tolerance)
    if report.ok:
        return report
    if isinstance(report.actual, GPUFailed):
        return replace(report, where=report.actual.failure().where)
    return replace(report, _note=_NO_GRAPH)


def assert_agrees(
    program: GPU[Any],
    on: Target | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Like `check`, but raises `AssertionError` unless the report is `ok`.

    The error prints the report, and has it as `.report`.
    """
    __tracebackhide__ = True
    report = check(program, on, rtol=rtol, atol=atol)
    if not report.ok:
        script = report.reproducer or ""
        error = AssertionError(f"{report}\n\n{script if len(script) < 4000 else ''}".rstrip())
        error.report = report  # type: ignore[attr-defined]
        raise error
    return report


def _compare(
    program: GPU[Any], on: Target | None, tolerance: Tolerance | None
) -> tuple[Report, Judgement, Sequence[Interpreter | None], list[Launch]]:
    # In each region, the interpreter that ran each graph, and whether the last has refused.
    ran_on = defaultdict[RegionPath, list[Interpreter | None]](list)
    refused: dict[RegionPath, bool] = {}

    def record(event: Event) -> None:
        if event.kind == "compile":
            if refused.get(region := current_path()):  # A preference list has fallen back.
                ran_on[region].pop()
            ran_on[region].append(event.interpreter)
            refused[region] = isinstance(event.error, Unsupported)

    with observing(record), tracked() as root:
        actual = downloaded(run(program, on))
    in_order = (target for region in sorted(ran_on) for target in ran_on[region])
    targets = [target for target in dict.fromkeys(in_order) if target]
    names = [target.name for target in targets]
    with contextlib.suppress(GPUError):
        names = names or [session_for(on)._first_connection().name]
    expected, launches = launches_of(program, root.expired)
    remaining = defaultdict(lambda: iter([]), {region: iter(x) for region, x in ran_on.items()})
    used = [next(remaining[launch.region], None) for launch in launches]
    judgement = judge(
        actual,
        expected,
        lambda seed, gain: run_all_on(Perturbed(seed, gain, targets), program, root.expired),
        tolerance,
    )
    name = " and ".join(dict.fromkeys(names)) or str(on)
    verdict, difference, _, is_blind = judgement
    report = Report(verdict, name, actual, expected, inconclusive=is_blind, _result=difference)
    return report, judgement, used, launches


def _differs(target: Interpreter, tolerance: Tolerance | None, case: Case) -> Difference | None:
    actual, expected = case.run(target), case.run(CPU())
    judgement = judge(
        actual, expected, lambda seed, gain: case.run(Perturbed(seed, gain, [target])), tolerance
    )
    return judgement.difference if judgement.verdict == "diverged" else None


def _is_iterative(case: Case) -> bool:
    ops = (step.op for _, step, _ in case.graph.nested())
    return any(isinstance(x, p.Loop) or (isinstance(x, p.Run) and x.program.may_go_on) for x in ops)


def _localised(
    report: Report,
    shrinker: Shrinker,
    work: Frozen,
    target: Interpreter,
    tolerance: Tolerance | None,
) -> Report:
    """Shrinks a diverging case, and adds the operation at fault and a reproducer to `report`."""
    shrinker.shrink_graph()
    case, fault = shrinker.case, shrinker.difference
    path = case.origins[max(case.operations() or case.graph.outputs)]
    shrinker.shrink_data()
    step = work.graph.step_at(path)

    def fails(program: GPU[Any]) -> bool:
        return not _compare(program, target, tolerance)[0].ok

    return replace(
        report,
        verdict="diverged",
        inconclusive=False,
        where=line_at(work.lines, path),
        operation=step.name + f", {step.kind}" * (not is_multi_result(step.op)),
        kernel=_kernel_computing(target, work, path),
        reproducer=reproducer(shrinker.case, target, tolerance, fails),
        operations=len(shrinker.case.operations()),
        _fault=fault,
    )


def _kernel_computing(target: Interpreter, work: Frozen, path: Path) -> str | None:
    try:
        kernels = plan_of(work, target, None).kernels
    except GPUError:
        return None
    for number, kernel in enumerate(kernels):
        if any(step[: len(path)] == path for step in kernel.steps):
            return f"{number} of {len(kernels)}, {kernel.emitter}: {kernel.summary}"
    return None
