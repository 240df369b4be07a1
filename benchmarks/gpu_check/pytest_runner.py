"""Collects and runs one interpreter's tests in this process, through pytest.

The checkout's `conftest.py` needs llvmlite and Hypothesis, so `_Plugin` has the fixtures instead.
"""

import os
import re
import signal
from collections.abc import Iterator
from functools import partial
from typing import Any

import pytest

import gpudsl as gd
from benchmarks.gpu_check.workers import ROOT, Failed, Skipped
from gpudsl import interpreters
from gpudsl.runtime import registry

FOLDERS = ("gpudsl/testing/conformance", "tests/built_in")
_IGNORED = "tests/built_in/test_vendor_checks.py"  # It tests `conftest.py`.
# The fixtures whose parameter names an interpreter.
_INTERPRETER_FIXTURES = ("gpudsl_interpreter", "interpreter", "call", "compiling", "real")
_MISSING_PACKAGE = re.compile(r"No module named '(?!gpudsl|tests|benchmarks|llvmlite)(\w+)")


class _AbsentLLVM(gd.Interpreter):
    """Without llvmlite, it lets the test files that name `llvm` or `LLVM` be imported."""

    name = "llvm"

    def devices(self) -> list[gd.DeviceInfo]:
        raise gd.DeviceUnavailable("llvm needs llvmlite")

    def open(self, device: int) -> Any:
        return self.devices()


class _Plugin:
    """Keeps the tests of the interpreter `on`, or only `test`, and notes what does not pass."""

    def __init__(self, on: str, test: str | None = None) -> None:
        self._on, self._test = on, test
        self.tests: list[str] = []
        self.problems: dict[str, Failed | Skipped] = {}

    @pytest.fixture
    def subject(self, interpreter: str) -> Any:
        from gpudsl.testing.conformance.subject import Subject

        return Subject(interpreter)

    @pytest.fixture
    def call(self, subject: Any) -> Any:
        return subject

    @pytest.fixture
    def compiling(self, interpreter: str) -> Any:
        options = {"simulate": True} if interpreter.endswith("-sim") else {}
        return partial(type(registry.lookup(interpreter)), **options)

    @pytest.fixture
    def compiles(self) -> list[Any]:
        """In `conftest.py` it also receives what LLVM compiles. A GPU's test fills it itself."""
        return []

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Iterator[None]:
        from gpudsl.testing.conformance.subject import expectation

        with expectation(pyfuncitem.funcargs.values()):
            return (yield)
        return True  # The test raised the refusal that was expected.

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        def is_wanted(item: pytest.Item) -> bool:
            given = item.callspec.params if hasattr(item, "callspec") else {}
            names = {given[fixture] for fixture in _INTERPRETER_FIXTURES if fixture in given}
            return names == {self._on} and self._test in (None, item.nodeid)

        items[:] = filter(is_wanted, items)
        self.tests = [item.nodeid for item in items]

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        text = report.longreprtext
        if report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else text
            self.problems.setdefault(report.nodeid, Skipped(reason))
        elif report.failed and (missing := _MISSING_PACKAGE.search(text)):
            self.problems[report.nodeid] = Skipped(f"{missing[1]} is not installed")
        elif report.failed:
            summary = " ".join(re.findall(r"^E +(.*)", text, re.MULTILINE)[:4])
            self.problems[report.nodeid] = Failed(f"{summary}\n{text}")

    pytest_collectreport = pytest_runtest_logreport


def _pytest(plugin: _Plugin, on: str, *arguments: str) -> int:
    os.chdir(ROOT)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        registry.lookup("llvm")
    except gd.DeviceUnavailable:
        registry._loaded["llvm"] = _AbsentLLVM()
        vars(interpreters)["LLVM"] = _AbsentLLVM
    options = ["--config-file", os.devnull, "--rootdir", str(ROOT), "--noconftest", "--tb=short"]
    options += ["--import-mode=importlib", "-p", "pytest_gpudsl", "-p", "no:cacheprovider", "-q"]
    return pytest.main([*options, f"--gpudsl={on}", *arguments], plugins=[plugin])


def collect(on: str, mode: str = "--collect-only") -> tuple[list[str], dict[str, Failed | Skipped]]:
    """The ids of the tests, and why any file could not be imported."""
    plugin = _Plugin(on)
    status = _pytest(plugin, on, mode, f"--ignore={_IGNORED}", *FOLDERS)
    if not plugin.tests:
        raise Failed(f"no test was found: {next(iter(plugin.problems.values()), repr(status))}")
    return plugin.tests, plugin.problems


def run_test(on: str, test: str) -> str:
    """Returns if it passes."""
    plugin = _Plugin(on, test)
    status = _pytest(plugin, on, test.partition("::")[0])
    for problem in plugin.problems.values():
        raise problem
    if status != pytest.ExitCode.OK:
        raise Failed(f"pytest ended with {status!r}")
    return ""
