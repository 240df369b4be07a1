"""Which tests `make test` runs, and which it leaves to `make conformance`."""

from pathlib import Path

from tests.machines import VARIANTS, As

_FIXTURES = ("gpudsl_interpreter", "call", "compiling", "real")  # Each takes an interpreter's name.
_EACH_GPU = ("compiling", "gpu", "simulator")  # These repeat a test on each GPU interpreter.
_QUICK = {"cpu", "llvm"}
# In these folders, the tests of all other interpreters are marked `sweep`.
SWEPT = {
    Path(__file__).parents[1] / name
    for name in ("gpudsl/testing/conformance", "tests/built_in", "tests/fuzz", "tests/testing")
}


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def interpreters_of(item):
    given = _parameters(item)
    return {given[each] for each in _FIXTURES if isinstance(given.get(each), str)}


def is_on_a_slow_interpreter(item):
    """Outside `SWEPT`, `llvm` stands for its variants, and `cuda-sim` for the other GPUs."""
    if item.path.parent in SWEPT:
        return bool(interpreters_of(item) - _QUICK)
    given = _parameters(item)
    return any(given.get(each) in ("metal-sim", "opencl") for each in _EACH_GPU) or any(
        isinstance(each, As) or (isinstance(each, str) and each in VARIANTS)
        for each in given.values()
    )


def has_short_run(item):
    """On a slow interpreter, the long run of a `short_and_long` test takes all the seeds."""
    return "run_length" in _parameters(item) and not is_on_a_slow_interpreter(item)


def is_empty_run(item):
    return _parameters(item).get("run_length") == "short_run" and not has_short_run(item)
