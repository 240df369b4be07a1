"""Random programs under `jvp`, `vjp` and `vmap`: the laws hold, and each interpreter agrees."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.tensor.axes import flip_axis
from gpudsl.transforms.autodiff import attention, duals, loops, slopes, transposes
from gpudsl.transforms.autodiff import rules as derivatives
from gpudsl.transforms.batching import control
from gpudsl.transforms.batching import rules as batching
from gpudsl.transforms.batching.faults import Fault
from tests.fuzz import laws
from tests.fuzz.harness import command_for, features_of, seeds, short_and_long
from tests.fuzz.programs import Features, Program
from tests.fuzz.smooth import CONTROL, MOVES, SmoothProgram
from tests.fuzz.stateful import StatefulProgram

TOLERANCES = {gd.float64: 1e-9, gd.float32: 1e-3}

# With these, small programs take the paths that are meant for large ones.
TIGHT_LIMITS = [
    (attention, "_MOST_STORED", 0),
    (attention, "_FEWEST_BLOCKS", 3),
    (loops, "_MOST_STACKED_BYTES", 0),
    (transposes, "_LONGEST_UNROLLED_WINDOW", 1),
    (control, "_MOST_UNCHECKED_TRIPS", 2),
]


def smooth(seed, features, risk=0.0):
    dtype = gd.float64 if features.float64 else gd.float32
    program = SmoothProgram(seed, features, dtype, risk)
    return laws.Problem(lambda *xs: program(*xs), program.draw, TOLERANCES[dtype])


def risky(seed, features):
    return smooth(seed, features, 0.4)


def stateful(seed, features):
    """Whole numbers, so ties are common. Its reductions are in float32."""
    program = StatefulProgram(seed, features)
    program.dtype = gd.float32

    def draw(rng):
        values = (rng.integers(-9, 10, x.shape) for x in program.arguments[:-1])
        return [*(np.asarray(x, gd.float32) for x in values), np.asarray(rng.integers(0, 4))]

    return laws.Problem(lambda *xs: program(*xs), draw, 1e-4)


def exact(seed, features):
    """All dtypes. The outputs that are judged in ulp are left out, so the rest must be equal."""
    program = Program(seed, features)
    scalar, *arrays = program.arguments

    def f(*xs):
        outputs = program(scalar, *xs)
        return [x for x, name in zip(outputs, program.inexact, strict=True) if not name]

    def draw(rng):
        return [np.asarray(rng.integers(-7, 8, x.shape)).astype(x.dtype) for x in arrays]

    return laws.Problem(f, draw, 0)


class Plan(NamedTuple):
    """How many programs run by default on `cpu`, and the least share that must not be vacuous."""

    law: Callable
    kind: Callable
    count: int
    share: float = 0.6


PLANS = [
    Plan(laws.modes_agree, smooth, 30),
    Plan(laws.modes_agree, risky, 20, 0.25),
    Plan(laws.modes_agree, stateful, 30),
    Plan(laws.differences_agree, smooth, 40),
    Plan(laws.differences_of_gradient, smooth, 10),
    Plan(laws.vmap_is_the_loop, risky, 70, 0.4),
    Plan(laws.vmap_is_the_loop, stateful, 40, 0.4),
    Plan(laws.vmap_is_the_loop, exact, 30, 0.3),
    Plan(laws.vmap_of_vmap, risky, 20, 0.3),
    Plan(laws.vmap_of_derivative, risky, 20, 0.3),
    Plan(laws.derivative_of_vmap, smooth, 15),
    Plan(laws.derivative_of_vmap, risky, 15, 0.25),
    Plan(laws.jacobian_is_the_derivative, smooth, 10),
    Plan(laws.second_orders_agree, smooth, 10),
    Plan(laws.second_orders_agree, stateful, 10),
]

# How many programs run by default on an interpreter, each under the next law. They have few moves,
# since a derivative takes seconds to compile.
COUNTS, ON_GPUS, FEW_MOVES = {"llvm": 15, "cpu": 30}, 2, 4


def name_of(plan):
    return f"{plan.law.__name__}-{plan.kind.__name__}"


def check(request, plans, target, seeds, features):
    """Fails the test, naming each seed that breaks its law. Gives how many were not vacuous."""
    reports, substantial = [], 0
    for seed in seeds:
        print(f"seed {seed}", end="\r", flush=True)
        plan = plans[seed % len(plans)]
        with pytest.MonkeyPatch.context() as patch:
            for limit in TIGHT_LIMITS * (seed % 3 == 2):
                patch.setattr(*limit)
            try:
                substantial += plan.law(laws.Trial(seed, target), plan.kind(seed, features))
            except laws.Broken as broken:
                reports.append(f"seed {seed}: {broken}\n{command_for(request, seed, 1)}")
    if reports:
        pytest.fail("\n".join([f"{len(reports)} of {len(seeds)} differ.", *reports]), pytrace=False)
    return substantial


@short_and_long
@pytest.mark.parametrize("plan", PLANS, ids=name_of)
def test_transformations_agree_with_their_laws(plan, request):
    """Each plan starts at its own seed, so that together they see more programs."""
    chosen = seeds(request, plan.count, 1000 * PLANS.index(plan))
    substantial = check(request, [plan], "cpu", chosen, features_of("cpu", request))
    assert substantial >= int(plan.share * len(chosen)), "too many programs are vacuous"


@short_and_long
def test_transformed_programs_agree_with_the_oracle(interpreter, request):
    moves = request.config.getoption("--moves") or FEW_MOVES
    features = features_of(interpreter, request)._replace(moves=moves)
    plans = [x for x in PLANS if features.float64 or x.law not in laws.NEED_FLOAT64]
    check(request, plans, interpreter, seeds(request, COUNTS.get(interpreter, ON_GPUS)), features)


@pytest.mark.sweep
def test_the_programs_reach_every_move_and_every_rule(monkeypatch):
    tables = {"jvp": derivatives.RULES, "vjp": transposes.TRANSPOSES, "vmap": batching.RULES}
    unused = {(name, key) for name, table in tables.items() for key in table}
    unused -= {("jvp", "attention"), ("vmap", "attention")}  # Only the compiler makes that call.
    unused |= {each.__name__ for each in (*MOVES, *CONTROL)}

    def noting(entry, rule):
        return lambda *given: unused.discard(entry) or rule(*given)

    for name, table in tables.items():
        for key, rule in table.items():
            monkeypatch.setitem(table, key, noting((name, key), rule))
    for seed in range(1000):
        program = SmoothProgram(seed, Features(moves=FEW_MOVES), gd.float64, 0.2)
        problem = laws.Problem(lambda *xs, f=program: f(*xs), program.draw, 0)
        rng = np.random.default_rng(seed)
        for _ in range(3):  # The program, its gradient, and the gradient of that.
            xs = problem.draw(rng)
            results = laws.result_types(problem, xs)
            if len(program.moves) > 3:  # It would be slow, and add nothing.
                break
            mapped = laws.Batch.choose(rng, xs).of(problem)
            laws.result_types(mapped, mapped.draw(rng))
            problem = laws.reverse(problem, xs, results)
        unused -= set(program.moves)
        if not unused:
            break
    assert unused == set()


def from_first_state(count, initial, advance, pull_back, *rest, run=loops.reverse_from_checkpoints):
    return run(count, initial, advance, lambda i, _, g: pull_back(i, initial, g), *rest)


def lanes_reversed(fault, failed, *rest, recording=Fault.recording):
    return recording(fault, flip_axis(failed, 0), *rest)


def constant_slope(t, y, x):
    return slopes.times(t, gd.stop_gradient((1 - y) * (1 + y)))


BUGS = {
    "a set keeps the cotangent of each duplicate": (
        Plan(laws.modes_agree, stateful, 200),
        lambda patch: patch.setattr(transposes, "_are_last", lambda *_: None),
    ),
    "a loop is reversed from its first state": (
        Plan(laws.modes_agree, smooth, 100),
        lambda patch: patch.setattr(loops, "reverse_from_checkpoints", from_first_state),
    ),
    "a slope is a little off in both modes": (
        Plan(laws.differences_agree, smooth, 40),
        lambda patch: patch.setitem(slopes.SLOPES, "atan", [lambda t, y, x: t / (1.001 + x * x)]),
    ),
    "a slope has no derivative": (
        Plan(laws.differences_of_gradient, smooth, 40),
        lambda patch: patch.setitem(slopes.SLOPES, "tanh", [constant_slope]),
    ),
    "a lane that is off takes the new value": (
        Plan(laws.vmap_is_the_loop, stateful, 100),
        lambda patch: patch.setattr(control, "_chosen", lambda lanes, mask, new, old: new),
    ),
    "the wrong lane is named": (
        Plan(laws.vmap_is_the_loop, risky, 100),
        lambda patch: patch.setattr(Fault, "recording", lanes_reversed),
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_breaks_a_law(bug, request):
    (plan, plant), features = BUGS[bug], Features(moves=FEW_MOVES)
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        duals.with_tangents.cache_clear()  # A kernel's derivative keeps its slopes.
        with pytest.raises(pytest.fail.Exception) as caught:  # noqa: PT012
            for seed in range(plan.count):
                check(request, [plan], "cpu", [seed], features)
    duals.with_tangents.cache_clear()
    assert f"--first-seed {seed} --programs 1" in str(caught.value)
    check(request, [plan], "cpu", [seed], features)
