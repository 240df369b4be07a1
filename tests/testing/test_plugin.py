"""The pytest plugin and the conformance suite, as another project uses them."""

import pytest


@pytest.fixture
def run(pytester):
    def run(text, *options):
        pytester.makepyfile(text)
        return pytester.runpytest_subprocess("-q", "-p", "no:hypothesispytest", *options)

    return run


@pytest.mark.sweep
def test_the_fixture_and_the_option(run):
    text = """
        def test_name(interpreter):
            assert interpreter != "llvm"
    """
    run(text, "--gpudsl=cpu,llvm").assert_outcomes(passed=1, failed=1)
    assert "not ['nothing']" in run(text, "--gpudsl=nothing").stderr.str()
    outcomes = run(text).parseoutcomes()
    assert outcomes["passed"] + outcomes.get("skipped", 0) == 7


def test_it_costs_other_projects_nothing(run):
    text = """
        import sys, pytest

        @pytest.fixture
        def interpreter():
            return "python"

        def test_own(interpreter):
            assert interpreter == "python"
            assert "pytest_gpudsl" in sys.modules and "gpudsl" not in sys.modules
    """
    run(text).assert_outcomes(passed=1)


@pytest.mark.sweep
def test_a_third_party_runs_the_suite_in_three_lines(run):
    text = """
        from gpudsl.interpreters import CPU
        from gpudsl.testing import Faulty
        from gpudsl.testing.conformance import suite

        class Mine(CPU):
            name = "mine"

        class Broken(Faulty):
            name = "broken"

        TestMine = suite(Mine())
        TestBroken = suite(Broken("cpu", times=None))
    """
    assert run(text, "-k", "TestMine and (views or transfers)").ret == 0
    outcomes = run(text, "-k", "TestBroken and views").parseoutcomes()
    assert outcomes["failed"] > outcomes.get("passed", 0)
