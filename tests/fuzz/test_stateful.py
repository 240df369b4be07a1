"""Random programs with loops and updates against the oracle: where work in place would go wrong."""

import pytest

from tests.fuzz.harness import fuzz, seeds, short_and_long
from tests.fuzz.loop_shapes import SweepProgram, TriangleProgram, UpdateProgram
from tests.fuzz.stateful import LargeStatefulProgram, StatefulProgram

# How many programs run by default, and how many share one build.
PLANS = {"cpu": (3, 3), "llvm": (80, 1), "jax": (4, 1), "opencl": (3, 3)}
ON_SIMULATORS = (12, 6)


@short_and_long
def test_stateful_programs_agree_with_the_oracle(interpreter, request):
    count, batch = PLANS.get(interpreter, ON_SIMULATORS)
    fuzz(request, interpreter, seeds(request, count), batch=batch, kind=StatefulProgram)


@short_and_long
def test_sweeps_agree_with_the_oracle(interpreter, request):
    count, batch = PLANS.get(interpreter, ON_SIMULATORS)
    fuzz(request, interpreter, seeds(request, min(count, 12)), batch=batch, kind=SweepProgram)


@pytest.mark.parametrize("interpreter", ["cuda-sim"], indirect=True)
def test_triangular_nests_agree_with_the_oracle_on_a_gpu(interpreter, request):
    fuzz(request, interpreter, seeds(request, 3), batch=3, kind=TriangleProgram)


@short_and_long
def test_updates_agree_with_the_oracle(interpreter, request):
    count, batch = PLANS.get(interpreter, (2, 2))
    fuzz(request, interpreter, seeds(request, min(count, 2)), batch=batch, kind=UpdateProgram)


@short_and_long
def test_large_stateful_programs_agree_with_the_oracle(request):
    fuzz(request, "llvm", seeds(request, 15), kind=LargeStatefulProgram)
