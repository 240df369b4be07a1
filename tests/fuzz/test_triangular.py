"""Random triangular loops against the oracle: where skipping a product with zero would go wrong."""

from collections import Counter

import gpudsl as gd
from gpudsl.compiler.lower import masked_products
from tests.compiler.test_materialised import plan_of
from tests.fuzz.harness import difference, seeds, short_and_long
from tests.fuzz.triangular import TriangularProgram

DRAWS = 6  # Sets of arguments for each program.


@short_and_long
def test_triangular_programs_agree_with_the_oracle(request):
    for seed in seeds(request, 15):
        program = TriangularProgram(seed)
        ours, oracle = (gd.jit(program, on=on) for on in ("llvm", "cpu"))
        for number in range(DRAWS):
            arguments = program.arguments(number)
            problem = difference(program, ours(*arguments), oracle(*arguments))
            assert problem is None, f"seed {seed}, arguments {number}"


def test_the_programs_reach_each_rule(monkeypatch):
    fired = Counter()

    def count(owner, name):
        rule = getattr(owner, name)

        def counted(*arguments):
            fired[name] += (result := rule(*arguments)) is not None
            return result

        monkeypatch.setattr(owner, name, counted)

    for name in ("sum", "update", "gather"):
        count(masked_products._Narrowing, name)
    for name in ("add_mask", "_nonzero_span"):
        count(masked_products, name)
    for program in map(TriangularProgram, (6, 8)):
        plan_of(program, *program.arguments(0), on="llvm")
    assert len(+fired) == 5, fired
