"""Random programs against the oracle, on each interpreter as users get it."""

import re
import typing

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.graph import primitives
from gpudsl.graph.scalar_ops import SCALAR_OPS
from gpudsl.interpreters import CPU, Executable, HostDevice
from gpudsl.interpreters.cpu import oracle, reductions
from tests.fuzz.harness import fuzz, graph_of, seeds, short_and_long
from tests.fuzz.moves import INEXACT, MOVES
from tests.fuzz.programs import Features, Program

# How many programs run by default, and how many share one build. On `cpu`, that sharing is
# itself what is tested.
PLANS = {"cpu": (30, 10), "llvm": (100, 1), "jax": (30, 1)}
ON_GPUS = (10, 10)


@short_and_long
def test_random_programs_agree_with_the_oracle(interpreter, request):
    count, batch = PLANS.get(interpreter, ON_GPUS)
    fuzz(request, interpreter, seeds(request, count), batch=batch)


def steps_of(graph):
    for step in graph.steps:
        yield step
        for body in getattr(step.op, "bodies", ()):
            yield from steps_of(body)


@pytest.mark.sweep
def test_the_programs_use_every_move_and_every_operation():
    moves, ops = set(), set()
    wanted = set(typing.get_args(primitives.Primitive)) | set(SCALAR_OPS) - {"bitcast"}
    for seed in range(3000):
        program = Program(seed, Features())
        for step in steps_of(graph_of(gd.jit(program), program)):
            ops |= {type(step.op), getattr(step.op, "name", None)}
        moves.update(program.moves)
        if wanted <= ops and len(moves) == len(set(MOVES)):
            break
    assert wanted - ops == set()
    assert moves == {each.__name__ for each in MOVES}


def first_wins(combine, x, positions, updates, scatter=reductions.scatter):
    return scatter(combine, x, positions[::-1], updates[::-1])


def rough(name, *xs, apply=oracle.apply):
    return apply(name, *xs) * (1 + 2.0**-19) if name in INEXACT else apply(name, *xs)


BUGS = {
    "the first set wins": (reductions, "scatter", first_wins),
    "functions are 16 ulp off": (oracle, "apply", rough),
    "a scan runs backwards": (
        reductions,
        "scan",
        lambda monoid, x, axis, scan=reductions.scan: scan(monoid, np.flip(x, axis), axis),
    ),
    "the wrong index is named": (
        oracle,
        "out_of_range",
        lambda index, *rest, error=oracle.out_of_range: error(index + 1, *rest),
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_and_its_seed_reported(bug, request):
    class Buggy(HostDevice):
        def compile(self, graph):
            def run(*arguments):
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(*BUGS[bug])
                    return oracle.evaluate(graph, *arguments)

            return Executable(run)

    class Planted(CPU):
        def open(self, device):
            return Buggy()

    with pytest.raises(pytest.fail.Exception) as caught:
        fuzz(request, Planted(), range(60), batch=10)
    seed = int(re.search(r"--first-seed (\d+) --programs 1\b", str(caught.value))[1])
    with pytest.raises(pytest.fail.Exception, match=rf"(?s)seed {seed}: .*return %"):
        fuzz(request, Planted(), [seed])
