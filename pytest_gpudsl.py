"""The pytest plugin: a test that takes `interpreter` runs on each one that is available.

pytest loads this in every project of an environment that has gpudsl. So it lives outside the
package, and imports it only when a test or the command line asks for an interpreter.
"""

import re
from functools import cache

import pytest

_FIXTURE = "gpudsl_interpreter"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gpudsl").addoption(
        "--gpudsl",
        metavar="NAMES",
        help="comma-separated interpreters for the `interpreter` fixture, each of which must work "
        "(default: all that are installed, skipping those that are unavailable)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "sweep: a slow test, as the longest of gpudsl's suite are")
    if names := named(config):
        known = installed()
        if unknown := [name for name in names if name not in known]:
            raise pytest.UsageError(f"--gpudsl takes names from {known}, not {unknown}")


def named(config: pytest.Config) -> list[str]:
    """The interpreters on the command line."""
    option = config.getoption("gpudsl")
    return [] if option is None else list(dict.fromkeys(map(str.strip, option.split(","))))


def installed() -> list[str]:
    """The built-in interpreters, and those that other packages register."""
    from gpudsl.runtime.registry import interpreter_names

    return interpreter_names()


@cache
def why_unavailable(name: str) -> str | None:
    """What stops the interpreter from opening, or None."""
    import gpudsl as gd

    outcome = gd.run(gd.pure(None), name)
    return outcome.failure().message if isinstance(outcome, gd.GPUFailed) else None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # A project's own `interpreter`, as a fixture or a parameter, does not bring this one in.
    if _FIXTURE not in metafunc.fixturenames:
        return
    for mark in metafunc.definition.iter_markers("parametrize"):
        given = re.findall(r"\w+", str(mark.args[0] if mark.args else mark.kwargs["argnames"]))
        if {"interpreter", _FIXTURE}.intersection(given):
            return
    metafunc.parametrize(_FIXTURE, named(metafunc.config) or installed(), indirect=True)


def _available(name: str, config: pytest.Config) -> str:
    if why := why_unavailable(name):
        if name in named(config):
            pytest.fail(f"{name} is unavailable: {why}", pytrace=False)
        pytest.skip(f"{name} is unavailable: {why}")
    return name


@pytest.fixture
def gpudsl_interpreter(request: pytest.FixtureRequest) -> str | None:
    """`interpreter`, for a project in which that name is taken."""
    return _available(request.param, request.config) if hasattr(request, "param") else None


@pytest.fixture
def interpreter(request: pytest.FixtureRequest, gpudsl_interpreter: str | None) -> str:
    """The name of each of gpudsl's interpreters in turn. `--gpudsl` picks some."""
    if hasattr(request, "param"):  # The test has chosen, with `indirect=True`.
        return _available(request.param, request.config)
    if gpudsl_interpreter is None:
        pytest.fail("name `interpreter` as an argument, so that pytest can repeat the test")
    return gpudsl_interpreter
