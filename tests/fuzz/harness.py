"""Runs random programs on an interpreter and on the oracle, and compares results and failures."""

import itertools
import math
import re

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.effects.jit import Jitted
from gpudsl.testing.conformance.definitions import same_bits
from gpudsl.testing.conformance.subject import Subject
from gpudsl.tracing.trace import trace
from tests.fuzz.programs import Features, Program
from tests.stages import has_short_run

# The contract's 4, and the oracle's own error. Its float32 results are rounded from float64.
ULPS = {gd.float32: 4.5, gd.float64: 5}
_ONE_IN = 5  # The share of a test's seeds that its short run takes.


def short_and_long(test):
    """Divides the test's `seeds` between a short run and a long one, which is marked `sweep`."""
    runs = ["short_run", pytest.param("long_run", marks=pytest.mark.sweep)]
    return pytest.mark.usefixtures("run_length")(pytest.mark.parametrize("run_length", runs)(test))


def features_of(target, request):
    subject = Subject(target)
    moves = request.config.getoption("--moves") or Features().moves
    has_eig = not subject.name.startswith(("metal", "opencl"))
    return Features(subject.has_float64, not subject.rounds_division, moves, has_eig)


def seeds(request, usual_count, usual_first=0):
    """What `--programs` and `--first-seed` ask for, or else this run's share of the usual ones."""
    count, first = map(request.config.getoption, ["--programs", "--first-seed"])
    first = usual_first if first is None else first
    every = range(first, first + (usual_count if count is None else count))
    if count is not None or not has_short_run(request.node):
        return every
    cut = math.ceil(usual_count / _ONE_IN)
    assert cut < usual_count, "there are too few seeds for two runs"
    return every[:cut] if request.getfixturevalue("run_length") == "short_run" else every[cut:]


def difference(program, got, want):
    """How two results of `program` differ, or None."""
    if isinstance(got, gd.GPUFailed) or isinstance(want, gd.GPUFailed):
        a, b = (x.failure() if isinstance(x, gd.GPUFailed) else None for x in (got, want))
        if a == b and a.where == b.where and re.search("out of range|assert", b.message):
            return None
        return f"it gave {a or 'values'}, and the oracle {b or 'values'}"
    for at, (a, b) in enumerate(zip(got.unwrap(), want.unwrap(), strict=True)):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"output {at} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        a, b = a.ravel(), b.ravel()
        agrees = same_bits(a, b)
        if program.inexact[at]:
            with np.errstate(invalid="ignore"):
                agrees |= (abs(a - b) <= ULPS[b.dtype.type] * np.spacing(abs(b))) & (b != 0)
        if (wrong := np.flatnonzero(~agrees)).size:
            some = wrong[:5]
            return f"output {at} has {wrong.size} wrong: at {some}, {a[some]} is not {b[some]}"
    return None


class Trial:
    """A program, traced once, and the oracle's answer to it."""

    def __init__(self, program):
        self.program = program
        self.oracle = gd.jit(program, on="cpu")
        self.expected = self.oracle(*program.arguments)

    def on(self, target, arguments):
        jitted = Jitted(self.program, target, ())
        jitted._traces = self.oracle._traces
        return jitted(*arguments)


def graph_of(jitted, program):
    return trace(jitted, tuple(program.arguments))[0].frozen.graph


def _together(trials, target):
    """The result of each, from one graph that holds them all."""
    outcome = gd.jit(
        lambda given: [each.program(*xs) for each, xs in zip(trials, given, strict=True)], on=target
    )([each.program.arguments for each in trials])
    if isinstance(outcome, gd.GPUFailed):
        return [outcome] * len(trials)
    return list(map(gd.GPUSuccess, outcome.unwrap()))


def fuzz(
    request, target, seeds, *, batch=1, kind=Program, prepare=lambda program: program.arguments
):
    """Fails the test, naming each seed that differs and showing its smallest part that does.

    Up to `batch` programs that should succeed share one build. `prepare` is called before a program
    runs alone, and gives its arguments. `kind` is the class that makes a program from a seed.
    """
    features, reports, waiting = features_of(target, request), [], []

    def alone(trial):
        return difference(trial.program, trial.on(target, prepare(trial.program)), trial.expected)

    def report(trial):
        if problem := alone(trial):
            rerun = command_for(request, trial.program.seed, 1)
            part = _smallest(trial, alone) if len(seeds) == 1 else ""
            reports.append(f"seed {trial.program.seed}: {problem}\n{rerun}{part}")
            print(reports[-1], flush=True)
        return problem

    def flush():
        prepare(waiting[0].program)
        pairs = zip(waiting, _together(waiting, target), strict=True)
        found = {each: difference(each.program, got, each.expected) for each, got in pairs}
        if any(found.values()) and not sum(bool(report(x)) for x in found if found[x]):
            first, last = (waiting[k].program.seed for k in (0, -1))
            problem, rerun = (
                max(filter(None, found.values())),
                command_for(request, first, last - first + 1),
            )
            reports.append(f"seeds {first} to {last}, only in one graph: {problem}\n{rerun}")
        waiting.clear()

    for seed in seeds:
        # If native code crashes, this is the last line that `pytest -s` has shown.
        print(f"seed {seed}", end="\r", flush=True)
        trial = Trial(kind(seed, features))
        if batch == 1 or len(seeds) == 1 or isinstance(trial.expected, gd.GPUFailed):
            report(trial)
        else:
            waiting.append(trial)
        if len(waiting) == batch or (waiting and seed == seeds[-1]):
            flush()
    if reports:
        head = f"{len(reports)} of {len(seeds)} differ. A seed that is run alone is also cut down."
        pytest.fail("\n".join([head, *reports]), pytrace=False)


def command_for(request, first, count):
    options = {name: request.config.getoption(name) for name in ("--gpudsl", "--moves")}
    options |= {"--first-seed": first, "--programs": count}
    given = " ".join(f"{name} {value}" for name, value in options.items() if value is not None)
    return f'    pytest "{request.node.nodeid}" {given}'


def _smallest(trial, differs):
    """The first of the program's tensors that is wrong when it is the only output."""
    seed, features = trial.program.seed, trial.program.features
    for moves in range(1, features.moves + 1) if isinstance(trial.program, Program) else ():
        for only in itertools.count():
            part = Trial(Program(seed, features, moves, only))
            if not part.program.inexact:
                break
            if problem := differs(part):
                graph = graph_of(part.oracle, part.program)
                return f"\nAfter the moves {part.program.moves}, {problem}\n{graph}"
    return f"\nNo one tensor is wrong alone.\n{graph_of(trial.oracle, trial.program)}"
